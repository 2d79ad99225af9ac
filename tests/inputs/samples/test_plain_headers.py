"""The headers that are parsed without their library must give what the library would."""

import io
import re
import tarfile

import numpy as np
import pytest

import mmaptool
from tests.inputs.samples.files import Image, encoded, pack, photo, put, soundfile, tone
from tests.support import refused


@pytest.mark.parametrize("suffix", ["png", "wav", "flac"])
def test_a_changed_byte_in_a_plain_header_is_refused_or_read_as_the_library_reads_it(tmp_path, suffix):
    def as_library_reads(content):
        if suffix == "png":
            return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
        return soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)[0]

    sound = encoded(photo(4, 5)) if suffix == "png" else tone(60, 2, format=suffix)
    files = [sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :] for place in range(12, 46)]
    folder = put(tmp_path / "in", {f"{row}.{suffix}": content for row, content in enumerate([sound, *files])})
    report = mmaptool.convert(folder, tmp_path / "out", skip_bad=True).to_dict()
    skipped = {int(re.search(rf"(\d+)\.{suffix}", note)[1]) for note in report["skipped"]}
    kept = [content for row, content in enumerate([sound, *files]) if row not in skipped]
    assert 0 not in skipped
    for row, content in zip(
        mmaptool.open(tmp_path / "out")["image" if suffix == "png" else "audio"][:], kept, strict=True
    ):
        np.testing.assert_array_equal(row, as_library_reads(content))


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_names_of_any_length_are_read_and_a_changed_header_is_refused(converted, tmp_path, format):
    keys = ["a", "é", "b" * 95, "c" * 96, f"{'d' * 90}/{'e' * 60}"]
    path = pack(tmp_path / "a.tar", [(f"{key}.txt", key.encode()) for key in keys], format=format)
    ds = converted(path, field=["__key__", "txt"])
    assert ds["__key__"][:] == ds["txt"][:] == keys
    path.write_bytes(b"z" + path.read_bytes()[1:])
    with refused("bad checksum"):
        converted(path)
