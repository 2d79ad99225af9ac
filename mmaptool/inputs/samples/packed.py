"""Walking through the files in a tar or zip, without extracting them."""

from __future__ import annotations

import functools
import io
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from mmaptool.errors import DamagedError, InputError
from mmaptool.files import fs
from mmaptool.inputs.content import Stream
from mmaptool.inputs.finding import natural_key
from mmaptool.inputs.reader import Input
from mmaptool.inputs.samples.encoded import Encoded, check_member_size
from mmaptool.inputs.strays import is_litter, is_stray
from mmaptool.units import KiB, MiB

_BLOCK = tarfile.BLOCKSIZE
_MAX_EXTENDED_HEADER_BYTES = MiB  # it holds a name and a few attributes
_READ_BYTES = 256 * KiB
# The usual header of a regular file or of pax, with its numbers in octal and no prefix to its name.
_PLAIN_HEADER = re.compile(
    rb"(?=(?P<name>[^\0]{1,99})\0).{124}(?P<size>[0-7]{11})[\0 ].{12}(?P<checksum>[0-7]{6})\0 (?P<type>[0x]).{188}\0",
    re.DOTALL,
)
_PAX_TYPES = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_FILE_TYPES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_EMPTY_TYPES = (tarfile.DIRTYPE, tarfile.LNKTYPE, tarfile.SYMTYPE)
_IGNORED_HEADERS = (tarfile.XGLTYPE, tarfile.GNUTYPE_LONGLINK)
_METADATA = re.compile("__.*__")  # WebDataset keeps what it says of a whole shard under such a name.
_FETCH_HINT = "fetch it again, or keep the samples before the damage with --skip-bad"


class Packed(NamedTuple):
    """A Packed is one file of an archive. Its `read` may be called once, before the next file is asked for."""

    folder: tuple[str, ...]
    name: str
    stem: str  # the name up to its first dot, which is where WebDataset splits it
    suffix: str  # the rest, in lower case
    path: str
    size: int  # the bytes of the archive that it accounts for, for progress
    read: Callable[[], bytes]


class _Header(NamedTuple):
    name: str
    size: int
    type: bytes  # one of tarfile's


def walk(item: Input, *, with_folders: bool = False) -> Generator[Packed, None, None]:
    """Yield an archive's files, but for strays such as .DS_Store: a tar's as stored, and a zip's sorted by name.

    `with_folders` adds the folders that it lists, each as a Packed with no name.
    """
    for packed in _walk_zip(item.path) if item.format.name == "zip" else _walk_tar(item.path):
        is_aside = _is_aside(packed.folder) if packed.folder else _METADATA.fullmatch(packed.name)
        if not (is_aside or is_stray(packed.name)) and (packed.name or with_folders):
            yield packed


@functools.lru_cache
def _is_aside(folder: tuple[str, ...]) -> bool:
    """Return whether a folder of an archive holds no samples, as __MACOSX does."""
    return bool(_METADATA.fullmatch(folder[0])) or any(map(is_litter, folder))


def _packed(path: str, size: int, read: Callable[[], bytes]) -> Packed:
    """Return a Packed for a path in an archive, whose empty, `.` and `..` folders are dropped."""
    above, _, name = path.rpartition("/")
    folder, prefix = _folder_named(above)
    stem, _, suffix = name.partition(".")
    return Packed(folder, name, stem, suffix.lower(), prefix + name, size, read)


@functools.lru_cache
def _folder_named(path: str) -> tuple[tuple[str, ...], str]:
    """Return the names in a folder's path, and what the paths of its files start with."""
    folder = tuple(each for each in path.split("/") if each not in ("", ".", ".."))
    return folder, "".join(f"{each}/" for each in folder)


def _walk_zip(path: str) -> Generator[Packed, None, None]:
    """Yield a zip's files in natural order, so that those which share a stem are adjacent."""
    with Encoded(path, path).decoding("zip archive") as file, zipfile.ZipFile(file) as archive:
        # Some Windows programs write backslashes.
        files = [(info.filename.replace("\\", "/"), info) for info in archive.infolist()]
        found = [
            _packed(name, info.compress_size, functools.partial(_unzip, archive, info, f"{path}, {name}"))
            for name, info in files
        ]
        folder_key = functools.cache(lambda folder: [*map(natural_key, folder)])
        yield from sorted(found, key=lambda each: (folder_key(each.folder), natural_key(each.stem), each.suffix))


def _unzip(archive: zipfile.ZipFile, info: zipfile.ZipInfo, where: str) -> bytes:
    check_member_size(info.file_size, where)
    with Encoded(where, b"").decoding("zip member"), archive.open(info) as member:
        return member.read(info.file_size + 1)


def _walk_tar(path: str) -> Generator[Packed, None, None]:
    """Yield a tar's files as they are stored. A link or a special file raises if it is read."""
    # Each read of the disk lets another thread take the GIL, so they are few and large.
    file: Any = io.BufferedReader(io.FileIO(path), _READ_BYTES) if fs.storage_of(path).is_local else None
    with Stream(path, file) as stream:
        reader = _TarReader(stream)
        done = 0
        while info := reader.next_file():
            if info.type == tarfile.DIRTYPE:
                yield _packed(f"{info.name}/", 0, bytes)
                continue
            where = f"{path}, {info.name}"
            if info.type in _FILE_TYPES:
                read = functools.partial(reader.content, info.size, where)
            else:
                read = functools.partial(_refuse_special, where)
            reached = stream.consumed if stream.compression else reader.offset  # Asking the file is slow.
            yield _packed(info.name, reached - done, read)
            done = reached


def _refuse_special(where: str) -> bytes:
    raise InputError(f"{where}: it is a link or a special file", "pack it with tar --dereference --hard-dereference")


def _parse_header(block: bytes) -> _Header:
    """Parse the header of a tar's member. tarfile is slow at that, so it gets only the unusual and the damaged ones."""
    plain = _PLAIN_HEADER.match(block)
    if plain and block.isascii():
        name, size, checksum, kind = plain.groups()
        # The low half of Adler-32 is one more than the sum of so few bytes. The checksum itself counts as spaces.
        total = (zlib.adler32(block) & 0xFFFF) - 1 - sum(checksum) + 7 * ord(" ")
        if total == int(checksum, 8):
            return _Header(name.decode(), int(size, 8), kind)
    info = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    return _Header(info.name, info.size, info.type)


class _TarReader:
    """A _TarReader reads a tar's headers and contents from a stream, in order.

    It stands in for tarfile's own walk, which keeps every header in memory, and takes a damaged or missing one for the
    end.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.offset = 0
        self._next_header_offset = 0
        self._failure: DamagedError | None = None

    def next_file(self) -> _Header | None:
        """Return the next file's or folder's header, with any long name or size applied, or None at the end."""
        extended: dict[str, str] = {}
        while info := self._read_header():
            if info.type in _PAX_TYPES:
                extended |= self._parse_pax(self._read_extended_header(info))
            elif info.type == tarfile.GNUTYPE_LONGNAME:
                extended["path"] = self._read_extended_header(info).rstrip(b"\0").decode(errors="replace")
            elif info.type not in _IGNORED_HEADERS:
                return self._apply_extended(info, extended) if extended else info
        return None

    def content(self, size: int, where: str) -> bytes:
        """Read the content of the file whose header was just returned."""
        check_member_size(size, where)
        return self._read(size)

    def _apply_extended(self, info: _Header, extended: dict[str, str]) -> _Header:
        """Return a tar header with the path and size from the extended headers, which hold what is too long for it."""
        name, size, kind = extended.get("path", info.name), info.size, info.type
        if extended.get("size", "").isdecimal():
            size = int(extended["size"][:20])
            self._expect_content(size)
        if any(key.startswith("GNU.sparse.") for key in extended):
            kind = tarfile.FIFOTYPE  # so that it is refused, as any special file is
        return _Header(name, size, kind)

    def _read_header(self) -> _Header | None:
        """Skip any unread content, and return the next header, or None at the end.

        Blocks of zeros end an archive, but another may follow them, as after `cat a.tar b.tar`.
        """
        if self._failure:
            raise self._failure
        while self.offset < self._next_header_offset:
            self._read(min(self._next_header_offset - self.offset, MiB))
        ended = False
        while (block := self._stream.read(_BLOCK)) and not block.strip(b"\0"):
            self.offset += len(block)
            ended = True
        if not block and ended:
            return None
        if len(block) < _BLOCK:
            raise self._damaged("it is cut short")
        try:
            info = _parse_header(block)
        except tarfile.HeaderError as error:
            raise self._damaged(f"expected a member's header: {error}") from None
        if info.size < 0:
            raise self._damaged("a member's size is negative")
        self.offset += _BLOCK
        self._expect_content(0 if info.type in _EMPTY_TYPES else info.size)
        return info

    def _expect_content(self, size: int) -> None:
        """Note that `size` bytes of content follow, padded to a whole block, before the next header."""
        padding = -size % _BLOCK
        self._next_header_offset = self.offset + size + padding

    def _read_extended_header(self, info: _Header) -> bytes:
        if info.size > _MAX_EXTENDED_HEADER_BYTES:
            raise self._damaged(f"an extended header claims {info.size:,} bytes")
        return self._read(info.size)

    def _parse_pax(self, records: bytes) -> dict[str, str]:
        """Parse a pax header. Each record is `LENGTH KEY=VALUE` and a newline, all counted in LENGTH."""
        found, start = {}, 0
        while start < len(records) and records[start]:
            digits = records[start : start + 10].partition(b" ")[0]
            if not digits.isdigit() or int(digits) <= len(digits):
                raise self._damaged("an extended header is malformed")
            key, _, value = records[start + len(digits) + 1 : start + int(digits) - 1].partition(b"=")
            found[key.decode(errors="replace")] = value.decode(errors="replace")
            start += int(digits)
        return found

    def _read(self, size: int) -> bytes:
        """Read exactly `size` bytes. Raise DamagedError, now and at any later header, if the stream ends."""
        try:
            content = self._stream.read(size)
            self.offset += len(content)
            if len(content) < size:
                raise self._damaged("it is cut short")
        except DamagedError as error:
            self._failure = error  # nothing after it can be trusted
            raise
        return content

    def _damaged(self, reason: str) -> DamagedError:
        return DamagedError(
            f"{self._stream.path}, byte {self.offset:,}: not a whole tar archive: {reason}", _FETCH_HINT
        )
