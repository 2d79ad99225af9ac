"""`windows(..., within_rows=True)`."""

import pickle
import tracemalloc

import numpy as np
import pytest

import mmaptool
from tests.reading.support import assert_same

LENGTHS = [9, 0, 3, 4, 17, 1, 4, 30, 2]


def by_slicing(series, length, stride):
    windows = [each[start : start + length] for each in series for start in range(0, len(each) - length + 1, stride)]
    return np.array(windows, np.float32).reshape(-1, length, *series[0].shape[1:])


@pytest.mark.parametrize("step", [(), (3,), (2, 2)])
@pytest.mark.parametrize("lengths", [LENGTHS, [10] * 9], ids=["ragged", "fixed"])
def test_windows_within_rows_are_the_slices_of_each_series(tmp_path, access, step, lengths):
    random = np.random.default_rng(0)
    series = [random.random((length, *step), np.float32) for length in lengths]
    mmaptool.write(tmp_path / "out", [{"series": each, "id": row} for row, each in enumerate(series)], shard_rows=4)
    dataset = mmaptool.open(tmp_path / "out")
    cached = mmaptool.open(tmp_path / "out", cache=tmp_path / "cache") if access == "mapped" else dataset
    for view in (dataset, cached, dataset.subset([7, 1, 4, 7]), mmaptool.mix([dataset, dataset.share()])):
        for length, stride in [(4, None), (4, 1), (2, 5), (10, 1)]:
            expected = by_slicing([series[row] for row in view["id"]], length, stride or length)
            windows = view["series"].windows(length, stride=stride, within_rows=True)
            order = random.permutation(len(expected))
            assert windows.shape == expected.shape
            assert_same(windows[order], expected[order])
            assert_same(list(windows)[-2:], list(expected[-2:]))
    windows = dataset["series"].windows(4, within_rows=True)
    assert_same(pickle.loads(pickle.dumps(windows))[:], by_slicing(series, 4, 4))


def test_a_window_takes_no_memory(tmp_path):
    np.lib.format.open_memmap(tmp_path / "long.npy", "w+", np.uint8, (4, 10**7))
    field = mmaptool.open(tmp_path / "long.npy")["data"]
    tracemalloc.start()
    windows = field.windows(24, stride=1, within_rows=True)
    shape, peak = windows[[0, -1]].shape, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(windows) == 4 * (10**7 - 23) and shape == (2, 24) and peak < 10**6


def test_rows_that_are_no_series_are_refused(folder):
    for name, cause in {"id": "is a single value", "grid": "some rows have the shape", "text": "holds text"}.items():
        with pytest.raises(mmaptool.MmaptoolError, match=cause):
            mmaptool.open(folder)[name].windows(2, within_rows=True)


def test_a_row_for_each_step_has_no_windows_within_rows(tmp_path):
    mmaptool.write(tmp_path / "steps", np.ones((100, 2)))
    with pytest.raises(mmaptool.MmaptoolError, match="no row of 'data' has 48 steps"):
        mmaptool.open(tmp_path / "steps")["data"].windows(48, within_rows=True)
