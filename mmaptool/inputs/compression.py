"""Files that may be compressed with gzip, bzip2, xz or zstd."""

from __future__ import annotations

import importlib.util
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO, Any

from mmaptool.errors import DamagedError, InputError
from mmaptool.files import fs
from mmaptool.inputs.foreign import refuse_lfs_pointer

SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)|(?P<zstd>\x28\xb5\x2f\xfd)"
)
_MAGIC_BYTES = 10
_is_measuring = ContextVar("is_measuring", default=False)


@contextmanager
def measuring() -> Iterator[None]:
    """For sizing the output. Shard boundaries follow from `consumed`, so it must not depend on what is installed."""
    before = _is_measuring.set(True)
    try:
        yield
    finally:
        _is_measuring.reset(before)


def compression_of(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def _compression_in(file: io.BufferedReader, path: str) -> str | None:
    head = file.peek(_MAGIC_BYTES)
    try:
        refuse_lfs_pointer(head, path)
    except DamagedError:
        file.close()
        raise
    return compression_of(head)


class Stream(io.BufferedIOBase):
    """A file's bytes, decompressed if need be. `read(n)` is short only at the end, and damage is a DamagedError."""

    def __init__(self, path: str, file: io.BufferedReader | None = None, *, in_bulk: bool = False) -> None:
        """`file` is the one to read, if it is open already, such as a pipe. Reading `in_bulk` is quicker for gzip."""
        self.path = path
        self._file = self._content = file or fs.open(path)
        self.compression = _compression_in(self._file, path)
        if self.compression:
            self._content = _decompressor(self._file, self.compression, in_bulk)

    @property
    def consumed(self) -> int:
        """How many of the file's own bytes have been read."""
        return self._file.tell()

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        return self._checked(self._content.read, *([] if size is None or size < 0 else [size]))

    def read1(self, size: int = -1) -> bytes:
        """What has arrived, so that a pipe does not block, and what precedes damage is not lost."""
        return self._checked(getattr(self._content, "read1", self._content.read), size)

    def _checked(self, read: Callable[..., bytes], *size: int) -> bytes:
        try:
            return read(*size)
        except Exception as error:
            # Each decompressor has exceptions of its own; a failing disk or a lack of memory is not damage.
            if not self.compression or isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise DamagedError(
                f"{self.path} is not a whole {self.compression} file: {error}", "fetch or compress it again"
            ) from error

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._content.close()
            self._file.close()
        super().close()


def _decompressor(file: IO[bytes], compression: str, in_bulk: bool) -> Any:
    if compression == "gzip" and in_bulk and not _is_measuring.get() and importlib.util.find_spec("isal"):
        return importlib.import_module("isal.igzip").open(file)  # three times as fast, but for x86 and ARM alone
    if compression == "zstd":  # which Python has only from 3.14
        return importlib.import_module("pyarrow").CompressedInputStream(file, compression)
    return importlib.import_module({"gzip": "gzip", "bzip2": "bz2", "xz": "lzma"}[compression]).open(file)


def inner_suffix(path: str) -> str:
    """`.csv` for a.CSV.gz."""
    suffix = fs.suffix(path).lower()
    return fs.suffix(path[: -len(suffix)]).lower() if suffix in SUFFIXES else suffix


def open_plain(path: str) -> io.BufferedReader:
    """For a format that is read by seeking."""
    file = fs.open(path)
    if compression := _compression_in(file, path):
        file.close()
        raise InputError(
            f"{path} is compressed with {compression}, and its format needs seeking", "decompress it first"
        )
    return file
