import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import mmaptool
from tests.support import MMAPTOOL, GiB, MiB, cli, cli_json, invoke, invoke_json, linux_only, private_tmpfs

SCRIPTS = Path(__file__).with_name("scripts.py")
LAUNCH = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    2,
]
POD = """\
kind: Pod
spec:
  containers:
    - name: train
      resources: {limits: {memory: 4Gi}}
"""

pytestmark = linux_only


def check(folder, script, *options, launcher=(sys.executable,), **keywords):
    return cli_json("check", *options, "--", *launcher, SCRIPTS, *script.split(), cwd=folder, **keywords)


FEW_FILES = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "-"]


def finding(answer, words):
    return next(found for found in answer["findings"] if words in found["message"])


@pytest.fixture(scope="module")
def two_loaders(tmp_path_factory):
    """For a Pod, on a machine whose own /dev/shm holds no batch at all."""
    folder = tmp_path_factory.mktemp("two-loaders")
    (folder / "site").mkdir()
    files = {
        "job.yaml": POD.replace("4Gi", "1Gi"),
        "model.pt": "old",
        "log.txt": "old",
        "stale.txt": "old",
        "site/sitecustomize.py": "print('their site')",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    options = ["--json", "--target", "job.yaml", "--ranks", 2, "--", sys.executable, SCRIPTS, "two_loaders"]
    listing = ["sh", "-c", '"$@"; code=$?; ls /dev/shm > segments; exit $code', "-"]
    env = {"PYTHONPATH": os.pathsep.join([str(folder / "site"), *sys.path])}
    result = cli("check", *options, prefix=[*private_tmpfs("1m"), *listing], cwd=folder, env=env, code=1)
    return folder, json.loads(result.stdout[result.stdout.index("{") :]), result.stderr


def test_every_loader_is_found_and_sized(two_loaders):
    _, answer, _ = two_loaders
    train, val = answer["loaders"]
    options = [(each["dataset"], each["workers"], each["batch_size"], each["coverage"]) for each in (train, val)]
    assert options == [("Images", 4, 16, 1), ("Stream", 2, 8, 1)]
    assert [train["batch_bytes"], val["batch_bytes"]] == pytest.approx([4 * MiB, 2 * MiB], abs=1024)
    # Each of 2 ranks holds workers × 2 + 2 batches.
    assert answer["peak"]["shm"] == pytest.approx(2 * 10 * 4 * MiB, abs=MiB)
    assert (train["max_workers"], train["max_batch_size"]) == (2, 12)
    # Its weights and their gradient are 128 MiB, beside torch's 150.
    assert 2 * 278 * MiB < answer["peak"]["ram"] < 2 * 500 * MiB


def test_the_fix_is_a_line_of_the_target(two_loaders):
    _, answer, _ = two_loaders
    assert answer["target"] == {"memory": 1024 * MiB, "shm": 64 * MiB}
    assert (answer["verdict"], answer["findings"][0]["code"]) == ("fails", "shm-full")
    fixes = " ".join(fix["text"] for fix in answer["findings"][0]["fixes"])
    assert "medium: Memory" in fixes
    assert "num_workers=2 for Images at scripts.py:" in fixes


def test_the_script_runs_to_its_end_and_leaves_nothing(two_loaders):
    folder, answer, stderr = two_loaders
    assert answer["files"] == {
        "created": ["atexit", "finally"],
        "changed": ["log.txt", "model.pt"],
        "removed": ["stale.txt"],
    }
    assert not {"finally", "atexit"} & set(os.listdir(folder))
    left = [(folder / name).read_text() for name in ("model.pt", "log.txt", "stale.txt", "segments")]
    assert left == ["old", "old", "old", ""]
    assert not psutil.pid_exists(int(re.search(r"pid (\d+)", stderr)[1]))


def test_each_phase_has_its_peak_and_is_shown_as_it_begins(two_loaders):
    _, answer, stderr = two_loaders
    assert [phase["name"] for phase in answer["phases"]] == ["start-up", "train", "evaluate", "save"]
    assert max(phase["ram"] for phase in answer["phases"]) == answer["peak"]["ram"]
    assert answer["phases"][2]["shm"] < answer["phases"][1]["shm"] == answer["peak"]["shm"]
    assert answer["unseen"] == []
    assert re.search("check: reading Images.*check: training.*check: evaluating.*check: saving", stderr, re.DOTALL)


def test_its_output_and_its_own_sitecustomize_are_kept(two_loaders):
    assert "their site\ntraining" in "\n".join(
        line for line in two_loaders[2].splitlines() if line in ("their site", "training")
    )


@pytest.mark.slow
def test_a_leak_is_carried_through_the_epochs_and_a_cache_to_its_end(tmp_path):
    answer = check(tmp_path, "leaks_and_caches 500", "--full", "--memory", "1g", "--save", "saved.json", code=1)
    leak = finding(answer, "KiB a sample of Leaky, and self.log grows too")
    assert (leak["verdict"], leak["needed"]) == ("fails", pytest.approx(500 * 4096 * 2100 + 460 * MiB, rel=0.05))
    assert leak["fixes"][0]["text"].startswith("keep no samples in self.log")
    assert "each worker ends up with 100% of the samples" in finding(answer, "Cached")["message"]
    shorter = mmaptool.check(from_file=tmp_path / "saved.json", memory="1g", epochs=10)
    assert shorter.verdict == "fits"
    [note] = [note for note in shorter.notes if "a limit is reached after" in note]
    last = int(note.split()[-2])
    reports = (mmaptool.check(from_file=tmp_path / "saved.json", memory="1g", epochs=each) for each in (last, last + 1))
    assert [report.verdict for report in reports] == ["tight", "fails"]


@pytest.mark.slow
def test_a_subset_is_read_whole_and_a_draw_with_replacement_is_not(tmp_path):
    answer = check(tmp_path, "samplers", "--full", "--memory", "8g", "--shm-size", "12m")
    split, drawn = (each["coverage"] for each in answer["loaders"])
    assert (split, drawn) == (1, pytest.approx(1 - 1 / math.e, abs=0.12))
    doubt = finding(answer, "its sampler drew no more")
    assert doubt["verdict"] == "tight"
    assert not any("--full" in fix["text"] for fix in doubt["fixes"])


@pytest.mark.slow
def test_a_pass_before_training_is_whole_and_the_model_after_it_is_counted(tmp_path):
    result = cli("check", "--memory", "300m", "--", sys.executable, SCRIPTS, "looks_first", cwd=tmp_path, code=1)
    assert result.stdout.startswith("sum 4950\nFAILS: host-oom-kill")
    assert "docker run --memory" in result.stdout or "MemoryMax" in result.stdout
    assert not (tmp_path / "done").exists()


@pytest.mark.slow
@pytest.mark.parametrize("script", ["keeps_batches", "validation_keeps_labels"])
def test_each_kept_tensor_holds_a_descriptor(tmp_path, script):
    kept = finding(check(tmp_path, script, prefix=FEW_FILES, code=1), "keeps 1 tensor")
    assert (kept["code"], kept["verdict"], kept["needed"]) == ("open-files", "fails", pytest.approx(2000, abs=40))
    assert any(fix["text"].startswith("clone()") for fix in kept["fixes"])


@pytest.mark.slow
def test_what_is_kept_is_put_down_to_its_own_loader(tmp_path):
    answer = check(tmp_path, "keeps_other_batches", "--shm-size", "64m", code=1)
    assert answer["peak"]["shm"] == pytest.approx((4 + 100 + 30) * MiB, abs=10 * MiB)
    assert finding(answer, "keeps 1 tensor (1 MiB) of each batch of Images (train) #2")["verdict"] == "fails"


@pytest.mark.slow
@pytest.mark.parametrize(("script", "steps"), [("accumulates_and_leaks", 4000), ("accumulates_for_long", 2000)])
def test_a_leak_shows_under_accumulation_and_no_larger_batch_escapes_it(tmp_path, script, steps):
    answer = check(tmp_path, script, "--memory", "1g", code=1)
    leak = finding(answer, "keeps 1 MiB of each step")
    assert leak["needed"] == pytest.approx((220 + steps) * MiB, rel=0.05)
    assert re.fullmatch(r"in the loop at scripts.py:\d+, .* then needs [23]\d\d MiB", leak["fixes"][0]["text"])
    assert answer["loaders"][0]["max_batch_size"] is None


@pytest.mark.slow
@pytest.mark.parametrize("script", ["draws_each_batch_afresh", "trains_unfed"])
def test_odd_ways_to_read_a_loader(tmp_path, script):
    answer = check(tmp_path, script, "--memory", "8g")
    assert (answer["verdict"], answer["files"]["created"], len(answer["loaders"])) == ("fits", ["done"], 1)


@pytest.mark.slow
def test_a_shuffle_buffer_levels_off(tmp_path):
    answer = check(tmp_path, "shuffle_buffer", "--memory", "8g")
    assert answer["findings"] == []
    assert next(use["bytes"] for use in answer["uses"] if "leaves behind" in use["what"]) == pytest.approx(
        1000 * 2**16, rel=0.1
    )


@pytest.mark.slow
def test_a_batch_of_many_tensors_is_named_and_stacking_offered(tmp_path):
    cause = finding(check(tmp_path, "many_tensors", prefix=FEW_FILES, code=1), "holds 500 tensors")
    assert any(re.match(r"stack .* then needs \d\d open files", fix["text"]) for fix in cause["fixes"])


@pytest.mark.slow
def test_shared_tensor_comes_first_where_its_copy_fills_ram(tmp_path):
    answer = check(tmp_path, "shares_a_tensor", "--memory", "700m", "--shm-size", "1g", code=1)
    first, *_, last = finding(answer, "holds 300 MiB twice")["fixes"]
    assert re.fullmatch(r"use mmaptool.torch.shared_tensor .* then needs 4\d\d MiB", first["text"])
    assert last["options"][0] == "--memory"


@pytest.mark.slow
def test_a_tensor_that_a_launcher_shares_is_named_and_cured(tmp_path):
    check(tmp_path, "shares_before_spawning", "--save", "saved")
    for memory, cure in (("700m", "shared_tensor"), ("4g", "mmaptool run")):
        found = mmaptool.check(from_file=tmp_path / "saved", memory=memory, shm_size="256m").findings[0]
        assert "share_memory_() at scripts.py" in found.message and cure in found.fixes[0].text


@pytest.mark.slow
def test_run_is_the_first_fix_for_a_small_shm_and_the_job_then_finishes(tmp_path):
    (tmp_path / "my job.py").write_text(
        "import torch\n"
        "rows = torch.ones(320, 2**16).share_memory_()\n"
        "for batch in torch.utils.data.DataLoader(rows, 32, num_workers=4):\n"
        "    torch.nn.Identity()(batch)\n"
    )
    limits, small = ["--memory", "2g", "--shm-size", "64m"], private_tmpfs("64m")
    before = cli_json("check", *limits, "--", sys.executable, "my job.py", cwd=tmp_path, code=1)
    offered = re.match(
        r"start the job with `mmaptool (.*)`; the job then needs", before["findings"][0]["fixes"][0]["text"]
    )
    cured = shlex.split(offered[1])
    cli(*cured, prefix=small, cwd=tmp_path)

    after = cli_json("check", *limits, "--save", "saved", "--", *MMAPTOOL, *cured, prefix=small, cwd=tmp_path)
    assert after["verdict"] == "fits" and after["peak"]["shm"] < MiB
    assert after["peak"]["ram"] == pytest.approx(before["peak"]["ram"], rel=0.15)
    [tiny] = mmaptool.check(from_file=tmp_path / "saved", memory="2g", shm_size="64k").findings
    assert tiny.code == "shm-full" and not any("mmaptool run" in fix.text for fix in tiny.fixes)


@pytest.mark.slow
def test_a_huge_mapping_costs_page_tables_and_stays_cached_in_part(tmp_path):
    with open(tmp_path / "rows.bin", "wb") as file:
        file.truncate(191 * GiB)
    answer = check(tmp_path, "maps_a_huge_file", "--memory", "4g")
    assert (answer["uses"][0]["what"], answer["uses"][0]["bytes"]) == (
        "page tables",
        pytest.approx(4 * 191 * GiB / 512, rel=0.05),
    )
    assert any("(1%) can stay cached" in note for note in answer["notes"])


@pytest.mark.slow
def test_a_fork_server_that_holds_torch_is_counted_once(tmp_path):
    answer = check(tmp_path, "preloads_torch", "--memory", "8g")
    assert answer["peak"]["ram"] == pytest.approx((2 * 150 + 4 * 12) * MiB, rel=0.1)


@pytest.mark.slow
def test_the_start_method_is_that_of_the_scripts_own_python(tmp_path):
    """As under Python 3.14, whose default is forkserver."""
    (tmp_path / "sitecustomize.py").write_text(
        "import multiprocessing as m\nm.get_all_start_methods = lambda: ['forkserver', 'fork', 'spawn']"
    )
    answer = check(tmp_path, "long_epoch", "--memory", "8g", env={"PYTHONPATH": str(tmp_path)})
    assert next(use["bytes"] for use in answer["uses"] if use["what"] == "2 workers (forkserver)") > 2 * 130 * MiB


@pytest.fixture(scope="module")
def checked_from_python(tmp_path_factory):
    """Give a report, and its saved measurement. The script also asserts that a tensor subclass keeps its attributes."""
    folder = tmp_path_factory.mktemp("has-options")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        report = mmaptool.check([sys.executable, SCRIPTS, "has_options"], memory="2g", shm_size="1g", save="saved.json")
    return report, folder / "saved.json"


def test_python_gives_the_commands_answer(checked_from_python):
    report, saved = checked_from_python
    phases = [phase.name for phase in report.phases]
    assert (report.verdict, phases) == ("fits", ["start-up", "train", "evaluate", "train"])
    assert report.to_dict() == invoke_json("check", "--from", saved, "--memory", "2g", "--shm-size", "1g")


def test_a_fix_is_in_the_scripts_own_options_and_names(checked_from_python):
    _, saved = checked_from_python
    shown = invoke("check", "--shm-size", "32m", "--from", saved, code=1).stdout
    assert "or: use --workers 2 for Images (train)" in shown
    assert re.search(r"Images \(evaluate\) at scripts.py:\d+: 6 workers.*\n  - read all 64 rows", shown)
    assert "Subset" not in shown
    assert not re.search(r"workers[= ]\d{3}", shown)


@pytest.mark.slow
def test_files_in_shm_are_counted_whoever_put_them_there(tmp_path):
    stage = 'mkdir /dev/shm/staged; cd /dev/shm/staged; : > labels; head -c 32M /dev/zero > data; cd "$OLDPWD"; "$@"; :'
    launcher = ["sh", "-c", stage, "-", sys.executable]
    answer = check(tmp_path, "fills_shm", "--shm-size", "64m", launcher=launcher, prefix=private_tmpfs("128m"), code=1)
    assert answer["peak"]["shm"] == pytest.approx((32 + 64) * MiB, abs=MiB)


@pytest.mark.slow
def test_each_program_of_a_shell_script_is_rehearsed(tmp_path):
    launcher = ["sh", "-c", '"$0" "$1" trains_unfed && "$0" "$@"', sys.executable]
    answer = check(tmp_path, "shares_a_tensor", "--memory", "8g", launcher=launcher)
    assert [each["batch_size"] for each in answer["loaders"]] == [1, 50]
    assert answer["peak"]["ram"] == pytest.approx((150 + 600) * MiB, rel=0.05)


def test_a_python_that_cannot_be_seen_into_is_stopped(tmp_path):
    error = check(tmp_path, "hangs", launcher=["env", "PYTHONPATH=.", sys.executable], code=2)["error"]
    assert "cannot see into" in error["cause"]
    assert "$PYTHONPATH" in error["hint"]


@pytest.mark.parametrize("text", [b"true\n", b"#!/bin/sh\r\ntrue\r\n"])
def test_a_wrapper_that_cannot_be_run(tmp_path, text):
    (wrapper := tmp_path / "train.sh").write_bytes(text)
    wrapper.chmod(0o755)
    error = invoke("check", "--", wrapper, code=2).stderr
    assert "#!/bin/bash" in error
    assert "Traceback" not in error


def test_a_crash_is_the_scripts_own(tmp_path):
    error = cli("check", "--", sys.executable, SCRIPTS, "crashes", cwd=tmp_path, code=2).stderr
    assert "your code raised an exception while taking batches" in error
    assert "AssertionError: in the third step" in error
    assert not (tmp_path / "finally").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", sys.executable, "-c", "pass"], "made no DataLoader"),
        (["--", sys.executable, "-c", "raise SystemExit(3)"], "ended with status 3"),
        (["--timeout", 0.2, "--", sys.executable, "-c", "import time; time.sleep(600)"], "hangs"),
        (["--", "no-such-program"], "cannot run 'no-such-program'"),
        (["--epochs", 0, "--", sys.executable], "--epochs is 0"),
        (["--data-scale", 0, "--", sys.executable], "--data-scale is 0"),
        (["--cpus", 0, "--", sys.executable], "--cpus is 0"),
        (["--from", "saved.json", "--", sys.executable], "runs no command"),
        (["--save", "no/such/folder.json", "--", sys.executable], "cannot save"),
        (["--save", __file__, "--", sys.executable], "is not a saved measurement"),
        ([], "no command"),
        (["--memory", "lots", "--", sys.executable], "lots"),
    ],
)
def test_what_cannot_be_checked_is_said(words, message):
    assert message in " ".join(invoke("check", *words, code=2).stderr.split())


@pytest.mark.slow
def test_a_step_that_never_ends_leaves_the_rest_unseen_and_gives_no_figure(tmp_path):
    answer = check(tmp_path, "hangs", "--timeout", 20, "--memory", "8g")
    assert answer["verdict"] == "unknown"
    assert re.match("the time ran out.* what follows did not run", answer["unseen"][0])
    assert (answer["loaders"][0]["max_workers"], answer["loaders"][0]["max_batch_size"]) == (None, None)


@pytest.mark.slow
def test_ctrl_c_leaves_nothing(tmp_path):
    (work := tmp_path / "work").mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        command = [*MMAPTOOL, "check", "--", sys.executable, SCRIPTS, "hangs"]
        options = {"cwd": work, "env": os.environ | {"TMPDIR": scratch}, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            command, **options, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        ) as process:
            assert process.stdout.readline().startswith("pid ")
            children = psutil.Process(process.pid).children(recursive=True)
            assert os.listdir(scratch)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
        assert os.listdir(scratch) == os.listdir(work) == []


@pytest.mark.trainers
@pytest.mark.parametrize(
    ("script", "launcher", "ranks", "loaders"),
    [
        ("distributed", LAUNCH, 2, [(2, 4)]),
        ("accelerate", LAUNCH, 2, [(2, 4), (1, 8)]),
        ("lightning 1", [sys.executable], 1, [(2, 4), (1, 8)]),
        ("lightning 2", [sys.executable], 2, [(2, 4), (1, 8)]),
        ("transformers", [sys.executable], 1, [(2, 4), (2, 8)]),
        ("transformers often", [sys.executable], 1, [(2, 4), (2, 8)]),
    ],
)
def test_trainers_and_launchers(tmp_path, script, launcher, ranks, loaders):
    pytest.importorskip({"distributed": "torch"}.get(script, script.split()[0]))
    answer = check(tmp_path, script, "--memory", "8g", launcher=launcher, env={"ACCELERATE_USE_CPU": "1"})
    assert answer["verdict"] == "fits", answer["findings"]
    assert [(each["workers"], each["batch_size"]) for each in answer["loaders"]] == loaders
    assert all(each["coverage"] == 1 for each in answer["loaders"])
    assert ranks * 6 * MiB <= answer["peak"]["shm"] < ranks * 21 * MiB
    if "lightning" in script:  # by the kernel's count in a real run, where it validates beside a full training queue
        assert answer["peak"]["shm"] == pytest.approx(ranks * 12.14 * MiB, rel=0.1)
    assert "done" in answer["files"]["created"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_loading_its_hooks_brings_no_garbage_collection_forward(tmp_path):
    """A full one that came in the workers, and not after them, would make each copy tens of MiB."""
    (tmp_path / "train.py").write_text("""
import gc, sys
def note(*_):
    if "mmaptool_inside.hooks" in sys.modules and "install" not in vars(sys.modules["mmaptool_inside.hooks"]):
        print("collected during the import", file=sys.stderr)
gc.callbacks.append(note)
import torch
assert gc.isenabled() and "mmaptool_inside.hooks" in sys.modules
for batch in torch.utils.data.DataLoader(range(20)):
    pass
""")
    assert "collected during" not in cli("check", "--", sys.executable, "train.py", cwd=tmp_path).stderr
