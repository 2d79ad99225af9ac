"""The `copy` command."""

from typing import Annotated

import typer

from mmaptool.cli.options import Json
from mmaptool.cli.render import byte_progress, console, plain, print_json
from mmaptool.units import format_count, format_size


def command(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A dataset or a folder of splits: a path or a URL.")],
    destination: Annotated[str, typer.Argument(metavar="DESTINATION", help="A folder, s3:// or gs://.")],
    update: Annotated[
        bool, typer.Option("--update", help="Replace a dataset that is there, if no rows are lost.")
    ] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Replace any dataset, or write beside other files. Also read back and check what a bucket "
            "already holds.",
        ),
    ] = False,
    json: Json = False,
) -> None:
    """Copy a dataset between any two places, checking every byte.

    Only missing shards are sent, and the manifest goes last. If it is stopped, the same command carries on.

    Example: mmaptool copy s3://bucket/corpus /scratch/corpus
    """
    from mmaptool.conversion.copying import copy
    from mmaptool.conversion.options import RunOptions

    with byte_progress("Looking at the source") as progress:
        result = copy(source, destination, RunOptions(force=force, update=update), progress)
    if json:
        print_json(result.to_dict())
        return
    held = f"{format_count(result.rows, 'row')}, {format_size(result.bytes)} in {format_count(result.files, 'file')}"
    verb = "Copied to" if result.changed else "Up to date:"
    console().print(f"{verb} {plain(result.destination)}: {held}", style="bold")
    if result.changed and result.copied_files < result.files:
        console().print(f"Sent {format_size(result.copied_bytes)}; the rest was already there")
