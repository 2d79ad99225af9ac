"""A folder of splits, as `--split` wrote it and as people copy or assemble one."""

import shutil

import numpy as np
import pytest

import mmaptool
from tests.support import invoke, invoke_json


@pytest.fixture(params=["written", "copied"])
def splits(tmp_path, request):
    mmaptool.write(folder := tmp_path / "out", np.arange(1, 11), split="train=0.8,val=0.2")
    if request.param == "copied":
        for state in list(folder.rglob(".state")):
            shutil.rmtree(state)
        (folder / "README.md").touch()
    return folder


def test_inspect_reports_on_each(splits):
    result = invoke_json("inspect", splits, "--head", 1, "--stats")
    assert result["rows"] == 10
    found = {name: (each["head"]["data"], each["stats"]["data"]["max"]) for name, each in result["splits"].items()}
    assert found == {"train": ([1], 8), "val": ([9], 10)}
    assert "val/ dataset: 2 rows" in invoke("inspect", splits).stdout


def test_verify_names_the_split_that_is_damaged(splits):
    assert "val/ ok" in invoke("verify", splits).stdout
    shard = next(splits.glob("val/data/*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    result = invoke_json("verify", splits, code=1)
    assert {name: each["ok"] for name, each in result["splits"].items()} == {"train": True, "val": False}
    assert [problem["path"] for problem in result["problems"]] == [str(shard)]
    invoke("verify", splits / "train", splits, code=1)


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda folder: (folder / "manifest.json").unlink()])
def test_verify_misses_a_split_that_is_lost(splits, lose):
    lose(splits / "val")
    (problem,) = invoke_json("verify", splits, code=1)["problems"]
    assert problem["path"] == str(splits / "val" / "manifest.json")


def test_plan_judges_each_and_all_together(splits):
    result = invoke_json("plan", splits, "--layout", "ram")
    for name in ("train", "val"):
        assert result["splits"][name]["workload"] == invoke_json("plan", splits / name, "--layout", "ram")["workload"]
    assert result["workload"] == invoke_json("plan", splits / "train", splits / "val", "--layout", "ram")["workload"]
    assert "val/ alone: fits" in invoke("plan", splits).stdout


def test_splits_may_have_different_fields(tmp_path):
    mmaptool.write(tmp_path / "train", [{"x": 1, "y": 2}])
    mmaptool.write(tmp_path / "test", [{"x": 1}])
    for command in ("inspect", "verify", "plan"):
        assert list(invoke_json(command, tmp_path)["splits"]) == ["test", "train"]
    assert any("different fields" in note for note in mmaptool.plan(tmp_path).notes)


def test_other_files_beside_datasets_are_still_verified(tmp_path):
    mmaptool.write(tmp_path / "train", [1])
    (tmp_path / "short.npy").write_bytes(b"\x93NUMPY")
    assert "short.npy" in invoke("verify", tmp_path, code=1).stdout


def test_open_takes_a_split(splits):
    assert mmaptool.open(splits, split="val")["data"][:].tolist() == [9, 10]
    for path, split, message in [
        (splits, "test", "train, val"),
        (splits / "val", "val", "leave out"),
        (splits, None, "one of"),
    ]:
        with pytest.raises(mmaptool.MmaptoolError, match=message):
            mmaptool.open(path, split=split)
