"""The code that a stopped script has yet to run, less the branches that its options turn off."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from . import script
from .script import FUNCTIONS, LOOPS, Place, last_name

Stack: TypeAlias = Sequence[Place]  # the innermost first
Located: TypeAlias = tuple[str, ast.AST]  # with its file

_UNKNOWN = object()
_PLAIN = (bool, int, str, type(None))


class Future:
    """Of a script that stands at `now`. Values are read from the frames that are running, and nothing is called."""

    def __init__(self, now: Stack) -> None:
        self.now = now
        self._scopes = [scope for frame in script.their_frames() for scope in (frame.f_locals, frame.f_globals)]
        self._bindings: dict[str, list[ast.AST]] = defaultdict(list)  # by the name, or the attribute's
        for node in (node for path in script.their_files() for node in ast.walk(script.tree(path))):
            if isinstance(node, ast.arg) or isinstance(getattr(node, "ctx", None), ast.Store):
                self._bindings[node.arg if isinstance(node, ast.arg) else last_name(node)].append(node)
        self._to_run = {node for place in now for statement in _rest(place) for node in ast.walk(statement)}
        scopes = (script.function_at(place) or script.tree(place.path) for place in now)
        self._behind = {node for scope in scopes for node in script.within(scope)} - self._to_run

    def nodes(self) -> Iterator[Located]:
        """Those of the running frames themselves."""
        return ((at.path, node) for at in self.now for statement in _rest(at) for node in self.walk(statement))

    def walk(self, node: ast.AST) -> Iterator[ast.AST]:
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.If) and (test := self._value(node.test)) is not _UNKNOWN:
            children = [*(node.body if test else node.orelse)]
        for child in children:
            yield from self.walk(child)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return value if (value := self._value(operand)) is _UNKNOWN else not value
            case ast.BoolOp(op=op, values=operands):
                decisive, values = isinstance(op, ast.Or), [self._value(each) for each in operands]
                is_decided = any(value is not _UNKNOWN and bool(value) == decisive for value in values)
                return decisive if is_decided else _UNKNOWN
            case ast.Compare(
                left=left,
                ops=[ast.Eq() | ast.Is() | ast.NotEq() | ast.IsNot() as op],
                comparators=[ast.Constant(value=constant)],
            ) if isinstance(left, ast.Name | ast.Attribute) and (value := self._value(left)) is not _UNKNOWN:
                return (value == constant) == isinstance(op, ast.Eq | ast.Is)
            case ast.Name() | ast.Attribute():
                is_final = self._behind.issuperset(self._bindings[last_name(node)])
                return value if is_final and type(value := self._held(node)) in _PLAIN else _UNKNOWN
        return _UNKNOWN

    def _held(self, node: ast.expr) -> Any:
        """Of a name, or an attribute of one. Which frame is meant is not known, so all that have it must agree."""
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = self._held(node.value)
            is_options = type(owner).__name__.endswith(("Namespace", "Arguments", "Args", "Config"))
            return getattr(owner, "__dict__", {}).get(node.attr, _UNKNOWN) if is_options else _UNKNOWN
        if not isinstance(node, ast.Name) or not self._to_run.isdisjoint(self._bindings[node.id]):
            return _UNKNOWN
        values = {id(scope[node.id]): scope[node.id] for scope in self._scopes if node.id in scope}
        return values.popitem()[1] if len(values) == 1 else _UNKNOWN


def _rest(place: Place) -> Iterator[ast.AST]:
    """What a frame has yet to run: whatever follows each of the statements that it is in, and its loops again."""
    around = script.statements(place)
    for owner in (script.function_at(place) or script.tree(place.path), *around):
        if isinstance(owner, ast.For):
            yield owner.target
        for block in (getattr(owner, part, []) for part in ("body", "orelse", "finalbody")):
            inside = [at for at, statement in enumerate(block) if statement in around]
            rest = block if isinstance(owner, LOOPS) else block[inside[0] + 1 :] if inside else []
            yield from (statement for statement in rest if not isinstance(statement, (*FUNCTIONS, ast.ClassDef)))
