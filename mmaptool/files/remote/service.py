"""What is asked of a place that keeps whole objects, and of the library that speaks to it."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from mmaptool.errors import MmaptoolError, RemoteError, UsageError
from mmaptool.files.urls import scrub


class Entry(NamedTuple):
    """A row of a listing."""

    size: int | None  # None for a folder
    modified_ns: int = 0  # by the service's clock


class RemoteObject(NamedTuple):
    size: int
    version: str | None  # changes whenever the content does; None if the service does not tell
    read: Callable[[int, int], bytes]  # from start to stop, on any thread
    modified_ns: int = 0  # given only if `version` is a time, and so may miss a change within the same second


class Service(ABC):
    hint: str  # for any failure

    @abstractmethod
    def find(self, url: str) -> RemoteObject | None:
        """None if there is no file of that name."""

    @abstractmethod
    def is_folder(self, url: str) -> bool:
        """Asked of a name that is no file's."""

    @abstractmethod
    def entries(self, folder: str, *, recursive: bool) -> Mapping[str, Entry]:
        """By their paths from the folder. One that is missing holds nothing."""

    @contextmanager
    def failures(self, doing: str, url: str) -> Iterator[None]:
        """The libraries' errors are of many classes, and can quote a signed URL, so none is kept as the cause."""
        try:
            yield
        except (MmaptoolError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError):
                raise missing(url) from None
            reason = scrub(" ".join(str(error).split())) or type(error).__name__
            raise RemoteError(f"could not {doing} {url}: {reason}", self.hint) from None


class WritableService(Service):
    @abstractmethod
    def put(self, url: str, chunks: Iterable[Any], in_flight: int) -> None:
        """Make an object of these buffers. If getting one raises, no object is left that could pass for whole."""

    @abstractmethod
    def promote(self, source: RemoteObject, source_url: str, url: str, *, keep: bool) -> None:
        """Give an object another name, in the cheapest way. Unless `keep`, it may lose the first."""

    @abstractmethod
    def remove(self, url: str) -> None:
        """A file, if it is there."""

    @abstractmethod
    def remove_tree(self, folder: str) -> None: ...


def missing(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)


def read_only(url: str) -> UsageError:
    return UsageError(f"{url} can only be read", "write to a folder, s3:// or gs://")
