"""The `verify` command."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from mmaptool.cli.options import FromFormat, Json, Paths, RawDtype, RawOffset, RawShape, read_options
from mmaptool.cli.render import byte_progress, plain, print_json, print_styled, take_warnings
from mmaptool.units import format_count, format_size

if TYPE_CHECKING:
    from mmaptool.inspection.verification import Verification
    from mmaptool.store.integrity import Problem


def command(
    paths: Paths,
    vocab_size: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Check that every token id is below N.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on warnings too, such as a tail of zeros.")] = False,
    from_format: FromFormat = None,
    raw_dtype: RawDtype = None,
    raw_shape: RawShape = None,
    raw_offset: RawOffset = None,
    json: Json = False,
) -> None:
    """Check a dataset's checksums, or a plain file's structure.

    Exits 1 and names each file that is missing, short or altered. It never writes.

    Example: mmaptool verify train.bin --raw-dtype uint16 --vocab-size 50257
    """
    from mmaptool.inspection.verification import verify
    from mmaptool.store.integrity import Suspicion

    options = read_options(from_format, raw_dtype, raw_shape, raw_offset)
    with byte_progress("Looking at the input") as progress:
        result = verify(paths, options, progress, vocab_size)
    if json:
        # Unlike other commands' warnings, which are strings, these are objects.
        others = [vars(Suspicion("", message, None)) for message in take_warnings()]
        answer = result.to_dict(strict=strict)
        print_json(answer | {"warnings": answer["warnings"] + others})
    elif result.splits:
        for name, split in result.splits.items():
            print(plain(f"{name}/ "), end="")
            _print_result(split, vocab_size)
    else:
        _print_result(result, vocab_size)
    if not result.passes(strict=strict):
        raise typer.Exit(1)


def _print_result(result: "Verification", vocab_size: int | None) -> None:
    """Print `verify`'s report on one dataset or file: the verdict, each problem, and what could not be checked."""
    _print_verdict(result, vocab_size)
    _print_problems(result.problems, "  problem", "red")
    _print_problems(result.warnings, "  warning", "yellow")
    if result.structure_only and not result.problems:
        print("A plain file has no checksum, so only its structure was checked:\nan altered value would go unseen.")


def _print_verdict(result: "Verification", vocab_size: int | None) -> None:
    """Print the first line of `verify`'s report, which says failed, suspect or ok, and how much was checked."""
    amount = f"{format_count(result.checksummed + result.structure_only, 'file')}, {format_size(result.bytes)}"
    if result.problems:
        text = format_count(len(result.problems), "problem")
        if result.bytes:
            text += f" in {amount}"
        _print_line("failed", "red", text)
        return
    text = "the structure is sound" if result.structure_only else "every checksum matches"
    if vocab_size:
        text += f", and every id is below {vocab_size:,}"
    label, colour = ("suspect", "yellow") if result.warnings else ("ok", "green")
    _print_line(label, colour, f"{text} ({amount})")


def _print_problems(problems: Sequence["Problem"], label: str, colour: str) -> None:
    """Print each problem. A hint that several in a row share is printed once, after the last of them."""
    for hint, group in itertools.groupby(problems, lambda problem: problem.hint):
        for problem in group:
            _print_line(label, colour, problem.message)
        if hint:
            _print_line("     hint", "cyan", hint)


def _print_line(label: str, colour: str, text: str) -> None:
    print_styled(f"{label}: ", f"bold {colour}", text)
