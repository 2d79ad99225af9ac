"""How many processes a job's commands start on one node: srun, mpirun, torchrun and their like."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from mmaptool.machine.system.facts import Launch

_COMMENT = re.compile(r"(?<!\S)#.*")
_COMMAND = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\n;&|])+""")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([A-Za-z_]\w*)=["']?([^\s"';]{1,200})""")
_VARIABLE = re.compile(r"\$+[{(]?(\w+)(?::?[-=]([^{}]*))?[})]?")
_PROGRAM = r"(?:python|torchrun|accelerate|deepspeed|\.py\b)"
_CHORE = re.compile(r"\b(?:hostname|nvidia-smi|mkdir|cp|rsync|tar|rm)\b")
# With the launcher's own options, which end where its program begins.
_SPREADER = re.compile(
    rf"(?<![\w.-])(srun|mpirun|mpiexec|horovodrun)(?=\s+\S)((?:\s+-\S+(?:\s+(?!-|\S*{_PROGRAM}|\S*\.sh\b)\S+){{0,2}})*)"
)


@dataclass(frozen=True)
class Node:
    """What the rest of the file gives a node. `nodes` is how many the job spans."""

    gpus: int = 0
    variables: Mapping[str, str] = field(default_factory=dict)
    tasks: int = 1
    nodes: int = 1


def launches(script: str, place: Callable[[int], str], node: Node) -> Iterator[Launch]:
    """`place` words an offset in the script."""
    script = _COMMENT.sub(lambda comment: " " * len(comment[0]), script).replace("\\\n", "  ")
    variables = dict(node.variables)

    def expand(value: str) -> str:
        for _ in range(2):  # a variable may hold another
            value = _VARIABLE.sub(lambda use: variables.get(use[1]) or use[2] or "$", value)[:200]
        return value

    for match in _COMMAND.finditer(script):
        command = match[0].lstrip()
        for name, value in _ASSIGNMENT.findall(command):
            variables[name] = expand(value)
        if command.startswith("echo ") or (_CHORE.search(command) and not re.search(_PROGRAM, command)):
            continue
        tasks, ranks = _tasks(command, node, expand), _ranks(command, node, expand)
        if (tasks, ranks) == (1, 1):
            continue
        where = place(match.end() - len(command))
        if (count := (tasks or 1) * (ranks or 1)) > 1:
            yield Launch(count, f"{where} starts {count} on a node", is_sure=True)
        if not (tasks and ranks):
            yield Launch(None, f"{where} starts a number of processes that cannot be read")


def declared(value: str, place: str, gpus: int) -> Iterator[Launch]:
    """A setting that stands for the launcher's option."""
    if count := _whole(value) or gpus:
        yield Launch(count, f"{place} starts {count} on a node", is_sure=True)
    else:
        yield Launch(None, f"{place} starts a number of processes that cannot be read")


def _tasks(command: str, node: Node, expand: Callable[[str], str]) -> int | None:
    """Those of srun or MPI. None where they cannot be read."""
    if not (spreader := _SPREADER.search(command)):
        return 1
    is_srun, options = spreader[1] == "srun", spreader[2]
    per_node = _option(r"--n?tasks-per-node|--?npernode|-ppn" + "|-N" * (not is_srun), options)
    if mapped := re.search(r"\bppr:(\S+):node", options):
        per_node = mapped[1]
    if per_node is not None:
        return _whole(expand(per_node))
    if (total := _option(r"--ntasks|--?np|-n", options)) is None:
        return node.tasks if is_srun or node.tasks > 1 else None
    nodes: int | None = node.nodes
    if is_srun and (given := _option("--nodes|-N", options)):
        nodes = _whole(expand(given))
    elif not is_srun and re.search(r"\s(-H|--?hosts?|--?hostfile|--?machinefile|-f)\b", options):
        nodes = None
    return _share(_whole(expand(total)), nodes)


def _ranks(command: str, node: Node, expand: Callable[[str], str]) -> int | None:
    """Those that each task starts. A number that is left to the launcher or to a variable is one for each GPU."""
    if "accelerate" in command and (total := _option("--num[-_]processes", command)):
        machines = _option("--num[-_]machines", command)
        count = _share(_whole(expand(total)), _whole(expand(machines)) if machines else node.nodes)
    elif value := _option("--nproc[-_]per[-_]node" + "|--num_gpus" * ("deepspeed " in command), command):
        count = _whole(expand(value))
    elif re.search(r"torchrun|torch\.distributed\.(run|launch)", command):
        count = _whole(expand(_option("--nproc", command) or "${PET_NPROC_PER_NODE:-1}"))
    else:
        return 1
    return count or node.gpus or None


def _option(names: str, words: str) -> str | None:
    found = re.search(rf"""(?<!\S)(?:{names})(?:=|\s+|(?=[\d$]))["']?([^\s"']+)""", words)
    return found[1] if found else None


def _whole(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[1-9]\d{0,8}", text) else None


def _share(total: int | None, nodes: int | None) -> int | None:
    """Of the node with the most."""
    return -(-total // nodes) if total and nodes else 1 if total == 1 else None
