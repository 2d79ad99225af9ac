"""Keeps a script that is cut short from harming the user's files."""

from __future__ import annotations

import builtins
import functools
import importlib
import io
import itertools
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import child

_KEPT_COPIES = 4  # of diverted files, since a script may save a large model at every step


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _full(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


class Protection:
    """What would replace an older file is diverted to the run's own folder, and so are weights wherever they go.

    The script can still open and rename what it wrote last. `stop` is called in place of a change that cannot be
    diverted, and does not return.
    """

    def __init__(self, started: float, spared: list[str], stop: Callable[[str], None]) -> None:
        self._started, self._spared, self._stop, self.pid = started, spared, stop, os.getpid()
        self._open = builtins.open
        self._copies: dict[str, str] = {}  # by the path that the script knows each by
        self._slots = itertools.cycle(range(_KEPT_COPIES))

    def install(self, torch: Any) -> None:
        real_save = torch.save

        @functools.wraps(real_save)
        def save(obj: object, f: Any, *arguments: Any, **options: Any) -> None:
            if not (_is_path(f) and self._is_theirs(f)):
                real_save(obj, f, *arguments, **options)
                return
            with self._open(self._divert(f), "wb") as elsewhere:
                real_save(obj, elsewhere, *arguments, **options)

        @functools.wraps(self._open)
        def open_file(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
            is_diverted = "w" in mode and "+" not in mode and self._is_older(file)
            path = self._divert(file) if is_diverted else self._copy_of(file) or file
            return self._open(path, mode, *arguments, **options)

        torch.save, builtins.open, io.open = save, open_file, open_file
        os.rename, os.replace = self._renaming(os.rename), self._renaming(os.replace)
        sys.addaudithook(self._on_event)
        self._cover_compiled_writers()

    def _cover_compiled_writers(self) -> None:
        """They open files without Python's knowing. A trainer may import safetensors only as it saves."""
        with suppress(ImportError, AttributeError):
            real = importlib.import_module("safetensors").serialize_file

            def serialize_file(tensors: Any, filename: Any, *arguments: Any, **options: Any) -> None:
                real(tensors, self._divert(filename) if self._is_theirs(filename) else filename, *arguments, **options)

            for name, module in list(sys.modules.items()):
                if name.startswith("safetensors") and getattr(module, "serialize_file", None) is real:
                    vars(module)["serialize_file"] = serialize_file
        if h5py := sys.modules.get("h5py"):
            real_init = h5py.File.__init__

            @functools.wraps(real_init)
            def init(file: Any, name: Any, mode: str = "r", *arguments: Any, **options: Any) -> None:
                is_diverted = mode == "w" and self._is_older(name)
                real_init(
                    file,
                    self._divert(name) if is_diverted else self._copy_of(name) or name,
                    mode,
                    *arguments,
                    **options,
                )

            h5py.File.__init__ = init

    def explains(self, error: BaseException | None) -> str | None:
        """The diverted file that the script missed, if that is what it raised."""
        path = error.filename if isinstance(error, FileNotFoundError) else None
        return os.fsdecode(path) if path and _is_path(path) and _full(path) in map(_full, self._spared) else None

    def _renaming(self, real: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(real)
        def rename(src: Any, dst: Any, **folders: Any) -> None:
            if self._copy_of(src):
                self._note(dst, self._copies.pop(_full(src)))
            else:
                real(src, dst, **folders)

        return rename

    def _copy_of(self, path: Any) -> str | None:
        return self._copies.get(_full(path)) if self._copies and _is_path(path) else None

    def _divert(self, path: Any) -> str:
        copy = self._copy_of(path) or os.path.join(child.scratch(), f"diverted-{self.pid}-{next(self._slots)}")
        self._note(path, copy)
        return copy

    def _note(self, path: Any, copy: str) -> None:
        self._spared += [name for name in [os.fsdecode(path)] if name not in self._spared]
        self._copies = {known: each for known, each in self._copies.items() if each != copy} | {_full(path): copy}

    def _is_theirs(self, path: Any) -> bool:
        full = _full(path)
        is_cache = "__pycache__" in full or f"{os.sep}.triton{os.sep}" in full
        return os.getpid() == self.pid and not is_cache and not full.startswith(str(child.scratch()))

    def _is_older(self, path: Any) -> bool:
        with suppress(OSError, ValueError):
            if _is_path(path) and self._is_theirs(path):
                status = os.stat(path)
                is_data = stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)
                return is_data and status.st_mtime < self._started
        return False

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            changed = arguments[:1] if arguments[2] & os.O_TRUNC else ()
        elif event in ("os.remove", "os.truncate", "shutil.rmtree"):
            changed = arguments[:1]
        elif event == "os.rename":
            changed = arguments[:2]
        else:
            return
        for path in filter(_is_path, changed):
            if self._is_older(path) or (event == "os.rename" and os.fsdecode(path) in self._spared):
                self._stop(os.fsdecode(changed[-1]))
