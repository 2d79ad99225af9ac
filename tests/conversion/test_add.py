"""--add gives a dataset further fields, and leaves every old file as it is."""

import os
import pickle
import random
import shutil

import numpy as np
import pytest

import mmaptool
from tests.conversion.helpers import (
    assert_mixed_samples,
    manifest_of,
    mixed_samples,
    numbered,
    read_dataset,
    saved,
    shard_rows,
    snapshot,
)
from tests.conversion.mortal import Mortal
from tests.support import ROOT, invoke, invoke_json, refused

STEPS = """
def double(batch):
    return {"double": batch["id"] * 2, "shout": [title.upper() for title in batch["title"]]}

def keep_all(batch):
    return {**batch, "double": batch["id"] * 2}

def evens(batch):
    return {"even": batch["id"][batch["id"] % 2 == 0]}
"""


@pytest.fixture
def dataset(out):
    mmaptool.write(out, mixed_samples(25), shard_rows=10)
    return out


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "added_fields.py"
    path.write_text(STEPS)
    return path


def flags(path, names):
    path.write_text("flag\n" + "".join(f"{name}\n" for name in names))
    return path


def identities(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*/0*")}


def test_no_old_file_is_rewritten(tmp_path, dataset):
    before, embeddings = identities(dataset), numbered(25, dtype="float32")
    command = "convert", saved(tmp_path / "e.npy", embeddings), "-o", dataset, "--add", "--field", "embedding=data"
    result = invoke_json(*command)
    assert (result["status"], result["rows"], result["account"]["rows_written"]) == ("added", 25, 25)
    fields = read_dataset(dataset)
    assert_mixed_samples(fields, range(25))
    np.testing.assert_array_equal(fields["embedding"], embeddings)
    np.testing.assert_array_equal(mmaptool.open(dataset)[[24, 3]]["embedding"], embeddings[[24, 3]])
    assert before.items() <= identities(dataset).items()
    assert manifest_of(dataset)["version"] == 1
    invoke("verify", dataset)
    assert invoke_json(*command)["status"] == "unchanged"


@pytest.mark.parametrize("seed", range(8))
def test_any_input_lines_up_with_any_shards(tmp_path, out, small_pieces, seed):
    chance, rows, raw = random.Random(seed), 0, {"format": "raw"} if seed % 3 == 0 else {}
    for _ in range(chance.randint(1, 4)):
        count = chance.randint(1, 120)
        samples = ({"id": number} for number in range(rows, rows + count))
        mmaptool.write(out, samples, append=True, shard_rows=chance.randint(1, 60) + 5, **raw)
        rows += count
    before, lists = shard_rows(out), [[number] * chance.randint(1, 5) for number in range(rows)]
    if seed % 2:  # The rows of a dataset are known at once, and those of JSON only once they are read.
        mmaptool.write(tmp_path / "in", ({"list": np.array(each)} for each in lists), shard_rows=chance.randint(7, 90))
    else:
        (tmp_path / "in").write_text("".join(f'{{"list": {each}}}\n' for each in lists))
    mmaptool.convert(tmp_path / "in", out, add=True)
    assert shard_rows(out) == before
    assert [row.tolist() for row in read_dataset(out)["list"]] == lists
    assert {path.suffix for path in out.glob("list/*")} == {".bin" if raw else ".npy"}


def test_map_computes_fields_from_the_dataset_itself(dataset, steps):
    command = "convert", dataset, "-o", dataset, "--add", "--map", f"{steps}:double"
    assert invoke(*command).stdout.startswith("Added fields to")
    fields = read_dataset(dataset)
    assert fields["double"].tolist() == list(range(0, 50, 2))
    assert fields["shout"] == [f"NÉ {number}" for number in range(25)]
    assert invoke_json(*command)["status"] == "unchanged"


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (24, {}, "the dataset has 25 rows, and the input gives 24"),
        (26, {}, "the dataset has 25 rows, and the input gives 26"),
        (25, {"field": "title=*"}, "already has a field named 'title'"),
        (25, {"field": "title=*", "force": True}, "already has a field named 'title'"),
        (25, {"shuffle": True}, "contradict"),
        (25, {"skip_bad": True}, "contradict"),
        (25, {"split": "a=0.5,b=0.5"}, "keeps the splits"),
    ],
)
@pytest.mark.parametrize("suffix", ["npy", "csv"])
def test_bad_input_changes_nothing(tmp_path, dataset, suffix, rows, options, message):
    before, source = snapshot(dataset), tmp_path / f"new.{suffix}"
    flags(source, range(rows)) if suffix == "csv" else saved(source, np.arange(rows))
    with refused(message):
        mmaptool.convert(source, dataset, add=True, **options)
    assert snapshot(dataset) == before
    mmaptool.convert(saved(tmp_path / "good.npy", np.arange(25)), dataset, add=True)


@pytest.mark.parametrize(("function", "message"), [("keep_all", "only new fields"), ("evens", "input gives 13")])
def test_a_function_must_give_one_new_value_for_each_row(dataset, steps, function, message):
    before = snapshot(dataset)
    assert message in invoke("convert", dataset, "-o", dataset, "--add", "--map", f"{steps}:{function}", code=2).stderr
    assert snapshot(dataset) == before


def test_there_must_be_a_dataset(tmp_path, out):
    with refused("needs a dataset"):
        mmaptool.convert(saved(tmp_path / "a.npy", np.arange(3)), out, add=True)
    assert not out.exists()


def test_force_replaces_an_added_field(tmp_path, dataset):
    mmaptool.convert(saved(tmp_path / "a.npy", np.zeros(25)), dataset, add=True)
    with refused("already has a field named 'data'"):
        mmaptool.convert(saved(tmp_path / "b.npy", np.ones(25)), dataset, add=True)
    mmaptool.convert(tmp_path / "b.npy", dataset, add=True, force=True)
    assert read_dataset(dataset)["data"].tolist() == [1] * 25
    assert len(os.listdir(dataset / "data")) == 3
    with refused("already has a field named 'data'"):
        mmaptool.convert(tmp_path / "a.npy", dataset, add=True)


def test_the_source_of_a_shuffled_dataset_is_refused(tmp_path, out):
    (tmp_path / "a.csv").write_text("a,b\n" + "".join(f"{n},{n}\n" for n in range(20)))
    mmaptool.convert(tmp_path / "a.csv", out, field="a", shuffle=True)
    with refused("would not line up"):
        mmaptool.convert(tmp_path / "a.csv", out, field="b", add=True)


def test_each_split_gains_the_field(tmp_path, out, steps):
    mmaptool.write(out, mixed_samples(20), split="train=0.75,val=0.25")
    mmaptool.convert(out, out, add=True, map=f"{steps}:double")
    train, val = flags(tmp_path / "train.csv", ["ok"] * 15), flags(tmp_path / "val.csv", ["bad"] * 5)
    with refused("has the splits train, val, and the inputs name train"):
        mmaptool.convert(train, out, add=True)
    with refused("the split val has 5 rows, and the input gives 6"):
        mmaptool.convert([train, flags(tmp_path / "val-6.csv", ["bad"] * 6)], out, add=True)
    mmaptool.convert([train, val], out, add=True, field="flag:category")
    for split, flag in ("train", "ok"), ("val", "bad"):
        opened = mmaptool.open(out, split=split)
        assert (opened["flag"] == flag).all()
        np.testing.assert_array_equal(opened["double"], opened["id"][:] * 2)


def test_a_dataset_with_added_fields_still_grows(tmp_path, out):
    day_1, day_2 = saved(tmp_path / "1.npy", numbered(3)), saved(tmp_path / "2.npy", numbered(2))
    mmaptool.convert(day_1, out)
    mmaptool.convert(flags(tmp_path / "1.csv", ["bad", "ok", "ok"]), out, add=True, field="flag:category")
    assert mmaptool.convert(day_1, out).to_dict()["status"] == "unchanged"
    with refused("fields that would be lost: flag"):
        mmaptool.convert([day_1, day_2], out, update=True)
    with refused("the new rows would lack flag"):
        mmaptool.convert(day_2, out, append=True)

    mmaptool.convert(day_2, tmp_path / "day", like=out)
    mmaptool.convert(flags(tmp_path / "2.csv", ["ok", "ok"]), tmp_path / "day", add=True, like=out)
    assert read_dataset(tmp_path / "day")["flag"].tolist() == [1, 1]
    mmaptool.convert(tmp_path / "day", out, append=True)
    assert read_dataset(out)["flag"].tolist() == [0, 1, 1, 1, 1]
    with refused("fields that would be lost: flag"):
        mmaptool.convert([day_1, day_2], out, update=True)


def test_a_copy_does_not_drop_added_fields(tmp_path, dataset):
    invoke("copy", dataset, tmp_path / "copy")
    mmaptool.convert(saved(tmp_path / "a.npy", np.ones(25)), tmp_path / "copy", add=True)
    assert "--add" in invoke("copy", dataset, tmp_path / "copy", "--update", code=2).stderr
    invoke("copy", tmp_path / "copy", dataset, "--update")
    assert snapshot(dataset) == snapshot(tmp_path / "copy")


def test_a_running_job_s_workers_see_the_dataset_that_it_opened(tmp_path, dataset):
    sent = pickle.dumps(mmaptool.open(dataset))
    mmaptool.convert(saved(tmp_path / "a.npy", np.arange(25)), dataset, add=True)
    assert list(pickle.loads(sent)[24]) == list(next(mixed_samples(1)))


@pytest.mark.parametrize("name", ["version-1-npy", "version-1-raw", "version-1-table"])
def test_datasets_of_earlier_releases_take_fields(tmp_path, out, name):
    shutil.copytree(ROOT / "tests/datasets" / name, out)
    before = read_dataset(out)
    scores = np.arange(manifest_of(out)["rows"]) / 2
    mmaptool.convert(saved(tmp_path / "a.npy", scores), out, add=True, field="score=data")
    assert repr(read_dataset(out)) == repr(before | {"score": scores})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_leaves_all_of_the_field_or_none(tmp_path, dataset):
    source, options = flags(tmp_path / "flags.csv", range(25)), {"add": True}
    with Mortal() as mortal:
        whole = shutil.copytree(dataset, tmp_path / "whole")
        changes = mortal.convert(source, whole, options)
        for die_at in range(changes, 0, -7):
            broken = shutil.copytree(dataset, tmp_path / str(die_at))
            assert mortal.convert(source, broken, options, die_at) is None
            assert repr(read_dataset(broken)) in (repr(read_dataset(dataset)), repr(read_dataset(whole)))
            mortal.convert(source, broken, options)
            assert snapshot(broken) == snapshot(whole)


def test_a_view_of_the_source_of_a_shuffled_dataset_is_refused(tmp_path, dataset):
    mmaptool.convert(dataset, tmp_path / "shuffled", field="id", shuffle=True)
    with refused("would not line up"):
        mmaptool.convert(mmaptool.open(dataset), tmp_path / "shuffled", field="title", add=True)


def test_only_the_user_can_say_that_a_file_follows_a_shuffle(tmp_path, out):
    mmaptool.write(out, ({"id": number} for number in range(20)), shuffle=True)
    before = snapshot(out)
    with refused("is shuffled"):
        mmaptool.convert(saved(tmp_path / "original.npy", np.arange(20) / 2), out, add=True)
    assert snapshot(out) == before
    mmaptool.convert(saved(tmp_path / "scores.npy", mmaptool.open(out)["id"][:] / 2), out, add=True, force=True)
    np.testing.assert_array_equal(read_dataset(out)["data"] * 2, read_dataset(out)["id"])


def test_the_same_files_in_another_order_are_refused(tmp_path, out):
    first, second = flags(tmp_path / "b.csv", [1]), flags(tmp_path / "a.csv", [9])
    mmaptool.convert(first, out, field="flag")
    mmaptool.convert(second, out, append=True)
    with refused("in another order"):
        mmaptool.convert(tmp_path / "*.csv", out, add=True, field="again=flag")
    mmaptool.convert([first, second], out, add=True, field="again=flag")
    assert read_dataset(out)["again"].tolist() == [1, 9]


def test_a_computed_field_is_not_up_to_date_once_another_is_replaced(tmp_path, dataset, steps):
    mmaptool.convert(saved(tmp_path / "a.npy", np.zeros(25)), dataset, add=True)
    mmaptool.convert(dataset, dataset, add=True, map=f"{steps}:double")
    mmaptool.convert(saved(tmp_path / "b.npy", np.ones(25)), dataset, add=True, force=True)
    with refused("add --force"):
        mmaptool.convert(dataset, dataset, add=True, map=f"{steps}:double")


def test_a_folder_of_splits_is_appended_split_by_split(tmp_path, out):
    mmaptool.write(out, range(4), split="fit=0.5,holdout=0.5")
    mmaptool.write(tmp_path / "week", range(4, 8), split="fit=0.75,holdout=0.25")
    with refused("--split fit=1/2,holdout=1/2"):
        mmaptool.convert(saved(tmp_path / "a.npy", np.arange(2)), out, append=True)
    for _ in range(2):
        mmaptool.convert(tmp_path / "week", out, append=True)
        assert [read_dataset(out / name)["data"].tolist() for name in ("fit", "holdout")] == [
            [0, 1, 4, 5, 6],
            [2, 3, 7],
        ]


def test_a_shuffle_is_remembered_by_a_copy_and_counts_on_either_side(tmp_path, out):
    ids = saved(tmp_path / "ids.npy", np.arange(20))
    mmaptool.convert(ids, tmp_path / "shuffled", shuffle=True)
    mmaptool.convert(tmp_path / "shuffled", tmp_path / "copy", dtype="int32")
    with refused("copy is shuffled"):
        mmaptool.convert(ids, tmp_path / "copy", add=True, field="more=data")
    mmaptool.convert(ids, out)
    with refused("copy is shuffled"):
        mmaptool.convert(tmp_path / "copy", out, add=True, field="more=data")
