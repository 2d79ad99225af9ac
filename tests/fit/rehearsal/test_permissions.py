"""What `check` lets a script do, and how it tells of the options that allow more."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fit.containment import shapes, uploader
from tests.support import cli, cli_json, linux_only

pytestmark = linux_only

TRAINS = "import torch; torch.ones(1, requires_grad=True).sum().backward()\n"


def test_where_nothing_contains_it_the_script_is_not_started(tmp_path):
    command = ["--", sys.executable, "-c", f"open({str(tmp_path / 'ran')!r}, 'w')"]
    error = cli_json("check", *command, prefix=shapes.none(), cwd=tmp_path, code=2)["error"]
    assert "--uncontained" in error["hint"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_uncontained_it_still_runs_in_a_shadow(tmp_path):
    (tmp_path / "log.txt").write_text("old")
    command = ["--uncontained", "--", sys.executable, "-c", TRAINS + "open('log.txt', 'w').write('new')"]
    answer = cli_json("check", *command, prefix=shapes.none(), cwd=tmp_path)
    assert (answer["files"]["changed"], (tmp_path / "log.txt").read_text()) == (["log.txt"], "old")


@pytest.mark.slow
@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_only_the_writes_that_are_allowed_last(tmp_path, shape):
    script = TRAINS + "open('kept/model', 'w'), open('lost', 'w')"
    cli(
        "check",
        "--allow-write",
        "kept",
        "--",
        sys.executable,
        "-c",
        script,
        prefix=shapes.SHAPES[shape](),
        cwd=tmp_path,
    )
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["kept", "model"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_an_upload_arrives_only_if_it_is_allowed_and_the_hint_says_how(tmp_path, shape):
    """The server is the test's own, in a network namespace that the test makes."""
    if subprocess.run("unshare -rn bash -c 'ip link'", shell=True, capture_output=True).returncode:
        pytest.skip("needs a network namespace and iproute2")
    prefix = ["unshare", "-rn", sys.executable, Path(uploader.__file__), *shapes.SHAPES[shape]()]
    script = TRAINS + f"import socket; socket.create_connection(('{uploader.FAR}', {uploader.PORT})).send(b'weights')"

    def check(*options):
        words = ["check", "--json", *options, "--", sys.executable, "-c", script]
        return json.loads(cli(*words, prefix=prefix, cwd=tmp_path, code=None).stdout)

    refused = check()
    assert (refused["arrivals"], "--allow-network" in refused["error"]["hint"]) == (0, True)
    assert check("--allow-network")["arrivals"] == 1
