"""Text in any usual encoding, as UTF-8."""

from __future__ import annotations

import codecs
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator

from mmaptool.errors import DamagedError, UsageError
from mmaptool.units import KiB

ENCODING_HINT = "name its encoding with --encoding, such as cp1252, cp1251, shift_jis or gbk"
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_JUDGED_BYTES = 4 * KiB
# Words with a letter beyond ASCII. Among a table's numbers, they would be too few to count.
_FOREIGN_WORD = re.compile(rb"[A-Za-z\x80-\xbf]{0,32}[\xc0-\xff][A-Za-z\x80-\xff]*")
_BINARY_SUFFIXES = (".bin", ".raw", ".dat", ".npy", ".ds", ".memmap", ".mmap")
_CONTROL_BYTES = bytes([*range(9), *range(14, 27), *range(28, 32)])


def _likeliest(data: bytes, encodings: list[str]) -> str | None:
    from charset_normalizer import from_bytes

    match = from_bytes(data, cp_isolation=encodings, preemptive_behaviour=False).best()
    return codecs.lookup(match.encoding).name if match else None


def encoding_of(head: bytes, given: str | None = None) -> str:
    """The codec's own name. Only UTF-16 and UTF-32 show at the start of a file, by their mark or their zeros."""
    if given:
        try:
            "".encode(given)  # refuses codecs that are no text encodings
            return codecs.lookup(given).name.removesuffix("-sig")
        except (LookupError, ValueError):
            raise UsageError(f"{given!r} is not a known text encoding", ENCODING_HINT) from None
    head = head[: min(len(head), _JUDGED_BYTES) // 4 * 4 or None]
    if 4 * head.count(0) <= len(head) and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-8"
    return _likeliest(head, _UNICODE) or _likeliest(head[:-2], _UNICODE) or "utf-8"  # it may end in half a pair


def from_cp1252(data: bytes, where: str) -> bytes | None:
    """Bytes that are not UTF-8, recoded, if they read well as Western text.

    Damaged UTF-8 has some sound letters left. Another script comes in long runs, or in words with no ASCII letter.
    Only then is the library asked, since it takes a few words as full of accents as "créée" for noise.
    """
    if not data.decode(errors="ignore").isascii() or re.search(rb"[\x80-\xff]{4}", data):
        return None
    words = b" ".join(_FOREIGN_WORD.findall(data))[:_JUDGED_BYTES].split()
    latin = sum(min(word) < 0x80 or word.decode("latin-1") in "×÷" for word in words)
    if 2 * latin < len(words) and not _likeliest(b" ".join(words), ["cp1252"]):
        return None
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    warnings.warn(f"{where} is not UTF-8, so it is read as cp1252; --encoding names another", stacklevel=1)
    return text.encode()


def head_as_text(head: bytes) -> bytes:
    """The start of a file, as UTF-8 or in a one-byte encoding; nothing if it is binary."""
    if (encoding := encoding_of(head)) != "utf-8":
        head = head.decode(encoding, "replace").encode()
    controls = len(head) - len(head.translate(None, _CONTROL_BYTES))
    return b"" if 100 * controls > len(head) else head.removeprefix(codecs.BOM_UTF8)


def is_prose(head: bytes, suffix: str) -> bool:
    """Stricter than a table need be. Small numbers, such as a character-level corpus, can be printable all through."""
    text = head_as_text(head) if suffix not in _BINARY_SUFFIXES else b""
    return bool(text or head == codecs.BOM_UTF8) and not re.search(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]", text)


def as_utf8(chunks: Iterable[bytes], given: str | None, where: str) -> Iterator[bytes]:
    """The same text without a byte order mark, a chunk for each, ending on whole characters. Line ends are kept.

    With no encoding given, the first chunk that is not ASCII decides between UTF-8 and cp1252.
    """
    decoder, encoding, offset, is_open = None, "", 0, not given
    for chunk in itertools.chain(chunks, [b""]):
        if not decoder:
            encoding = encoding_of(chunk, given)
            decoder = codecs.getincrementaldecoder(encoding)()
        held = decoder.getstate()[0]
        try:
            is_plain = encoding == "utf-8" and not held and chunk.isascii()
            text = chunk if is_plain else decoder.decode(chunk, final=not chunk).encode()
        except UnicodeError as error:
            if not (is_open and encoding == "utf-8" and (recoded := from_cp1252(held + chunk, where))):
                place = offset - len(held) + getattr(error, "start", 0)
                raise DamagedError(f"{where}, byte {place:,}: this is not {encoding} text", ENCODING_HINT) from None
            text, encoding, decoder = recoded, "cp1252", codecs.getincrementaldecoder("cp1252")()
        is_open = is_open and text.isascii()
        if chunk or text:
            yield text if offset else text.removeprefix(codecs.BOM_UTF8)
        offset += len(chunk)
