import gc
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmaptool
from tests.reading.support import assert_same, in_child, index_each, save_pieces

choices = st.slices(100) | st.lists(st.integers(-100, 99)) | st.lists(st.booleans(), min_size=100, max_size=100)


@given(choices, st.data())
def test_subsets_and_selections_compose_as_numpy_does(folder, samples, rows, data):
    chosen = np.arange(100)[rows]
    again = data.draw(st.slices(len(chosen)))
    view = mmaptool.open(folder).subset(rows).select("text", "grid", "x").subset(again)
    expected = [{name: samples[row][name] for name in ("text", "grid", "x")} for row in chosen[again]]
    for each in (view, pickle.loads(pickle.dumps(view)), view.share()):
        assert_same(list(each), expected)
        assert_same([row for batch in each["grid"].batches(7, shuffle=False) for row in batch], each[:]["grid"])


@given(st.slices(100), st.integers(1, 20), st.integers(1, 9), st.sampled_from(["tokens", "x", "id"]))
def test_windows_of_a_subset_run_through_its_rows(folder, samples, rows, length, stride, name):
    stream = np.array([step for each in samples[rows] for step in (each[name] if name == "tokens" else [each[name]])])
    windows = mmaptool.open(folder).subset(rows)[name].windows(length, stride=stride)
    expected = [stream[start : start + length].tolist() for start in range(0, len(stream) - length + 1, stride)]
    assert windows[:].tolist() == expected == [row.tolist() for row in windows]
    assert windows.subset(slice(None, None, -1))[:].tolist() == expected[::-1]


def test_a_field_that_is_not_selected_is_never_read(tmp_path):
    rows = [{"tokens": np.arange(n), "loss_mask": np.ones(n, bool), "other": np.arange(n)} for n in (3, 4, 5)]
    mmaptool.write(tmp_path / "out", rows)
    (path,) = (tmp_path / "out/other").glob("*offsets*")
    np.load(path, mmap_mode="r+")[1:3] = -1
    dataset = mmaptool.open(tmp_path / "out")
    with pytest.raises(mmaptool.MmaptoolError, match="'other'"):
        dataset[1]
    for view in (dataset.select("tokens"), mmaptool.mix([dataset, dataset]).subset([5, 0]).select("tokens")):
        assert sum(len(batch["tokens"]) for batch in view.share().batches(2, shuffle="blocks")) == len(view)
    assert len(dataset.packed(8)[:]["labels"]) == 2


def test_views_reach_a_spawned_worker_and_pickle_small(folder):
    dataset = mmaptool.open(folder)
    mixed = mmaptool.mix([dataset.subset(dataset["id"] < 30), dataset.subset(slice(30, None))], [2, 1], length=10**12)
    views = [
        dataset.share().select("x"),
        mixed,
        mixed.subset(slice(500)).packed(9),
        mmaptool.mix([dataset["x"].windows(4)]),
    ]
    assert all(len(pickle.dumps(view)) < 2048 for view in views)
    assert_same(in_child("spawn", index_each, views, [-1, 0, 7]), index_each(views, [-1, 0, 7]))


def test_a_large_mask_pickles_in_about_a_bit_a_row(tmp_path):
    field = mmaptool.open(save_pieces(tmp_path, np.arange(10**6, dtype="i4"), 2))["data"]
    mask = np.random.default_rng(0).random(10**6) < 0.5
    pickled = pickle.dumps(field.subset(mask))
    assert len(pickled) < 2 * 10**6 / 8 and np.array_equal(pickle.loads(pickled)[:], np.flatnonzero(mask))


def test_a_subset_does_not_follow_later_changes_to_its_index(folder):
    rows = np.array([5, 6])
    view = mmaptool.open(folder)["id"].subset(rows)
    rows[0] = 10**9
    assert view[:].tolist() == [5, 6]


def test_closing_a_dataset_closes_its_views_and_not_the_reverse(folder, tmp_path):
    with mmaptool.open(shutil.copytree(folder, tmp_path / "copy")) as dataset:
        dataset.select("x").close()
        views = [dataset.subset([1]).select("x"), dataset.packed(4), mmaptool.mix([dataset["id"]])]
        gc.collect()
        index_each(views, 0)
    for view in views:
        with pytest.raises(mmaptool.MmaptoolError, match="closed"):
            view[0]


def test_bad_views_are_refused_at_the_call(folder):
    dataset = mmaptool.open(folder)
    for cause, make in {
        "no field 'y'": lambda: dataset.select("x", "y"),
        r"no field \['x'\]": lambda: dataset.select(["x"]),
        "no field is selected": dataset.select,
        "flat list": lambda: dataset.subset(3),
    }.items():
        with pytest.raises(mmaptool.MmaptoolError, match=cause):
            make()
    for rows in ([100], np.ones(99, bool), [0.5]):
        with pytest.raises(IndexError):
            dataset.subset(rows)


def test_fields_compare_as_arrays_do(folder):
    dataset = mmaptool.open(folder)
    ids, x, text = dataset["id"], dataset["x"], dataset["text"]
    cases = [(ids, 7), (ids, np.arange(100)[::-1]), (ids, ids), (ids, [7]), (ids, np.arange(2)[:, None])]
    cases += [(x, 0.5), (x, [0.2, 0.8]), (x, x.subset(slice(None, None, -1))), (text, "é🙂"), (text, text)]
    for field, other in cases:
        for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
            assert_same(getattr(field, name)(other), getattr(np.asarray(field), name)(np.asarray(other)))
    assert (dataset["blob"] == b"\0").sum() == 20 and (ids.subset([]) == 1).shape == (0,) and len({ids, ids}) == 1
    for field, other in [(dataset["tokens"], 1), (ids, "7"), (ids, np.arange(99))]:
        with pytest.raises(mmaptool.MmaptoolError):
            field == other  # noqa: B015


def test_categories_and_dates_compare_with_their_names(tmp_path):
    (tmp_path / "a.csv").write_text("pet,day\ndog,2024-01-01\ncat,2024-03-01\ndog,2024-05-01\n")
    mmaptool.convert(tmp_path / "a.csv", tmp_path / "out", field=["pet:category", "day"])
    dataset = mmaptool.open(tmp_path / "out")
    assert ((dataset["pet"] == "dog") & (dataset["day"] > "2024-02-01")).tolist() == [False, False, True]
    with pytest.raises(mmaptool.MmaptoolError, match="no category 'Dog'"):
        dataset["pet"] == "Dog"  # noqa: B015


@pytest.mark.parametrize("longest", [30, 3000, 600_000])
def test_ragged_rows_of_any_size_are_whole_after_a_shuffled_write(tmp_path, longest):
    lengths = np.random.default_rng(0).integers(0, longest, 3 if longest > 3000 else 400)
    rows = [np.arange(length, dtype=np.float32) + number for number, length in enumerate(lengths)]
    mmaptool.write(tmp_path / "out", ({"id": number, "x": row} for number, row in enumerate(rows)), shuffle=True)
    found = mmaptool.open(tmp_path / "out")[:]
    assert_same(found["x"], [rows[number] for number in found["id"]])
