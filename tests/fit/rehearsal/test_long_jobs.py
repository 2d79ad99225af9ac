"""A long job is rehearsed to its end, and what comes late in it is counted. Each right figure is by construction."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mmaptool
from tests.fit.rehearsal.test_check import LAUNCH
from tests.support import MiB, cli_json, linux_only, slow

JOBS = Path(__file__).with_name("long_jobs.py")

pytestmark = linux_only


def check(folder, job, *options, launcher=(sys.executable,)):
    return cli_json("check", "--memory", "8g", *options, "--", *launcher, JOBS, *job.split(), cwd=folder)


@pytest.fixture(scope="module")
def answer_for(tmp_path_factory):
    """Give a function that checks a job. These two mostly sleep, so asking for either runs both at once."""
    together, answers = ("counts_in_a_while", "joins_its_predictions"), {}

    def answer_for(job):
        if job not in answers:
            with ThreadPoolExecutor() as pool:
                for each in together if job in together else [job]:
                    answers[each] = pool.submit(check, tmp_path_factory.mktemp("job"), each, "--save", "saved.json")
        return answers[job].result()

    return answer_for


def beyond_start_up(answer):
    return (answer["peak"]["ram"] - answer["phases"][0]["ram"]) / MiB


@pytest.mark.parametrize(
    ("job", "end"),
    [
        ("counts_in_a_while", "600001"),
        slow("counts_batches", "49999"),
        slow("counts_through_epochs", "999-250000"),
        slow("accumulates_in_a_progress_bar", "49999"),
        slow("streams_for_so_many_steps", "80000"),
        *(slow(f"evaluates_by_a_helper {kind}", "50000") for kind in ("class", "share", "list", "clock")),
    ],
)
def test_it_evaluates_on_its_schedule_and_ends_with_its_true_counts(answer_for, job, end):
    answer = answer_for(job)
    assert (answer["verdict"], answer["files"]["created"]) == ("fits", [f"stopped-at-{end}"])
    assert beyond_start_up(answer) == pytest.approx(300, abs=20)


@pytest.mark.parametrize(
    ("job", "mebibytes"),
    [
        ("joins_its_predictions", 2 * 500),
        slow("keeps_through_the_epochs keeps", 1000),
        slow("keeps_through_the_epochs clears", 50),
        slow("fills_a_replay_buffer", 500),
        slow("keeps_now_and_then", 800),
        slow("leaks_after_a_warm_up", 1000),
        slow("leaks_a_little_in_slow_steps", 1000),
        slow("keeps_python_floats_in_slow_steps", 1012),
        slow("keeps_a_little_now_and_then", 1000),
        slow("keeps_a_little_of_each_evaluation", 1000),
        slow("sizes_its_model_by_a_pass", 300),
        slow("records_an_episode 300", 300),
        slow("saves_a_copy", 400),
        slow("needs_every_prediction 200", 300),
    ],
)
def test_what_is_kept_is_carried_to_its_true_length(answer_for, job, mebibytes):
    answer = answer_for(job)
    assert answer["verdict"] == "fits"
    assert beyond_start_up(answer) == pytest.approx(mebibytes, rel=0.05, abs=15)


@pytest.mark.slow
def test_a_cache_that_a_slow_dataset_has_only_begun_to_fill_never_fits(tmp_path):
    answer = cli_json("check", "--memory", "2g", "--", sys.executable, JOBS, "caches_slowly", cwd=tmp_path, code=None)
    assert answer["verdict"] in ("tight", "fails")
    assert answer["findings"][0]["needed"] == pytest.approx(600_000 * MiB / 64, rel=0.25)


@pytest.mark.slow
def test_what_python_itself_keeps_in_the_first_steps_is_no_leak(tmp_path):
    assert check(tmp_path, "keeps_nothing_for_long", "--memory", "1g")["verdict"] == "fits"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "unseen"),
    [
        ("needs_every_prediction 30000", "after steps were skipped, the script failed (AssertionError: a prediction"),
        ("evaluates_at_random", "was never read"),
        ("records_an_episode 30000", "a trained model may take it further"),
    ],
)
def test_what_did_not_run_is_listed_and_never_fits(tmp_path, job, unseen):
    answer = check(tmp_path, job)
    assert answer["verdict"] == "unknown"
    assert [unseen in each for each in answer["unseen"]] == [True]


@pytest.mark.slow
def test_a_short_run_with_no_loader_is_carried_to_more_epochs_and_data(tmp_path):
    as_it_is = check(tmp_path, "keeps_each_epoch", "--save", "saved.json")["peak"]["ram"]
    for keywords, more in (({"epochs": 30}, 27 * 20), ({"data_scale": 50}, 49 * 3)):
        report = mmaptool.check(from_file=tmp_path / "saved.json", **keywords)
        assert (report.peak.ram - as_it_is) / MiB == pytest.approx(more, rel=0.1)


@pytest.mark.slow
def test_a_compiled_model_sees_none_of_the_stand_ins(tmp_path):
    assert check(tmp_path, "is_compiled")["verdict"] == "fits"


@pytest.mark.slow
def test_a_script_finds_the_targets_gpu(tmp_path):
    answer = check(tmp_path, "asks_for_cuda", "--gpu-memory", "16g")
    assert answer["files"]["created"] == ["cuda", "model.pt"]
    assert (answer["verdict"], answer["gpu"]["stand_in"]) == ("fits", True)


@pytest.mark.slow
def test_each_size_of_a_sweep_is_measured(tmp_path):
    answer = check(tmp_path, "grows_its_images")
    assert [round(each["batch_bytes"] / MiB) for each in answer["loaders"]] == [2, 4, 2, 16]
    assert answer["peak"]["shm"] == pytest.approx(4 * 16 * MiB, abs=3 * MiB)


@pytest.mark.slow
def test_ranks_skip_alike_and_only_one_of_them_evaluates(tmp_path):
    answer = check(tmp_path, "ranks", launcher=LAUNCH)
    assert answer["verdict"] == "fits"
    assert beyond_start_up(answer) == pytest.approx(300, abs=30)


@pytest.mark.trainers
@pytest.mark.parametrize(("length", "steps"), [("epochs", 900 * 10_000), ("steps", 2_345_678)])
def test_lightning_validates_saves_and_tests(tmp_path, length, steps):
    pytest.importorskip("lightning")
    answer = check(tmp_path, f"lightning {length}")
    assert [phase["name"] for phase in answer["phases"]] == ["start-up", "train", "evaluate", "save", "evaluate"]
    assert f"stopped-at-{steps}" in answer["files"]["created"]
    assert (answer["verdict"], beyond_start_up(answer)) == ("fits", pytest.approx(500, abs=30))


@pytest.mark.trainers
def test_the_trainers_metric_gets_every_logit(tmp_path):
    pytest.importorskip("transformers")
    answer = check(tmp_path, "transformers")
    assert {phase["name"] for phase in answer["phases"]} == {"start-up", "train", "evaluate", "save"}
    assert (answer["verdict"], beyond_start_up(answer)) == ("fits", pytest.approx(2 * 500, rel=0.05))
