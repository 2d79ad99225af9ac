"""The services of a Compose file."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

from mmaptool.errors import InputError, UsageError
from mmaptool.machine.system.facts import Rlimit, Setting, Target
from mmaptool.machine.targets.launchers import Node
from mmaptool.machine.targets.nodes import DEFAULT_SHM, Candidate, YamlNode, launches_of, parse, signs_of_training
from mmaptool.units import parse_size

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?-([^{}]*)|:?\?[^{}]*)?\}")
_DOTENV = re.compile(r"""^\s*(?:export\s+)?(\w+)\s*=[ \t]*["']?([^"'#\n]*)""", re.MULTILINE)
_MOST_EXTENDS = 8
# Compose reads the first of each that it finds.
_BASES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDES = tuple(f"{stem}.override.{end}" for stem in ("compose", "docker-compose") for end in ("yml", "yaml"))


def jobs(path: str, documents: list[YamlNode], read_text: Callable[[str], str]) -> list[Candidate]:
    dotenv = os.path.join(os.path.dirname(path), ".env")
    variables = (dict(_DOTENV.findall(read_text(dotenv))) if os.path.isfile(dotenv) else {}) | os.environ
    files = _merged_files(path, variables)
    notes = (f"{' and '.join(files)} are merged, as by `docker compose up`",) if files[1:] else ()
    chains: dict[str, list[YamlNode]] = {}
    if files[1:]:
        documents = [document for file in files for document in parse(file, read_text(file))]
    for document in documents:
        for name, service in document["services"].entries.items():
            earlier = [] if service.replaces else chains.get(name, [])
            chains[name] = [*_with_bases(service, document, read_text), *earlier]
    return [_job(name, chain, variables, notes) for name, chain in chains.items() if any(chain)]


def _merged_files(path: str, variables: dict[str, str]) -> list[str]:
    """Those that `docker compose up` reads in this file's folder, if it is one of them. The later override."""
    beside = partial(os.path.join, os.path.dirname(path))
    if listed := variables.get("COMPOSE_FILE", "").strip():
        files = list(map(beside, listed.split(variables.get("COMPOSE_PATH_SEPARATOR") or os.pathsep)))
    else:
        files = [file for names in (_BASES, _OVERRIDES) for file in [*filter(os.path.isfile, map(beside, names))][:1]]
    return files if os.path.abspath(path) in map(os.path.abspath, files) else [path]


def _with_bases(service: YamlNode, document: YamlNode, read_text: Callable[[str], str]) -> list[YamlNode]:
    """The service, then each that it `extends`."""
    chain = [service]
    while extends := chain[-1]["extends"]:
        if file := extends["file"].text:
            path = os.path.join(os.path.dirname(document.path), file)
            document = next(iter(parse(path, read_text(path))), YamlNode(path, 1))
        base = document["services"].entries.get(extends["service"].text or extends.text)
        if not base or len(chain) > _MOST_EXTENDS:
            raise InputError(f"{extends.place}: extends leads to no service", "check it with `docker compose config`")
        chain.append(base)
    return chain


def _layers(chain: list[YamlNode], keys: str) -> Iterator[YamlNode]:
    """Each value of `keys` that is merged, the one that wins first."""
    for service in chain:
        way = list(accumulate(keys.split(), YamlNode.__getitem__, initial=service))[1:]
        if all(way):
            yield way[-1]
        if any(node.replaces for node in way):
            return


def _job(name: str, chain: list[YamlNode], variables: dict[str, str], notes: tuple[str, ...]) -> Candidate:
    service, size = chain[0], partial(_size, variables)

    def get(keys: str) -> YamlNode:
        return next(_layers(chain, keys), YamlNode(service.path, service.line))

    limits = {"memory": get("deploy resources limits memory"), "mem_limit": get("mem_limit")}
    memory = tuple(limit.setting(key, size) for key, limit in limits.items() if limit)
    memory = memory or (Setting(None, f"{service.place}: add `mem_limit: SIZE` to the service"),)
    mounts = [mount for key in ("tmpfs", "volumes") for layer in _layers(chain, key) for mount in layer.items]
    shm = _shm(service, mounts, get, size)
    devices = [*get("deploy resources reservations devices").items, *get("gpus").items]
    counts = [device["count"].text or str(len(device["device_ids"].items) or 1) for device in devices]
    gpus = sum(int(count) if count.isdecimal() else 1 for count in counts) or int(get("runtime").text == "nvidia")
    files = [(get(f"ulimits nofile {key}") or get("ulimits nofile")).text for key in ("soft", "hard")]
    open_files = Rlimit(*map(int, files)) if all(map(str.isdecimal, files)) else None
    signs = signs_of_training(name, get)
    likeness = bool(gpus), *signs, shm is None or shm.size != DEFAULT_SHM
    target = Target(service.path, "docker", memory, (shm,) if shm else (), gpus, open_files, notes=notes)
    # `count: all` is counted as 1 above, which says nothing of how many processes there are.
    node = Node(gpus if gpus > 1 else 0, variables | _environment(chain))
    return Candidate((name,), likeness, replace(target, launches=tuple(launches_of(get, node)), cpus=_cores(get)))


def _cores(get: Callable[[str], YamlNode]) -> int | None:
    """Return the less of the quota, rounded up, and the cores of `cpuset`."""
    quota = (get("deploy resources limits cpus") or get("cpus")).text
    allowed = math.ceil(float(quota)) if re.fullmatch(r"\d{0,9}\.?\d{1,9}", quota) else 0
    ranges = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", get("cpuset").text)
    pinned = sum(int(last or first) - int(first) + 1 for first, last in ranges)
    return min((count for count in (allowed, pinned) if count > 0), default=None)


def _environment(chain: list[YamlNode]) -> dict[str, str]:
    """The service's own variables."""
    pairs: list[tuple[str, ...]] = []
    for layer in _layers(chain, "environment"):
        pairs += [(name, value.text) for name, value in layer.entries.items()]
        pairs += [item.text.partition("=")[::2] for item in layer.items]
    return {name: value for name, value in reversed(pairs) if value}


def _shm(
    service: YamlNode, mounts: list[YamlNode], get: Callable[[str], YamlNode], size: Callable[[str], int | None]
) -> Setting | None:
    """None is the machine's own, or a tmpfs of the same default size."""
    for mount in mounts:
        if mount["target"].text.rstrip("/") == "/dev/shm":
            return mount["tmpfs size"].setting("size", size) if mount["tmpfs size"] else None
        if re.match(r"([^:]+:)?/dev/shm/?(:[^/]|$)", mount.text):
            given = mount.setting("size", lambda text: size(text.partition("size=")[2].partition(",")[0]))
            return replace(given, edit=f"{mount.place}: change it to `size=SIZE`") if "size=" in mount.text else None
    if get("ipc").text == "host":
        return None
    if node := get("shm_size"):
        return node.setting("shm_size", lambda text: size(text) or DEFAULT_SHM)
    return Setting(DEFAULT_SHM, f"{service.place}: add `shm_size: SIZE` to the service")


def _size(variables: dict[str, str], text: str) -> int | None:
    """To Docker, gb is as binary as g, and 0 is the default."""
    for _ in range(2):  # a default may hold a variable
        text = _VARIABLE.sub(lambda use: variables.get(use[1] or use[2]) or use[3] or "$", text)
    if "$" in text:
        raise ValueError("a variable that is set in the environment or in .env")
    try:
        return parse_size(re.sub(r"(?<=[kmgtp])b$", "", text.strip().lower())) or None
    except UsageError:
        raise ValueError("a size like 8g or 512m") from None
