"""What a benchmark case is, and the helpers that its inputs and contenders share."""

import functools
import os
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

MMAPTOOL = Path(sys.executable).with_name("mmaptool")
SECONDS_FILE = "MMAPTOOL_BENCHMARK_SECONDS"  # the variable that names where `timed` writes

Contender = Callable[[Path, Path], None]


@dataclass(frozen=True)
class Case:
    """A case is one piece of work, done by mmaptool and by its peers.

    Each contender is given the input and a path for its output, and runs in a process of its own. A peer's whole
    process is compared with `command`, and the part that it wraps in `timed` is compared with that of `call`.
    """

    title: str
    make: Callable[[Path, int], Path]  # the input of a size, from `kept`
    sizes: tuple[int, ...]  # a small one and a large one
    command: Callable[[Path, Path], list] | None = None  # mmaptool's arguments
    call: Contender | None = None  # the same work through mmaptool's Python API
    peers: Mapping[str, Contender] = field(default_factory=dict)
    check: Callable[[Path, Path], None] | None = None  # raises unless our output, and then a peer's, are the same
    scales: bool = False  # --scaling runs it at its large size and at ten times that
    around: Callable[[], AbstractContextManager] = nullcontext  # such as a server, which lasts for all the rounds
    reset: Callable[[], None] = lambda: None  # clears, before each round, an output that is not at its path


@contextmanager
def timed():
    """Report how long the block takes. A contender imports and sets up before it."""
    start = time.perf_counter()
    yield
    Path(os.environ[SECONDS_FILE]).write_text(str(time.perf_counter() - start))


def converting(options=None, **fixed):
    """Return the `command` and `call` of a case that is a conversion.

    The keywords are those of `mmaptool.convert`. `options`, if given, is a function that returns more for an input.
    """

    def keywords(source):
        return fixed | (options(source) if options else {})

    def command(source, output):
        words = ["convert", source, "-o", output]
        for name, value in keywords(source).items():
            flag = "--" + name.replace("_", "-")
            values = value if isinstance(value, list) else [value]
            words += [flag if each is True else f"{flag}={each}" for each in values]
        return words

    def call(source, output):
        import pyarrow.compute  # noqa: F401  # mmaptool imports it on first use, and a peer's imports are not timed.

        from mmaptool import convert

        given = keywords(source)
        with timed():
            convert(source, output, **given)

    return {"command": command, "call": call}


def kept(name):
    """Turn a function that fills a path into one that takes a folder and a size, and returns that path, made once."""

    def decorate(make):
        @functools.wraps(make)
        def cached(folder, size):
            path = Path(folder, name.format(size))
            if not path.exists():
                partial = path.with_name(f"partial-{path.name}")
                remove(partial)
                make(partial, size)
                partial.rename(path)
            return path

        return cached

    return decorate


def remove(path):
    """Delete a file or a folder, if there is one."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def sync(*paths):
    """Make a peer's files durable, as mmaptool does with its own."""
    for path in paths:
        for each in path.rglob("*") if path.is_dir() else [path]:
            descriptor = os.open(each, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)


def save(path, array):
    """Write an array as a durable .npy file, whatever the path's suffix."""
    import numpy as np

    with open(path, "wb") as file:
        np.save(file, array)
    sync(path)
