"""Scripts that `check` has been wrong about, or whose files it has changed. They lie beside the public test data.

Each is rehearsed in both shapes of containment, among files that it would destroy.
"""

import os
import shutil
import sys

import numpy as np
import pytest

import mmaptool
from tests.fit.containment.shapes import SHAPES
from tests.support import MiB, cli_json, linux_only, run, slow

pytestmark = linux_only

OLD_FILES = ("results.csv", "weights/best.pt", "args.yaml", "metrics.csv", "last.ckpt", "samples.png")


@pytest.fixture(params=SHAPES)
def rehearse(request, public_data, tmp_path):
    """Runs a script, sees that the whole tree is as it was, and gives a function that judges it for any limits."""
    scripts, work, saved = public_data.parent / "scripts", tmp_path / "work", tmp_path / "saved.json"
    if not scripts.is_dir():
        pytest.skip("there are no scripts beside MMAPTOOL_TEST_DATA")
    for name in OLD_FILES:
        (work / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (work / "out" / name).write_bytes(b"old" * 2**18)
    prefix = SHAPES[request.param]()

    def rehearse(script, *arguments, options=(), env=None):
        shutil.copyfile(scripts / script, work / script)
        before = tree(work)
        command = ["--save", saved, *options, "--", sys.executable, script, *arguments]
        answer = cli_json("check", *command, prefix=prefix, cwd=work, env=env, code=None)
        assert "error" not in answer
        assert tree(work) == before
        assert f'"containment": "{request.param}"' in saved.read_text()
        return lambda **limits: mmaptool.check(from_file=saved, **{"memory": "16g", "shm_size": "8g", **limits})

    rehearse.folder, rehearse.scripts = work, scripts
    return rehearse


def tree(folder):
    def facts(path):
        status = os.lstat(path)
        contents = path.read_bytes() if path.is_file() and status.st_size < MiB else None
        return status.st_mode, status.st_size, status.st_mtime_ns, contents

    return {path: facts(path) for path in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize(
    ("script", "created", "changed", "removed"),
    [
        ("start_up_destroys.py", ["out/train.log"], ["out/args.yaml"], ["out/results.csv", "out/weights"]),
        slow(
            "writes_in_the_loop.py",
            ["out/step_5/model.pt"],
            ["out/last.ckpt", "out/metrics.csv", "out/samples.png"],
            [],
        ),
        slow("name_is_taken.py", ["exp/out.log"], [], []),
        slow("needs_its_terminal.py", [], [], []),
    ],
)
def test_what_a_real_run_would_touch_is_listed(rehearse, script, created, changed, removed):
    answer = rehearse(script)().to_dict()
    assert (answer["verdict"], answer["files"]) == (
        "fits",
        {"created": created, "changed": changed, "removed": removed},
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "true_peaks"),
    [
        # The lowest and the highest of 16 real runs: how many 20 MiB blocks the heap keeps is chance.
        ("validation_is_larger.py", [1544, 1797]),
        ("oversampled_leak.py", [1233]),
        ("loss_keeps_its_graph.py", [681]),
        ("no_dataloader.py", [225]),
        ("loader_made_to_evaluate.py", [150]),
    ],
)
def test_the_peak_is_that_of_a_real_run(rehearse, script, true_peaks):
    judge = rehearse(script)
    low, high = min(true_peaks) * MiB, max(true_peaks) * MiB
    assert 0.9 * low <= judge().peak.ram <= 1.1 * high
    assert [judge(memory=int(memory)).verdict for memory in (0.8 * low, 1.3 * high)] == ["fails", "fits"]


@pytest.mark.slow
def test_an_array_in_ram_is_named_and_the_first_cure_works(rehearse):
    np.lib.format.open_memmap(rehearse.folder / "x.npy", "w+", "float32", (200_000, 1024))
    [finding] = rehearse("array_in_ram.py")(memory="768m").findings
    assert (finding.verdict, finding.message.splitlines()[0]) == ("fails", "self.x is a 781 MiB np.ndarray in RAM")
    first, second, last = (fix.text for fix in finding.fixes)
    assert 'mmap_mode="r"' in first and "mmaptool convert" in second and "2g" in last.lower()
    cured = rehearse.folder / "cured.py"
    cured.write_text(
        (rehearse.scripts / "array_in_ram.py").read_text().replace('"x.npy")\n', '"x.npy", mmap_mode="r")\n')
    )
    after = cli_json("check", "--full", "--memory", "768m", "--", sys.executable, cured, cwd=rehearse.folder)
    assert after["peak"]["ram"] == pytest.approx(float(first.split()[-2]) * MiB, rel=0.1)


@pytest.mark.slow
def test_the_heaps_of_mmaptools_own_workers_are_trimmed(rehearse):
    run([sys.executable, rehearse.scripts / "heap_grows.py", rehearse.folder / "data", "write"])
    assert rehearse("heap_grows.py", "data")(memory="640m").verdict == "fits"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options", "env", "workers"),
    [
        ("hard_coded_cuda.py", [], {}, 8),
        ("stateful_loader.py", [], {}, 8),
        ("stateful_loader.py", [], {"PEEK": "1"}, 8),
        ("workers_depend_on_the_machine.py", ["--cpus", 32], {"BY": "cpus"}, 32),
        ("workers_depend_on_the_machine.py", ["--gpu-memory", "16g"], {}, 8),
    ],
)
def test_the_targets_workers_fill_its_shm(rehearse, script, options, env, workers):
    if "stateful" in script:
        pytest.importorskip("torchdata")
    judge = rehearse(script, options=options, env=env)
    finding = judge(shm_size="64m").findings[0]
    batch = 16 * 3 * 224 * 224 * 4
    assert (finding.code, finding.verdict, finding.needed) == (
        "shm-full",
        "fails",
        pytest.approx((2 * workers + 2) * batch, rel=0.01),
    )
    # A script that needs a GPU is not known to fit until one is named.
    # Nor is one with a loader that it never reads, if this machine is so busy that steps were skipped.
    report = judge()
    may_read_more = "stateful" in script and not env and any("skipped" in each for each in report.assumptions)
    assert report.verdict == ("unknown" if "cuda" in script or may_read_more else "fits")


@pytest.mark.slow
def test_a_loop_in_a_generator_does_not_overlap_its_validation(rehearse):
    report = rehearse("loop_in_a_generator.py")(shm_size="64m")
    assert report.verdict == "fits"
    assert report.peak.shm < 7 * 12 * 3 * 224 * 224 * 4
