"""The DataLoaders that the script has yet to make, as far as its source shows them. Calls are followed by name."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

from . import script
from .script import FUNCTIONS, LOOPS, Place

Stack: TypeAlias = Sequence[Place]  # the innermost first
Located: TypeAlias = tuple[str, ast.AST]  # with its file

_DEFINED = re.compile(r"^[ \t]*(?:async def|def|class) +(\w+)", re.MULTILINE)
# Each method of Lightning's Trainer that asks the script for a loader, other than the one to train on.
_LIGHTNING_HOOKS = {"fit": "val", "validate": "val", "test": "test", "predict": "predict"}


def loaders_to_come(now: Stack, made: Sequence[Stack], makers: Collection[str]) -> Iterator[str]:
    """Each as a reason for doubt. `made` is where the others were made, and `makers` what gives one in a library."""
    for path, line in sorted(set(_Calls(now, made, makers).making_loaders())):
        yield f"{Place(path, line)} makes a DataLoader that the script had not come to; make it before the loop"
    for stack in made:
        if variable := _varies_with(stack, now):
            yield f"{stack[0]} makes another DataLoader for each {variable}; only the first was measured"


class _Calls:
    """Those that lie ahead of a stack, and all that they lead to in the user's own files."""

    def __init__(self, now: Stack, made: Sequence[Stack], makers: Collection[str]) -> None:
        self._now, self._makers = now, makers
        self._made = {place for stack in made for place in stack}
        self._made_texts = {ast.dump(call) for place in self._made for call in _calls_at(place)}
        self._running = {function.name for function in map(_function_at, now) if function}
        self._files: dict[str, set[str]] = defaultdict(set)  # by the names that they define
        self._imports: dict[str, dict[str, str]] = {}
        for path in script.their_files():
            self._index(path)

    def making_loaders(self) -> Iterator[Place]:
        pending = [(at.path, node) for at in self._now for node in _ahead(at) if self._is_new(at.path, node)]
        hooks = (hook for at in self._now for call in _calls_at(at) for hook in self._hooks(_last_name(call.func)))
        pending += [(file, node) for file, hook in hooks for node in ast.walk(hook)]
        followed: set[ast.AST] = set()
        while pending:
            path, node = pending.pop()
            if not isinstance(node, ast.Call) or (not (node.args or node.keywords) and not self._is_new(path, node)):
                continue
            if self._is_maker(path, node.func):
                yield Place(path, node.lineno)
                continue
            for file, function in self._callees(path, node.func):
                pending += [(file, inner) for inner in ast.walk(function) if function not in followed]
                followed.add(function)

    def _is_new(self, path: str, node: ast.AST) -> bool:
        """A call that has made a loader will make the same again, as will one of a function that is worded alike."""
        if not isinstance(node, ast.Call) or any(Place(path, line) in self._made for line in script.lines_of(node)):
            return False
        return self._is_maker(path, node.func) or ast.dump(node) not in self._made_texts

    def _is_maker(self, path: str, callee: ast.expr) -> bool:
        name = self._imported_as(path, callee) or _last_name(callee)
        return name.endswith("DataLoader") or name in self._makers or name.rpartition(".")[2] in self._makers

    def _callees(self, path: str, callee: ast.expr) -> Iterator[Located]:
        module, _, name = (self._imported_as(path, callee) or _last_name(callee)).rpartition(".")
        is_method = isinstance(callee, ast.Attribute) and not module
        if module and not self._is_their_module(path, module):
            return
        if is_method and (name.startswith("__") or (name in self._running and _root(callee) != "self")):
            return  # such as model.train(), beside a train() of their own
        yield from self._hooks(name) if is_method else ()
        own = [] if is_method or module else [found for found in self._definitions(name) if found[0] == path]
        for file, node in own or self._definitions(name, is_method=is_method):
            if isinstance(node, ast.ClassDef):
                yield from ((file, each) for each in node.body if getattr(each, "name", "") == "__init__")
            else:
                yield file, node

    def _hooks(self, method: str) -> Iterator[Located]:
        if method in _LIGHTNING_HOOKS:
            have_run = set(map(_function_at, self._made))
            found = self._definitions(f"{_LIGHTNING_HOOKS[method]}_dataloader", is_method=True)
            yield from ((file, hook) for file, hook in found if hook not in have_run)

    def _definitions(self, name: str, *, is_method: bool = False) -> Iterator[Located]:
        for path in list(self._files[name]):
            for owner in ast.walk(script.tree(path)):
                if isinstance(owner, ast.ClassDef) == is_method:
                    children = ast.iter_child_nodes(owner)
                    yield from ((path, each) for each in children if _is_definition_of(name, each))

    def _imported_as(self, path: str, callee: ast.expr) -> str | None:
        """Its full name, such as torch.utils.data.DataLoader."""
        if path not in self._imports:
            self._imports[path] = dict(_imports(path))
        if isinstance(callee, ast.Attribute):
            owner = self._imported_as(path, callee.value)
            return owner and f"{owner}.{callee.attr}"
        return self._imports[path].get(_last_name(callee))

    def _is_their_module(self, path: str, module: str) -> bool:
        """It may be one that is yet to be imported."""
        for folder in (os.path.dirname(path), sys.path[0]):
            if os.path.isfile(file := os.path.join(folder, *module.split(".")) + ".py"):
                self._index(file)
                return True
        package = sys.modules.get(module.partition(".")[0])
        return module.startswith(".") or script.is_theirs(getattr(package, "__file__", None) or "<")

    def _index(self, path: str) -> None:
        for name in _DEFINED.findall(script.source(path)):
            self._files[name].add(path)


def _is_definition_of(name: str, node: ast.AST) -> bool:
    return isinstance(node, (*FUNCTIONS, ast.ClassDef)) and node.name == name


def _imports(path: str) -> Iterator[tuple[str, str]]:
    """Each name that the file imports, and what it stands for."""
    for node in ast.walk(script.tree(path)):
        if isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from ((each.asname or each.name, f"{module}.{each.name}") for each in node.names)
        elif isinstance(node, ast.Import):
            for each in node.names:
                package = each.name.partition(".")[0]
                yield (each.asname, each.name) if each.asname else (package, package)


def _last_name(node: ast.expr) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _root(callee: ast.expr) -> str:
    return _last_name(callee.value) if isinstance(callee, ast.Attribute) else ""


def _calls_at(place: Place) -> list[ast.Call]:
    calls = (node for node in ast.walk(script.tree(place.path)) if isinstance(node, ast.Call))
    return [call for call in calls if place.line in script.lines_of(call)]


def _function_at(place: Place) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    functions = (node for node in ast.walk(script.tree(place.path)) if isinstance(node, FUNCTIONS))
    return next(reversed([each for each in functions if place.line in script.lines_of(each)]), None)


def _ahead(place: Place) -> Iterator[ast.AST]:
    """What a frame has yet to run: whatever follows each of the statements that it is in, and its loops' bodies."""
    around = script.statements(place)
    for owner in (_function_at(place) or script.tree(place.path), *around):
        for block in (getattr(owner, part, []) for part in ("body", "orelse", "finalbody")):
            inside = [at for at, statement in enumerate(block) if statement in around]
            rest = block if isinstance(owner, LOOPS) else block[inside[0] + 1 :] if inside else []
            for statement in rest:
                if not isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
                    yield from ast.walk(statement)


def _varies_with(made: Stack, now: Stack) -> str | None:
    """The variable of a loop that is still going round, if it has a part in how this loader was made."""
    going = {loop for place in now for loop in script.statements(place)}
    varying: dict[str, str] = {}  # each name in the frame that depends on such a variable
    calls: list[ast.Call] = []
    for place in reversed(made):
        function = _function_at(place)
        varying = dict(_passed_on(calls, function, varying)) if function else {}
        for loop in script.statements(place):
            if isinstance(loop, ast.For) and loop in going and place.line not in script.lines_of(loop.iter):
                varying |= dict.fromkeys(_names([loop.target]), ast.unparse(loop.target))
        assignments = (node for node in ast.walk(function or script.tree(place.path)) if isinstance(node, ast.Assign))
        for node in sorted(assignments, key=lambda node: node.lineno):
            if node.lineno < place.line and (variable := _first_among([node.value], varying)):
                varying |= dict.fromkeys(_names(node.targets), variable)
        calls = _calls_at(place)
    return _first_among(calls, varying)


def _passed_on(
    calls: Sequence[ast.Call], function: ast.FunctionDef | ast.AsyncFunctionDef, varying: dict[str, str]
) -> Iterator[tuple[str, str]]:
    """What varies in the function that one of these calls has entered."""
    parameters = [each.arg for each in function.args.args if each.arg != "self"]
    yield from ((name, variable) for name, variable in varying.items() if name not in parameters)  # as a global
    for call in calls:
        if function.name in ("__init__", _last_name(call.func)):
            given = [*zip(parameters, call.args, strict=False), *((each.arg, each.value) for each in call.keywords)]
            yield from ((name, found) for name, value in given if name and (found := _first_among([value], varying)))


def _names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Such as `side` and `self.side`, but not the `self` of that."""
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute):
            yield ast.unparse(node)
        else:
            yield from _names(ast.iter_child_nodes(node))


def _first_among(nodes: Iterable[ast.AST], varying: dict[str, str]) -> str | None:
    """What one of their names depends on. `stage.size` varies with `stage`, and `args` with `args.size`."""
    pairs = ((f"{name}.", f"{known}.", variable) for name in _names(nodes) for known, variable in varying.items())
    return next((variable for name, known, variable in pairs if name.startswith(known) or known.startswith(name)), None)
