"""The #SBATCH lines of a Slurm script."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from mmaptool.errors import InputError
from mmaptool.machine.system.facts import Allocation, Launch, Setting, Target
from mmaptool.machine.targets.launchers import Node, launches
from mmaptool.units import parse_size

_OPTION = re.compile(r"""(?<!\S)(?:(--[\w-]+)(?:=|\s+(?!-)|\b)|(-[a-zA-Z])\s*)("[^"]*"|'[^']*'|\S*)""")
_SHORT = {
    "-c": "--cpus-per-task",
    "-n": "--ntasks",
    "-N": "--nodes",
    "-G": "--gpus",
    "--tasks-per-node": "--ntasks-per-node",
}
_MEMORY: tuple[Literal["--mem", "--mem-per-cpu", "--mem-per-gpu"], ...] = ("--mem", "--mem-per-cpu", "--mem-per-gpu")


class _Directive(NamedTuple):
    value: str
    place: str


def read(path: str, text: str) -> Target:
    options, notes = _directives(path, text)
    if not options:
        hint = "put them at the start of their lines, above the first command; or give --memory"
        raise InputError(f"{path} has no #SBATCH line that sbatch would read", hint)
    cpus, node = _counts_on_a_node(options)
    asked = [name for name in _MEMORY if name in options]
    if len(asked) > 1:
        raise InputError(f"{path} has both {asked[0]} and {asked[1]}, which sbatch refuses", "keep one of them")
    memory, slurm = Setting(None, f"{path} line 2: add `#SBATCH --mem=SIZE`"), None
    for name in asked:
        (value, place), count = options[name], {"--mem-per-cpu": cpus, "--mem-per-gpu": node.gpus}.get(name) or 1
        edit = f"{place}: change it to `#SBATCH {name}=SIZE`"
        size = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)(?:([kmgt])i?b?)?", value.lower())
        total = parse_size(size[1] + (size[2] or "m")) * count if size else 0
        problem = None if size else f"{place}: expected a size like 16G, found {value!r}; sbatch expands no variables"
        memory, slurm = Setting(total or None, edit, problem), Allocation(total, name, count)
    started = (
        *launches(text, lambda offset: f"{path} line {text.count(chr(10), 0, offset) + 1}", node),
        Launch(node.tasks, f"it asks for {node.tasks} tasks on a node"),
    )
    has_cores = "--exclusive" not in options and ("--cpus-per-task" in options or "--cpus-per-gpu" in options)
    cores = cpus if has_cores else None
    return Target(path, "slurm", (memory,), (), node.gpus, None, slurm, tuple(notes), started, cores)


def _directives(path: str, text: str) -> tuple[dict[str, _Directive], list[str]]:
    """sbatch stops reading at the first command, and takes the last of a repeated option."""
    options, notes, has_begun = {}, [], False
    for number, line in enumerate(text.split("\n"), 1):
        if re.match(r"\s*#SBATCH\s", line) and (has_begun or not line.startswith("#")):
            if "--mem" in line:
                notes.append(f"sbatch ignores line {number} of {path}: it is indented, or comes after a command")
        elif line.startswith("#SBATCH"):
            for long, short, value in _OPTION.findall(re.sub(r"\s#.*", "", line)):
                options[_SHORT.get(long or short, long)] = _Directive(value.strip("\"'"), f"{path} line {number}")
        has_begun = has_begun or line.strip()[:1] not in ("", "#")
    return options, notes


def _counts_on_a_node(options: dict[str, _Directive]) -> tuple[int, Node]:
    """Its CPUs, and the rest. Where they do not divide among the nodes, the fewest CPUs and GPUs and the most tasks."""

    def count(name: str, pattern: str = r"^(?:[\w.-]+:)?(\d{1,9})\b") -> int:
        found = re.search(pattern, options[name].value) if name in options else None
        return int(found[1] or 1) if found else 0

    nodes = count("--nodes") or 1
    gpus = count("--gpus-per-node") or count("--gres", r"\bgpu(?::[^,]*?)??(?::(\d{1,9}))?(?:,|$)")
    gpus = gpus or count("--gpus") // nodes
    per_node, total = count("--ntasks-per-node"), count("--ntasks")
    tasks, most = (
        min(filter(None, (per_node, share)), default=count("--ntasks-per-gpu") * gpus or 1)
        for share in (total // nodes, -(-total // nodes))
    )
    gpus = gpus or count("--gpus-per-task") * tasks
    nodes = max(nodes, -(-total // most))
    counts = {"NTASKS": total or most * nodes, "NTASKS_PER_NODE": most, "NNODES": nodes, "JOB_NUM_NODES": nodes}
    node = Node(gpus, {f"SLURM_{name}": str(value) for name, value in counts.items()}, most, nodes)
    return count("--cpus-per-gpu") * gpus or tasks * (count("--cpus-per-task") or 1), node
