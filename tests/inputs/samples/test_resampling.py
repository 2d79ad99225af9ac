"""--sample-rate, --mono and `:int16`, against scipy and soundfile."""

import io

import numpy as np
import pytest

import mmaptool
from tests import internals
from tests.inputs.samples.files import held_in, put, soundfile, tone
from tests.support import refused

signal = pytest.importorskip("scipy.signal")
pytestmark = pytest.mark.filterwarnings("error")
SPEECH = {"sample_rate": 16000, "mono": True}


@pytest.mark.parametrize("kind", ["folder", "zip", "records", "plain column"])
def test_clips_of_any_rate_and_channels_become_alike(converted, tmp_path, kind):
    forms = [(48000, 2, "FLAC"), (8000, 1, "WAV"), (44100, 3, "WAV"), (16000, 2, "WAV"), (32000, 1, "MP3")]
    files = [tone(rate // 8 + 7, channels, rate, format) for rate, channels, format in forms]
    source = held_in(kind, tmp_path, "audio", [(f"{row}.wav", content) for row, content in enumerate(files)])
    ds, pcm = converted(source, **SPEECH), converted(source, **SPEECH, field=["audio:int16"])["audio"]
    assert ds[list(ds.fields)[1]][:].tolist() == [16000] * len(files)
    for row, content in enumerate(files):
        samples, rate = soundfile.read(io.BytesIO(content), always_2d=True)
        expected, found = signal.resample_poly(samples.mean(1), 16000, rate), ds["audio"][row]
        assert found.shape == (round(len(samples) * 16000 / rate), 1)
        np.testing.assert_allclose(found[200:1800, 0], expected[200:1800], atol=3e-3)
        np.testing.assert_array_equal(pcm[row], np.rint(found * 32768).astype(np.int16), strict=True)


@pytest.mark.parametrize("rate", [11025, 48000])
def test_a_long_recording_gives_the_same_samples_in_blocks(converted, tmp_path, override, rate):
    path = put(tmp_path, {"a.flac": tone(9000, 2, 22050, "FLAC")}) / "a.flac"
    whole = converted(path, sample_rate=rate)["audio"][0]
    override(internals.STREAMED_AUDIO | internals.FEW_SAMPLES_TO_A_TASK)
    np.testing.assert_array_equal(converted(path, sample_rate=rate)["audio"][0], whole)


def test_16_bit_samples_come_back_exactly_and_overshoot_is_clipped(converted, tmp_path):
    noise = np.random.default_rng(0).integers(-32768, 32768, (500, 2), np.int16)
    soundfile.write(tmp_path / "noise.wav", noise, 8000)
    soundfile.write(tmp_path / "square.wav", np.repeat(np.int16([32767, -32768]), 200), 8000)
    soundfile.write(tmp_path / "empty.wav", noise[:0], 8000)
    np.testing.assert_array_equal(converted(tmp_path / "noise.wav", field=["wave=audio:int16"])["wave"][0], noise)
    square = converted(tmp_path / "square.wav", field=["audio:int16"], **SPEECH)["audio"][0]
    assert (square[:398].min() > 0, square[402:798].max() < 0, square.max(), square.min()) == (1, 1, 32767, -32768)
    assert converted(tmp_path / "empty.wav", field=["audio:int16"], **SPEECH)["audio"][0].shape == (0, 1)


@pytest.mark.parametrize("field", [["audio:int16"], ["audio:int16", "sample_rate"]])
def test_an_append_is_resampled_alike_and_another_rate_is_refused(converted, tmp_path, field):
    put(tmp_path, {"a.wav": tone(800, 1, 8000), "b.wav": tone(4800, 2, 48000)})
    mmaptool.convert(tmp_path / "a.wav", tmp_path / "speech", field=field, **SPEECH)
    with refused("16000 as the sample rate of audio, and the input has 8000"):
        mmaptool.convert(tmp_path / "b.wav", tmp_path / "speech", append=True, sample_rate=8000)
    mmaptool.convert(tmp_path / "b.wav", tmp_path / "speech", append=True)
    expected = converted(tmp_path / "b.wav", field=field, **SPEECH)["audio"][0]
    np.testing.assert_array_equal(mmaptool.open(tmp_path / "speech")["audio"][1], expected)


def test_what_cannot_be_done_is_refused(converted, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", [0.0, 9000.0], 8000, "FLOAT")
    for options, message in [
        ({"field": ["audio:int16"]}, "far outside -1 to 1"),
        ({"sample_rate": 1}, "too far from 1 "),
        ({"sample_rate": 10**11}, "over the limit"),
        ({"field": ["audio:bytes"], "mono": True}, "--mono cannot change it"),
        ({"field": ["audio:float32", "pcm=audio:int16"]}, "both as int16 and otherwise"),
    ]:
        with refused(message):
            converted(path, **options)
    soundfile.write(path, [0.0], 1)
    with refused("too far from 16000"):
        converted(path, **SPEECH)


def test_16_bit_samples_are_never_stored_as_floats_unscaled(tmp_path):
    (tmp_path / "1.wav").write_bytes(tone(100))
    (tmp_path / "2.wav").write_bytes(tone(100, pitch=220))
    mmaptool.convert(tmp_path / "1.wav", tmp_path / "floats", field="audio")
    mmaptool.convert(tmp_path / "2.wav", tmp_path / "pcm", field="audio:int16")
    for inputs, output, options in [
        (["2.wav"], "floats", {"append": True, "field": "audio:int16"}),
        (["pcm"], "floats", {"append": True}),
        (["floats", "pcm"], "merged", {}),
        (["pcm"], "cast", {"dtype": "float32"}),
    ]:
        with refused("without being scaled"):
            mmaptool.convert([tmp_path / name for name in inputs], tmp_path / output, **options)
    mmaptool.convert(tmp_path / "1.wav", tmp_path / "pcm", append=True)
    assert mmaptool.open(tmp_path / "pcm")["audio"][1].max() == pytest.approx(2**14, rel=0.01)
