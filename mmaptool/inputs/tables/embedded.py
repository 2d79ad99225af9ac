"""Images and recordings in the cells of a table, as Hugging Face stores them: a record of `bytes` and `path`.

Such a column is one field, decoded. A plain column of bytes stays so, unless an option such as `:jpeg` is for it.
"""

from __future__ import annotations

import functools
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mmaptool.errors import InputError, UsageError
from mmaptool.inputs.idle_options import refuse_missing_media
from mmaptool.inputs.reader import Block, Input, Piece, Sample, TableReader
from mmaptool.inputs.samples.audio import AudioDecoder
from mmaptool.inputs.samples.decoder import Decoder, Members
from mmaptool.inputs.samples.encoded import Encoded
from mmaptool.inputs.samples.image import ImageDecoder
from mmaptool.inputs.samples.rates import rate_conventions
from mmaptool.inputs.tables.columnar import FlatSchema
from mmaptool.schema.cells import Cells, is_binary
from mmaptool.schema.joining import row_memory
from mmaptool.schema.picks import mentioned, typed_as
from mmaptool.schema.rows import Records, Request, TableRow
from mmaptool.store.schema import FieldSpec

_JUDGED_CELLS = 16  # in case the first are corrupt
_COMPARED_CELLS = 256
_NAMES_ONLY = Request(frozenset(), sample=True)


class _MediaColumn(NamedTuple):
    source: str  # the table's own column of bytes
    decoder: Decoder


class EmbeddingReader(TableReader):
    """The base of the table formats whose cells can hold bytes.

    Rows with media are listed one at a time, as samples.
    """

    is_columnar = True

    @abstractmethod
    def layout(self, item: Input) -> FlatSchema:
        """Return the columns that an input's schema declares."""

    def changed_since(self, revision: int, fields: Sequence[FieldSpec]) -> str | None:
        """Return how a table is now read otherwise than by the release that made `fields`, or None if it is not.

        Such a dataset is not up to date, and must not be appended to.
        """
        item = next(item for item in self.inputs if item.format.reader is type(self))
        try:
            layout = self.layout(item)
        except InputError:  # It is met again if that input is read.
            return None
        dtypes = {name: spec.dtype for spec in fields for name in spec.columns or [spec.name]}
        if not self.options.field and set(layout.indexes).difference(dtypes, self.options.drop):
            return "pandas' index is now a column, unless it only numbers the rows"
        if any(name in dtypes for name in layout.periods):
            return "pandas' periods are now dates"
        return self._change_in_images(item) or super().changed_since(revision, fields)

    def _change_in_images(self, item: Input) -> str | None:
        """Return how a table's first images are now decoded otherwise than by this reader's first revision, or None.

        A dataset made by that revision would then hold other pixels than a new conversion gives.
        """
        for name, column in self._media.items():
            if not isinstance(column.decoder, ImageDecoder):
                continue
            blocks = self._first_rows(item, Request(frozenset([column.source]), sample=True))
            rows = next((rows for rows in blocks if rows.count), None)
            cells = _contents(rows, column.source, _COMPARED_CELLS) if rows else ()
            change = column.decoder.change_in((name, Encoded(item.path, cell)) for cell in cells if cell)
            if change:
                return change
        return None

    def conventions(self, item: Input) -> dict[str, Any]:
        has_audio = any(isinstance(column.decoder, AudioDecoder) for column in self._media.values())
        return rate_conventions(self) if has_audio else {}

    def table_request(self, request: Request) -> Request:
        """Return the request for the file's own columns, with those that hold the wanted media added."""
        sources = {column.source for column in self._wanted(request).values()}
        if not sources:
            return request
        return replace(request, columns=None if request.columns is None else request.columns | sources, matrices=())

    @functools.cached_property
    def _media(self) -> Mapping[str, _MediaColumn]:
        """Return the columns that hold encoded images or recordings, by the names of the fields that they become.

        The first input that has rows decides, so that all the inputs give the same fields.
        """
        for item in self.among:
            if item.error or item.format.reader is not type(self):
                continue
            try:
                found = self._find_media(item)
            except InputError:  # It is met again when that input is read.
                continue
            if found is None:
                continue
            if self.options.image_size and not any(map(_holds_images, found.values())):
                cause = f"--image-size is for images, and no column taken from {item.path} holds any"
                raise UsageError(cause, "leave it out")
            refuse_missing_media({column.decoder.noun for column in found.values()}, self.options, item.path)
            return found
        return {}

    def _find_media(self, item: Input) -> dict[str, _MediaColumn] | None:
        """Find which columns of bytes hold images or recordings, so that they can be decoded, by their first cells.

        Return None if the file has no rows to tell by.
        """
        sources = self._candidates(next((rows.names for rows in self._first_rows(item, _NAMES_ONLY)), ()))
        if not sources:
            return {}
        blocks = self._first_rows(item, Request(frozenset(sources.values()), sample=True))
        rows = next((rows for rows in blocks if rows.count), None)
        if not rows:
            return None
        found = {}
        for name, source in sources.items():
            cells = [cell for cell in _contents(rows, source, _JUDGED_CELLS) if cell]
            decoders = self._decoders_for_plain(name) if name == source else [ImageDecoder, AudioDecoder]
            decoder = next((each for each in decoders if any(map(each.knows, cells))), None)
            if decoder:
                found[name] = _MediaColumn(source, decoder(self.options))
            elif name in typed_as("jpeg", self.options.field):
                raise UsageError(f":jpeg is for images, and {name!r} in {item.path} holds none", "leave it out")
            elif name != source and not cells:
                warnings.warn(
                    f"{item.path} holds only the paths of the files in {name!r}; to have their content, "
                    "write it with save_to_disk or push_to_hub, which embed them",
                    stacklevel=1,
                )
        return found

    def _candidates(self, names: Sequence[str]) -> dict[str, str]:
        """Return the columns that may hold images or recordings to decode, by the name of the field each would become.

        Hugging Face stores such a file as a record of `bytes` and `path`. A plain column of bytes counts only if
        an option asks to decode it.
        """
        model = self.options.model  # Its fields may be a record's own members, which are then not decoded.
        arguments = self.options.field or tuple(spec.name for spec in (model.fields if model else ()))
        asked, present = mentioned(arguments), set(names)
        stems = (name.removesuffix(".bytes") for name in names if name.endswith(".bytes"))
        records = [stem for stem in stems if f"{stem}.path" in present]
        sources = {
            name: f"{name}.bytes"
            for name in records
            if name not in present and (not arguments or name in asked or f"{name}.sample_rate" in asked)
        }
        plain = present - {f"{name}.bytes" for name in records}
        return sources | {name: name for name in names if name in plain and self._decoders_for_plain(name)}

    def _decoders_for_plain(self, name: str) -> list[type[Decoder]]:
        """Return the kinds of media that the options ask to decode, should this plain column of bytes hold them."""
        options = self.options
        decoders: list[type[Decoder]] = []
        if (
            options.image_size
            or options.short_side
            or name in typed_as("mask", options.field) + typed_as("jpeg", options.field)
        ):
            decoders.append(ImageDecoder)
        if options.sample_rate or options.mono:
            decoders.append(AudioDecoder)
        return decoders

    def _first_rows(self, item: Input, request: Request) -> Iterator[Records]:
        """Read a file's blocks from its start, for a caller that stops early."""
        for piece in self.cut(item, request).pieces:
            yield from (block.read() for block in self.table_blocks(piece, request))

    def _wanted(self, request: Request) -> dict[str, _MediaColumn]:
        """Return the columns of images or recordings that must be decoded for a request.

        A request for the names alone takes them all, to learn how much memory they need.
        """
        return {
            name: column
            for name, column in self._media.items()
            if request == _NAMES_ONLY or any(map(request.wants, column.decoder.names(name)))
        }

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block | Sample]:
        """Yield a piece's rows: in blocks, or one by one if they have images or recordings to decode.

        Decoded media are far larger than their cells, so a whole block of them might not fit in memory.
        """
        wanted = self._wanted(request)
        for block in self.completed_blocks(piece, self.table_request(request)):
            if not self._media:
                yield block
            elif not wanted:
                yield block._replace(read=functools.partial(self._renamed, block))
            else:
                yield from self._samples(self._renamed(block), block.size, wanted, request)

    def _renamed(self, block: Block) -> Records:
        """Read a block, and list a column such as `image` in place of its parts `image.bytes` and `image.path`.

        The user then sees the field that decoding gives. With --field the parts stay listed too, since it may pick
        them.
        """
        rows = block.read()
        names: list[str] = []
        fields = {column.source: column.decoder.names(name) for name, column in self._media.items()}
        hidden = {f"{name}.{part}" for name in self._media for part in ("bytes", "path") if not self.options.field}
        for name in rows.names:
            names += fields.get(name, ())
            if name not in hidden:
                names.append(name)
        return replace(rows, names=tuple(dict.fromkeys(names)))

    def _samples(
        self, rows: Records, size: int, wanted: Mapping[str, _MediaColumn], request: Request
    ) -> Iterator[Block | Sample]:
        """Yield each row of a block as a sample, with its media yet to be decoded and its other cells beside them.

        Rows can then be decoded in parallel, a few at a time, however large the block would be once decoded.
        """
        others = {name: cells for name, cells in rows.columns.items() if name not in wanted and request.wants(name)}
        table = replace(rows, columns={name: cells for name, cells in others.items() if name in rows.names})
        if not rows.count:
            yield Block(lambda: table, size, 0)
        contents = {name: _contents(rows, column.source, rows.count) for name, column in wanted.items()}
        memory = row_memory(table)
        for row in range(rows.count):
            where = rows.locate(row)
            members: Members = {}
            images: dict[str, Encoded] = {}
            for name, column in wanted.items():
                encoded = Encoded(f"{where}, column {name!r}", next(contents[name], None) or b"")
                if _holds_images(column):
                    images[name] = encoded  # A mask in a later column must have this image's size.
                members |= column.decoder.members(name, encoded, request, images)
            share = size * (row + 1) // rows.count - size * row // rows.count
            yield Sample(where, share, members, row=TableRow(table, row, table.names, memory))


def _holds_images(column: _MediaColumn) -> bool:
    return isinstance(column.decoder, ImageDecoder)


def _contents(rows: Records, name: str, count: int) -> Iterator[bytes | None]:
    """Yield the bytes in the first `count` cells of a column, or nothing if it is no plain column of bytes."""
    cells = rows.columns.get(name)
    if isinstance(cells, Cells) and is_binary(cells.values.type) and not cells.lengths:
        yield from (cell.as_py() for cell in cells.values[:count])
