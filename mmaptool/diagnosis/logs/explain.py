"""The ranking of the errors in a log into causes, each with its fixes."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mmaptool.diagnosis.logs.places import Place
from mmaptool.diagnosis.logs.search import Match, search
from mmaptool.diagnosis.logs.text import LongLines, read_blocks
from mmaptool.diagnosis.logs.wording import Rule, Weight
from mmaptool.findings import Code, Fix
from mmaptool.machine.limits.codes import CODES, SHARE_OBJECTS
from mmaptool.machine.limits.fixes import fixes_for, memory_limit
from mmaptool.machine.limits.room import describe_room
from mmaptool.machine.limits.under_run import can_raise_open_files, run_fix
from mmaptool.machine.system.facts import Host
from mmaptool.units import GiB

Certainty = Literal["stated", "likely", "possible"]

_OUT_OF_ORDER = 50  # lines by which processes that share a log may write out of order
_LARGE_REQUEST = 4 * GiB
_OF_TORCH = re.compile(r"/torch_\d|shared memory ?\(shm\)|dataloader|in worker", re.I)
_PAST_ULIMIT = re.compile(r"in system|file-max|in select", re.I)  # No limit of one process cures these.
_RUN_IF_RAM_ALLOWS = Fix(f"if RAM holds the tensor twice, {run_fix().text}")
_SHARE_ONCE = Fix(
    "make the tensor with mmaptool.torch.shared_tensor, or an array with mmaptool.shared_array, and fill it in place: "
    "it is then held once, and outside /dev/shm"
)

# Processes write out of order, so these pairs rank by what brings about what, not by line.
_FOLLOWS_FROM = {
    Code.HOST_OOM_KILL: (Code.PICKLED_DATA,),
    Code.HOST_ALLOC_REFUSED: (Code.PICKLED_DATA, Code.COMMIT_LIMIT, Code.ADDRESS_SPACE, Code.MAP_COUNT),
    Code.FILE_TRUNCATED: (Code.DISK_FULL,),
}


@dataclass
class Quote:
    """A Quote stands for `count` messages of one kind, and keeps the first of them."""

    first: Match
    count: int = 0
    bytes: int | None = None

    @property
    def is_conclusive(self) -> bool:
        """Tell whether this kind of message has only one possible cause."""
        return len(self.first.rule.causes) == 1 and self.first.weight != Weight.SYMPTOM

    def to_dict(self) -> dict[str, Any]:
        return {"line": self.first.line, "text": self.first.quote, "count": self.count}


@dataclass
class Cause:
    """A Cause is a failure that the log points to. `host_limit` describes the judged host's limit of that kind."""

    code: Code
    certainty: Certainty
    evidence: list[Quote] = field(default_factory=list)
    host_limit: str | None = None
    fixes: tuple[Fix, ...] = ()

    @property
    def bytes(self) -> int | None:
        """Return the size that the failed call asked for, if the log gives it."""
        return next((item.bytes for item in self.evidence if item.bytes), None)

    @property
    def is_sharing(self) -> bool:
        """Tell whether memory ran out while data was put in shared memory, as by `share_memory_()`."""
        return self.code in (Code.COMMIT_LIMIT, Code.SHM_FULL) and any(item.first.is_sharing for item in self.evidence)

    @property
    def quotes(self) -> str:
        return " ".join(item.first.quote for item in self.evidence)

    @property
    def is_of_torchs_tensors(self) -> bool:
        """Tell whether what ran short was taken by torch's batches or shared tensors, and not by NCCL."""
        return bool(_OF_TORCH.search(self.quotes)) and "nccl" not in self.quotes.lower()

    @property
    def is_kill_of_a_worker(self) -> bool:
        """Tell whether a DataLoader's worker was killed for RAM, which most often its copy of the Dataset took."""
        return self.code == Code.HOST_OOM_KILL and any(
            "DataLoader worker" in item.first.quote for item in self.evidence
        )

    @property
    def is_warning(self) -> bool:
        return self.evidence[0].first.weight == Weight.WARNING

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code.value,
            "message": CODES[self.code].title,
            "certainty": self.certainty,
            "warning": self.is_warning,
            "bytes": self.bytes,
            "evidence": [item.to_dict() for item in self.evidence],
            "check": CODES[self.code].check,
            "host_limit": self.host_limit,
            "fixes": [fix.to_dict() for fix in self.fixes],
        }


@dataclass(frozen=True)
class Explanation:
    """An Explanation lists a log's causes, likeliest first. `unexplained` has reports of a death with no reason."""

    findings: tuple[Cause, ...]
    unexplained: tuple[Quote, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {"findings": [finding.to_dict() for finding in self.findings]}


def explain(
    log: io.BufferedReader | str, host: Host, *, path: str | None = None, ran_there: bool = False
) -> Explanation:
    """Find why a job ran out of memory from its log, and how to fix it. This is `mmaptool explain`.

    The log is text, or a stream that may come from the file `path`. The causes come from the log alone. The fixes are
    worded for `host` only if the job `ran_there`.
    """
    place, long_lines = Place(), LongLines()
    blocks = [log.encode(errors="replace")] if isinstance(log, str) else long_lines.shorten(read_blocks(log, path))
    evidence = _merge(search(blocks, place.note_marks))
    causes = _rank_causes(evidence)
    long_lines.report(path, has_findings=bool(causes))
    for cause in causes:
        where = _host_for_fixes(cause.code, host if ran_there else None, place)
        cause.host_limit = describe_room(cause.code, host)
        cause.fixes = fixes_for(cause.code, where, _least_need(cause, where))
        if cause.is_sharing:
            cause.fixes = (_SHARE_ONCE, *cause.fixes)
        if _is_for_run(cause, where) and not place.is_under_run:
            cause.fixes = _with_run(cause, where)
        if cause.is_kill_of_a_worker:
            cause.fixes = tuple(dict.fromkeys((SHARE_OBJECTS, *cause.fixes)))
    return Explanation(tuple(causes), tuple(item for item in evidence if item.first.weight == Weight.LEAD))


def _is_for_run(cause: Cause, host: Host | None) -> bool:
    """Tell whether `mmaptool run` cures this failure, as far as the log and the host, if it is known, can show."""
    if host and host.platform != "linux":
        return False
    if cause.code == Code.OPEN_FILES:
        return not _PAST_ULIMIT.search(cause.quotes) and (host is None or can_raise_open_files(host))
    return cause.code == Code.SHM_FULL and cause.is_of_torchs_tensors


def _with_run(cause: Cause, host: Host | None) -> tuple[Fix, ...]:
    """Return the cause's fixes with `mmaptool run` first, or second where a tensor may be too large for it.

    `share_memory_()` still copies under `run`, and RAM cannot hold twice what overfills a /dev/shm of the usual size.
    """
    if not cause.is_sharing or (host and _has_small_shm(host)):
        return (run_fix(), *cause.fixes)
    return (cause.fixes[0], _RUN_IF_RAM_ALLOWS, *cause.fixes[1:])


def _has_small_shm(host: Host) -> bool:
    """Tell whether /dev/shm is well under half of the job's RAM, as a container's is by default."""
    if host.shm.total is None or host.ram.usable is None:
        return host.environment in ("docker", "kubernetes")
    return 4 * host.shm.total <= host.ram.usable


def _least_need(cause: Cause, host: Host | None) -> int | None:
    """Return the fewest bytes that the log shows the job to need, so that a fix can name a limit that is high enough.

    Return None if it shows nothing. A small failed request was only the last straw, so only a large one counts.
    """
    needed, large = cause.bytes or 0, _LARGE_REQUEST
    if cause.code == Code.COMMIT_LIMIT and cause.is_sharing:
        return None  # the data is held twice, and perhaps only a part of it was asked for
    if cause.code == Code.SHM_FULL:
        size_that_failed = max(item.first.shm_limit or 0 for item in cause.evidence)
        needed = max(needed, 2 * size_that_failed)
        limit = memory_limit(host) if host else None
        if limit and needed <= large:
            # The usual fix is at most half of the limit, which must hold several requests of this size.
            needed, large = min(4 * needed, 2 * large), limit // 2
    return needed if needed > large and cause.code != Code.MAP_COUNT else None


def _host_for_fixes(code: Code, host: Host | None, place: Place) -> Host | None:
    """Return the host to word a fix for, so that a log from Slurm gets `--mem` and one from Docker gets its flags.

    A log tells only who sets the limits on RAM and /dev/shm. A job's own file, given as --target, tells that better.
    """
    if code not in (Code.HOST_OOM_KILL, Code.SHM_FULL) or not place.environment or (host and host.target):
        return host
    host = host or Host("linux")
    limits = replace(host.limits, slurm=host.limits.slurm or place.limits.slurm)
    return replace(host, environment=place.environment, limits=limits)


def possible_causes(text: str) -> list[Code]:
    """Return the causes that a message allows, likeliest first, for a caller that has measured the job."""
    evidence = _merge(search([text.encode(errors="replace")]))
    hinted = [code for item in evidence if item.first.weight == Weight.HINT for code in item.first.rule.causes]
    return [cause.code for cause in _rank_causes(evidence)] or hinted


def _merge(matches: Iterable[Match]) -> list[Quote]:
    """Merge a log's repeated errors into one quote for each kind, with a count, since every rank repeats them.

    The most telling kinds come first.
    """
    merged: dict[tuple[Rule, Weight], Quote] = {}
    for match in matches:
        evidence = merged.setdefault((match.rule, match.weight), Quote(match))
        evidence.count += 1
        evidence.bytes = evidence.bytes or match.bytes
    return sorted(merged.values(), key=lambda evidence: (evidence.first.weight, evidence.first.line))


def _rank_causes(evidence: list[Quote]) -> list[Cause]:
    """Turn the errors found in a log into the list of causes that `explain` shows, likeliest first.

    One message may allow several causes, so each cause has a certainty, and the quotes that support it.
    """
    other_reasons = [item.first for item in evidence if item.first.weight == Weight.OTHER_REASON]
    evidence = [
        item
        for item in evidence
        if item.first.weight < Weight.OTHER_REASON and not _is_excused(item.first, other_reasons)
    ]
    causes: dict[Code, Cause] = {}
    # A conclusive error settles the vaguer messages that it would also produce, wherever in the log they are.
    for item in sorted(evidence, key=lambda item: (item.first.weight, not item.is_conclusive)):
        allowed = item.first.rule.causes
        settled = [code for code in allowed if code in causes and causes[code].certainty != "possible"]
        for code in settled[:1] or allowed:
            certainty = _certainty(item, code)
            cause = causes.setdefault(code, Cause(code, certainty))
            if cause.certainty == "possible":
                cause.certainty = certainty
            cause.evidence.append(item)
    return sorted(causes.values(), key=lambda cause: _rank(cause, causes))


def _certainty(item: Quote, code: Code) -> Certainty:
    """Return how surely one kind of message points to this cause."""
    if item.is_conclusive:
        return "stated"
    return "likely" if code == item.first.rule.causes[0] else "possible"


def _is_excused(match: Match, other_reasons: list[Match]) -> bool:
    """Tell whether a symptom has another explanation, as a kill has if it follows a time limit."""
    return match.weight == Weight.SYMPTOM and any(
        match.rule.causes[0] in other_reason.rule.causes and match.line > other_reason.line - _OUT_OF_ORDER
        for other_reason in other_reasons
    )


def _rank(cause: Cause, causes: dict[Code, Cause]) -> tuple[bool, Weight, int, int]:
    """Return the key that sorts the causes in `explain`'s report, so that the root cause comes first.

    It goes by certainty, then by how telling the message is, then by line, but always after any cause that leads to it.
    """
    roots = [causes[code] for code in _FOLLOWS_FROM.get(cause.code, ()) if code in causes]
    chain = [cause, *(root for root in roots if root.certainty != "possible")]
    weight, line = max((link.evidence[0].first.weight, link.evidence[0].first.line) for link in chain)
    return cause.certainty == "possible", weight, line, len(chain)
