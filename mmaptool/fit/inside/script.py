"""What the user's source and stack tell of the part of the script that is never allowed to run."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import math
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from . import memory

_TRAINS = re.compile(r"^[^#\n]*(\.backward\(|[tT]rainer\S*\.(fit|train)\()", re.MULTILINE)
LOOPS = (ast.For, ast.While)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


@functools.cache
def is_theirs(path: str) -> bool:
    """Whether the file is the user's, and not a library's."""
    if path.startswith(("<", _OURS)) or os.path.basename(path) == "sitecustomize.py":
        return False
    main = sys.modules["__main__"]
    if getattr(main, "__package__", None) and path.startswith(os.path.dirname(main.__file__ or "<") + os.sep):
        return True
    return not (re.search(r"[/\\](site|dist)-packages[/\\]", path) or path.startswith(sysconfig.get_path("stdlib")))


def stack() -> Iterator[FrameType]:
    """Without our own frames: one that holds itself would keep a batch alive until the next collection."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        frame = frame.f_back


def their_frames() -> list[FrameType]:
    """The innermost first."""
    return [frame for frame in stack() if is_theirs(frame.f_code.co_filename)]


class Place(NamedTuple):
    path: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.line}"


def place_of(frame: FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno)


def their_stack() -> list[Place]:
    return [place_of(frame) for frame in their_frames()]


def library_call() -> str:
    """The library's function or class that the script is in the middle of calling."""
    called = list(itertools.takewhile(lambda frame: not is_theirs(frame.f_code.co_filename), stack()))
    return called[-1].f_code.co_name if called else ""


def source(path: str) -> str:
    return "".join(linecache.getlines(path))


@functools.cache
def tree(path: str) -> ast.AST:
    with suppress(SyntaxError, ValueError):
        return ast.parse(source(path))
    return ast.parse("")


@contextmanager
def reading() -> Iterator[None]:
    """Syntax trees are many objects, which the script's collections must not meet."""
    with memory.collections_paused():
        try:
            yield
        finally:
            tree.cache_clear()


def guards_main() -> bool:
    """Whether a spawned worker, which imports the main script, would stop short of running it."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    return not path or "__name__" in source(path)


def their_files() -> list[str]:
    """Those that have been imported."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    paths = (vars(module).get("__file__") for module in modules)
    return [path for path in paths if isinstance(path, str) and path.endswith(".py") and is_theirs(path)]


def has_training_code() -> bool:
    return any(_TRAINS.search(source(path)) for path in their_files())


def sets_start_method() -> bool:
    return any("set_start_method(" in source(path) for path in their_files())


def lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or 0) + 1)


def statements(place: Place) -> list[ast.stmt]:
    """Those that the place is in the middle of, within its own function, the outermost first."""
    found: list[ast.stmt] = []
    for node in ast.walk(tree(place.path)):
        if isinstance(node, ast.stmt) and place.line in lines_of(node):
            found = [] if isinstance(node, FUNCTIONS) else [*found, node]
    return found


def calls_at(place: Place) -> list[ast.Call]:
    calls = (node for node in ast.walk(tree(place.path)) if isinstance(node, ast.Call))
    return [call for call in calls if place.line in lines_of(call)]


def function_at(place: Place) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    functions = (node for node in ast.walk(tree(place.path)) if isinstance(node, FUNCTIONS))
    return next(reversed([each for each in functions if place.line in lines_of(each)]), None)


def within(scope: ast.AST) -> Iterator[ast.AST]:
    """Its nodes, but for the functions that it defines."""
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, (*FUNCTIONS, ast.Lambda, ast.arguments)):
            yield child
            yield from within(child)


def last_name(node: ast.AST) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _loops(frame: FrameType) -> list[ast.For | ast.While]:
    return [node for node in statements(place_of(frame)) if isinstance(node, LOOPS)]


def training_lines(frames: list[FrameType], *, has_trainer: bool) -> tuple[FrameType, range] | None:
    """The outermost loop around this step or, failing that, the call of the trainer. Training is over outside it."""
    frames = [frame for frame in frames if not frame.f_code.co_flags & 0x20]  # generators come and go with each batch
    looping = next((frame for frame in reversed(frames) if _loops(frame)), None)
    frame = looping or next(iter(frames), None)
    if frame is None or not (looping or has_trainer) or not statements(place_of(frame)):
        return None
    node = _loops(frame)[0] if looping else statements(place_of(frame))[-1]
    last = node.body[-1] if isinstance(node, LOOPS) else node
    return frame, range(node.lineno, (last.end_lineno or 0) + 1)


def epochs(frames: list[FrameType]) -> int | None:
    """How often the loops around the innermost one go round, if they plainly say so."""
    loops = [(frame, loop) for frame in reversed(frames) for loop in _loops(frame)]
    if not loops or not _is_over_batches(frames[0]):
        return None
    counts = [_rounds(loop.iter, frame) if isinstance(loop, ast.For) else None for frame, loop in loops[:-1]]
    return None if None in counts else math.prod(filter(None, counts))


def _rounds(iterable: ast.expr, frame: FrameType) -> int | None:
    match iterable:
        case ast.Call(func=ast.Name(id="range" | "trange"), args=arguments):
            bounds = [_value(argument, frame) for argument in arguments]
            return len(range(*bounds)) if all(isinstance(bound, int) for bound in bounds) else None
        case ast.Call(func=ast.Name(id="tqdm" | "enumerate") | ast.Attribute(attr="tqdm"), args=[inner, *_]):
            return _rounds(inner, frame)
    return len(items) if type(items := _value(iterable, frame)) in (list, tuple, range) else None


def _is_over_batches(frame: FrameType) -> bool:
    """Whether it is a `for` statement that asks for the batch, and not a call of next()."""
    around = statements(place_of(frame))
    return bool(around) and isinstance(around[-1], ast.For) and not frame.f_code.co_flags & 0x20


def _value(node: ast.expr, frame: FrameType) -> Any:
    """Of a number, a name, an attribute or an item of a dict. Nothing is called."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return frame.f_locals.get(name, frame.f_globals.get(name))
        case ast.Attribute(value=owner, attr=name):
            return getattr(_value(owner, frame), "__dict__", {}).get(name)
        case ast.Subscript(value=owner, slice=ast.Constant(value=key)):
            return items.get(key) if type(items := _value(owner, frame)) is dict else None
        case ast.BinOp(left=left, op=ast.Add(), right=ast.Constant(value=int(more))):
            return number + more if isinstance(number := _value(left, frame), int) else None
    return None


def runs_apart(frames: list[FrameType], loader: object) -> bool:
    """Whether the loop over the batches plainly leaves this other loader alone until its epoch is over."""
    if not frames or not _is_over_batches(frames[0]):
        return False
    scopes = [scope for frame in frames for scope in (frame.f_globals, frame.f_locals)]
    names = {name for scope in scopes for name in _names_of(loader, scope)}
    loop = _loops(frames[0])[-1]
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)} | {
        n.attr for n in nodes if isinstance(n, ast.Attribute)
    }
    functions = [item for scope in scopes for item in _functions(scope)]
    while called := [item for item in functions if item[0] in used]:
        functions = [item for item in functions if item[0] not in used]
        used.update(name for _, function in called for name in _code_names(function.__code__))
    return bool(names) and not names & used


def _names_of(loader: object, scope: dict[str, Any]) -> Iterator[str]:
    def is_it(value: object) -> bool:
        is_loader = any(base.__name__.startswith("DataLoader") for base in type(value).__mro__)
        return value is loader or (is_loader and getattr(value, "__dict__", {}).get("base_dataloader") is loader)

    for name, value in list(scope.items()):
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        if len(items) < 100 and any(map(is_it, items)):
            yield name
        elif _is_their_object(value):
            yield from (key for key, part in vars(value).items() if is_it(part))


def _is_their_object(value: object) -> bool:
    module = sys.modules.get(type(value).__module__)
    return is_theirs(getattr(module, "__file__", None) or "<") and hasattr(value, "__dict__")


def _functions(scope: dict[str, Any]) -> Iterator[tuple[str, FunctionType]]:
    for name, value in list(scope.items()):
        for key, member in vars(type(value)).items() if _is_their_object(value) else [(name, value)]:
            while type(member) is FunctionType and "__wrapped__" in vars(member):  # as by @torch.no_grad()
                member = vars(member)["__wrapped__"]
            if type(member) is FunctionType and is_theirs(member.__code__.co_filename):
                yield key, member


def _code_names(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    yield from (name for inner in code.co_consts if isinstance(inner, CodeType) for name in _code_names(inner))
