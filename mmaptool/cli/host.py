"""`mmaptool host`: this machine's memory and limits, on one screen."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mmaptool.cli.options import Json
from mmaptool.cli.render import console, draw_table, plain, print_json

if TYPE_CHECKING:
    from mmaptool.machine.system.facts import Host


def command(as_json: Json = False) -> None:
    """Show this machine's memory and limits, and which binds first.

    Run it where the job will run: inside the container, or in the Slurm step. Saved with --json, the result is what
    `plan --host` takes.

    Example: mmaptool host --json > node.json
    """
    from mmaptool.machine.system.probe import host

    if as_json:
        print_json(host().to_dict())
    else:
        print_host(host())


def print_host(host: Host) -> None:
    from mmaptool.display.host import describe

    text, say = describe(host), console().print
    say(f"{plain(text.headline)}\n", style="bold")
    draw_table(text.pools)
    say()
    draw_table(text.settings)
    if text.conclusions:
        say("\n" + "\n".join(text.conclusions))
    for line in text.unread:
        say(plain(line), style="yellow")
