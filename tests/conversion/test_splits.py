"""--split auto and --split-by."""

import collections
import os
import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmaptool
from tests.conversion.helpers import read_dataset


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, content):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "w") as file:
        file.write(content)


def column(split, name):
    return mmaptool.open(f"out/{split}")[name][:].tolist()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ("train/a.csv", "val/a.csv", "train/b.csv"),
        ("x/Train-0000.csv", "x/en_val.csv", "x/train-0001.csv"),
        ("en/train2017/a.csv", "en/val2017/test.csv", "fr/train2017/a.csv"),
    ],
)
def test_splits_go_by_name_and_share_one_schema(names, shuffle):
    for name, content in zip(names, ["1,b\n2,c\n", "0.5,c\n", "3,a\n"], strict=True):
        save(f"test/{name}", "n,pet\n" + content)
    options = {"split": "auto", "field": ["n", "pet:category"], "shuffle": shuffle}
    assert mmaptool.convert("test", "out", **options).to_dict()["splits"] == {"train": 3, "val": 1}
    assert sorted(zip(column("train", "n"), column("train", "pet"), strict=True)) == [(1, 1), (2, 2), (3, 0)]
    assert (column("val", "n"), column("val", "pet")) == ([0.5], [2])
    assert mmaptool.open("out/train")["n"].dtype == np.float64
    assert mmaptool.convert("test", "out", **options).to_dict()["status"] == "unchanged"


def test_an_input_of_no_split_is_named():
    save("in/train.csv", "n\n1\n")
    save("in/latest.csv", "n\n2\n")
    with pytest.raises(mmaptool.MmaptoolError, match=r"latest\.csv gives no split"):
        mmaptool.convert("in", "out", split="auto")


def test_an_append_may_bring_only_one_split():
    save("in/train/a.csv", "pet\nant\n")
    save("in/val/a.csv", "pet\nbee\n")
    mmaptool.convert("in", "out", split="auto", field=["pet:category"])
    save("in/train/b.csv", "pet\ncat\n")
    mmaptool.convert("in/train/b.csv", "out", split="auto", append=True)
    assert (column("train", "pet"), column("val", "pet")) == ([0, 2], [1])
    assert mmaptool.open("out/val")["pet"].categories == ("ant", "bee", "cat")


def test_a_file_that_moves_to_another_split_is_noticed():
    for number, name in enumerate(("train/a", "train/b", "val/c")):
        save(f"in/{name}.csv", f"n\n{number}\n")
    mmaptool.convert("in", "out", split="auto")
    os.rename("in/train/b.csv", "in/val/b.csv")
    with pytest.raises(mmaptool.MmaptoolError, match="a different conversion"):
        mmaptool.convert("in", "out", split="auto")


@pytest.mark.parametrize("shuffle", [False, True])
def test_groups_stay_together_across_formats_and_appends(small_pieces, shuffle):
    users = random.Random(0).choices(range(400), k=3000)
    save("a.csv", "user,n,m\n" + "".join(f"{user},{n},0\n" for n, user in enumerate(users[:1000])))
    pq.write_table(pa.table({"user": users[1000:2000], "n": range(1000, 2000), "m": [0] * 1000}), "b.parquet")
    np.savez("c.npz", user=np.int16(users[2000:]), data=np.c_[2000:3000, np.zeros(1000, int)])
    shares = "train=0.7,val=0.2,test=0.1"
    mmaptool.convert("a.csv", "out", split=shares, split_by="user", drop=["user"], shuffle=shuffle)
    for name in ("b.parquet", "c.npz"):
        mmaptool.convert(name, "out", split=shares, append=True)
    rows = {name: [n for n, _ in column(name, "data")] for name in ("train", "val", "test")}
    assert sorted(n for own in rows.values() for n in own) == list(range(3000))
    assert (rows["train"] == sorted(rows["train"])) != shuffle
    homes = collections.Counter(user for own in rows.values() for user in {users[n] for n in own})
    assert set(homes.values()) == {1}
    assert [len(own) / 3000 for own in rows.values()] == pytest.approx([0.7, 0.2, 0.1], abs=0.06)
    with pytest.raises(mmaptool.MmaptoolError, match="keeps each user in one split"):
        mmaptool.convert("a.csv", "out", split="train=0.5,val=0.4,test=0.1", append=True)


def test_an_archive_of_class_folders_is_shuffled_before_it_is_cut(tmp_path):
    image = pytest.importorskip("PIL.Image")
    for name in ("ant", "bee"):
        (tmp_path / "in" / name).mkdir(parents=True)
        for number in range(12):
            image.new("RGB", (2, 2)).save(tmp_path / "in" / name / f"{number}.png")
    mmaptool.convert(shutil.make_archive("in", "zip", "in"), "out", split="train=0.5,val=0.5")
    assert [set(read_dataset(f"out/{name}")["label"]) for name in ("train", "val")] == [{0, 1}, {0, 1}]


@pytest.mark.parametrize("spelling", ["{}.0", "{:.2f}", "{:.18e}"])
def test_a_number_is_one_group_however_it_was_written(spelling):
    save("a.csv", "user,day\n" + "".join(f"{user},1\n" for user in range(100)))
    save("b.csv", "user,day\n" + "".join(f"{spelling.format(user)},2\n" for user in range(100)))
    mmaptool.convert(["a.csv", "b.csv"], "out", split="train=0.5,val=0.5", split_by="user", field="user")
    train, val = (set(column(name, "user")) for name in ("train", "val"))
    assert train and val and train.isdisjoint(val)


def test_a_day_is_one_group_in_any_format():
    days = np.arange("2024-01-01", "2024-03-01", dtype="datetime64[D]")
    save("a.csv", "day,n\n" + "".join(f"{day},{n}\n" for n, day in enumerate(days)))
    save("b.csv", "day,n\n" + "".join(f"{day}T00:00:00,{n}\n" for n, day in enumerate(days)))
    pq.write_table(pa.table({"day": days.astype("datetime64[ns]"), "n": range(60)}), "c.parquet")
    np.savez("d.npz", day=days.astype("datetime64[us]"), n=range(60))
    mmaptool.convert("a.csv", "out", split="train=0.5,val=0.5", split_by="day", field="n")
    first = column("val", "n")
    for name in ("b.csv", "c.parquet", "d.npz"):
        mmaptool.convert(name, "out", split="train=0.5,val=0.5", append=True)
    assert first and column("val", "n") == first * 4
