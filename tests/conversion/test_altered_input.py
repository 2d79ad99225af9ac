"""One altered byte in a dataset must never come out under fresh checksums."""

import shutil

import pytest

import mmaptool
from tests.conversion.helpers import numbered, saved
from tests.support import invoke


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("in", "other"):
        mmaptool.write(name, numbered(4) + len(name), shard_rows=2)
    return tmp_path / "in"


def alter_shard(dataset):
    shard = max(dataset.glob("data/*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    return shard.name


def alter_manifest(dataset, name="manifest.json"):
    (dataset / name).write_bytes((dataset / name).read_bytes().replace(b"<i8", b"<f8"))
    return name


@pytest.mark.parametrize("alter", [alter_shard, alter_manifest])
@pytest.mark.parametrize(
    "rest",
    [
        "-o out",
        "-o out.npy",
        "-o out --shuffle",
        "-o out --split a=1",
        "-o out --skip-bad",
        "-o out --dry-run",
        "other -o out",
        "-o other --append",
    ],
)
def test_a_dataset_is_refused(dataset, alter, rest):
    assert alter(dataset) in invoke("convert", "in", *rest.split(), code=2).stderr


@pytest.mark.parametrize("source", ["in/data", "in/data/00000001-*"])
def test_so_are_its_shards_as_plain_files(dataset, source):
    invoke("convert", source, "-o", "sound")
    assert alter_shard(dataset) in invoke("convert", source, "-o", "out", code=2).stderr


@pytest.mark.parametrize("alter", [alter_shard, alter_manifest])
@pytest.mark.parametrize("times_named", [1, 2])
def test_so_is_a_view_of_it(dataset, alter, times_named):
    cause = alter(dataset)
    with pytest.raises(mmaptool.MmaptoolError) as refusal:
        mmaptool.convert(mmaptool.open([dataset] * times_named).subset([3, 0, 2]), "out")
    assert cause in str(refusal.value)


def test_a_file_that_is_only_named_like_a_shard_is_not():
    invoke("convert", saved("20240101-0123456789ab.npy", [1]), "-o", "out")


@pytest.mark.parametrize("has_spare", [True, False])
def test_a_lost_manifest_is_not_made_again_over_damage(dataset, has_spare):
    (dataset / "manifest.json").unlink()
    if not has_spare:
        shutil.rmtree(dataset / ".state")
    assert alter_shard(dataset) in invoke("convert", "in", "-o", "in", code=2).stderr
    assert not (dataset / "manifest.json").exists()


def test_an_altered_spare_is_not_trusted(dataset):
    (dataset / "manifest.json").unlink()
    alter_manifest(dataset, ".state/spare-manifest.json")
    invoke("convert", "in", "-o", "in")
    assert mmaptool.open("in")["data"][:].tolist() == (numbered(4) + 2).tolist()


def test_appending_does_not_seal_an_altered_manifest(dataset):
    assert alter_manifest(dataset) in invoke("convert", "other", "-o", "in", "--append", code=2).stderr


def test_windows_line_endings_are_no_damage(dataset):
    (dataset / "manifest.json").write_bytes((dataset / "manifest.json").read_bytes().replace(b"\n", b"\r\n"))
    invoke("convert", "in", "-o", "out")
