"""The command `mmaptool convert`."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mmaptool.cli.options import Json
from mmaptool.cli.render import byte_progress, plain, print_fields, print_json, print_styled, print_warning, shell_words
from mmaptool.conversion.options import OPTIONS, OUTPUT, TOPICS, flag
from mmaptool.errors import MmaptoolError
from mmaptool.shell import quoted_path
from mmaptool.units import format_count, format_size

if TYPE_CHECKING:
    from mmaptool.conversion.report import Account, Conversion, DiskRoom
    from mmaptool.store.schema import FieldSpec

_SKIPS_SHOWN = 5
_FIELDS_SHOWN = 40
_NAMES_SHOWN = 4
_USUAL_GC_THRESHOLD = 700


def _takes_every_option(function: Any) -> Any:
    """Show typer a parameter for each keyword of `mmaptool.convert`, in place of a function's `**options`.

    So the flags and the Python keywords come from one table, and cannot drift apart.
    """
    *first, last, _ = signature(function, eval_str=True).parameters.values()
    names = sorted(OPTIONS, key=lambda name: TOPICS.index(OPTIONS[name].topic))
    function.__signature__ = Signature([*first, *map(_parameter, names), last])
    return function


def _parameter(name: str) -> Parameter:
    """Return the parameter from which typer makes one option. Values stay text, which `parse_options` checks."""
    option = OPTIONS[name]
    kind: Any = list[str] if option.repeats else str
    if option.metavar is None:
        kind = bool
    flags = f"{flag(name)}/{option.negation}" if option.negation else flag(name)
    default = typer.Option(
        None, flags, metavar=option.metavar, help=option.help, rich_help_panel=option.topic, show_default=False
    )
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind | None)


@_takes_every_option
def command(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders, globs or datasets.")],
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="OUT", help="A folder, or one .npy or .bin file.", rich_help_panel=OUTPUT
        ),
    ],
    *,
    json: Json = False,
    **options: Any,
) -> None:
    """Convert raw files to memory-mapped shards.

    If it is stopped, the same command carries on. If it has finished, the same command does nothing.

    Example: mmaptool convert 'logs/*.csv' -o out --dtype float32
    """
    from mmaptool.conversion.api import convert_with_progress
    from mmaptool.conversion.workers import tune_heap

    # What was imported stays. From here on, the memory bound is better served by frequent collections.
    gc.freeze()
    gc.set_threshold(_USUAL_GC_THRESHOLD)
    tune_heap(tokenizes=_tokenizes(output, options))
    # A --reader may print.
    with byte_progress("Looking at the input") as progress, redirect_stdout(sys.stderr if json else sys.stdout):
        result = convert_with_progress(inputs, output, options, progress)
    _warn_of_skips(result)
    if json:
        print_json(result.to_dict())
    else:
        _print(result, is_like=bool(options["like"]))
    if result.disk and not result.disk.fits:
        raise typer.Exit(1)


def _tokenizes(output: str, options: Mapping[str, Any]) -> bool:
    """Return whether the command will tokenize, by its own --tokenizer or that of the dataset of --append or --like.

    This is asked before the options are checked, so a dataset that cannot be read is left for the conversion to refuse.
    """
    model = output if options["append"] else options["like"]
    if options["tokenizer"] or not model:
        return bool(options["tokenizer"])
    from mmaptool.conversion.like import first_manifest
    from mmaptool.files import fs

    try:
        return any(spec.tokenizer for spec in first_manifest(fs.parse_pattern(model)).fields)
    except (MmaptoolError, OSError):
        return False


def _warn_of_skips(result: Conversion) -> None:
    """Warn of how much --skip-bad passed over, with the first few reasons, so that no data is lost unnoticed."""
    if result.skipped_count:
        lines = [f"skipped {result.skipped_count:,}:", *result.skipped[:_SKIPS_SHOWN]]
        if result.skipped_count > _SKIPS_SHOWN:
            lines.append("...")
        print_warning("\n".join(lines))


def _print(result: Conversion, *, is_like: bool) -> None:
    """Print the result of `convert` for a person: its size, its fields, any rows left out, and what to run next."""
    verbs = {
        "converted": "Wrote",
        "appended": "Appended to",
        "added": "Added fields to",
        "unchanged": "Up to date:",
        "rebuilt": "Rebuilt the manifest of",
        "planned": "Would write",
    }
    about = "" if result.exact else "about "
    size = f"{format_count(result.rows, 'row')}, {format_size(result.bytes)} in {format_count(result.shards, 'shard')}"
    total = "now " if result.status == "appended" else about
    print_styled(f"{verbs[result.status]} {result.output}: {total}{size}", "bold")
    print_fields((spec.name, str(spec), _labels(spec)) for spec in result.fields[:_FIELDS_SHOWN])
    if len(result.fields) > _FIELDS_SHOWN:
        print(f"  and {len(result.fields) - _FIELDS_SHOWN:,} more fields; --json lists them all")
    if result.splits:
        print("Splits: " + ", ".join(f"{name} {about}{rows:,}" for name, rows in result.splits.items()))
    for line in _account_lines(result.account) if result.account else ():
        print(plain(line))
    has_codes = any(spec.categories for spec in result.fields)
    if has_codes and result.status == "converted" and not (result.splits or is_like):
        print(f"For the same codes in other data, such as a validation set: {shell_words('--like', result.output)}")
    if result.disk:
        _print_disk(result.disk, about)
    elif result.status == "converted" and not result.splits and not result.output.lower().endswith(".bin"):
        plan = f"mmaptool plan {quoted_path(result.output)} --layout mmaptool --batch-size 256"
        print_styled(f"Next: {plan}", "dim")


def _print_disk(disk: DiskRoom, about: str) -> None:
    """Print whether the disk has room for the output of a dry run."""
    verdict = "it fits"
    if disk.needed > disk.free:
        verdict = "it may not fit" if disk.fits else "it does not fit"
    print(f"Disk: needs {about}{format_size(disk.needed)} of {format_size(disk.free)} free; {verdict}")


def _account_lines(account: Account) -> Iterator[str]:
    """Yield the lines after a conversion that say what was read, left out or filled in, so that no loss is unseen."""
    rows = f"Read {format_count(account.rows_read, 'row')}, wrote {account.rows_written:,}"
    if account.tokens is not None:
        rows += f", with {format_count(account.tokens, 'token')}"
    lost = {
        "blank row": account.blank_rows,
        "bad row": account.bad_rows,
        "bad file": account.bad_files,
        "unlabelled file": account.unlabelled_files,
    }
    left_out = ", ".join(format_count(count, noun) for noun, count in lost.items() if count)
    yield f"{rows}; left out {left_out}" if left_out else rows
    if account.columns_left_out:
        yield f"Columns left out: {_some(account.columns_left_out)}"
    if account.files_left_out:
        yield f"Files left out: {_some(account.files_left_out)}"
    for title, counts in (
        ("Cells filled", account.cells_filled),
        ("Unknown categories or ids", account.unknown_categories),
        ("Rows truncated", account.rows_truncated),
        ("NaN values", account.nan_values),
        ("Infinite values", account.infinite_values),
    ):
        if counts:
            yield f"{title}: {_some([f'{count:,} in {name}' for name, count in counts.items()])}"


def _some(names: Sequence[str]) -> str:
    """Join names with commas, leaving out the middle of a long list."""
    return ", ".join(names if len(names) <= _NAMES_SHOWN else [*names[: _NAMES_SHOWN - 1], "...", names[-1]])


def _labels(spec: FieldSpec) -> str:
    """Return a few of a field's column or category names, to print beside its type after a conversion."""
    if spec.columns:
        return f"columns: {_some(spec.columns)}"
    return f"categories: {_some(spec.categories)}" if spec.categories else ""
