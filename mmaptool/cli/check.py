"""mmaptool check"""

from typing import TYPE_CHECKING, Annotated

import typer

from mmaptool.cli import options
from mmaptool.cli import workload_options as workload

if TYPE_CHECKING:
    from mmaptool.fit.rehearsal.findings import ScriptReport

SETTINGS = {"context_settings": {"allow_interspersed_args": False}}


def command(
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What you would run to train.")],
    memory: workload.Memory = None,
    shm_size: workload.ShmSize = None,
    gpu_memory: workload.GpuMemory = None,
    platform: workload.Platform = None,
    host: workload.Host = None,
    target: workload.Target = None,
    ranks: Annotated[
        int | None,
        typer.Option(metavar="N", help="Training processes on the target; by default, as many as COMMAND starts."),
    ] = None,
    epochs: Annotated[int | None, typer.Option(metavar="N", help="How far growth is carried; 1 by default.")] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The time allowed; by default 300, and a minute from the first batch."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Read every sample, however long it takes.")] = False,
    strict: workload.Strict = False,
    json: options.Json = False,
) -> None:
    """Say whether your own training script fits the machine that it is going to.

    Runs COMMAND here, unmodified, and measures its model and every DataLoader. Its start-up does run, and a few
    training steps. It is then killed, before the end of an epoch and with no `finally` or `atexit`.
    Exits 0 if it fits and 1 if it does not.

    Example: mmaptool check --memory 8g --shm-size 64m -- python train.py
    """
    from mmaptool.cli.verdict import answer
    from mmaptool.errors import UsageError
    from mmaptool.fit.plan.workload import check_count
    from mmaptool.fit.rehearsal.check import check
    from mmaptool.machine.limits.machine import machine
    from mmaptool.machine.system.facts import Host

    for name, count in (("ranks", ranks), ("epochs", epochs)):
        check_count(name, 1 if count is None else count, 1)
    if timeout is not None and not timeout > 0:
        raise UsageError(f"--timeout is {timeout:g}", "give a number of seconds above 0")
    here = machine()

    def judged(count: int) -> Host:
        what_ifs = {"memory": memory, "shm_size": shm_size, "gpu_memory": gpu_memory, "platform": platform}
        if host is None and target is None and not any(what_ifs.values()):
            return here
        return machine(host, target=target, ranks=count, **what_ifs)

    stdout = 2 if json else 1
    report = check(words, judged, here, ranks=ranks, epochs=epochs, timeout=timeout, full=full, stdout=stdout)
    answer(report, json=json, strict=strict, summary=summary(report))


def summary(report: "ScriptReport") -> list[str]:
    """What each loader is, how much of it was read, and how far it could go."""
    from mmaptool.cli.verdict import describe_capacity
    from mmaptool.fit.rehearsal.findings import describe_coverage
    from mmaptool.units import format_count, format_size

    lines = [f"in each of {report.ranks} ranks:"] * (report.ranks > 1)
    for loader in report.loaders:
        survey = loader.survey
        name = survey.dataset + f" ({survey.made_at})" * bool(survey.made_at)
        batches = f"batches of {survey.batch_size:,}, up to {format_size(survey.batch_bytes)}"
        lines.append(f"{name}: {format_count(survey.workers, 'worker')}, {batches}")
        lines.append(f"- read {describe_coverage(survey, loader.coverage)}")
        if not report.capacity and (room := describe_capacity(loader.capacity)):
            lines.append(f"- {room}")
    return lines
