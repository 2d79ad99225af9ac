"""A Pod, or any object that holds templates of pods: a Job, a Deployment, a PyTorchJob."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal

from mmaptool.machine.system.facts import Launch, Setting, Target
from mmaptool.machine.targets.launchers import Node, declared
from mmaptool.machine.targets.nodes import DEFAULT_SHM, Candidate, YamlNode, launches_of, signs_of_training
from mmaptool.units import MiB

_QUANTITY = re.compile(r"\+?(\d{1,30}(?:\.\d*)?(?:[eE]\+?\d{1,2})?|\.\d+)([KMGTPE]i|[kMGTPEm])?")


def jobs(documents: list[YamlNode], name: str | None) -> list[Candidate]:
    objects = [each for document in documents for each in document["items"].items or [document] if each["kind"]]
    return [job for each in objects if (job := _job(each, name))]


def _job(manifest: YamlNode, wanted: str | None) -> Candidate | None:
    pods = [(pod, container) for pod in _pods(manifest["spec"]) for container in _trainers(pod, wanted)]
    if not pods:
        return None
    name = manifest["metadata name"].text or manifest["metadata generateName"].text or manifest["kind"].text
    names = (name, *(container["name"].text for pod, _ in pods for container in pod["containers"].items))
    # A launcher beside the replicas that have the GPUs, or beside a named container, does not train.
    pods = [pair for pair in pods if pair[1]["name"].text == wanted] or pods
    pods = [pair for pair in pods if _gpus(pair[1])] or pods
    notes: list[str] = []
    memory = tuple(_memory(pod, container, notes) for pod, container in pods)
    shm = tuple(setting for pod, container in pods if (setting := _shm(pod, container, notes)))
    for pod, container in pods:
        if len(pod["containers"].items) > 1 and container["name"].text != wanted:
            alike = [each["name"].text for other, each in pods if other is pod]
            which = f"the least of the containers {', '.join(alike)}" if alike[1:] else f"the container {alike[0]}"
            notes.append(f"{which} is judged; name another as {pod.path}:NAME")
    gpus = max(_gpus(container) for _, container in pods)
    signs = max(signs_of_training(name, each.__getitem__) for _, each in pods)
    likeness = bool(gpus), *signs[:2], "Job" in manifest["kind"].text, *signs[2:]
    started = tuple(launch for _, container in pods for launch in _launches(manifest["spec"], container))
    target = Target(manifest.path, "kubernetes", memory, shm, gpus, notes=tuple(dict.fromkeys(notes)), launches=started)
    cores = max(_cores(pod, container) for pod, container in pods)
    return Candidate(names, likeness, replace(target, cpus=cores or None))


def _cores(pod: YamlNode, container: YamlNode) -> int:
    """Return the limit, or else the request, rounded up. It is 0 where there is neither."""
    for keys in ("resources limits cpu", "resources requests cpu"):
        match = re.fullmatch(r"(\d{0,9}\.?\d{1,9})(m?)", (container[keys] or pod[keys]).text)
        if match:
            return math.ceil(Decimal(match[1]) / (1000 if match[2] else 1))
    return 0


def _launches(spec: YamlNode, container: YamlNode) -> Iterator[Launch]:
    gpus = _gpus(container)
    if spec["mpiReplicaSpecs"]:  # its launcher's count is of all the workers
        yield from declared(spec["slotsPerWorker"].text or "1", spec["slotsPerWorker"].place, gpus)
        return
    if count := spec["nprocPerNode"] or spec["elasticPolicy nProcPerNode"]:
        yield from declared(count.text, count.place, gpus)
    variables = {each["name"].text: each["value"].text for each in container["env"].items}
    yield from launches_of(container.__getitem__, Node(gpus, variables))


def _pods(spec: YamlNode) -> Iterator[YamlNode]:
    """Each kind keeps its templates somewhere else, so they are known by their containers."""
    pending, seen = [spec], set()
    while pending:
        node = pending.pop()
        if id(node.raw) in seen:  # an alias
            continue
        seen.add(id(node.raw))
        if any(container.entries for container in node["containers"].items):
            yield node
        else:
            pending += reversed([*node.entries.values(), *node.items])


def _trainers(pod: YamlNode, wanted: str | None) -> list[YamlNode]:
    """The likeliest container, and any that are as likely."""

    def likeness(container: YamlNode) -> tuple[bool, ...]:
        name = container["name"].text
        signs = signs_of_training(name, container.__getitem__)
        return name == wanted, bool(_gpus(container)), *signs[:2], bool(_shm_mount(container)), *signs[2:]

    best = max(map(likeness, pod["containers"].items))
    return [container for container in pod["containers"].items if likeness(container) == best]


def _gpus(container: YamlNode) -> int:
    asked = container["resources requests"].entries | container["resources limits"].entries
    counts = [value.text for key, value in asked.items() if re.search(r"/gpu|gpu\.|/mig-", key)]
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def _memory(pod: YamlNode, container: YamlNode, notes: list[str]) -> Setting:
    if limit := container["resources limits memory"] or pod["resources limits memory"]:
        return limit.setting("memory", _quantity)
    if request := container["resources requests memory"] or pod["resources requests memory"]:
        notes.append("there is no memory limit, so the request stands for it: past that, the pod may be evicted")
        return request.setting("memory", _quantity)
    if limits := container["resources limits"]:
        return Setting(None, f"{limits.place}: add `memory: SIZE` under limits")
    if resources := container["resources"]:
        return Setting(None, f"{resources.place}: add `limits: {{memory: SIZE}}` under resources")
    return Setting(None, f"{container.place}: add `resources: {{limits: {{memory: SIZE}}}}` to the container")


def _shm_mount(container: YamlNode) -> YamlNode | None:
    return next(
        (each for each in container["volumeMounts"].items if each["mountPath"].text.rstrip("/") == "/dev/shm"), None
    )


def _shm(pod: YamlNode, container: YamlNode, notes: list[str]) -> Setting | None:
    """None is the node's own."""
    mount, in_memory = _shm_mount(container), "emptyDir: {medium: Memory, sizeLimit: SIZE}"
    if not mount:
        edit = f"{container.place}: add `{{name: dshm, mountPath: /dev/shm}}` to the container's volumeMounts, and "
        edit += f"`{{name: dshm, {in_memory}}}` to the pod's volumes"
        return None if pod["hostIPC"].text.lower() == "true" else Setting(DEFAULT_SHM, edit)
    name = mount["name"].text
    volume = next((each for each in pod["volumes"].items if each["name"].text == name), None)
    if not volume:
        edit = f"{pod['volumes'].place}: add `{{name: {name}, {in_memory}}}` to the pod's volumes"
        return Setting(None, edit, f"{mount.place}: the pod has no volume named {name!r}")
    if volume["hostPath path"].text.rstrip("/") in ("/dev/shm", "/run/shm"):
        return None
    if volume["emptyDir medium"].text != "Memory":
        notes.append(f"the volume {name} on /dev/shm is not in memory, so only the usual 64 MiB are counted on")
        return Setting(DEFAULT_SHM, f"{volume['emptyDir'].place}: make the volume `{in_memory}`")
    if limit := volume["emptyDir sizeLimit"]:
        return limit.setting("sizeLimit", _quantity)
    return Setting(None, f"{volume['emptyDir'].place}: add `sizeLimit: SIZE`, and raise the memory limit past it")


def _quantity(text: str) -> int | None:
    """Kubernetes takes 0 for no limit."""
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError("a quantity like 8Gi or 500M")
    number, unit = Decimal(match[1]), match[2] or ""
    if unit == "m":
        if number < 1000 * MiB:
            raise ValueError(f"{match[1]}Mi, since to Kubernetes m is a thousandth of a byte")
        return int(number / 1000)
    return int(number * (1024 if unit.endswith("i") else 1000) ** " KMGTPE".index(unit[:1].upper())) or None
