"""The one way to name, list, read and publish the user's files, be they local or behind a URL.

A path is a plain `str`, which pickles small and can hold a URL, as `pathlib.Path` cannot. Failures are the usual
`OSError`s, or a `RemoteError`. Scratch files that are always local are `Path`s, and need only the syncs.
"""

from __future__ import annotations

import builtins
import errno
import glob as patterns
import io
import itertools
import mmap
import os
import stat as modes
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import IO, Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

from mmaptool.errors import UsageError
from mmaptool.files import urls
from mmaptool.files.remote import objects
from mmaptool.files.remote.file import RemoteFile, read_range
from mmaptool.files.remote.service import missing
from mmaptool.units import MiB

PathName: TypeAlias = str | os.PathLike[str]
Item = TypeVar("Item")
Result = TypeVar("Result")

CHUNK_BYTES = 10 * MiB  # a part of an upload
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REQUESTS_AT_ONCE = 16
_PARTS_IN_FLIGHT = 4

is_url = urls.is_url
# Within this, remote files are taken to stay as they were first seen, but for what this process writes, or `refresh`.
remembering = objects.remembering
client_memory = objects.client_memory


class Status(NamedTuple):
    kind: Literal["file", "folder", "other"]
    size: int
    identity: object  # alike for every link to a file; None where the filesystem has no such thing


class Stamp(NamedTuple):
    """If none of this has changed, neither has the file. Unlike mtime, ctime cannot be set back.

    A remote file has a negative number for its ctime, which is made from its ETag or the like.
    """

    path: str
    size: int
    mtime_ns: int
    ctime_ns: int


def parse(path: PathName) -> str:
    """A path that a user gave, in the spelling that messages use: `./a//b/` is `a/b`. A URL loses its secrets."""
    return urls.parse(os.fspath(path)) or str(PurePath(path))


def join(folder: PathName, *names: str) -> str:
    """Names may hold forward slashes. Empty ones are passed over."""
    if is_url(folder):
        return "/".join(filter(None, [str(folder), *names]))
    start = "" if os.fspath(folder) == "." else folder
    return os.path.join(start, *(each.replace("/", os.sep) for each in names if each)) or "."


def name(path: PathName) -> str:
    return os.path.basename(path)


def suffix(path: PathName) -> str:
    return os.path.splitext(path)[1]


def parent(path: PathName) -> str:
    if is_url(path):
        return str(path).rpartition("/")[0] if str(path).count("/") > 2 else str(path)
    return os.path.dirname(path) or "."


def parts(path: PathName) -> tuple[str, ...]:
    """`join` puts them together again. A URL's first is its scheme and host."""
    if is_url(path):
        scheme, _, host, *names = str(path).split("/")
        return f"{scheme}//{host}", *names
    return PurePath(path).parts


def absolute(path: PathName) -> str:
    """The same file, from any working folder. Links and `..` stay as they are."""
    return str(path if is_url(path) else Path(path).absolute())


def resolve(path: PathName) -> str:
    """Absolute, and with every link followed."""
    return str(path) if is_url(path) else os.path.realpath(path)


def status(path: PathName) -> Status:
    if is_url(path):
        if not (entry := objects.entry(str(path))):
            raise missing(str(path))
        return Status("folder" if entry.size is None else "file", entry.size or 0, path)
    found = os.stat(path)
    identity = (found.st_dev, found.st_ino) if found.st_ino else None
    if modes.S_ISREG(found.st_mode):
        return Status("file", found.st_size, identity)
    return Status("folder" if modes.S_ISDIR(found.st_mode) else "other", 0, identity)


def stamp(path: PathName) -> Stamp:
    if is_url(path):
        import xxhash

        remote = objects.find(str(path))
        version = xxhash.xxh3_64_intdigest((remote.version or objects.occasion()).encode())
        return Stamp(str(path), remote.size, remote.modified_ns, -(version >> 1))
    found = os.stat(path)
    return Stamp(os.path.abspath(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def size(path: PathName) -> int:
    return status(path).size if is_url(path) else os.path.getsize(path)


def exists(path: PathName) -> bool:
    """Whether the name is taken, if only by a link that leads nowhere."""
    return objects.entry(str(path)) is not None if is_url(path) else os.path.lexists(path)


def is_file(path: PathName) -> bool:
    return _remote_kind(path) == "file" if is_url(path) else os.path.isfile(path)


def is_folder(path: PathName) -> bool:
    return _remote_kind(path) == "folder" if is_url(path) else os.path.isdir(path)


def _remote_kind(path: PathName) -> str | None:
    with suppress(FileNotFoundError):
        return status(path).kind
    return None


def names(folder: PathName) -> list[str]:
    return sorted(each_name(folder))


def each_name(folder: PathName) -> Iterator[str]:
    """All that a folder holds, in no order. A path that is no folder holds nothing."""
    if is_url(folder):
        yield from objects.listing(str(folder))
    elif is_folder(folder):
        with os.scandir(folder) as entries:
            yield from (entry.name for entry in entries)


def glob(pattern: str, under: PathName = "") -> list[str]:
    return sorted(each_match(pattern, under))


def each_match(pattern: str, under: PathName = "") -> Iterator[str]:
    """In no order. `**` is any depth, no wildcard matches a leading dot, and `under` is taken literally."""
    if is_url(under):
        return iter(set(objects.glob(str(under), pattern.split("/"))))
    return patterns.iglob(join(patterns.escape(os.fspath(under)), pattern), recursive=True)


def list_ahead(folder: PathName) -> None:
    """Many files under this folder are about to be asked after."""
    if is_url(folder):
        objects.list_ahead(str(folder))


def refresh(folder: PathName = "") -> None:
    """Others may have changed this folder, or anything, since it was looked at."""
    objects.forget(os.fspath(folder))


def sizes_under(folder: PathName) -> dict[str, int]:
    """Every file's size as it is now, by its path from the folder, with forward slashes."""
    if is_url(folder):
        entries = objects.service(str(folder)).entries(str(folder), recursive=True)
        return {path: entry.size for path, entry in entries.items() if entry.size is not None}
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def ask_each(function: Callable[[Item], Result], items: Sequence[Item], place: PathName) -> Iterator[Result]:
    """As `map`, for calls that mostly wait on files in this place: if it is remote, several wait at once."""
    if not is_url(place) or len(items) < 2:
        yield from map(function, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "request") as threads:
        for first in range(0, len(items), step := 16 * _REQUESTS_AT_ONCE):
            yield from threads.map(function, items[first : first + step])


def open(path: PathName, *, buffered: bool = True) -> io.BufferedReader:
    """For reading bytes, with `seek` and `readinto`. Unbuffered, a read may come back short."""
    if is_url(path):
        file = RemoteFile(str(path), objects.find(str(path)))
        return io.BufferedReader(file) if buffered else cast(io.BufferedReader, file)
    return cast(io.BufferedReader, builtins.open(os.fspath(path), "rb", buffering=-1 if buffered else 0))


def open_arrow(path: PathName, *, mapped: bool = False) -> Any:
    """As a `pyarrow.NativeFile`, which pyarrow reads without the GIL and, if `mapped`, without copies."""
    import pyarrow as pa

    if is_url(path):  # not its own remote file, whose failures could not be told from damage
        return pa.PythonFile(open(path, buffered=False), "r")
    return (pa.memory_map if mapped else pa.OSFile)(os.fspath(path))


def read(path: PathName) -> bytes:
    with open(path, buffered=False) as file:
        return file.read()


def chunks(path: PathName, first: int = 0, *, ahead: int = 1) -> Iterator[bytes]:
    """A file's content from this byte on, in the pieces that an upload takes. So many are requested at once."""
    if not is_url(path):
        with open(path) as file:
            file.seek(first)
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    found = objects.find(str(path))
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(ahead, "request") as threads:
        for start in range(first, found.size, CHUNK_BYTES):
            pending.append(threads.submit(read_range, found, str(path), start, min(start + CHUNK_BYTES, found.size)))
            if len(pending) == ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def local(path: PathName) -> str:
    """For mapping a file."""
    if is_url(path):
        raise UsageError(f"{path} is remote, and only a local file can be mapped", "`mmaptool convert` it first")
    return os.fspath(path)


@contextmanager
def downloaded(path: PathName) -> Iterator[str]:
    """A local file of the same name and content, for code that takes only paths."""
    if not is_url(path):
        yield os.fspath(path)
        return
    from mmaptool.files.locks import scratch_folder

    with scratch_folder() as folder:
        with (folder / name(path)).open("wb") as file:
            file.writelines(chunks(path))
        yield file.name


def write(path: PathName, content: bytes, *, durably: bool = True) -> None:
    """Durably, a reader finds either the old content or the new."""
    if is_url(path):
        objects.put(str(path), [content] * bool(content))
        return
    if not durably:
        Path(path).write_bytes(content)
        return
    with replacing(os.fspath(path)) as file:
        file.write(content)


@contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """As a durable `write`, for content that is too long to hold."""
    with creating(aside := path if is_url(path) else f"{path}.new") as file:
        yield file
    if aside != path:
        publish([(Path(aside), name(path))], parent(path))


def publish(files: Iterable[tuple[Path, str]], folder: PathName) -> None:
    """Move synced scratch files into a folder, under the given names, which are durable when this returns."""
    make_folder(folder)
    for source, target in files:
        source.replace(join(folder, target))
    sync_folder(folder)


def write_chunks(url: str, content: Iterable[bytes], in_flight: int = 1) -> None:
    """An object, which appears only if `content` ends without raising. So many chunks are held at once."""
    objects.put(url, content, in_flight)


@contextmanager
def creating(path: str) -> Iterator[IO[bytes]]:
    """A scratch file, which is yet to be published, and is synced or uploaded at the end."""
    if not is_url(path):
        with builtins.open(path, "wb") as file:
            yield file
            sync(file)
        return
    from mmaptool.files.locks import scratch_folder

    with scratch_folder() as folder:
        with (folder / "file").open("wb") as file:
            yield file
        upload(folder / "file", path)


def upload(scratch: Path, url: str) -> None:
    """Its parts are mapped, so that several are on their way at once and take no private memory."""
    with scratch.open("rb") as file:
        total = os.fstat(file.fileno()).st_size
        windows = (
            mmap.mmap(file.fileno(), min(CHUNK_BYTES, total - start), offset=start, access=mmap.ACCESS_READ)
            for start in range(0, total, CHUNK_BYTES)
        )
        objects.put(url, windows, _PARTS_IN_FLIGHT)


def promote(source: str, url: str, *, keep: bool = False) -> None:
    """Give an object another name in its bucket. Unless `keep`, it may lose the first."""
    with objects.changing(url) as bucket:
        bucket.promote(objects.find(source), source, url, keep=keep)


def make_folder(path: PathName) -> None:
    """With its parents, and durably, or a power cut could take all that was synced in it. A bucket needs none."""
    if is_url(path):
        return
    folder = Path(path).absolute()
    new = list(itertools.takewhile(lambda each: not each.exists(), [folder, *folder.parents]))
    folder.mkdir(parents=True, exist_ok=True)
    for each in new:
        sync_folder(each.parent)


def remove(path: PathName) -> None:
    """A file, if it is there."""
    if is_url(path):
        with objects.changing(str(path)) as bucket:
            bucket.remove(str(path))
    else:
        Path(path).unlink(missing_ok=True)


def remove_tree(folder: PathName) -> None:
    if is_url(folder):
        with objects.changing(str(folder)) as bucket:
            bucket.remove_tree(str(folder))
        refresh(folder)
    else:
        import shutil

        shutil.rmtree(folder, ignore_errors=True)


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: PathName) -> None:
    """Make the names in a folder durable. Windows and some network filesystems cannot, and need not."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
