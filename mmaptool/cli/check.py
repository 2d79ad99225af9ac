"""mmaptool check"""

from functools import partial
from typing import Annotated

import typer

from mmaptool.cli import options
from mmaptool.cli import workload_options as workload

SETTINGS = {"context_settings": {"allow_interspersed_args": False}}


_containment_option = partial(typer.Option, rich_help_panel="What the command may do")
_measurement_option = partial(typer.Option, rich_help_panel="Saved measurements")


def command(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The command that you would run to train.")
    ] = None,
    memory: workload.Memory = None,
    shm_size: workload.ShmSize = None,
    gpu: workload.Gpu = None,
    gpu_memory: workload.GpuMemory = None,
    platform: workload.Platform = None,
    host: workload.Host = None,
    target: workload.Target = None,
    cpus: workload.Cpus = None,
    ranks: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The number of training processes on the target. By default, it is as many as COMMAND starts.",
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Extrapolate any growth in memory over this many epochs, and not just over the script's own.",
        ),
    ] = None,
    data_scale: Annotated[
        float, typer.Option(metavar="N", help="Suppose that the target has N times the data that is here.")
    ] = 1,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="How long the rehearsal may take. By default it ends after 300 seconds, "
            "or about a minute after the first batch if that is sooner.",
        ),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Read every sample and evaluate on every batch, however long it takes.")
    ] = False,
    allow_write: Annotated[
        list[str] | None,
        _containment_option(metavar="PATH", help="Let the command really change files under this folder. Repeatable."),
    ] = None,
    allow_network: Annotated[
        bool, _containment_option("--allow-network", help="Let the command reach other machines.")
    ] = False,
    uncontained: Annotated[
        bool, _containment_option("--uncontained", help="Run the command even if this system cannot contain it.")
    ] = False,
    save: Annotated[str | None, _measurement_option(metavar="FILE", help="Write the measurement, as JSON.")] = None,
    from_file: Annotated[
        str | None, _measurement_option("--from", metavar="FILE", help="Judge a saved measurement, and run nothing.")
    ] = None,
    baseline: Annotated[
        str | None, _measurement_option(metavar="FILE", help="Show what has changed since a saved measurement.")
    ] = None,
    html: options.Html = None,
    strict: workload.Strict = False,
    json: options.Json = False,
) -> None:
    """Say whether your own training script fits the machine that it is going to.

    Rehearses COMMAND here, unmodified: it runs to its end, with its long loops cut short. Nothing that it writes
    lasts, and it has no network. Exits 0 if it fits and 1 if it does not.

    Example: mmaptool check --memory 8g --shm-size 64m -- python train.py
    """
    from mmaptool.cli.render import print_saved
    from mmaptool.cli.verdict import answer
    from mmaptool.fit.rehearsal.api import check

    report = check(
        words or (),
        memory=memory,
        shm_size=shm_size,
        gpu=gpu,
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
        html=html,
        stdout=2 if json else 1,
        on_progress=_Progress().show,
    )
    if html is not None:
        print_saved(html)
    answer(report, json=json, strict=strict)


class _Progress:
    """A _Progress prints each phase once, as a plain line, since the script's own output shares the terminal."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def show(self, doing: str) -> None:
        """Print what `check` is doing now, once for each phase. If it restarts the script, the phases show again."""
        from mmaptool.cli.render import console, plain
        from mmaptool.fit.rehearsal.rehearse import RestartNotice

        if isinstance(doing, RestartNotice):
            self._shown.clear()
        if doing not in self._shown:
            self._shown.add(doing)
            console(stderr=True).print(f"check: {plain(doing)}", style="dim", markup=False)
