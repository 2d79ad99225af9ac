"""The command `mmaptool convert`."""

from __future__ import annotations

import gc
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mmaptool.cli.options import Json
from mmaptool.cli.render import byte_progress, plain, print_fields, print_json, print_styled, print_warning, shell_words
from mmaptool.conversion.options import OPTIONS, OUTPUT, TOPICS, flag
from mmaptool.errors import MmaptoolError
from mmaptool.shell import quoted_path

if TYPE_CHECKING:
    from mmaptool.conversion.report import Conversion

_SKIPS_SHOWN = 5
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
    from mmaptool.display import conversion

    print_styled(conversion.headline(result), "bold")
    print_fields(conversion.field_rows(result))
    for line in conversion.remarks(result):
        print(plain(line))
    has_codes = any(spec.categories for spec in result.fields)
    if has_codes and result.status == "converted" and not (result.splits or is_like):
        print(f"For the same codes in other data, such as a validation set: {shell_words('--like', result.output)}")
    if result.status == "converted" and not result.splits and not result.output.lower().endswith(".bin"):
        plan = f"mmaptool plan {quoted_path(result.output)} --layout mmaptool --batch-size 256"
        print_styled(f"Next: {plan}", "dim")
