import inspect
import os
import subprocess
import sys

import numpy as np
import pytest

import mmaptool
from tests.support import MMAPTOOL, cli, invoke, linux_only, run

HEAVY = {"pyarrow", "torch", "PIL", "h5py", "distributed", "tokenizers"}


def imported(*arguments):
    lines = run([sys.executable, "-X", "importtime", *arguments]).stderr.splitlines()
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


def test_importing_loads_nothing_else():
    assert imported("-c", "import mmaptool") & {"mmaptool", "numpy", "rich", *HEAVY} == {"mmaptool"}


@pytest.mark.parametrize("arguments", ["--help", "host", "plan --shape 10,10 --dtype f4"])
def test_light_commands_load_no_heavy_library(arguments):
    assert imported("-m", "mmaptool", *arguments.split()) & {"typer", *HEAVY} == {"typer"}


def test_every_public_name_is_documented():
    for name in mmaptool.__all__:
        assert inspect.getdoc(getattr(mmaptool, name)), name
    assert not hasattr(mmaptool, "nothing")


def test_version():
    assert cli("--version").stdout == f"mmaptool {mmaptool.__version__}\n"


def test_the_shell_completes_commands():
    env = {"_MMAPTOOL_COMPLETE": "complete_bash", "COMP_WORDS": "mmaptool dr", "COMP_CWORD": "1"}
    assert cli(env=env).stdout.split() == ["dry-run"]


def test_a_traceback_needs_debug(tmp_path):
    arguments = "convert", tmp_path / "absent.csv", "-o", tmp_path / "out"
    assert "Traceback" not in invoke(*arguments, code=2).stderr
    assert "Traceback" in cli(*arguments, "--debug", code=2).stderr


def test_a_parser_error_has_a_hint_too():
    assert "hint: see mmaptool host --help" in invoke("host", "--colour", code=2).stderr


@linux_only
@pytest.mark.parametrize("own", [[], ["--debug", "--"], ["--report", "report.json"]])
def test_a_watched_command_keeps_its_own_debug(tmp_path, own):
    assert cli("watch", *own, "echo", "a", "--debug", cwd=tmp_path).stdout == "a --debug\n"


@linux_only
def test_a_closed_pipe_is_not_a_negative_answer():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        assert subprocess.run([*MMAPTOOL, "host"], stdout=closed).returncode == 141


def test_names_from_files_are_printed_as_text_even_to_a_narrow_pipe(tmp_path):
    np.savez(tmp_path / "a.npz", **{"[red]\x1b[2J名": np.arange(3)})
    result = cli("convert", tmp_path / "a.npz", "-o", tmp_path / "out", env={"PYTHONIOENCODING": "cp1252"})
    assert r"[red]\x1b[2J\u540d" in result.stdout


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    np.save(tmp_path / "a.npy", [1])
    with pytest.raises(mmaptool.MmaptoolError, match=r"pip install \"mmaptool\[dask\]\""):
        mmaptool.convert(tmp_path / "a.npy", tmp_path / "out", scheduler="tcp://127.0.0.1:1")


@linux_only
@pytest.mark.slow
def test_the_demo_shows_a_fit_and_a_failure_with_its_fix():
    pytest.importorskip("torch")
    shown = cli("demo").stdout
    assert "--shm-size=" in shown and "mmaptool run -- python train.py" in shown


@linux_only
@pytest.mark.parametrize("mebibytes", [20, 24, 45, 90, 160])
def test_a_tight_ulimit_gets_a_message(tmp_path, mebibytes):
    (tmp_path / "a.csv").write_text("x\na\n")
    limited = ["prlimit", f"--as={mebibytes << 20}"]
    printed = cli("convert", "a.csv", "-o", "out", prefix=limited, cwd=tmp_path, code=2).stderr
    assert f"`ulimit -v` allows each process {mebibytes} MiB" in printed and "Traceback" not in printed
