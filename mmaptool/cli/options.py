"""Options that several commands take."""

from typing import TYPE_CHECKING, Annotated

import typer

from mmaptool.units import parse_shape, parse_size

if TYPE_CHECKING:
    from mmaptool.inputs.options import ReadOptions

Paths = Annotated[list[str], typer.Argument(metavar="PATH...", help="Datasets, files, folders or globs.")]
Html = Annotated[str | None, typer.Option(metavar="FILE", help="Also write the result as one web page.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, with sizes in bytes.")]
FromFormat = Annotated[
    str | None, typer.Option("--from", metavar="FORMAT", help="The input's format, if it is not recognised correctly.")
]
RawDtype = Annotated[str | None, typer.Option(metavar="T", help="The type of the values in a headerless file.")]
RawShape = Annotated[str | None, typer.Option(metavar="D,D", help="The shape of one row in a headerless file.")]
RawOffset = Annotated[
    str | None, typer.Option(metavar="N", help="The number of bytes to skip at the start of a headerless file.")
]


def read_options(from_format: str | None, dtype: str | None, shape: str | None, offset: str | None) -> "ReadOptions":
    """Parse the values of --from, --raw-dtype, --raw-shape and --raw-offset."""
    from mmaptool.inputs.options import ReadOptions

    row_shape = None if shape is None else parse_shape(shape)
    return ReadOptions(
        from_format=from_format, raw_dtype=dtype, raw_shape=row_shape, raw_offset=parse_size(offset or 0)
    )
