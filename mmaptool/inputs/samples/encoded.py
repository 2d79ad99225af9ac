"""A file or an archive's member, before it is decoded."""

from __future__ import annotations

import errno
import io
from typing import IO, NamedTuple

from mmaptool.errors import DamagedError, InputError, MmaptoolError
from mmaptool.files import fs
from mmaptool.inputs.content import Stream, compression_of, read_start, refuse_lfs_pointer
from mmaptool.units import GiB, KiB, format_size

MAX_MEMBER_BYTES = GiB  # what is packed or compressed is held whole while it is decoded
_SKIP_HINT = "replace it, or pass over such files with --skip-bad"
_SYSTEM_FAILURES = (errno.EIO, errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)


class Encoded(NamedTuple):
    """An Encoded is the content of one file, with the words that name it in an error message."""

    where: str
    content: str | bytes  # a path, or the bytes
    file_size: int | None = None  # of a file that is an input itself, and not part of one

    @property
    def memory(self) -> int:
        """Return the bytes that it holds in memory, which are none for a path, and too few to count for a tiny file."""
        return len(self.content) if isinstance(self.content, bytes) and self.file_size is None else 0

    @property
    def size(self) -> int:
        if self.file_size is not None:
            return self.file_size
        return len(self.content) if isinstance(self.content, bytes) else fs.size(self.content)

    def start(self, size: int) -> bytes:
        """Return the first bytes as they are stored, even if they are compressed."""
        return self.content[:size] if isinstance(self.content, bytes) else read_start(self.content, size)

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        with self._open() as file:
            return file.read()

    def decoding(self, noun: str) -> _Decoding:
        """Open the content for a library to decode, and turn the library's errors into DamagedError.

        `noun` says what the content should be.
        """
        return _Decoding(self, noun, self._open())

    def report(self, error: BaseException, noun: str) -> None:
        """Raise a library's error as DamagedError, unless it is a failure of the disk or of memory, or one of ours."""
        is_not_damage = isinstance(error, MmaptoolError | MemoryError) or not isinstance(error, Exception)
        if not (is_not_damage or getattr(error, "errno", None) in _SYSTEM_FAILURES):
            refuse_lfs_pointer(self.head(), self.where)
            raise self.damaged(noun, getattr(error, "error_string", None) or str(error)) from error

    def damaged(self, noun: str, reason: str, hint: str = _SKIP_HINT) -> DamagedError:
        """Return the error for content that is not a readable `noun`."""
        return DamagedError(f"{self.where}: not a readable {noun}: {reason.rstrip('.')}", hint)

    def head(self) -> bytes:
        with self._open() as file:
            return file.read(KiB)

    def _open(self) -> IO[bytes]:
        """Return the content as a seekable file. A compressed file is unpacked into memory."""
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        file = fs.open(self.content)
        if not compression_of(file.peek()):
            return file
        file.close()
        with Stream(self.content) as stream:
            content = stream.read(MAX_MEMBER_BYTES + 1)
        check_member_size(len(content), self.where)
        return io.BytesIO(content)


class _Decoding(NamedTuple):
    """The context of `Encoded.decoding`. It is entered for every sample, and a class is quicker than a generator."""

    encoded: Encoded
    noun: str
    file: IO[bytes]

    def __enter__(self) -> IO[bytes]:
        return self.file

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.file.close()
        if error:
            self.encoded.report(error, self.noun)


def check_member_size(size: int, where: str) -> None:
    """Raise InputError if a packed file is too large to be held in memory."""
    if size > MAX_MEMBER_BYTES:
        raise InputError(f"{where}: it unpacks to over the limit of {format_size(MAX_MEMBER_BYTES)}", "unpack it first")
