"""Whether a loader that was measured may give other batches later, as far as the script's source shows it."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from . import script
from .future import Future, Stack
from .script import Place, last_name

# These change which samples come, or in what order, and not what a sample is.
_ORDERING = ("sampler", "generator", "shuffle", "worker_init_fn")
_SEEDS = re.compile(r"epoch|seed", re.IGNORECASE)
_FOLDS = re.compile(r"fold(?!er)|kf\.split", re.IGNORECASE)


class Variation:
    def __init__(self, future: Future) -> None:
        self._going = {loop for place in future.now for loop in script.statements(place)}
        self._changes: dict[str, Place] = {}  # the names that will get other values, and where
        for path, node in future.nodes():
            if isinstance(node, ast.Assign | ast.AugAssign) and not _is_switch(node.value):
                is_update = isinstance(node, ast.AugAssign)
                for name in _names(node.targets if isinstance(node, ast.Assign) else [node.target]):
                    place = Place(path, node.lineno)
                    if is_update or "." in name or _is_rebound(name, place):
                        self._changes.setdefault(name, place)

    def alters(self, call: ast.Call) -> bool:
        """Whether a call that has been made once may do something else the next time."""
        return _first_among([call], self._changing()) is not None

    def doubts(self, made: Stack) -> Iterator[str]:
        """About the loader that was made here."""
        if variable := self._varies_with(made):
            yield f"{made[0]} makes another DataLoader for each {variable}; only the first was measured"
        datasets = {f"{name}." for call in script.calls_at(made[0]) for name in _names(_dataset_of(call))}
        for name, place in self._changes.items():
            if (name.startswith(tuple(datasets)) or ".dataset." in name) and not _SEEDS.search(name):
                yield f"{place} changes {name}; the batches were measured only as they are at first"

    def _changing(self) -> dict[str, str]:
        return {name: name for name in self._changes}

    def _varies_with(self, made: Stack) -> str | None:
        """What changes in a loop that is still going round, if it has a part in how this loader was made."""
        varying: dict[str, str] = {}  # each name in the frame that depends on such a thing
        calls: list[ast.Call] = []
        is_repeated = False
        for place in reversed(made):
            function = script.function_at(place)
            varying = dict(_passed_on(calls, function, varying)) if function else {}
            for loop in filter(self._going.__contains__, script.statements(place)):
                if isinstance(loop, ast.While):
                    is_repeated = True
                elif isinstance(loop, ast.For) and place.line not in script.lines_of(loop.iter):
                    is_repeated = True
                    if not _FOLDS.search(f"{ast.unparse(loop.target)} {ast.unparse(loop.iter)}"):
                        varying |= dict.fromkeys(_names([loop.target]), ast.unparse(loop.target))
            if is_repeated:
                varying = self._changing() | varying
            scope = function or script.tree(place.path)
            assignments = (node for node in ast.walk(scope) if isinstance(node, ast.Assign))
            for node in sorted(assignments, key=lambda node: node.lineno):
                if node.lineno < place.line and (variable := _first_among([node.value], varying)):
                    varying |= dict.fromkeys(_names(node.targets), variable)
            calls = script.calls_at(place)
        return _first_among(_outermost(calls), varying)


def _is_rebound(name: str, place: Place) -> bool:
    scope = script.function_at(place) or script.tree(place.path)
    names = (node for node in script.within(scope) if isinstance(node, ast.Name) and node.id == name)
    return sum(isinstance(node.ctx, ast.Store) for node in names) > 1


def _is_switch(value: ast.expr) -> bool:
    return isinstance(value, ast.Constant) and isinstance(value.value, bool)


def _dataset_of(call: ast.Call) -> list[ast.expr]:
    return call.args[:1] or [each.value for each in call.keywords if each.arg == "dataset"]


def _outermost(calls: Sequence[ast.Call]) -> list[ast.Call]:
    inner = {node for call in calls for node in ast.walk(call) if node is not call}
    return [call for call in calls if call not in inner]


def _passed_on(
    calls: Sequence[ast.Call], function: ast.FunctionDef | ast.AsyncFunctionDef, varying: dict[str, str]
) -> Iterator[tuple[str, str]]:
    """What varies in the function that one of these calls has entered."""
    parameters = [each.arg for each in function.args.args if each.arg != "self"]
    yield from ((name, variable) for name, variable in varying.items() if name not in parameters)  # as a global
    for call in calls:
        if function.name in ("__init__", last_name(call.func)):
            given = [*zip(parameters, call.args, strict=False), *((each.arg, each.value) for each in call.keywords)]
            yield from ((name, found) for name, value in given if name and (found := _first_among([value], varying)))


def _names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Such as `side` and `self.side`, but not the `self` of that."""
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute):
            yield ast.unparse(node)
        elif not (isinstance(node, ast.keyword) and node.arg in _ORDERING):
            yield from _names(ast.iter_child_nodes(node))


def _first_among(nodes: Iterable[ast.AST], varying: dict[str, str]) -> str | None:
    """What one of their names depends on. `stage.size` varies with `stage`, and `args` with `args.size` but no seed."""
    for name, (known, variable) in itertools.product(_names(nodes), varying.items()):
        if f"{name}.".startswith(f"{known}.") or (known.startswith(f"{name}.") and not _SEEDS.search(known)):
            return variable
    return None
