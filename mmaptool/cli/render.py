"""Output that every command shares. Text from users' files passes through `plain` before it is shown."""

from __future__ import annotations

import itertools
import json
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from mmaptool.display.table import Cell, Meter, Remark, Table
from mmaptool.display.table import plain as plain
from mmaptool.shell import quoted

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

    from mmaptool.findings import Fix

VERDICT_STYLES = {"fits": "green", "tight": "yellow", "unknown": "yellow", "fails": "red"}
_WIDEST_COLUMN = 32  # a longer name or type moves only its own row
_warnings: dict[str, None] = {}  # each once, in order


def console(*, stderr: bool = False) -> Console:
    """Return a console that reads no markup and leaves lines whole, so that printed commands can be copied."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def shell_words(*words: object) -> str:
    """Join words into a command line, quoted for this platform's shell."""
    return plain(quoted(*words))


def can_print(characters: str) -> bool:
    """Tell whether stdout's encoding has these characters, so that bars and charts can fall back to ASCII."""
    try:
        characters.encode(sys.stdout.encoding or "ascii")
    except UnicodeEncodeError:
        return False
    return True


def bar(fraction: float, *, width: int = 20, style: str = "") -> Text:
    """Return a text bar of `width` characters, filled to this fraction, to show in a table how full a limit is."""
    from rich.text import Text

    full, empty = "█░" if can_print("█░") else "#."
    filled = round(min(max(fraction, 0.0), 1.0) * width)
    return Text.assemble((full * filled, style), (empty * (width - filled), "dim"))


@contextmanager
def byte_progress(first_activity: str) -> Iterator[Callable[[str, int], Callable[[int], None]]]:
    """Show a progress bar on stderr during a long command, such as `convert`, unless stderr is not a terminal.

    Yield a function that starts an activity, given its name and total bytes, and returns one to call with bytes done.
    """
    if not sys.stderr.isatty():
        yield lambda activity, total: lambda size: None
        return
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=None),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(first_activity, total=None)

        def begin(activity: str, total: int) -> Callable[[int], None]:
            display.reset(task, description=activity, total=total)
            return lambda size: display.advance(task, size)

        yield begin


def print_styled(label: str, style: str, rest: str = "") -> None:
    """Print a line that starts with a styled label. rich is slow to import, so it is used only for a terminal."""
    if not sys.stdout.isatty():
        print(plain(label + rest))
        return
    from rich.text import Text

    console().print(Text.assemble((plain(label), style), plain(rest)))


def print_fields(fields: Iterable[tuple[str, str, str]]) -> None:
    """Print each field's name, type and notes in aligned columns, without importing rich."""
    rows = [list(map(plain, row)) for row in fields]
    widths = [min(_WIDEST_COLUMN, max((len(row[column]) for row in rows), default=0)) for column in (0, 1)]
    for name, kind, notes in rows:
        start = f"  {name:{widths[0]}}  {kind:{widths[1]}}  "
        room = max(_WIDEST_COLUMN, shutil.get_terminal_size().columns - len(start))
        lines = textwrap.wrap(notes, room, break_on_hyphens=False)
        print((start + f"\n{' ' * len(start)}".join(lines)).rstrip())


def print_table(
    rows: Iterable[Sequence[str | Text]], *, header: Sequence[str] = (), right: Sequence[int] = (), stderr: bool = False
) -> None:
    """Print an indented table without borders, as all our reports do. `right` lists the right-aligned columns."""
    from rich.text import Text

    cells = [[Text(plain(cell)) if isinstance(cell, str) else cell for cell in row] for row in rows]
    if header:
        cells.insert(0, [Text(plain(title), "dim") for title in header])
    out = console(stderr=stderr)
    for line in _aligned(cells, right, out):
        indented = Text.assemble("  ", line)
        indented.rstrip()
        out.print(indented)


def draw_table(table: Table, *, meter_width: int = 10) -> None:
    """Print a table whose cells may be meters and remarks."""
    from rich.text import Text

    def drawn(cell: Cell) -> str | Text:
        if isinstance(cell, Meter):
            return bar(cell.fraction, width=meter_width, style=VERDICT_STYLES.get(cell.verdict, ""))
        if isinstance(cell, Remark):
            alert = f"<- {cell.alert}" if cell.alert else ""
            return Text.assemble((alert, "bold yellow"), ", " if alert and cell.text else "", (plain(cell.text), "dim"))
        return cell

    print_table([list(map(drawn, row)) for row in table.rows], header=table.header, right=table.right)


def _aligned(cells: Sequence[Sequence[Text]], right: Sequence[int], out: Console) -> Iterator[Text]:
    """Yield a table's lines. rich's own table is slow to load and to draw, so it is used only to fold a wide one."""
    from rich.text import Text

    columns = itertools.zip_longest(*cells, fillvalue=Text())
    widths = [max(cell.cell_len for cell in column) for column in columns]
    if sum(widths) + 2 * len(widths) <= out.width:
        for row in cells:
            padded = [cell.copy() for cell in row]
            for column, cell in enumerate(padded):
                cell.align("right" if column in right else "left", widths[column])
            yield Text("  ").join(padded)
        return
    from rich.table import Table as FoldingTable

    table = FoldingTable(box=None, show_header=False, pad_edge=False)
    for column in range(len(widths)):
        table.add_column(justify="right" if column in right else "left", overflow="fold")
    for row in cells:
        table.add_row(*row)
    for segments in out.render_lines(table, out.options.update_width(out.width - 2), pad=False):
        yield Text.assemble(*((segment.text, segment.style or "") for segment in segments))


def print_fixes(fixes: Iterable[Fix], *, stderr: bool = False) -> None:
    from rich.text import Text

    for number, fix in enumerate(fixes):
        console(stderr=stderr).print(Text.assemble(("   or: " if number else "  fix: ", "bold cyan"), plain(fix.text)))


def print_json(result: Mapping[str, Any]) -> None:
    """Print a command's result as JSON, adding the warnings that were shown to any that it holds."""
    _print_object({**result, "warnings": [*result.get("warnings", ()), *take_warnings()]})


def print_json_failure(cause: str, hint: str | None, rest: Mapping[str, Any] | None = None) -> None:
    """Print an error as JSON, since a script that gave --json parses stdout even when the command fails.

    `rest` is whatever the command found before it failed.
    """
    error = {"error": {"cause": cause, "hint": hint}}
    if rest:
        print_json({**rest, **error})
    else:
        _print_object(error)


def _print_object(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def take_warnings() -> list[str]:
    """Return the warnings that were shown since the last call, and forget them."""
    taken = list(_warnings)
    _warnings.clear()
    return taken


def print_saved(page: str) -> None:
    """Say on stderr that the page of --html was written, since stdout holds the result itself."""
    print(plain(f"Wrote {page}"), file=sys.stderr)


def print_error(cause: str, hint: str | None = None) -> None:
    _print_labelled("error", "bold red", cause)
    if hint:
        _print_labelled("hint", "bold cyan", hint)


def print_warning(message: str) -> None:
    """Print a warning on stderr, and remember it for the command's JSON."""
    _warnings[message] = None
    _print_labelled("warning", "bold yellow", message)


def _print_labelled(label: str, style: str, message: str) -> None:
    from rich.text import Text

    lines = "\n  ".join(map(plain, message.split("\n")))
    console(stderr=True).print(Text.assemble((f"{label}: ", style), lines))
