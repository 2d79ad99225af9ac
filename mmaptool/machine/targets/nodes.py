"""YAML as nodes that know their lines. No object is ever built from the file, so no tag in it can run anything."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import yaml

from mmaptool.errors import InputError
from mmaptool.machine.system.facts import Launch, Setting, Target
from mmaptool.machine.targets.launchers import Node, launches
from mmaptool.units import MiB

DEFAULT_SHM = 64 * MiB  # of a container, under Docker, containerd and CRI-O alike
_TRAINING = re.compile(r"train|torch|tun(e|ing)|deepspeed|accelerate", re.IGNORECASE)
_HELPER = re.compile(r"(tensorboard|mlflow|wandb|sidecar|proxy|exporter)$", re.IGNORECASE)
_COMMAND_KEYS = ("entrypoint", "command", "args")
_MOST_MERGES = 32


class Candidate(NamedTuple):
    """One job of a file. The one with the greatest `likeness` is taken to be the training."""

    names: tuple[str, ...]
    likeness: tuple[bool, ...]
    target: Target


@dataclass(frozen=True)
class YamlNode:
    """One that is absent is false, has no text and no children, and keeps the line of the nearest that is there."""

    path: str
    line: int
    raw: yaml.Node | None = None

    def __bool__(self) -> bool:
        return self.raw is not None and self.raw.tag not in ("tag:yaml.org,2002:null", "!reset")

    def __getitem__(self, keys: str) -> YamlNode:
        """Keys are separated by spaces."""
        node = self
        for key in keys.split():
            node = node.entries.get(key, YamlNode(node.path, node.line))
        return node

    @property
    def replaces(self) -> bool:
        """Whether Compose drops what an earlier file has here, rather than merge with it."""
        return self.raw is not None and self.raw.tag in ("!reset", "!override")

    @property
    def place(self) -> str:
        return f"{self.path} line {self.line}"

    @property
    def text(self) -> str:
        return str(self.raw.value).strip() if self and isinstance(self.raw, yaml.ScalarNode) else ""

    @property
    def items(self) -> list[YamlNode]:
        """A lone value counts as a list of one."""
        if not isinstance(self.raw, yaml.SequenceNode):
            return [self] if self else []
        return [YamlNode(self.path, item.start_mark.line + 1, item) for item in self.raw.value]

    @cached_property
    def entries(self) -> dict[str, YamlNode]:
        """With those that `<<` merges in, which the mapping's own override."""
        found: dict[str, YamlNode] = {}
        pending = [self]
        for _ in range(_MOST_MERGES):
            mapping = pending.pop(0).raw if pending else None
            pairs = mapping.value if isinstance(mapping, yaml.MappingNode) else ()
            own = [(key.value, YamlNode(self.path, key.start_mark.line + 1, value)) for key, value in pairs]
            pending[:0] = [item for key, value in own if key == "<<" for item in value.items]
            found = {key: value for key, value in own if isinstance(key, str) and key != "<<"} | found
        return found

    def setting(self, key: str, parse: Callable[[str], int | None]) -> Setting:
        """This value of `key`. `parse` raises ValueError with what it expected."""
        edit = f"{self.place}: change it to `{key}: SIZE`"
        try:
            return Setting(parse(self.text), edit)
        except ValueError as error:
            found = repr(self.text) if isinstance(self.raw, yaml.ScalarNode) else "a template or a collection"
            return Setting(None, edit, f"{self.place}: expected {error}, found {found}")


def _command(get: Callable[[str], YamlNode]) -> str:
    """`get` gives the keys of a container or a service."""
    return " ".join(item.text for key in _COMMAND_KEYS for item in get(key).items)


def launches_of(get: Callable[[str], YamlNode], node: Node) -> Iterator[Launch]:
    place = next(filter(None, map(get, reversed(_COMMAND_KEYS))), get("command")).place
    return launches(_command(get), lambda _: place, node)


def signs_of_training(name: str, get: Callable[[str], YamlNode]) -> tuple[bool, ...]:
    """The weightiest first. The image is last, since a helper often borrows the job's."""
    command = _command(get)
    return (
        not (_HELPER.search(name) or _HELPER.search(command.partition(" ")[0])),
        bool(_TRAINING.search(f"{name} {command}")),
        name == "main" or bool(re.search(r"\bpython|\.py\b", command)),
        bool(_TRAINING.search(get("image").text)),
    )


def parse(path: str, text: str) -> list[YamlNode]:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        return [YamlNode(path, raw.start_mark.line + 1, raw) for raw in yaml.compose_all(text, yaml.SafeLoader)]
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"{path}{f' line {mark.line + 1}' if mark else ''} is not YAML: {getattr(error, 'problem', error)}"
        is_template = "{{" in text or "{%" in text
        hint = "render the template first, as with `helm template`" if is_template else "correct that line"
        raise InputError(cause, hint) from None
