"""A saved measurement is judged for any target, with no run.

The kept one is of a script that holds 400 and 40 rows of 256 KiB in `self.x`, and trains on the first for three epochs
with 4 workers and batches of 16, keeping 1 MiB of each step. It validates with 2 workers and batches of 4, and saves.
"""

import json
import re
import sys
from pathlib import Path

import pytest

import mmaptool
from tests.fit.hosts import gpu, linux
from tests.support import GiB, MiB, invoke, run

KEPT = Path(__file__).with_name("measurement-version-1.json")


def judge(path=KEPT, **keywords):
    return mmaptool.check(from_file=path, **{"host": linux(), **keywords})


def edited(folder, change):
    saved = json.loads(KEPT.read_text())
    change(saved)
    (folder / "edited.json").write_text(json.dumps(saved))
    return folder / "edited.json"


def use(report, words):
    return sum(each.size for each in report.fullest.uses if words in each.what) / MiB


def test_it_opens_whole():
    report = judge()
    assert (report.verdict, report.unseen, report.files.created) == ("fits", (), ("model.pt",))
    assert report.to_dict()["gpu"] is None
    assert [phase.name for phase in report.phases] == ["start-up", "train", "evaluate", "save"]
    assert [(each["name"], each["rows"], each["rows_read"]) for each in report.to_dict()["loaders"]] == [
        ("Rows (train)", 400, 400),
        ("Rows (evaluate)", 40, 40),
    ]
    assert (use(report, "self.x"), use(report, "loop at train.py")) == (100, pytest.approx(3 * 25, rel=0.03))


def test_judging_loads_no_torch():
    code = f"import mmaptool, sys; mmaptool.check(from_file={str(KEPT)!r}); print('torch' in sys.modules)"
    assert run([sys.executable, "-c", code]).stdout.strip() == "False"


@pytest.mark.parametrize(
    ("keywords", "data", "kept"),
    [({"data_scale": 100}, 11_000, 7500), ({"epochs": 30}, 100, 750), ({"ranks": 4}, 400, 300)],
)
def test_it_is_carried_to_more_data_epochs_and_ranks(keywords, data, kept):
    report = judge(**keywords)
    assert (use(report, "self.x"), use(report, "loop at train.py")) == pytest.approx((data, kept), rel=0.03)


def test_larger_data_is_cured_by_mapping_it_before_more_ram():
    found = judge(data_scale=100, epochs=1, memory="8g").findings[0]
    assert (found.verdict, found.message.splitlines()[0]) == ("fails", "self.x is a 9.77 GiB np.ndarray in RAM")
    assert 'mmap_mode="r"' in found.fixes[0].text
    assert found.fixes[-1].options[0] == "--memory"


@pytest.mark.parametrize(
    ("memory", "shm", "ranks", "failing"),
    [
        (1200, 96, 1, []),
        (200, 96, 1, ["host-oom-kill"]),
        (1200, 8, 1, ["shm-full"]),
        (300, 39, 1, ["host-oom-kill", "shm-full"]),
        (777, 96, 2, ["host-oom-kill"]),
        (1200, 63, 2, ["shm-full"]),
        (1199, 96, 3, ["host-oom-kill", "shm-full"]),
    ],
)
def test_a_limit_that_is_raised_as_its_fix_says_is_met(memory, shm, ranks, failing):
    limits = {"memory": memory * MiB, "shm_size": shm * MiB, "ranks": ranks}
    report = judge(**limits)
    assert sum(each.size for each in report.fullest.uses) == report.peak.ram == max(each.ram for each in report.phases)
    failures = [each for each in report.findings if each.verdict == "fails"]
    assert sorted({each.code for each in failures}) == failing
    assert ("shm-full" in failing) == (report.peak.shm > shm * MiB)
    raisings = set()
    for found in failures:
        [(option, size)] = [fix.options for fix in found.fixes if fix.options]
        raisings.add((found.code, option, size))
    for code, option, size in raisings:
        raised = judge(**limits | {option[2:].replace("-", "_"): size})
        assert code not in [each.code for each in raised.findings if each.verdict == "fails"]


def test_several_loaders_are_lowered_together_where_one_is_not_enough(tmp_path):
    def validate_in_larger_batches(saved):
        saved["loaders"][1]["surveys"] = saved["loaders"][0]["surveys"]

    fixes = judge(edited(tmp_path, validate_in_larger_batches), shm_size="32m").findings[0].fixes
    assert any(
        re.match(r"use num_workers=\d for Rows \(train\).* and num_workers=\d for Rows \(eval", fix.text)
        for fix in fixes
    )


def test_the_baseline_shows_what_grew(tmp_path):
    def shrink(saved):
        for growth in saved["growths"].values():
            growth["size"] /= 4

    baseline = edited(tmp_path, shrink)
    peak, *others = judge(baseline=baseline).to_dict()["baseline"]
    assert peak["after"] - peak["before"] == pytest.approx(75 * 0.75 * MiB, rel=0.05)
    assert any(each["what"].startswith("what the loop at train.py") for each in others)
    assert len(judge(baseline=KEPT).to_dict()["baseline"]) == 1
    assert re.search(
        r"since the baseline:\n  verdict: fits to fits\n  RAM at the peak: ",
        invoke("check", "--from", KEPT, "--baseline", baseline).stdout,
    )


@pytest.mark.parametrize(
    ("keywords", "asks", "unseen"),
    [
        ({"platform": "windows"}, False, "its workers were forked, and windows spawns them"),
        ({"cpus": 64}, True, "the script asks how many cores there are"),
        ({"gpu_memory": "16g"}, False, "its GPU memory was not measured"),
    ],
)
def test_a_target_on_which_the_script_would_act_otherwise_never_fits(tmp_path, keywords, asks, unseen):
    report = judge(edited(tmp_path, lambda saved: saved.update(asks_for_cores=asks)), **keywords)
    assert (report.verdict, [unseen in each for each in report.unseen]) == ("unknown", [True])


@pytest.mark.parametrize("in_use", [30 * GiB, None])
def test_what_others_hold_of_a_gpu_is_not_the_scripts(tmp_path, in_use):
    def share_a_gpu(saved):
        saved.update(gpus="real", gpu_in_use=in_use)
        saved["model"].update(gpu_rest=GiB, gpu_peak=4 * GiB, gpu_outside=30 * GiB + 512 * MiB)

    report = judge(edited(tmp_path, share_a_gpu), host=linux(gpus=[gpu(8 * GiB)]))
    assert (report.verdict, report.phases[1].gpu) == ("fits", 4.5 * GiB)
    assert (report.gpu.stand_in, sum(report.gpu.parts.values())) == (False, 4.5 * GiB)


def test_an_assumption_alone_never_fails(tmp_path):
    def pin(saved):
        saved["loaders"][0]["surveys"][0]["pin_memory"] = True

    limits = {"shm_size": "32m", "gpu_memory": "16g"}
    assert judge(**limits).verdict == "fails"
    assert [each.verdict for each in judge(edited(tmp_path, pin), **limits).findings if each.code == "shm-full"] == [
        "tight"
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda saved: saved.update(version=2), "expected version 1, found 2"),
        (lambda saved: saved.pop("scenes"), "no `scenes`"),
        (lambda saved: saved.update(scenes=[]), "it has no scene"),
        (lambda saved: saved["scenes"][1].update(peak="much"), r"scenes\[1\].peak: expected a whole number"),
        (lambda saved: saved["scenes"][1].update(loader=9), "refers to a loader"),
    ],
)
def test_a_damaged_measurement_is_refused(tmp_path, change, cause):
    with pytest.raises(mmaptool.MmaptoolError, match=cause):
        judge(edited(tmp_path, change))
