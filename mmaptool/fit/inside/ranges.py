"""Stand-ins for `range` and `enumerate`, by which a loop over epochs or steps can be followed and cut short.

They hide the built-in ones only in the user's modules and in those that are running a training loop. Anywhere but
in the head of a `for`, `range(...)` still gives a real range.
"""

from __future__ import annotations

import builtins
import dis
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from . import frames

_COMPILERS = ("numba", "triton", "taichi", "warp")  # they compile Python, and know only the real built-ins
_PLAIN = (list, tuple, str, dict, set, range)


@functools.cache
def _iterated_calls(code: CodeType) -> frozenset[int]:
    """The offsets in this code at which the result of a call goes straight to a `for`."""
    offsets: set[int] = set()
    start = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "GET_ITER" and start is not None:
            offsets.update(range(start, instruction.offset))
        if "CALL" not in instruction.opname:
            start = None
        elif start is None or instruction.opname == "PRECALL":
            start = instruction.offset
    return frozenset(offsets)


class _LikeBuiltin(type):
    """So that `isinstance(x, range)` holds for a real range, and `range.index` is found."""

    real: type

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.real)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)


def counted_items(items: Iterable[Any], count: int) -> Iterator[tuple[int, Any]]:
    """As `enumerate`, but its count is a variable, which can be moved on when steps are skipped."""
    for item in items:
        yield count, item
        count += 1


class _FollowedRange:
    """What a progress bar iterates over in place of its range."""

    def __init__(self, numbers: range, follow: Callable[[range], Iterator[int]]) -> None:
        self._numbers, self._follow = numbers, follow

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[int]:
        return self._follow(self._numbers)


class StandIns:
    """`follow` gives the iterator for a range. While the script is not `is_followed`, the built-ins do the work."""

    def __init__(self, follow: Callable[[range], Iterator[int]], is_followed: Callable[[], bool]) -> None:
        self._follow, self._is_followed = follow, is_followed
        self._modules_seen = 0
        self._has_tqdm = False

        def is_in_a_for(caller: FrameType) -> bool:
            # A model's own loops, as over its layers, are part of one step.
            is_a_loop = caller.f_lasti in _iterated_calls(caller.f_code) and caller.f_code.co_name != "forward"
            return is_a_loop and is_followed()

        class Range(metaclass=_LikeBuiltin):
            real = builtins.range

            def __new__(cls, *bounds: int) -> Any:
                numbers = range(*bounds)
                return follow(numbers) if is_in_a_for(sys._getframe(1)) else numbers

        class Enumerate(metaclass=_LikeBuiltin):
            real = builtins.enumerate

            def __new__(cls, iterable: Iterable[Any], start: int = 0) -> Any:
                if type(iterable) is range and is_in_a_for(sys._getframe(1)):
                    return counted_items(follow(iterable), start)
                if type(iterable) in _PLAIN or not is_followed():
                    return enumerate(iterable, start)
                return counted_items(iter(iterable), start)

        self._names = {"range": Range, "enumerate": Enumerate}

    def put_in_place(self) -> None:
        """In the user's modules, and in the libraries whose code is running."""
        scopes = [frame.f_globals for frame in frames.stack() if not frames.is_python_itself(frame.f_code.co_filename)]
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            every = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
            scopes += [scope for scope in every if frames.is_users(scope.get("__file__") or "<frozen>")]
        for scope in scopes:
            if "range" not in scope and _package(scope) not in ("torch", "tqdm") and not _compiles(scope):
                scope.update({name: stand_in for name, stand_in in self._names.items() if name not in scope})
        if "tqdm.std" in sys.modules and not self._has_tqdm:
            self._has_tqdm = True
            self._follow_tqdm(sys.modules["tqdm.std"].tqdm)

    def _follow_tqdm(self, tqdm: Any) -> None:
        iterate = tqdm.__iter__

        def follow_and_iterate(bar: Any) -> Any:
            if type(bar.iterable) is range and self._is_followed():
                bar.iterable = _FollowedRange(bar.iterable, self._follow)
            return iterate(bar)

        tqdm.__iter__ = follow_and_iterate


def _package(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def _compiles(scope: dict[str, Any]) -> bool:
    return any(_home(each).partition(".")[0] in _COMPILERS for each in list(scope.values()))


def _home(value: Any) -> str:
    if type(value) is ModuleType:
        return str(vars(value).get("__name__"))
    return str(value.__module__ if type(value) is FunctionType else type(value).__module__)
