import json
import os
import shutil
import tracemalloc
import zlib

import numpy as np
import pytest
import xxhash

import mmaptool
from tests.conversion.helpers import assert_mixed_samples, mixed_samples, read_dataset, snapshot
from tests.support import ROOT, MiB, invoke

RELEASED = ROOT / "tests/datasets"


@pytest.mark.parametrize("name", ["version-1-npy", "version-1-raw"])
def test_released_datasets_open_whole(name):
    dataset = mmaptool.open(RELEASED / name)
    assert_mixed_samples(dataset[:], range(9))
    assert_mixed_samples(read_dataset(RELEASED / name), range(9))
    invoke("verify", RELEASED / name)


def test_a_released_table_keeps_its_names_and_types():
    table = mmaptool.open(RELEASED / "version-1-table")
    assert table["at"].columns == ("x", "y")
    assert table["at"][:].tolist() == [[1.5, 2], [3, -4]]
    assert [table["pet"].categories[code] for code in table["pet"][:]] == ["emu", "cat"]
    assert table["a/b"][:].tolist() == np.array(["2024-02-29", "1969-12-31"], table["a/b"].dtype).tolist()


def test_the_writer_still_gives_the_released_shards(tmp_path):
    mmaptool.write(tmp_path, mixed_samples(9), shard_rows=5)
    assert snapshot(tmp_path) | {"manifest.json": b""} == snapshot(RELEASED / "version-1-npy") | {"manifest.json": b""}


FILE = ("shards", 0, "files", "id", "values")


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("version",), 2, "format version 2, and this mmaptool reads up to version 1"),
        (("version",), "1", "expected a count"),
        (("rows",), 10, "10 rows, its shards 9"),
        (("fields", 0, "dtype"), "|O", "has the dtype object"),
        (("fields", 0, "dtype"), "<i4", "its shape takes"),
        (("fields", 0, "shape"), [2], "its shape takes"),
        (("fields", 0, "kind"), "sparse", "unknown kind"),
        (("fields", 1, "name"), "id", "two of one name"),
        (("shards", 0, "files", "tokens"), {}, "has the files"),
        ((*FILE, "bytes"), 10**6, "its shape takes"),
        ((*FILE, "offset"), -1, "expected a count"),
        *[((*FILE, "path"), path, "not a file inside") for path in ("../a", "/etc/a", "a/../../b", "C:/a", "a\\b/c")],
    ],
)
def test_a_manifest_is_validated_before_use(tmp_path, place, value, message):
    folder = shutil.copytree(RELEASED / "version-1-npy", tmp_path / "copy")
    entry = manifest = json.loads((folder / "manifest.json").read_text())
    for key in place[:-1]:
        entry = entry[key]
    entry[place[-1]] = value
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(mmaptool.MmaptoolError, match=message):
        mmaptool.open(folder)


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_huge_broken_manifest_is_refused_without_being_held(tmp_path, command):
    folder = shutil.copytree(RELEASED / "version-1-npy", tmp_path / "copy")
    os.truncate(folder / "manifest.json", 64 * MiB)
    invoke(command, RELEASED / "version-1-npy")  # so that imports are not counted
    tracemalloc.start()
    try:
        result = invoke(command, folder, code=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "checksum differs" in result.stdout + result.stderr and peak < 16 * MiB


def test_a_huge_sound_manifest_opens_even_with_the_line_ends_of_windows(tmp_path):
    folder = shutil.copytree(RELEASED / "version-1-npy", tmp_path / "copy")
    body = b"".join((folder / "manifest.json").read_bytes().splitlines(keepends=True)[:-1]) + b" " * 33 * MiB + b"\n"
    sealed = body + b'"xxh3_128": "%s"}\n' % xxhash.xxh3_128_hexdigest(body).encode()
    (folder / "manifest.json").write_bytes(sealed.replace(b"\n", b"\r\n"))
    assert len(mmaptool.open(folder)) == 9


def test_a_released_dataset_with_coded_ids_and_an_added_field_opens_whole():
    invoke("verify", RELEASED / "version-1-added")
    dataset = mmaptool.open(RELEASED / "version-1-added")
    assert dataset["user"][:].tolist() == [zlib.crc32(name) % 100 for name in (b"ann", b"bob", b"cy")]
    assert dataset["item"][:].tolist() == [1, 0, 2]
    assert (dataset["flag"] == "ok").tolist() == [True, False, True]
