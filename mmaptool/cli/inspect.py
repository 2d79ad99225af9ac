"""The `inspect` command."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from mmaptool.cli.options import FromFormat, Html, Json, Paths, RawDtype, RawOffset, RawShape, read_options
from mmaptool.cli.render import (
    can_print,
    console,
    plain,
    print_error,
    print_fields,
    print_json,
    print_json_failure,
    print_saved,
    print_table,
)
from mmaptool.display.data import (
    FIELDS_SHOWN,
    field_rows,
    fields_left_out,
    format_number,
    headline,
    series_of,
    shortened,
)
from mmaptool.errors import DamagedError, InputError, UnrecognisedError, UsageError
from mmaptool.units import format_count, format_size

if TYPE_CHECKING:
    from mmaptool.inspection.inspection import Inspection


def command(
    paths: Paths,
    head: Annotated[int, typer.Option(metavar="N", min=0, show_default=False, help="Show the first N rows.")] = 0,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read every row, and show each field's range, NaN count and histogram.")
    ] = False,
    html: Html = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Decode the page's tokens with this tokenizer, if it is not found by itself."
        ),
    ] = None,
    from_format: FromFormat = None,
    raw_dtype: RawDtype = None,
    raw_shape: RawShape = None,
    raw_offset: RawOffset = None,
    json: Json = False,
) -> None:
    """Show what a dataset or any input file holds, from its headers.

    Exits 1 if it is damaged or in no known format. It never changes the data.

    Example: mmaptool inspect data.npy --head 3 --stats
    """
    from mmaptool.inspection.inspection import inspect

    options = read_options(from_format, raw_dtype, raw_shape, raw_offset)
    if tokenizer and html is None:
        raise UsageError("--tokenizer has no effect without --html", "add --html FILE")
    if html is not None:
        from mmaptool.display import pages

        pages.check_destination(html)
    try:
        result = inspect(paths, options, head=head, stats=stats)
        if html is not None and not result.damage:
            from mmaptool.display.data_page import save_data_page

            save_data_page(html, paths, result, options, tokenizer)
            print_saved(html)
    except (DamagedError, UnrecognisedError) as error:
        _fail(error, {"format": None, "damage": error.cause} if json else None)
    if not json:
        if result.splits:
            _print_splits(result.splits)
        else:
            _print_result(result)
    if result.damage:
        _fail(result.damage, result.to_dict() if json else None)
    if json:
        print_json(result.to_dict())


def _fail(error: InputError, json_result: Mapping[str, Any] | None) -> NoReturn:
    """Report damage and exit 1. Under --json, `json_result` is what was found, and is printed with the error."""
    if json_result:
        print_json_failure(error.cause, error.hint, json_result)
    print_error(error.cause, error.hint)
    raise typer.Exit(1)


def _print_splits(splits: Mapping[str, "Inspection"]) -> None:
    """Print what `inspect` found in a folder of splits, such as train/ and val/, as one report for each."""
    for number, (name, split) in enumerate(splits.items()):
        if number:
            print()
        print(plain(f"{name}/ "), end="")
        _print_result(split)


def _print_result(result: "Inspection") -> None:
    """Print `inspect`'s report on one dataset or file: size, fields and details, then any --head and --stats."""
    print(plain(headline(result.summary)))
    fields = result.summary.fields
    print_fields(field_rows(fields, result.summary.details.get("lengths", {})))
    if len(fields) > FIELDS_SHOWN:
        print(f"  {fields_left_out(fields)}")
    print()
    _print_details(result)
    if result.head is not None:
        _print_head(result.head)
    if result.stats is not None:
        _print_stats(result.stats)


def _print_details(result: "Inspection") -> None:
    """Print the lines of `inspect` below the fields, such as a CSV's delimiter and any columns that were left out.

    They include how much is in the page cache, which tells whether reading it will wait for the disk.
    """
    summary = result.summary
    cached = "unknown"
    if result.cached_bytes is not None:
        cached = f"{result.cached_bytes / max(1, summary.bytes):.0%}, {format_size(result.cached_bytes)}"
    unprinted = ("lengths", "refused", "assumed", "lists_as_json")
    details = {key: value for key, value in summary.details.items() if key not in unprinted}
    for key, value in {**details, "in the page cache": cached}.items():
        shown = repr(value) if str(value).isspace() else value  # a tab as a delimiter would be invisible
        print(plain(f"  {key.replace('_', ' ')}: {shown}"))
    for reason in summary.details.get("refused", ()):
        print(plain(f"  left out: {reason}"))


def _print_head(head: Mapping[str, Sequence[Any]]) -> None:
    """Print the first rows for `inspect --head`, with a line for each field, cut to the terminal's width."""
    names = list(head)[:FIELDS_SHOWN]
    name_width = max((len(plain(name)) for name in names), default=0)
    room = max(20, console().width - name_width - 4)
    for number in range(max(map(len, head.values()), default=0)):
        if number == 0 or len(names) > 1:
            print()
        print(f"row {number}")
        for name in names:
            if number < len(head[name]):
                text = shortened(plain(_format_value(head[name][number])), room)
                print(f"  {plain(name):{name_width}}  {text}")


def _format_value(value: Any) -> str:
    """Return one value of `inspect --head` as a line for a person to read, without JSON's quotes."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if not isinstance(value, dict):
        return str(value)
    if value.keys() == {"shape", "start"}:  # a long row, of which only the start was kept
        shape = str(tuple(value["shape"])) if value["shape"] else ""
        return f"{shape} {_format_value(value['start'])}".lstrip()
    return "{" + ", ".join(f"{name}: {_format_value(member)}" for name, member in value.items()) + "}"


def _print_stats(stats: Mapping[str, Mapping[str, Any]]) -> None:
    """Print the table of `inspect --stats`: ranges and histograms, then infinities and the commonest categories."""
    rows = [
        _stats_row(label, values)
        for name, field_stats in stats.items()
        for label, values in series_of(name, field_stats)
    ]
    if rows:
        print()
        print_table(rows, header=("", "min", "max", "mean", "NaN", "histogram"), right=(1, 2, 3, 4))
    for name, field_stats in stats.items():
        for label, values in series_of(name, field_stats):
            if values["infinite"]:
                print(plain(f"  {label.strip()}: {format_count(values['infinite'], 'infinite value')}"))
        if "commonest" in field_stats:
            counts = list(field_stats["commonest"].items())
            if field_stats["nan"]:
                counts.append(("missing", field_stats["nan"]))
            print(plain(f"  {name}: {', '.join(f'{category} {count:,}' for category, count in counts)}"))


def _stats_row(label: str, values: Mapping[str, Any]) -> list[str]:
    numbers = [format_number(values.get(key)) for key in ("min", "max", "mean")]
    counts = values.get("histogram", {}).get("counts", [])
    return [label, *numbers, f"{values['nan']:,}", _sparkline(counts)]


def _sparkline(counts: Sequence[int]) -> str:
    """Draw a histogram with a character for each bin. Heights round up, so that only an empty bin looks empty."""
    levels = "·▁▂▃▄▅▆▇█" if can_print("·▁█") else "_.:-=+*#@"
    return "".join(levels[math.ceil(8 * count / max(counts))] for count in counts)
