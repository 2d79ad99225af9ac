"""One plain file, or Megatron's pair, as the output. It is written as shards, which are then joined."""

from __future__ import annotations

import itertools
import math
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.conversion.options import RunOptions, WriteOptions, flag
from mmaptool.conversion.planning import Estimate
from mmaptool.conversion.recipe import ChecksumCache, Recipe
from mmaptool.conversion.report import Conversion
from mmaptool.conversion.state import State
from mmaptool.conversion.target import OutputTarget, Staged, default_shard_bytes, refuse_overwriting, state_folder_in
from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.inputs.arrays import llmc, megatron
from mmaptool.inputs.source import Source
from mmaptool.store.extents import Extent, StoredField, read_offsets
from mmaptool.store.manifest import Manifest
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import Header, ShardLayout, no_header, npy_header, spoilt_work
from mmaptool.units import MiB

_FORMATS_BY_SUFFIX = {".npy": ("npy",), ".bin": ("raw", "llmc")}
_INDEX_ROWS = 2**19  # read at a time


def is_plain(path: str, writing: WriteOptions) -> bool:
    return fs.suffix(path).lower() in _FORMATS_BY_SUFFIX or writing.format in ("megatron", "llmc")


def _llmc_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return llmc.header(dtype, math.prod(shape))


def _room_for_llmc_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return bytes(len(llmc.header(np.dtype("uint16"), 0)))


class FileTarget(OutputTarget):
    keeps_checksums = False

    def __init__(self, path: str, writing: WriteOptions, running: RunOptions) -> None:
        super().__init__(path, writing, running)
        given = {**vars(writing), **vars(running)}
        for name in ("shard_size", "shard_rows", "split", "append", "update"):
            if given[name]:
                raise UsageError(f"{flag(name)} needs a dataset, and {path} is a plain file", "write to a folder")
        allowed = _FORMATS_BY_SUFFIX.get(fs.suffix(path).lower(), ())
        self._format = writing.format or allowed[0]
        if self._format == "megatron":
            if fs.name(path) in ("", ".", ".."):
                raise UsageError(f"{path} is a folder, and not the start of a file's name", "write to FOLDER/NAME")
            prefix = path.removesuffix(fs.suffix(path)) if fs.suffix(path) in (".bin", ".idx") else path
            self._files = [f"{prefix}.bin", f"{prefix}.idx"]
        elif self._format in allowed:
            self._files = [path]
        else:
            suffix = ".npy" if self._format == "npy" else ".bin"
            raise UsageError(f"{path} is no name for a file of --format {self._format}", f"end it in {suffix}")
        self.root = fs.parent(fs.absolute(path))
        self.state_folder = state_folder_in(self.root, f".{fs.name(self._files[0])}.state")
        # One machine writes one shard to its own disk, which then needs no copying.
        self._in_pieces = bool(running.scheduler) or fs.is_url(self.state_folder)
        self.copies = 1 + self._in_pieces

    def refuse_clashes(self, inputs: Sequence[fs.PathName]) -> None:
        refuse_overwriting(self._files, inputs)

    def look(self) -> None:
        for path in self._files:
            if fs.exists(fs.resolve(path)) and not fs.is_file(path):
                raise UsageError(f"{path} exists, and is not a file", "write elsewhere")

    def already_made(self, recipe: Recipe, cache: ChecksumCache) -> None:
        for path in self._files:
            if fs.exists(path) and not self.running.force:
                raise UsageError(f"{path} already exists", "add --force to replace it")

    def stored_fields(self, source: Source) -> tuple[FieldSpec, ...]:
        fields = source.fields
        if len(fields) > 1:
            raise UsageError(
                f"a plain file holds one field, and the input has {', '.join(spec.name for spec in fields)}",
                "pick or pack one with --field, or write to a folder",
            )
        (spec,) = fields
        is_tokens = spec.dtype.kind in "iu" and spec.kind in ("fixed", "ragged") and len(spec.shape) <= 1
        needs_tokens = self._format in ("megatron", "llmc") or spec.kind != "fixed"
        if (needs_tokens and not is_tokens) or (self._format == "megatron" and not spec.shape):
            holds = "rows of token ids" if self._format in ("megatron", "llmc") else "rows of one shape, or token ids"
            raise UsageError(f"{self.path} can hold {holds}, and {spec.name!r} is {spec}", "write to a folder")
        vocab_size = spec.tokenizer["vocab_size"] if spec.tokenizer and not source.options.dtype else None
        if self._format == "megatron":
            return (replace(spec, kind="ragged", shape=(None,), dtype=megatron.token_dtype(spec.dtype, vocab_size)),)
        if spec.categories is not None or (spec.kind == "ragged" and not spec.tokenizer):
            lost = "where its rows end" if spec.categories is None else "the names of its categories"
            warnings.warn(f"a plain file does not keep {lost} for {spec.name!r}; a dataset would", stacklevel=1)
        return (replace(spec, dtype=llmc.token_dtype(spec.dtype, vocab_size)),) if self._format == "llmc" else fields

    def layout(self, fields: tuple[FieldSpec, ...], estimate: Estimate) -> ShardLayout:
        if self._format == "llmc":
            # Refuses a count that is sure to be too large now, rather than after hours.
            llmc.header(fields[0].dtype, estimate.nbytes // fields[0].dtype.itemsize // (1 if estimate.exact else 2))
        max_bytes = default_shard_bytes(estimate) if self._in_pieces else sys.maxsize
        header = _room_for_llmc_header if self._format == "llmc" else self._header
        return ShardLayout(fields, header, max_bytes, checksums=False)

    @property
    def _header(self) -> Header:
        return {"npy": npy_header, "llmc": _llmc_header}.get(self._format, no_header)

    def publish(self, state: State, staged: Staged, record: Mapping[str, Any]) -> Conversion:
        (field,) = Manifest(staged.layout.fields, tuple(staged.shards[""])).locate(staged.work)
        targets = [fs.join(self.root, fs.name(path)) for path in self._files]
        pieces = [segment.values for segment in field.segments]
        fs.list_ahead(staged.work)
        for piece in pieces:
            if not fs.is_file(piece.path) or fs.size(piece.path) < piece.end:
                raise spoilt_work(piece.path)
        header = self._header(pieces[0].dtype, (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:]))
        moves = [((_join_in_bucket if fs.is_url(staged.work) else _join)(pieces, header), targets[0])]
        if self._format == "megatron":
            blank, index = fs.join(staged.work, "blank.idx"), fs.join(staged.work, "index.idx")
            with fs.creating(index) as file:
                megatron.write_index(file, field.spec.dtype, field.rows, lambda: _lengths(field))
            # Two files cannot be swapped at once, so the old index goes first and never describes the new tokens.
            fs.write(blank, b"", durably=False)
            moves = [*([(blank, targets[1])] if fs.is_file(targets[1]) else []), *moves, (index, targets[1])]
        size = sum(fs.size(source) for source, _ in moves)
        state.commit(moves, [])
        return Conversion("converted", self.path, [field.spec], field.rows, size, shards=1)


def _join(pieces: Sequence[Extent], header: bytes) -> str:
    """Extend the first piece with the rest. Doing it again after a crash gives the same file."""
    first = pieces[0]
    with open(first.path, "r+b") as whole:
        whole.write(header)
        whole.truncate(whole.seek(first.end))
        for piece in pieces:
            if piece is not first:
                with open(piece.path, "rb") as file:
                    file.seek(piece.offset)
                    shutil.copyfileobj(file, whole, 4 * MiB)
            fs.sync(whole)
    return first.path


def _join_in_bucket(pieces: Sequence[Extent], header: bytes) -> str:
    """Objects cannot be extended, so the pieces pass through here once more, unless one is already the whole."""
    with fs.open(pieces[0].path) as file:
        if len(pieces) == 1 and file.read(len(header)) == header:
            return pieces[0].path
    values = (chunk for piece in pieces for chunk in fs.chunks(piece.path, piece.offset))
    fs.write_chunks(whole := f"{pieces[0].path}.joined", itertools.chain([header], values))
    return whole


def _lengths(field: StoredField) -> Iterator[NDArray[np.int64]]:
    for segment in field.segments:
        for start in range(0, segment.rows, _INDEX_ROWS):
            yield np.diff(read_offsets(segment, start, min(start + _INDEX_ROWS, segment.rows)))
