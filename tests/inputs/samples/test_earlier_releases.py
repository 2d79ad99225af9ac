"""Datasets whose rows an earlier release read otherwise are neither up to date nor appended to."""

import json
import shutil

import numpy as np
import pytest
import xxhash

import mmaptool
from tests.inputs.samples.files import Image, encoded, png, put
from tests.support import refused


def save_as_earlier(path, manifest):
    del manifest["conversions"][0]["read_as"], manifest["xxh3_128"]
    body = json.dumps(manifest).removesuffix("}") + ",\n"
    path.write_bytes(f'{body}"xxh3_128": "{xxhash.xxh3_128_hexdigest(body.encode())}"}}\n'.encode())


@pytest.fixture
def made_earlier(tmp_path):
    """Makes a dataset as a release would have that read `path` as this one reads `as_if`, and did not record how."""

    def make(path, as_if, **options):
        manifests = []
        for source in (path, as_if):
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            mmaptool.convert(source, tmp_path / "out", **options)
            manifests.append(json.loads((tmp_path / "out/manifest.json").read_text()))
        save_as_earlier(tmp_path / "out/manifest.json", manifests[1] | {"conversions": manifests[0]["conversions"]})
        return tmp_path / "out"

    return make


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}])
def test_values_that_were_left_packed(made_earlier, tmp_path, options):
    for name, values, scale in [("packed", [100, 200], 0.01), ("plain", [100, 200], 1), ("more", [100, 300], 0.01)]:
        with pytest.importorskip("h5py").File(tmp_path / name, "w") as file:
            file["x"] = np.int16(values)
            file["x"].attrs["scale_factor"] = scale
    out = made_earlier(tmp_path / "packed", tmp_path / "packed")
    assert mmaptool.convert(tmp_path / "packed", out).status == "unchanged"
    out = made_earlier(tmp_path / "packed", tmp_path / "plain", **options)
    with refused("packed values"):
        mmaptool.convert(tmp_path / "more", out, append=True)
    mmaptool.convert(tmp_path / "packed", out, update=True, **options)
    assert mmaptool.open(out)["x"][:].tolist() == [1, 2]


def test_transparency_that_was_dropped(made_earlier, tmp_path):
    put(tmp_path, {"clear.png": encoded(Image.new("RGBA", (3, 2))), "black.png": png(0)})
    out = made_earlier(tmp_path / "black.png", tmp_path / "black.png")
    assert mmaptool.convert(tmp_path / "black.png", out).status == "unchanged"
    out = made_earlier(tmp_path / "clear.png", tmp_path / "black.png")
    mmaptool.convert(tmp_path / "clear.png", out, update=True)
    assert mmaptool.open(out)["image"][:].min() == 255


def test_groups_that_went_by_their_spelling(tmp_path):
    put(tmp_path, {f"{day}.csv": "user,day\n" + "".join(f"{user}.0,{day}\n" for user in range(20)) for day in (1, 2)})
    options = {"split": "train=0.5,val=0.5", "split_by": "user"}
    mmaptool.convert(tmp_path / "1.csv", tmp_path / "out", **options)
    for path in tmp_path.glob("out/*/manifest.json"):
        save_as_earlier(path, json.loads(path.read_text()))
    with refused(r"kept 0\.0 apart from 0"):
        mmaptool.convert(tmp_path / "2.csv", tmp_path / "out", append=True, **options)
