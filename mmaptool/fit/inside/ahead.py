"""The DataLoaders that the script has yet to make, as far as its source shows them. Calls are followed by name."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from . import script
from .future import Future, Located, Stack
from .script import FUNCTIONS, Place, last_name
from .trainers import LIGHTNING_HOOKS
from .variation import Variation

_DEFINED = re.compile(r"^[ \t]*(?:async def|def|class) +(\w+)", re.MULTILINE)
_TRAINERS = re.compile(r"^self$|train|eval|runner|solver|engine|learner", re.IGNORECASE)


def loaders_to_come(now: Stack, made: Sequence[Stack], makers: Collection[str]) -> Iterator[str]:
    """Each as a reason for doubt. `made` is where the others were made, and `makers` what gives one in a library."""
    calls = _Calls(now, made, makers)
    for place in sorted(
        {Place(path, call.lineno) for path, call in calls.reached() if calls.is_maker(path, call.func)}
    ):
        yield f"{place} makes a DataLoader that the script had not come to; make it before training starts"
    yield from dict.fromkeys(doubt for stack in made if stack for doubt in calls.variation.doubts(stack))


def lightning_calls_to_come(now: Stack, made: Sequence[Stack]) -> list[str]:
    """The methods of a Trainer, running or yet to be called, whose hooks have made no loader."""
    calls = _Calls(now, made, ())
    names = {last_name(call.func) for call in (*calls.running, *(call for _, call in calls.reached()))}
    by_hook = {hook: method for method, hook in reversed(LIGHTNING_HOOKS.items()) if method in names}
    return [method for method in reversed(by_hook.values()) if any(calls.hooks(method))]


class _Calls:
    """Those that lie ahead of a stack, and all that they lead to in the user's own files."""

    def __init__(self, now: Stack, made: Sequence[Stack], makers: Collection[str]) -> None:
        self._future, self._makers = Future(now), makers
        self.variation = Variation(self._future)
        self.running = [call for place in now for call in script.calls_at(place)]
        self._made = {place for stack in made for place in stack}
        self._made_texts = {ast.dump(call) for place in self._made for call in script.calls_at(place)}
        self._files: dict[str, set[str]] = defaultdict(set)  # by the names that they define
        self._imports: dict[str, dict[str, str]] = {}
        for path in script.their_files():
            self._index(path)

    def reached(self) -> Iterator[tuple[str, ast.Call]]:
        walk = self._future.walk
        pending = [(path, node) for path, node in self._future.nodes() if self._is_new(path, node)]
        hooks = (hook for call in self.running for hook in self.hooks(last_name(call.func)))
        pending += [(file, node) for file, hook in hooks for node in walk(hook)]
        followed: set[ast.AST] = set()
        while pending:
            path, node = pending.pop()
            if not isinstance(node, ast.Call) or (not (node.args or node.keywords) and not self._is_new(path, node)):
                continue
            yield path, node
            for file, function in () if self.is_maker(path, node.func) else self._callees(path, node.func):
                pending += [(file, inner) for inner in walk(function) if function not in followed]
                followed.add(function)

    def _is_new(self, path: str, node: ast.AST) -> bool:
        """A call that has made a loader will make the same again, as will one worded alike, of the same things."""
        if not isinstance(node, ast.Call) or any(Place(path, line) in self._made for line in script.lines_of(node)):
            return False
        return self.is_maker(path, node.func) or ast.dump(node) not in self._made_texts or self.variation.alters(node)

    def is_maker(self, path: str, callee: ast.expr) -> bool:
        name = self._imported_as(path, callee) or last_name(callee)
        return name.endswith("DataLoader") or name in self._makers or name.rpartition(".")[2] in self._makers

    def _callees(self, path: str, callee: ast.expr) -> Iterator[Located]:
        module, _, name = (self._imported_as(path, callee) or last_name(callee)).rpartition(".")
        is_method = isinstance(callee, ast.Attribute) and not module
        if module and not self._is_their_module(path, module):
            return
        if is_method and (name.startswith("__") or self._sets_mode(callee)):
            return
        yield from self.hooks(name) if is_method else ()
        own = [] if is_method or module else [found for found in self._definitions(name) if found[0] == path]
        if isinstance(callee, ast.Attribute) and isinstance(callee.value, ast.Call):  # as in Evaluator(model).run()
            classes = self._definitions(last_name(callee.value.func))
            members = ((file, each) for file, kind in classes for each in ast.iter_child_nodes(kind))
            own = [(file, each) for file, each in members if _is_definition_of(name, each)]
        for file, node in own or self._definitions(name, is_method=is_method):
            if isinstance(node, ast.ClassDef):
                yield from ((file, each) for each in node.body if getattr(each, "name", "") == "__init__")
            else:
                yield file, node

    def _sets_mode(self, callee: ast.expr) -> bool:
        """Such as model.train(), which is not their own train()."""
        owner = callee.value if isinstance(callee, ast.Attribute) else callee
        is_model = not isinstance(owner, ast.Call) and not _TRAINERS.search(last_name(owner))
        return is_model and last_name(callee) in ("train", "eval")

    def hooks(self, method: str) -> Iterator[Located]:
        if method in LIGHTNING_HOOKS:
            have_run = set(map(script.function_at, self._made))
            found = self._definitions(LIGHTNING_HOOKS[method], is_method=True)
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
        return self._imports[path].get(last_name(callee))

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
