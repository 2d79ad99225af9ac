"""The services of a Compose file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mmaptool.errors import InputError, UsageError
from mmaptool.limits.targets.nodes import DEFAULT_SHM, Candidate, YamlNode, parse, signs_of_training
from mmaptool.system.facts import Rlimit, Setting, Target
from mmaptool.units import parse_size

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?-([^{}]*)|:?\?[^{}]*)?\}")
_DOTENV = re.compile(r"""^\s*(?:export\s+)?(\w+)\s*=[ \t]*["']?([^"'#\n]*)""", re.MULTILINE)
_MOST_EXTENDS = 8


def jobs(documents: list[YamlNode], read_text: Callable[[str], str]) -> list[Candidate]:
    found = []
    for document in documents:
        dotenv = os.path.join(os.path.dirname(document.path), ".env")
        variables = dict(_DOTENV.findall(read_text(dotenv))) if os.path.isfile(dotenv) else {}
        size = partial(_size, variables | os.environ)
        for name, service in document["services"].entries.items():
            found.append(_job(name, _with_bases(service, document, read_text), size))
    return found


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


def _job(name: str, chain: list[YamlNode], size: Callable[[str], int | None]) -> Candidate:
    service = chain[0]

    def get(keys: str) -> YamlNode:
        return next(filter(None, (each[keys] for each in chain)), service[keys])

    memory = Setting(None, f"{service.place}: add `mem_limit: SIZE` to the service")
    if limit := get("deploy resources limits memory"):
        memory = limit.setting("memory", size)
    elif limit := get("mem_limit"):
        memory = limit.setting("mem_limit", size)
    shm = _shm(service, get, size)
    devices = [*get("deploy resources reservations devices").items, *get("gpus").items]
    counts = [device["count"].text or str(len(device["device_ids"].items) or 1) for device in devices]
    gpus = sum(int(count) if count.isdecimal() else 1 for count in counts) or int(get("runtime").text == "nvidia")
    files = [(get(f"ulimits nofile {key}") or get("ulimits nofile")).text for key in ("soft", "hard")]
    open_files = Rlimit(*map(int, files)) if all(map(str.isdecimal, files)) else None
    signs = signs_of_training(name, get)
    likeness = bool(gpus), *signs, shm is None or shm.size != DEFAULT_SHM
    target = Target(service.path, "docker", (memory,), (shm,) if shm else (), gpus, open_files)
    return Candidate((name,), likeness, target)


def _shm(service: YamlNode, get: Callable[[str], YamlNode], size: Callable[[str], int | None]) -> Setting | None:
    """None is the machine's own, or a tmpfs of the same default size."""
    for mount in (*get("tmpfs").items, *get("volumes").items):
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
