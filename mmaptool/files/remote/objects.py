"""Any URL's service, and a memory of its answers that lasts for one command, since each takes a round trip."""

from __future__ import annotations

import atexit
import fnmatch
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from mmaptool.files import urls
from mmaptool.files.remote.service import Entry, RemoteObject, Service, WritableService, missing, read_only
from mmaptool.units import KiB, MiB

_MOST_OBJECTS = 8192  # held ready to be read, at a KiB or two each
_HEAD_BYTES, _MOST_HEADS = 128 * KiB, 64
_CLIENT_BYTES = 32 * MiB
_WILDCARD = re.compile(r"[*?[]")
_FOLDER = Entry(None)


class _Knowledge:
    """Of one process. A forked child must not use, or close, the connections of its parent."""

    def __init__(self) -> None:
        self.services: dict[tuple[str, ...], Service] = {}
        self.listings: dict[str, Mapping[str, Entry]] = {}
        self.objects: dict[str, RemoteObject] = {}
        self.others: dict[str, Entry | None] = {}  # names that are folders, or nothing
        self.heads: dict[str, bytes] = {}
        self.commands = 0
        self.occasion = ""
        self.lock = threading.RLock()


_by_process: dict[int, _Knowledge] = {}


def _known() -> _Knowledge:
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), _Knowledge())


@contextmanager
def remembering() -> Iterator[None]:
    known = _known()
    with known.lock:
        known.commands += 1
        known.occasion = known.occasion if known.commands > 1 else os.urandom(8).hex()
        forget()
    try:
        yield
    finally:
        with known.lock:
            known.commands -= 1
            if not known.commands:
                forget()


def occasion() -> str:
    """Stands for the version of a file that has none: the same through one command, and never again."""
    return _known().occasion


def forget(folder: str = "") -> None:
    """What is known of this folder, or of everything."""
    known = _known()
    with known.lock:
        for table in (known.listings, known.objects, known.others, known.heads):
            for url in [url for url in table if url.startswith(folder)]:
                del table[url]
        _changed(folder)
        if not folder:  # huggingface_hub has a memory of its own
            known.services = {key: each for key, each in known.services.items() if not key[0].startswith(urls.HUB)}


def _changed(url: str) -> None:
    known = _known()
    with known.lock:
        for table in (known.objects, known.others, known.heads):
            table.pop(url, None)
        for folder, _ in _folders_above(url):
            known.listings.pop(folder, None)
            known.others.pop(folder, None)


def _folders_above(url: str) -> Iterator[tuple[str, str]]:
    """From the nearest, each with the name in it that leads to the URL."""
    while url.count("/") > 2:
        url, _, name = url.rpartition("/")
        yield url, name


def service(url: str) -> Service:
    root, known = "/".join(url.split("/", 3)[:3]), _known()
    # A client keeps the settings that it was made with, and a program may change them between two calls.
    names = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ACCESS_KEY_ID", "AWS_PROFILE", "STORAGE_EMULATOR_HOST")
    key = root, *(os.environ.get(name, "") for name in names)
    with known.lock:
        if key not in known.services:
            known.services[key] = _connect(root)
            # pyarrow's own exit handler can hang while a client lives. The last to be registered runs first.
            atexit.unregister(_disconnect)
            atexit.register(_disconnect)
        return known.services[key]


def client_memory() -> int:
    """What the libraries for the services in use hold, however little is read."""
    return _CLIENT_BYTES * any(not root.startswith((urls.MOUNT, *urls.WEB)) for root, *_ in list(_known().services))


def _connect(root: str) -> Service:
    if root.startswith(urls.BUCKETS):
        from mmaptool.files.remote.buckets import GcsBucket, S3Bucket

        return (S3Bucket if root.startswith("s3:") else GcsBucket)(root)
    if root.startswith(urls.WEB):
        from mmaptool.files.remote.web import Site

        return Site(root)
    from mmaptool.files.remote.hub import Hub
    from mmaptool.files.remote.mounted import MountedBucket

    return Hub() if root.startswith(urls.HUB) else MountedBucket()


def _disconnect() -> None:
    _by_process.pop(os.getpid(), None)


def find(url: str) -> RemoteObject:
    known = _known()
    if found := known.objects.get(url):
        return found
    if not (found := service(url).find(url)):
        raise missing(url)
    if known.commands:
        found = found._replace(read=partial(_read_keeping_head, url, found.read))
        _keep(known.objects, url, found, _MOST_OBJECTS)
    return found


def _read_keeping_head(url: str, read: Callable[[int, int], bytes], start: int, stop: int) -> bytes:
    """A file's start is read again and again: for its format, its encoding, its columns and a sample."""
    known = _known()
    if stop <= len(head := known.heads.get(url, b"")):
        return head[start:stop]
    data = read(start, stop)
    if not start and stop <= _HEAD_BYTES and known.commands:
        _keep(known.heads, url, data, _MOST_HEADS)
    return data


def _keep(table: dict[str, Any], url: str, value: Any, most: int) -> None:
    with _known().lock:
        table[url] = value
        if len(table) > most:
            del table[next(iter(table))]


def entry(url: str) -> Entry | None:
    for depth, (folder, name) in enumerate(_folders_above(url)):
        if (listing := _known().listings.get(folder)) is not None:
            if not depth or name not in listing:
                return listing.get(name)
            break
    if _known().listings.get(url):
        return _FOLDER
    with suppress(KeyError):
        return _known().others[url]
    with suppress(FileNotFoundError):
        return Entry(find(url).size)
    found = _FOLDER if service(url).is_folder(url) else None
    if _known().commands:
        _keep(_known().others, url, found, _MOST_OBJECTS)
    return found


def listing(folder: str) -> Mapping[str, Entry]:
    if (found := _known().listings.get(folder)) is None:
        found = service(folder).entries(folder, recursive=False)
        _remember(folder, {folder: found})
    return found


def list_ahead(folder: str) -> None:
    """One listing of a whole tree takes a request for each thousand files, and answers every question about them."""
    listings: dict[str, dict[str, Entry]] = {folder: {}}
    for path, found in service(folder).entries(folder, recursive=True).items():
        for above, name in _folders_above(f"{folder}/{path}"):
            listings.setdefault(above, {}).setdefault(name, found)
            found = _FOLDER
            if above == folder:
                break
    _remember(folder, listings)


def _remember(folder: str, listings: Mapping[str, Mapping[str, Entry]]) -> None:
    known = _known()
    with known.lock:
        if known.commands and not folder.startswith(urls.WEB):
            known.listings.update(listings)


def glob(folder: str, pattern: list[str]) -> Iterator[str]:
    """As the standard library's, with a pattern for each level."""
    if not pattern:
        yield folder
        return
    first, *rest = pattern
    if not _WILDCARD.search(first):
        yield from glob(f"{folder}/{first}", rest) if entry(f"{folder}/{first}") else ()
        return
    if first == "**":
        yield from glob(folder, rest)
    for name, found in listing(folder).items():
        if fnmatch.fnmatchcase(name, first) and (first.startswith(".") or not name.startswith(".")):
            if found.size is None:
                yield from glob(f"{folder}/{name}", pattern if first == "**" else rest)
            elif not rest:
                yield f"{folder}/{name}"


@contextmanager
def changing(url: str) -> Iterator[WritableService]:
    if not url.startswith((*urls.BUCKETS, urls.MOUNT)) or not isinstance(found := service(url), WritableService):
        raise read_only(url)
    try:
        yield found
    finally:
        _changed(url)


def put(url: str, chunks: Iterable[Any], in_flight: int = 1) -> None:
    with changing(url) as place:
        place.put(url, chunks, in_flight)
