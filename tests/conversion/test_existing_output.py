import json
import os
import shutil
import threading
import time

import numpy as np
import psutil
import pytest

import mmaptool
from tests.conversion.helpers import (
    assert_mixed_samples,
    manifest_of,
    mixed_samples,
    numbered,
    read_dataset,
    saved,
    snapshot,
)
from tests.support import cli, invoke, linux_only


@pytest.fixture
def first(tmp_path, out):
    path = saved(tmp_path / "first.npy", numbered(100))
    mmaptool.convert(path, out, shard_rows=30)
    return path


def test_the_same_command_again_touches_nothing_even_from_a_fresh_checkout(tmp_path, out, first):
    stamps = {path: path.stat().st_mtime_ns for path in out.glob("[!.]*/*")}
    assert mmaptool.convert(first, out, shard_rows=30, jobs=1).to_dict()["status"] == "unchanged"
    shutil.rmtree(out / ".state")
    moved = shutil.copy(first, tmp_path / "moved.npy")
    assert mmaptool.convert(moved, out, shard_rows=30).to_dict()["status"] == "unchanged"
    assert stamps == {path: path.stat().st_mtime_ns for path in out.glob("[!.]*/*")}


@linux_only
def test_settled_inputs_are_known_by_their_stamps_until_they_change(tmp_path, out, monkeypatch):
    path = saved(tmp_path / "a.npy", numbered(2**17))
    before = path.stat()
    monkeypatch.setattr(time, "time_ns", lambda: before.st_ctime_ns + 60 * 10**9)
    mmaptool.convert(path, out)
    read = psutil.Process().io_counters().read_chars
    assert mmaptool.convert(path, out).to_dict()["status"] == "unchanged"
    assert psutil.Process().io_counters().read_chars - read < before.st_size / 4
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(saved(path, numbered(2**17) + 1), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "a.npy has changed" in cli("convert", path, "-o", out, code=2).stderr


def test_a_changed_option_or_input_list_is_named(tmp_path, out, first):
    with pytest.raises(mmaptool.MmaptoolError, match="--shard-rows was 30 and is now 31"):
        mmaptool.convert(first, out, shard_rows=31)
    with pytest.raises(mmaptool.MmaptoolError, match=r"now has 2; the first to differ is .*more\.npy"):
        mmaptool.convert([first, saved(tmp_path / "more.npy", numbered(1))], out, shard_rows=30)


def test_a_dataset_with_a_lost_shard_is_not_up_to_date(out, first):
    whole = snapshot(out)
    next(out.glob("data/*")).unlink()
    with pytest.raises(mmaptool.MmaptoolError, match="missing"):
        mmaptool.convert(first, out, shard_rows=30)
    next(out.glob("data/*")).write_bytes(b"rot")
    mmaptool.convert(first, out, shard_rows=30, force=True)
    assert snapshot(out) == whole


@pytest.mark.parametrize("options", [{}, {"split": "data=0.5,val=0.5"}])
@pytest.mark.parametrize("earlier", [{"field": "x=data"}, {"split": "val=0.5,test=0.5"}])
def test_force_leaves_what_a_fresh_run_would_and_other_peoples_files(tmp_path, out, earlier, options):
    mmaptool.convert(saved(tmp_path / "old.npy", numbered(70)), out, shard_rows=20, **earlier)
    shard = next(out.rglob("0*.npy"))
    others = {
        "notes.txt": b"mine",
        f"backup/{shard.name}": b"copy",
        f"{shard.parent.relative_to(out).as_posix()}/a": b"",
    }
    for name, content in others.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
    new = saved(tmp_path / "new.npy", -numbered(10))
    mmaptool.convert(new, out, force=True, **options)
    mmaptool.convert(new, tmp_path / "fresh", **options)
    assert snapshot(out) == snapshot(tmp_path / "fresh") | others


def test_a_failed_force_leaves_the_earlier_dataset(tmp_path, out, first):
    whole = snapshot(out)
    with pytest.raises(mmaptool.MmaptoolError, match="row 64"):
        mmaptool.convert(first, out, force=True, dtype="uint8", shard_rows=10)
    assert snapshot(out) == whole
    assert not list(out.glob(".state/work*"))


def test_inputs_and_other_peoples_folders_are_never_replaced(tmp_path, out, first):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text("{}")
    os.link(first, tmp_path / "link.npy")
    before = snapshot(tmp_path)
    for source, target, options, message in [
        (first, tmp_path, {}, "not empty"),
        (first, tmp_path / "site", {"force": True}, "something else"),
        (first, tmp_path / "link.npy", {"force": True}, "both an input"),
        (out, out, {"force": True}, "both an input"),
        (out, out, {"append": True}, "both an input"),
        (next(out.glob("data/*")), out, {"force": True}, "both an input"),
    ]:
        with pytest.raises(mmaptool.MmaptoolError, match=message):
            mmaptool.convert(source, target, **options)
    assert snapshot(tmp_path) == before


def test_append_adds_each_input_once(tmp_path, out, first):
    second = saved(tmp_path / "second.npy", -numbered(5, dtype="int8"))
    with pytest.warns(match="1 input already there"):
        assert mmaptool.convert([first, second], out, append=True).to_dict()["status"] == "appended"
    assert mmaptool.convert([second, first], out, append=True).to_dict()["status"] == "unchanged"
    assert mmaptool.convert(first, out, shard_rows=30).to_dict()["status"] == "unchanged"
    expected = np.concatenate([numbered(100), -numbered(5)])
    assert np.array_equal(read_dataset(out)["data"], expected)
    assert np.array_equal(np.concatenate([np.load(path) for path in sorted(out.glob("data/*"))]), expected)


@pytest.mark.parametrize(("rows", "message"), [(numbered(2, 5), r"found shape \(5,\)"), (numbered(2) / 2, "fraction")])
def test_append_refuses_rows_that_the_dataset_cannot_hold(tmp_path, out, first, rows, message):
    whole = snapshot(out)
    with pytest.raises(mmaptool.MmaptoolError, match=message):
        mmaptool.convert(saved(tmp_path / "second.npy", rows), out, append=True)
    assert snapshot(out) == whole


def test_append_matches_columns_and_categories_by_name(tmp_path, out):
    (tmp_path / "a.csv").write_text("x,y,pet\n1,2,dog\n3,4,emu\n")
    (tmp_path / "b.csv").write_text("y,x,pet\n6,5,cat\n8,7,emu\n")
    mmaptool.convert(tmp_path / "a.csv", out, field=["at=x,y", "pet:category"])
    mmaptool.convert(tmp_path / "b.csv", out, field=["at=y,x", "pet:category"], append=True)
    fields, names = read_dataset(out), manifest_of(out)["fields"][1]["categories"]
    assert fields["at"].tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert [names[code] for code in fields["pet"]] == ["dog", "emu", "cat", "emu"]


def test_a_second_conversion_to_one_output_is_refused(tmp_path, out):
    started, refused = threading.Event(), threading.Event()

    def samples():
        started.set()
        refused.wait(120)
        yield from numbered(5)

    writer = threading.Thread(target=mmaptool.write, args=(out, samples()))
    writer.start()
    started.wait(120)
    try:
        result = cli("convert", saved(tmp_path / "a.npy", numbered(9)), "-o", out, "--force", code=2)
    finally:
        refused.set()
        writer.join()
    assert "another conversion" in result.stderr
    assert np.array_equal(read_dataset(out)["data"], numbered(5))


def test_a_planted_commit_cannot_reach_outside_the_output(tmp_path, out, first):
    (out / ".state/commit.json").write_text(json.dumps({"moves": [], "removals": ["../first.npy"]}))
    with pytest.raises(mmaptool.MmaptoolError, match="outside the output"):
        mmaptool.convert(first, out, force=True)
    assert first.exists()


def test_a_lost_manifest_is_rebuilt(out):
    mmaptool.write(out, mixed_samples(50), shard_rows=20)
    whole = snapshot(out)
    (out / "manifest.json").unlink()
    invoke("convert", out, "-o", out)
    assert snapshot(out) == whole

    (out / "manifest.json").unlink()
    shutil.rmtree(out / ".state")
    with pytest.warns(match="names of columns"):
        mmaptool.convert(out, out)
    assert_mixed_samples(read_dataset(out), range(50))


def test_a_manifest_is_not_rebuilt_over_a_gap(out, first):
    (out / "manifest.json").unlink()
    shutil.rmtree(out / ".state")
    next(out.glob("data/00000001-*")).unlink()
    with pytest.raises(mmaptool.MmaptoolError, match="shard 1 of the field 'data' is missing"):
        mmaptool.convert(out, out)


@pytest.mark.parametrize("options", [{}, {"append": True}])
def test_shards_that_lost_their_manifest_are_replaced_only_by_force(tmp_path, out, first, options):
    (out / "manifest.json").unlink()
    before, second = snapshot(out), saved(tmp_path / "second.npy", -numbered(5))
    with pytest.raises(mmaptool.MmaptoolError, match="manifest is missing"):
        mmaptool.convert(second, out, **options)
    assert snapshot(out) == before
    shutil.rmtree(out / "data")  # as `rm -r out/*` leaves it
    assert mmaptool.convert(second, out, **options).to_dict()["rows"] == 5


def test_making_a_lost_split_again_drops_no_appended_rows(tmp_path, out):
    path, split = saved(tmp_path / "a.npy", numbered(10)), "train=0.5,val=0.5"
    mmaptool.convert(path, out, split=split)
    shutil.rmtree(out / "val")
    assert mmaptool.convert(path, out, split=split).to_dict()["splits"] == {"train": 5, "val": 5}
    mmaptool.convert(saved(tmp_path / "b.npy", -numbered(4)), out, split=split, append=True)
    shutil.rmtree(out / "val")
    with pytest.raises(mmaptool.MmaptoolError, match="would drop the rows or fields"):
        mmaptool.convert(path, out, split=split)
    assert len(read_dataset(out / "train")["data"]) == 7


def test_force_leaves_a_copy_that_was_kept_beside_the_splits(tmp_path, out):
    split = "train=0.5,val=0.5"
    mmaptool.convert(saved(tmp_path / "a.npy", numbered(10)), out, split=split)
    kept = snapshot(shutil.copytree(out / "train", out / "backup"))
    mmaptool.convert(saved(tmp_path / "b.npy", -numbered(4)), out, split=split, force=True)
    assert snapshot(out / "backup") == kept
