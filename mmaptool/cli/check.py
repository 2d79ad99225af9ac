"""mmaptool check"""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from mmaptool.cli import options
from mmaptool.cli import workload_options as workload

if TYPE_CHECKING:
    from mmaptool.fit.rehearsal.report import ScriptReport

SETTINGS = {"context_settings": {"allow_interspersed_args": False}}
_MOST_FILES = 6  # of each kind; the JSON has them all

_of_machine = partial(typer.Option, rich_help_panel="The machine to judge for, if not this one")
_of_containment = partial(typer.Option, rich_help_panel="What the command may do")
_of_measurements = partial(typer.Option, rich_help_panel="Saved measurements")


def command(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="What you would run to train.")
    ] = None,
    memory: workload.Memory = None,
    shm_size: workload.ShmSize = None,
    gpu_memory: workload.GpuMemory = None,
    platform: workload.Platform = None,
    host: workload.Host = None,
    target: workload.Target = None,
    cpus: Annotated[int | None, _of_machine(metavar="N", help="The cores that it has, and the script sees.")] = None,
    ranks: Annotated[
        int | None,
        typer.Option(metavar="N", help="Training processes on the target; by default, as many as COMMAND starts."),
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", help="How far growth is carried; by default, the script's own epochs.")
    ] = None,
    data_scale: Annotated[float, typer.Option(metavar="N", help="The target's data is N times what is here.")] = 1,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The time allowed; by default 300, and a minute from the first batch."),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Read every sample and evaluate on every batch, however long it takes.")
    ] = False,
    allow_write: Annotated[
        list[str] | None, _of_containment(metavar="PATH", help="Its changes under this folder are real. Repeatable.")
    ] = None,
    allow_network: Annotated[bool, _of_containment("--allow-network", help="It may reach other machines.")] = False,
    uncontained: Annotated[
        bool, _of_containment("--uncontained", help="Run it even if this system cannot contain it.")
    ] = False,
    save: Annotated[str | None, _of_measurements(metavar="FILE", help="Write the measurement, as JSON.")] = None,
    from_file: Annotated[
        str | None, _of_measurements("--from", metavar="FILE", help="Judge this measurement, and run nothing.")
    ] = None,
    baseline: Annotated[
        str | None, _of_measurements(metavar="FILE", help="Show what has changed since this measurement.")
    ] = None,
    strict: workload.Strict = False,
    json: options.Json = False,
) -> None:
    """Say whether your own training script fits the machine that it is going to.

    Rehearses COMMAND here, unmodified: it runs to its end, with its long loops cut short. Nothing that it writes
    lasts, and it has no network. Exits 0 if it fits and 1 if it does not.

    Example: mmaptool check --memory 8g --shm-size 64m -- python train.py
    """
    from mmaptool.cli.verdict import answer
    from mmaptool.fit.rehearsal.api import check

    report = check(
        words or (),
        memory=memory,
        shm_size=shm_size,
        gpu_memory=gpu_memory,
        platform=platform,
        host=host,
        target=target,
        cpus=cpus,
        ranks=ranks,
        epochs=epochs,
        data_scale=data_scale,
        timeout=timeout,
        full=full,
        allow_write=allow_write or (),
        allow_network=allow_network,
        uncontained=uncontained,
        save=save,
        from_file=from_file,
        baseline=baseline,
        stdout=2 if json else 1,
        on_progress=_Progress().show,
    )
    answer(report, json=json, strict=strict, summary=summary(report), details=_details(report))


class _Progress:
    """Plain lines on stderr, since the script's own output and progress bars share the terminal."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def show(self, doing: str) -> None:
        from mmaptool.cli.render import console, plain

        if doing.startswith("starting again"):
            self._shown.clear()
        if doing not in self._shown:
            self._shown.add(doing)
            console(stderr=True).print(f"check: {plain(doing)}", style="dim", markup=False)


def summary(report: "ScriptReport") -> Iterator[str]:
    """What each loader is, how much of it was read, and how far it could go."""
    from mmaptool.cli.verdict import describe_capacity
    from mmaptool.units import format_count, format_size

    if report.ranks > 1:
        yield f"in each of {report.ranks} ranks:"
    for each in report.loaders:
        survey, facts = each.loader.as_measured, each.to_dict()
        place = f" at {survey.made_at}" if survey.made_at else ""
        batches = f"batches of {survey.batch_size:,}, up to {format_size(survey.batch_bytes)}"
        yield f"{each.loader.name}{place}: {format_count(survey.workers, 'worker')}, {batches}"
        if (facts["coverage"] or 0) >= 1:
            yield f"- read all {format_count(min(facts['rows_read'], facts['rows'] or facts['rows_read']), 'row')}"
        else:
            yield f"- read {format_count(facts['rows_read'], 'row')}" + (
                f" of {facts['rows']:,}" if facts["rows"] else ""
            )
        room = describe_capacity(each.capacity, each.setting)
        if report.is_script and not facts["phase"]:
            yield "- the script made it, and did not read it"
        elif room:
            yield f"- {room}"


def _details(report: "ScriptReport") -> Iterator[str]:
    from mmaptool.units import format_size

    yield "the peak of each phase:"
    for phase in report.phases:
        name = f"{phase.name}, {phase.loader}" if phase.loader and len(report.loaders) > 1 else phase.name
        shm = f", with {format_size(phase.shm)} in /dev/shm" if phase.shm >= 2**20 else ""
        yield f"  {name}: {format_size(phase.ram)}{shm}"
    if report.changes:
        yield "since the baseline:"
        for change in report.changes:
            before, after = ("none" if size is None else format_size(size) for size in (change.before, change.after))
            yield f"  {change.what}: {before} to {after}"
    for verb, paths in (
        ("create", report.files.created),
        ("change", report.files.changed),
        ("remove", report.files.removed),
    ):
        if paths:
            more = f", and {len(paths) - _MOST_FILES:,} more" if len(paths) > _MOST_FILES else ""
            yield f"a real run would {verb} {', '.join(paths[:_MOST_FILES])}{more}"
