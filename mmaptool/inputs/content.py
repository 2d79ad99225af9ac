"""Getting at a file's content, whatever it was saved in: gzip, bzip2, xz or zstd, and any usual text encoding.

Valid UTF-8 is read as it is, and chardet judges whatever else has no --encoding.
"""

from __future__ import annotations

import codecs
import io
import itertools
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from importlib.util import find_spec
from typing import IO, Any

from mmaptool.errors import DamagedError, InputError
from mmaptool.files import fs
from mmaptool.units import KiB

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)|(?P<zstd>\x28\xb5\x2f\xfd)"
)
_MAGIC_BYTES = 10
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
# Each wraps a file to decompress it, and imports its library only then.
_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": lambda file: import_module("gzip").open(file),
    "fast gzip": lambda file: import_module("isal.igzip").open(file),  # three times as fast, on x86 and ARM alone
    "bzip2": lambda file: import_module("bz2").open(file),
    "xz": lambda file: import_module("lzma").open(file),
    "zstd": lambda file: import_module("pyarrow").CompressedInputStream(file, "zstd"),  # in Python only from 3.14
}
_is_measuring = ContextVar("is_measuring", default=False)
_LFS_POINTER = re.compile(rb"(?:\xef\xbb\xbf)?version https://git-lfs\.github\.com/spec/v1\r?\n")

# UTF-32 needs its byte order mark: without one, it is more likely an array of small integers.
_UNICODE = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_JUDGED_BYTES = 4 * KiB
JUDGED_LINES = 500
# chardet knows languages, and these signs belong to none: it would take the "×" of "3 × 4" for a Cyrillic letter.
_SIGNS = "€£¥¢§©®°ºª±µ²³¼½¾×÷\N{NO-BREAK SPACE}".encode("cp1252")
# Between letters, or at the end of a long word, the same bytes are letters of other code pages, as in "Wrocław".
_LONE_SIGNS = re.compile(
    rb"(?<![a-zA-Z\x80-\xff])[%b]{1,2}(?![\x80-\xff])|(?<![\x80-\xff])[\x80\xa0\xa9\xae\xb0\xb2\xd7](?![\x80-\xff])"
    rb"|(?<=[mt])\xb3(?![a-z\x80-\xff])|(?<=[nN])\xba" % _SIGNS
)
_TIE, _NOISE = 0.9, 0.001  # Guesses are so close where one word, such as "España", is all that there is to go by.
_LEAST_BALTIC = 0.02  # With less confidence, chardet has only seen the "ï" of "naïve" or the "ø" of "Tromsø".
_BINARY_SUFFIXES = (".bin", ".raw", ".dat", ".npy", ".ds", ".memmap", ".mmap")
_CONTROL_BYTES = bytes([*range(9), *range(14, 27), *range(28, 32)])


@contextmanager
def measuring() -> Iterator[None]:
    """Use Python's own gzip within this context, in which the output is sized.

    Shard boundaries follow from `Stream.consumed`. isal reads further ahead, and they must not depend on whether it
    is installed.
    """
    before = _is_measuring.set(True)
    try:
        yield
    finally:
        _is_measuring.reset(before)


def is_measuring() -> bool:
    """Return whether the output is being sized. Blocks must then be cut as they always have been."""
    return _is_measuring.get()


def compression_of(head: bytes) -> str | None:
    """Return the name of the compression of a file that starts with `head`, or None if it has none."""
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def refuse_lfs_pointer(head: bytes, where: str) -> None:
    """Raise if a file's first bytes are the small text that Git LFS leaves where the file was never fetched."""
    if _LFS_POINTER.match(head):
        raise DamagedError(
            f"{where} is a Git LFS pointer, and not the file that it stands for",
            "run `git lfs pull` in a clone of its repository",
            path=where,
        )


def _peek_at_compression(file: io.BufferedReader, path: str) -> str | None:
    """Return the compression that an open file's first bytes show, since its suffix may be missing or wrong.

    Close the file and raise if it is a Git LFS pointer in place of the data.
    """
    head = file.peek(_MAGIC_BYTES)
    try:
        refuse_lfs_pointer(head, path)
    except DamagedError:
        file.close()
        raise
    return compression_of(head)


def read_start(path: str, size: int) -> bytes:
    """Return the first `size` bytes of a file as they are stored, or all that it has.

    For a small local file, making one of Python's file objects would take longer than reading it.
    """
    if not fs.storage_of(path).is_local:
        with fs.open(path) as file:
            return file.read(size)
    descriptor = os.open(path, _READ_ONLY)
    try:
        content = os.read(descriptor, size)
        while len(content) < size and (more := os.read(descriptor, size - len(content))):
            content += more
        return content
    finally:
        os.close(descriptor)


def read_head(path: str, size: int, file_size: int) -> tuple[str | None, bytes]:
    """Return a file's compression, and the first `size` bytes of its decompressed content."""
    if fs.storage_of(path).is_local:
        head = read_start(path, min(size, file_size))
        if not compression_of(head):
            refuse_lfs_pointer(head, path)
            return None, head
    with Stream(path) as stream:
        return stream.compression, stream.read(size)


class Stream(io.BufferedIOBase):
    """A Stream gives a file's bytes, decompressed if need be.

    `read(n)` is short only at the end of the file, and damage raises DamagedError.
    """

    def __init__(self, path: str, file: io.BufferedReader | None = None, *, in_bulk: bool = False) -> None:
        """Open `path`, unless it is open already as `file`. Give `in_bulk` to read much of it, as quickly as can be."""
        self.path = path
        self._file = self._content = file or fs.open(path)
        self.compression = _peek_at_compression(self._file, path)
        if self.compression:
            self._content = _decompressor(self._file, self.compression, in_bulk)

    @property
    def consumed(self) -> int:
        """Return how many of the file's own bytes have been read."""
        return self._file.tell()

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        if not self.compression:
            return self._file.read(size)
        if size is None or size < 0:
            return self._reporting_damage(self._content.read)
        return self._reporting_damage(self._content.read, size)

    def read1(self, size: int = -1) -> bytes:
        """Return the bytes that have arrived, so that a pipe does not block and what precedes damage is not lost."""
        return self._reporting_damage(getattr(self._content, "read1", self._content.read), size)

    def _reporting_damage(self, read: Callable[..., bytes], *size: int) -> bytes:
        """Call `read`, and report a truncated or corrupt file as DamagedError, whatever its decompressor raises."""
        try:
            return read(*size)
        except Exception as error:
            is_machines_fault = isinstance(error, MemoryError) or getattr(error, "errno", None)
            if is_machines_fault or not self.compression:
                raise
            raise DamagedError(
                f"{self.path} is not a whole {self.compression} file: {error}", "fetch or compress it again"
            ) from error

    def close(self) -> None:
        if hasattr(self, "_file"):  # it is closed even if opening failed
            self._content.close()
            self._file.close()
        super().close()


def _decompressor(file: IO[bytes], compression: str, in_bulk: bool) -> Any:
    if compression == "gzip" and in_bulk and not _is_measuring.get() and find_spec("isal"):
        compression = "fast gzip"
    return _OPENERS[compression](file)


def inner_suffix(path: str) -> str:
    """Return the suffix before that of any compression, in lower case: `.csv` for a.CSV.gz."""
    suffix = fs.suffix(path).lower()
    return fs.suffix(path[: -len(suffix)]).lower() if suffix in COMPRESSION_SUFFIXES else suffix


def open_plain(path: str) -> io.BufferedReader:
    """Open a file whose format is read by seeking. Raise InputError if it is compressed."""
    file = fs.open(path)
    compression = _peek_at_compression(file, path)
    if compression:
        file.close()
        raise InputError(
            f"{path} is compressed with {compression}, and its format needs seeking", "decompress it first"
        )
    return file


def encoding_of(head: bytes, given: str | None = None) -> str:
    """Return the codec for a file that starts with `head`: the one given, else UTF-16 or UTF-32, else UTF-8.

    The start of a file does not reveal cp1252, whose first accent may come anywhere. `guess_encoding` finds that.
    """
    if given:
        return codecs.lookup(given).name.removesuffix("-sig")
    head = head[:_JUDGED_BYTES]
    has_wide_mark = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    has_many_zeros = head.count(0) > len(head) / 4
    if not (has_wide_mark or has_many_zeros):
        return "utf-8"
    import chardet

    head = head[: len(head) // 4 * 4] or head  # whole characters, in any of these encodings
    guess = chardet.detect(head, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"] or "utf-8"
    # The zeros of real UTF-16 are halves of ASCII characters.
    is_text = has_wide_mark or re.search("[ -~]", head.decode(guess, "ignore"))
    return codecs.lookup(guess).name if is_text else "utf-8"


def guess_encoding(data: bytes) -> str | None:
    """Guess the encoding of text that is not valid UTF-8 and has no --encoding, or return None if nothing fits.

    chardet makes the guess. Code pages share many letters, so cp1252, the commonest, wins if a guess that ties for best
    reads the words as it does. Damaged UTF-8 gives None.
    """
    import chardet

    sample = _words_beyond_ascii(data)
    best: str | None = "cp1252"
    if sample:
        guesses = chardet.detect_all(sample, ignore_threshold=True, encoding_era=chardet.EncodingEra.MODERN_WEB)
        likely = [each for each in guesses if each["encoding"] != "Windows-1257" or each["confidence"] > _LEAST_BALTIC]
        tied = [each["encoding"] for each in likely if each["confidence"] >= _TIE * likely[0]["confidence"] - _NOISE]
        best = next((name for name in tied if name and _reads_as_cp1252(sample, name)), (tied or [None])[0])
    if best is None or best == "utf-8":
        return None
    if not _reads_as_cp1252(sample, best):
        return codecs.lookup(best).name
    has_utf8_letters = not data.decode(errors="ignore").isascii()
    return None if has_utf8_letters else "cp1252"


def _words_beyond_ascii(data: bytes) -> bytes:
    """Return the words that tell encodings apart, each once. Among a table's numbers they would be too few to count."""
    lines = itertools.islice((line for line in data.splitlines() if not line.isascii()), JUDGED_LINES)
    words = re.split(rb"[\s,;]+", _LONE_SIGNS.sub(b" ", b" ".join(lines)))
    return b" ".join(dict.fromkeys(word for word in words if not word.isascii()))


def _reads_as_cp1252(data: bytes, encoding: str) -> bool:
    """Return whether the bytes spell the same text in `encoding` as in cp1252, so that either would do."""
    try:
        return data.decode(encoding) == data.decode("cp1252")
    except UnicodeDecodeError:
        return False


def encoding_hint(guess: str | None) -> str:
    if guess:
        return f"name its encoding with --encoding; it may be {guess}"
    return "name its encoding with --encoding, such as cp1252, cp1251, shift_jis or gbk"


def from_cp1252(data: bytes, where: str) -> bytes:
    """Return cp1252 text as UTF-8, and warn that its encoding is a guess. Bytes that cp1252 lacks stay as they are."""
    warnings.warn(f"{where} is not UTF-8, so it is read as cp1252; --encoding names another", stacklevel=1)
    return data.decode("cp1252", "surrogateescape").encode("utf-8", "surrogateescape")


def head_as_text(head: bytes) -> bytes:
    """Return a file's first bytes in a form where ASCII patterns can tell its format, or b"" if it is binary.

    UTF-16 and UTF-32 are turned into UTF-8, and a byte order mark is dropped.
    """
    encoding = encoding_of(head)
    if encoding != "utf-8":
        head = head.decode(encoding, "replace").encode()
    control_bytes = len(head) - len(head.translate(None, _CONTROL_BYTES))
    if control_bytes > len(head) / 100:
        return b""
    return head.removeprefix(codecs.BOM_UTF8)


def is_prose(head: bytes, suffix: str) -> bool:
    """Return whether a file that starts with `head` is a text document.

    This is stricter than `head_as_text`, because an array of small numbers can be printable nearly all through.
    """
    if head == codecs.BOM_UTF8:
        return True
    if suffix in _BINARY_SUFFIXES:
        return False
    text = head_as_text(head)
    return bool(text) and not re.search(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]", text)


def as_utf8(chunks: Iterable[bytes], given: str | None, where: str) -> Iterator[bytes]:
    """Yield a text file's chunks as UTF-8, so that the parsers need know only one encoding.

    Each ends on a whole character. A byte order mark is dropped, and line ends are kept. `given` is --encoding. Without
    it, the first chunk that is not ASCII decides between UTF-8 and cp1252.
    """
    chunks = iter(chunks)
    first = next(chunks, b"")
    encoding = encoding_of(first, given)
    decoder = codecs.getincrementaldecoder(encoding)()
    may_be_cp1252 = not given and encoding == "utf-8"
    offset = 0
    for chunk in itertools.chain([first], chunks, [b""]):
        unfinished = decoder.getstate()[0]  # the start of a character that the last chunk ended in
        try:
            is_ascii = encoding == "utf-8" and not unfinished and chunk.isascii()
            text = chunk if is_ascii else decoder.decode(chunk, final=not chunk).encode()
        except UnicodeError as error:
            guess = guess_encoding(unfinished + chunk) if may_be_cp1252 else None
            if guess != "cp1252" or not _reads_as_cp1252(chunk, guess):
                place = offset - len(unfinished) + getattr(error, "start", 0)
                cause = f"{where}, byte {place:,}: this is not {encoding} text"
                raise DamagedError(cause, encoding_hint(guess)) from None
            text = from_cp1252(unfinished + chunk, where)
            encoding, decoder = guess, codecs.getincrementaldecoder(guess)()
        may_be_cp1252 = may_be_cp1252 and text.isascii()
        if chunk or text:
            yield text if offset else text.removeprefix(codecs.BOM_UTF8)
        offset += len(chunk)
