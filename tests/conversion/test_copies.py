"""New rows are made for a copy of a dataset just as they would be for the original."""

from pathlib import Path

import numpy as np
import pytest

import mmaptool
from tests.support import refused

HALVES = "train=0.5,val=0.5"


@pytest.fixture(autouse=True)
def two_days(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in (1, 2):
        Path(f"{day}.csv").write_text("user,day\n" + "".join(f"{100 + user},{day}\n" for user in range(40)))
    Path("users.txt").write_text("".join(f"{139 - code}\n" for code in range(40)))


def users(folder, split=None, name="user"):
    return mmaptool.open(folder, split=split)[name][:].tolist()


def assert_each_user_twice_in_one_split(folder):
    train, val = users(folder, "train"), users(folder, "val")
    assert len(train) + len(val) == 80 and train and val and set(train).isdisjoint(val)


def test_gaps_are_filled_alike():
    Path("a.csv").write_text("x,s\n,a\n-999,b\n1.5,a\n")
    Path("b.csv").write_text("x,s\n,c\n-999,b\n2.5,b\n")
    mmaptool.convert("a.csv", "original", fill="x=0", na=["-999"])
    mmaptool.convert("original", "copy", shuffle=True)
    mmaptool.convert("b.csv", "copy", append=True)
    assert mmaptool.open("copy")["x"][3:].tolist() == [0, 0, 2.5]


def test_groups_keep_their_splits_in_a_copy_and_in_a_dataset_like_it():
    mmaptool.convert("1.csv", "original", split=HALVES, split_by="user", field=["user", "day"])
    mmaptool.convert("original", "copy", split="auto", shuffle=True)
    mmaptool.convert("2.csv", "like", like="copy", split=HALVES)
    assert users("like", "val") == users("original", "val")
    mmaptool.convert("2.csv", "copy", append=True, split=HALVES)
    assert_each_user_twice_in_one_split("copy")


@pytest.mark.parametrize("model", ["original", "copy"])
def test_groups_of_ids_are_not_continued_by_their_codes(model):
    mmaptool.convert("1.csv", "original", split=HALVES, split_by="user", vocabulary="user=users.txt")
    mmaptool.convert("original", "copy", split="auto")
    mmaptool.convert("2.csv", "codes", like="original")
    with refused("was split by the ids"):
        mmaptool.convert("codes", model, append=True, split=HALVES)
    mmaptool.convert("2.csv", "splits", like="original", split=HALVES)
    mmaptool.convert("splits", model, append=True)
    assert_each_user_twice_in_one_split(model)


def test_a_renamed_field_is_still_known_to_hold_codes():
    mmaptool.convert("1.csv", "original", vocabulary="user=users.txt")
    mmaptool.convert("original", "copy", field=["id=user", "day"])
    with refused("'id' of copy was coded"):
        mmaptool.convert("2.csv", "copy", append=True)
    mmaptool.convert("2.csv", "copy", append=True, vocabulary="user=users.txt")
    assert users("copy", name="id") == list(range(39, -1, -1)) * 2


def test_ids_never_join_codes_in_a_packed_field():
    mmaptool.convert("1.csv", "out", field="x=user,day", vocabulary="user=users.txt", hash="day=9")
    np.savez("more.npz", x=[[100, 2]])
    with refused("'user' of out was coded"):
        mmaptool.convert("more.npz", "out", append=True)


def test_each_field_of_a_view_holds_ids_or_codes():
    mmaptool.convert("1.csv", "out", vocabulary="user=users.txt")
    mmaptool.convert("2.csv", "coded", like="out")
    mmaptool.convert("2.csv", "raw", field=["user", "day"])
    coded, raw = mmaptool.open("coded"), mmaptool.open("raw")
    mmaptool.convert(mmaptool.join(raw["user"], coded["day"]), "out", append=True)
    mmaptool.convert(coded.share(), "out", append=True)
    assert users("out") == list(range(39, -1, -1)) * 3
    with refused("write would take for ids"):
        mmaptool.write("out", coded, append=True)
    with refused("coded otherwise"):
        mmaptool.mix([coded, raw])
    with refused("coded otherwise"):
        mmaptool.open(["raw", "coded"])
