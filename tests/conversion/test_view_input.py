"""An open dataset, or any view of one, is an input of `convert`."""

import numpy as np
import pytest

import mmaptool
from tests.conversion.helpers import assert_mixed_samples, mixed_samples, numbered, read_dataset, saved
from tests.support import refused


@pytest.fixture
def dataset(tmp_path):
    mmaptool.write(tmp_path / "all", mixed_samples(200), shard_rows=64)
    return mmaptool.open(tmp_path / "all")


def status(*arguments, **options):
    return mmaptool.convert(*arguments, **options).to_dict()["status"]


@pytest.mark.parametrize("seed", range(4))
def test_a_subset_gives_its_rows(dataset, out, small_pieces, seed):
    rows = np.random.default_rng(seed).integers(0, 200, 150 * seed)
    mmaptool.convert(dataset.subset(rows), out, shard_rows=70)
    assert_mixed_samples(read_dataset(out), rows.tolist())


def test_a_field_its_windows_and_packed_rows_are_inputs(dataset, tmp_path):
    mmaptool.convert(dataset["id"], tmp_path / "ids.npy", dtype="int16")
    np.testing.assert_array_equal(np.load(tmp_path / "ids.npy"), np.arange(200, dtype="int16"), strict=True)
    mmaptool.convert(dataset["id"].windows(50), tmp_path / "windows")
    np.testing.assert_array_equal(read_dataset(tmp_path / "windows")["id"], np.arange(200).reshape(4, 50))
    packed = dataset.select("tokens").packed(16)
    mmaptool.convert(packed, tmp_path / "packed")
    for name, rows in read_dataset(tmp_path / "packed").items():
        np.testing.assert_array_equal(rows, packed[name][:])


def test_a_view_is_shuffled_and_split_like_any_input(dataset, out):
    mmaptool.convert(dataset.subset(slice(100)), out, shuffle=True, split="train=0.8,val=0.2", drop="blob")
    train, val = (read_dataset(out / name) for name in ("train", "val"))
    assert (len(val["id"]), "blob" in val) == (20, False)
    assert train["id"].tolist() != list(range(80))
    assert sorted([*train["id"], *val["id"]]) == list(range(100))


def test_a_view_is_converted_and_appended_only_once(dataset, out):
    first, second = dataset.subset(slice(10)), dataset.subset(slice(10, 30))
    assert [status(first, out), status(first, out)] == ["converted", "unchanged"]
    with refused("holds a different conversion"):
        mmaptool.convert(second, out)
    assert [status(second, out, append=True), status(second, out, append=True)] == ["appended", "unchanged"]
    assert_mixed_samples(read_dataset(out), range(30))
    with refused("would be lost"):
        mmaptool.convert(dataset, out, update=True)


def test_a_change_to_one_row_of_a_plain_file_is_noticed(tmp_path, out):
    rows = numbered(1000)
    mmaptool.convert(mmaptool.open(saved(tmp_path / "a.npy", rows)), out)
    assert status(mmaptool.open(saved(tmp_path / "b.npy", rows)), out) == "unchanged"
    rows[501] = -1
    assert status(mmaptool.open(saved(tmp_path / "c.npy", rows)), out, update=True) == "converted"
    np.testing.assert_array_equal(read_dataset(out)["data"], rows)


def test_categories_and_their_unknown_code_carry_over(tmp_path, out):
    for name, pets in ("a", "cat\ndog\n"), ("b", "dog\nfox\n"), ("c", "owl\n"):
        (tmp_path / f"{name}.csv").write_text(f"pet\n{pets}")
    mmaptool.convert(tmp_path / "a.csv", tmp_path / "a", field="pet:category")
    mmaptool.convert(tmp_path / "b.csv", tmp_path / "b", like=tmp_path / "a", unknown="last")
    mmaptool.convert(mmaptool.open(tmp_path / "b").subset([1, 0]), out)
    mmaptool.convert(tmp_path / "c.csv", out, append=True)
    pets = mmaptool.open(out)["pet"]
    assert (pets.categories, pets[:].tolist()) == (("cat", "dog"), [2, 1, 2])


def test_a_view_adds_fields(dataset, out):
    mmaptool.convert(dataset.select("id"), out)
    mmaptool.convert(dataset.subset(slice(None, None, -1)), out, add=True, field="mirror=id")
    fields = read_dataset(out)
    assert (fields["id"] + fields["mirror"] == 199).all()


@pytest.mark.parametrize("inputs", [lambda dataset: [dataset, dataset], lambda _: numbered(3)])
def test_other_objects_are_refused(dataset, out, inputs):
    with refused("an input is a path"):
        mmaptool.convert(inputs(dataset), out)


@pytest.mark.parametrize("option", ["force", "append"])
def test_a_view_never_changes_the_dataset_that_it_reads(dataset, tmp_path, option):
    with refused("both an input and the output"):
        mmaptool.convert(dataset.subset([0, 1]), tmp_path / "all", **{option: True})
    assert_mixed_samples(read_dataset(tmp_path / "all"), range(200))


def test_a_view_never_replaces_the_plain_file_that_it_reads(tmp_path):
    path = saved(tmp_path / "a.npy", numbered(9))
    with refused("both an input and the output"):
        mmaptool.convert(mmaptool.open(path).subset([1]), path, force=True)
    np.testing.assert_array_equal(np.load(path), numbered(9))
