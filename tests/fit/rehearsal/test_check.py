import json
import math
import os
import platform
import sys
from pathlib import Path

import psutil
import pytest

from mmaptool.units import MiB
from tests.support import cli, cli_json, invoke, linux_only, private_tmpfs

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
    assert "num_workers=2 for Images (scripts.py:" in fixes


def test_the_script_never_finishes_and_leaves_nothing(two_loaders):
    folder, _, _ = two_loaders
    assert not {"epoch", "finally", "atexit", "sigterm"} & set(os.listdir(folder))
    assert [(folder / name).read_text() for name in ("model.pt", "log.txt", "segments")] == ["old", "old", ""]
    assert not psutil.pid_exists(int((folder / "left").read_text().split()[0]))


def test_its_output_and_its_own_sitecustomize_are_kept(two_loaders):
    assert "their site\ntraining" in "\n".join(
        line for line in two_loaders[2].splitlines() if line in ("their site", "training")
    )


def test_a_leak_is_carried_through_the_epochs_and_a_cache_to_its_end(tmp_path):
    answer = check(tmp_path, "leaks_and_caches 500", "--memory", "1g")
    assert "KiB a sample of Leaky, and self.log grows too" in finding(answer, "Leaky")["message"]
    assert "each worker ends up with 100% of the samples" in finding(answer, "Cached")["message"]
    assert answer["peak"]["ram"] > (150 + 4 * 64) * MiB
    [note] = [note for note in answer["notes"] if "a limit is reached after" in note]
    assert int(note.split()[-2]) == pytest.approx((1024 * MiB - answer["peak"]["ram"]) / (4096 * 2100), rel=0.15)
    assert finding(answer, "the script runs 500 epochs")["verdict"] == answer["verdict"] == "tight"


@pytest.mark.slow
@pytest.mark.skipif(not "2.33" <= platform.libc_ver()[1] < "2.39", reason="the holes are those of this glibc")
def test_the_holes_of_a_long_epoch_make_it_tight_and_the_fix_closes_them(tmp_path):
    fixed = check(tmp_path, "long_epoch", "--memory", "8g", env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    usual = check(tmp_path, "long_epoch", "--memory", "8g")
    # Real workers have come to keep 130 samples each, which for these two is 130 MiB, and the peak counts half.
    assert usual["peak"]["ram"] - fixed["peak"]["ram"] == pytest.approx(65 * MiB, rel=0.3)
    answer = check(tmp_path, "long_epoch", "--memory", int(usual["peak"]["ram"] / 0.89))
    holes = finding(answer, "that the workers have freed")
    assert holes["verdict"] == answer["verdict"] == "tight"
    assert holes["fixes"][0]["text"].endswith("MALLOC_MMAP_THRESHOLD_=65536")
    assert answer["loaders"][0]["max_workers"] == 1


@pytest.mark.slow
def test_a_subset_is_read_whole_and_a_draw_with_replacement_is_not(tmp_path):
    answer = check(tmp_path, "samplers", "--memory", "8g", "--shm-size", "12m")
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
def test_kept_batches_and_a_loader_to_come(tmp_path):
    few_files = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "-"]
    answer = check(tmp_path, "keeps_batches", prefix=few_files, code=1)
    kept = finding(answer, "keeps 1 tensor")
    assert (kept["code"], kept["verdict"]) == ("open-files", "fails")
    assert finding(answer, "makes a DataLoader that the script had not come to")["verdict"] == "unknown"


@pytest.mark.slow
def test_what_is_kept_is_put_down_to_its_own_loader(tmp_path):
    answer = check(tmp_path, "keeps_other_batches", "--shm-size", "64m", code=1)
    assert answer["peak"]["shm"] == pytest.approx((4 + 100 + 30) * MiB, abs=10 * MiB)
    assert finding(answer, "keeps 30 tensors (30 MiB) of a pass")["verdict"] == "fails"
    assert finding(answer, "after 100 steps")["verdict"] == "fails"


@pytest.mark.slow
def test_a_leak_under_accumulation_and_of_no_known_length_is_tight(tmp_path):
    answer = check(tmp_path, "accumulates_and_leaks", "--memory", "1g")
    assert finding(answer, "the training loop keeps 1 MiB of each step")
    assert finding(answer, "does not show how long it runs")["verdict"] == answer["verdict"] == "tight"


@pytest.mark.slow
def test_a_leak_shows_between_rare_updates_and_no_larger_batch_escapes_it(tmp_path):
    answer = check(tmp_path, "accumulates_for_long", "--memory", "1g", code=1)
    assert finding(answer, "the training loop keeps 1 MiB of each step")["verdict"] == "fails"
    assert answer["loaders"][0]["max_batch_size"] is None


@pytest.mark.slow
def test_a_new_iterator_for_each_step_is_one_loop(tmp_path):
    assert check(tmp_path, "draws_each_batch_afresh", "--memory", "8g")["verdict"] == "fits"
    assert not (tmp_path / "done").exists()


@pytest.mark.slow
def test_compiled_writers_replace_no_checkpoint(tmp_path):
    before = dict.fromkeys(["model.safetensors", "model.h5"], b"old")
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    assert check(tmp_path, "saves_from_compiled_code", "--memory", "8g")["verdict"] == "fits"
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize(("copy", "verdict"), [("copyfile", "fits"), ("copy2", "unknown")])
def test_a_script_finds_what_it_saved_or_is_not_blamed(tmp_path, copy, verdict):
    for name in ("model.pt", "best.pt"):
        (tmp_path / name).write_text("old")
    answer = check(tmp_path, f"saves_at_once {copy}", "--memory", "8g")
    assert answer["verdict"] == verdict
    assert verdict == "fits" or finding(answer, "as it looked for model.tmp, which it had been kept from writing")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.pt": "old", "best.pt": "old"}


@pytest.mark.slow
def test_training_that_reads_no_loader_is_stopped(tmp_path):
    answer = check(tmp_path, "trains_unfed list", "--memory", "8g")
    assert finding(answer, "while no DataLoader was being read")["verdict"] == answer["verdict"] == "unknown"
    assert "trains before it reads any DataLoader" in check(tmp_path, "trains_unfed none", code=2)["error"]["cause"]
    assert not (tmp_path / "done").exists()


@pytest.mark.slow
def test_files_in_shm_are_counted_whoever_put_them_there(tmp_path):
    stage = 'mkdir /dev/shm/staged; cd /dev/shm/staged; : > labels; head -c 32M /dev/zero > data; cd "$OLDPWD"; "$@"; :'
    launcher = ["sh", "-c", stage, "-", sys.executable]
    answer = check(tmp_path, "fills_shm", "--shm-size", "64m", launcher=launcher, prefix=private_tmpfs("128m"), code=1)
    assert answer["peak"]["shm"] == pytest.approx((32 + 64) * MiB, abs=MiB)
    assert any("whatever the shell would run after" in note for note in answer["notes"])


def test_a_python_that_cannot_be_seen_into_is_stopped(tmp_path):
    error = check(tmp_path, "trains_unfed list", launcher=["env", "PYTHONPATH=.", sys.executable], code=2)["error"]
    assert "cannot see into" in error["cause"]
    assert "$PYTHONPATH" in error["hint"]
    assert not (tmp_path / "done").exists()


@pytest.mark.parametrize("text", [b"true\n", b"#!/bin/sh\r\ntrue\r\n"])
def test_a_wrapper_that_cannot_be_run(tmp_path, text):
    (wrapper := tmp_path / "train.sh").write_bytes(text)
    wrapper.chmod(0o755)
    error = cli("check", "--", wrapper, code=2).stderr
    assert "#!/bin/bash" in error
    assert "Traceback" not in error


def test_a_crash_is_the_scripts_own(tmp_path):
    error = cli("check", "--", sys.executable, SCRIPTS, "crashes", cwd=tmp_path, code=2).stderr
    assert "your code raised an exception while taking training steps" in error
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
        (["--memory", "lots", "--", sys.executable], "lots"),
    ],
)
def test_what_cannot_be_checked_is_said(words, message):
    assert message in " ".join(invoke("check", *words, code=2).stderr.split())


@pytest.mark.slow
def test_a_step_that_hangs(tmp_path):
    error = cli("check", "--timeout", 30, "--", sys.executable, SCRIPTS, "hangs", cwd=tmp_path, code=2).stderr
    assert "the time ran out while taking training steps" in " ".join(error.split())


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
    if "lightning" in script:  # it holds one batch beside the queue, and its sanity check leaves two of 2 MiB waiting
        assert answer["peak"]["shm"] == pytest.approx(ranks * 9 * MiB, abs=MiB / 2)
    assert not (tmp_path / "done").exists()
    assert not list(tmp_path.glob("**/*checkpoint*"))


@pytest.mark.slow
def test_loading_its_hooks_brings_no_garbage_collection_forward(tmp_path):
    """A full one that came in the workers, and not after them, would make each copy tens of MiB."""
    (tmp_path / "train.py").write_text("""
import gc, sys
def note(*_):
    if "mmaptool_inside.session" in sys.modules and "install" not in vars(sys.modules["mmaptool_inside.session"]):
        print("collected during the import", file=sys.stderr)
gc.callbacks.append(note)
import torch
assert gc.isenabled() and "mmaptool_inside.session" in sys.modules
for batch in torch.utils.data.DataLoader(range(20)):
    pass
""")
    assert "collected during" not in cli("check", "--", sys.executable, "train.py", cwd=tmp_path).stderr
