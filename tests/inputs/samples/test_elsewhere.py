"""The options for images and speech give the same files after a kill, on a cluster, and from a bucket."""

import os
import random

import pytest

import mmaptool
from tests.conversion.helpers import snapshot
from tests.conversion.mortal import Mortal
from tests.conversion.test_cluster import cluster  # noqa: F401
from tests.inputs.samples.files import encoded, photo, put, tone
from tests.remote.conftest import s3, s3_client  # noqa: F401

pytestmark = pytest.mark.slow
MEDIA = {
    "wav": (lambda number: tone(300 + number, 1 + number % 2, 8000 * (1 + number % 3)), "audio:int16"),
    "png": (lambda number: encoded(photo(seed=number)), "image:jpeg"),
}


def write_corpus(folder, suffix):
    """Write twelve files, of which two tables name ten."""
    put(folder, {f"files/{number}.{suffix}": MEDIA[suffix][0](number) for number in range(12)})
    for split, numbers in {"train": range(0, 12, 2), "dev": range(1, 9, 2)}.items():
        put(folder, {f"{split}.csv": "path,n\n" + "".join(f"{number}.{suffix},{number}\n" for number in numbers)})
    return folder


def options_for(folder, suffix):
    change = {"sample_rate": 16000, "mono": True} if suffix == "wav" else {"short_side": 10}
    labels = {"labels": [f"{folder}/train.csv", f"{folder}/dev.csv"], "only_labelled": True, "split": "auto"}
    return change | labels | {"field": [MEDIA[suffix][1], "n"], "shard_rows": 2}


def convert(folder, suffix, output, **options):
    mmaptool.convert(f"{folder}/files", output, **options_for(folder, suffix), **options)
    return snapshot(output)


def test_on_a_cluster(tmp_path, cluster):  # noqa: F811
    cluster.add_workers(1)
    for suffix in MEDIA:
        folder = write_corpus(tmp_path / suffix, suffix)
        here = convert(folder, suffix, tmp_path / f"here-{suffix}")
        assert convert(folder, suffix, tmp_path / f"there-{suffix}", scheduler=cluster.address) == here


@pytest.mark.parametrize("suffix", MEDIA)
def test_from_a_bucket(tmp_path, s3, suffix):  # noqa: F811
    folder = write_corpus(tmp_path / "in", suffix)
    assert convert(s3.upload(folder, "in"), suffix, tmp_path / "there") == convert(folder, suffix, tmp_path / "here")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_kill(tmp_path):
    folder = write_corpus(tmp_path / "in", "wav")
    source, options = folder / "files", options_for(folder, "wav")
    with Mortal() as mortal:
        steps = mortal.convert(source, tmp_path / "whole", options)
        for point in random.Random(0).sample(range(1, steps), 3):
            assert mortal.convert(source, tmp_path / str(point), options, die_at=point) is None
            mortal.convert(source, tmp_path / str(point), options)
            assert snapshot(tmp_path / str(point)) == snapshot(tmp_path / "whole")
