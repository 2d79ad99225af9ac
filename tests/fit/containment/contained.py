"""Runs a command under `supervise`, with the hooks that `check` puts in a Python, and prints the outcome as JSON."""

import json
import sys
from dataclasses import asdict

from mmaptool.errors import MmaptoolError
from mmaptool.fit import inside
from mmaptool.fit.containment.permissions import Permissions
from mmaptool.fit.containment.refusals import refusal
from mmaptool.fit.inside.startup import SITECUSTOMIZE
from mmaptool.fit.supervision.supervisor import Observer, supervise


class Hooks(Observer):
    def prepare(self, folder):
        (folder / "site").mkdir()
        (folder / "site/sitecustomize.py").write_text(SITECUSTOMIZE.format(package=inside.__file__))
        return {"PYTHONPATH": str(folder / "site")}


def outcome(command, permissions):
    try:
        run = supervise(command, {}, permissions=permissions, observer=Hooks(), timeout=120)
    except MmaptoolError as error:
        return {"cause": error.cause, "hint": error.hint}
    refused = refusal(run, permissions)
    return {**asdict(run), "finished": run.finished, "refusal": refused and asdict(refused)}


if __name__ == "__main__":
    print(json.dumps(outcome(sys.argv[2:], Permissions(**json.loads(sys.argv[1])))))
