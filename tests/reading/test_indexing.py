import itertools
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import mmaptool
from tests.reading.support import assert_same, save_pieces

KEYS = [
    *(0, 12, 13, 99, -1, -100, np.uint8(7), np.array(5), ...),
    *(slice(None), slice(3, 9), slice(10, 60), slice(5, 5), slice(60, 10), slice(-5, 500), slice(100, None)),
    *(slice(None, None, -1), slice(90, 3, -7), slice(1, None, 13)),
    *([], [99, 0, -1, 13, 13], range(20, 30), np.array([99, 3], np.uint64), np.array([-128 + 28, 5], np.int8)),
    *(np.arange(100)[::-3], np.array([5, 70], ">i8"), np.arange(100) % 3 == 0, [False] * 100),
]


def rows_of(samples, key):
    chosen = np.arange(len(samples))[key]
    if not chosen.ndim:
        return samples[chosen]
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {
        name: np.array(column)[chosen] if name in ("x", "id") else [column[row] for row in chosen]
        for name, column in columns.items()
    }


def test_every_kind_of_field_indexes_as_numpy_does(dataset, samples):
    for key in KEYS:
        expected = rows_of(samples, key)
        assert_same(dataset[key], expected)
        assert_same({name: dataset[name][key] for name in dataset.fields}, expected)
    assert_same(list(dataset), samples)


def test_bad_indices_are_index_errors(dataset):
    huge = np.array([2**64 - 1], np.uint64)
    for key in [100, -101, 2**70, [100], [0, -101], np.array([2**62]), huge, [True], 1.5, [1.0], True, [2**70]]:
        for source in (dataset, dataset["x"], dataset["tokens"]):
            with pytest.raises(IndexError):
                source[key]
    with pytest.raises(KeyError, match="the fields are 'x', 'id'"):
        dataset["y"]


def test_fields_describe_themselves(dataset):
    found = {name: (field.kind, field.dtype, field.shape) for name, field in dataset.fields.items()}
    assert found["x"] == ("fixed", np.float32, (100, 3, 2))
    assert found["tokens"] == ("ragged", np.uint16, (100, None))
    assert (found["text"][0], found["blob"][0]) == ("text", "bytes")
    assert "x" in dataset and "y" not in dataset
    assert "100 rows" in repr(dataset) and "float32 [3 × 2]" in repr(dataset["x"])


def test_asarray(dataset, samples):
    expected = rows_of(samples, ...)
    assert_same(np.asarray(dataset["x"]), expected["x"])
    assert_same(np.asarray(dataset["id"], "f4"), expected["id"].astype("f4"))
    assert_same(list(np.asarray(dataset["grid"])), expected["grid"])
    assert np.array(dataset["x"]).flags.writeable


def test_views_cannot_be_made_writable_and_gathers_are_copies(folder):
    dataset = mmaptool.open(folder)
    for view in (dataset["x"][0], dataset["x"][:3], dataset["tokens"][[5]][0], dataset.share()["x"][0]):
        with pytest.raises(ValueError):
            view.flags.writeable = True
    gathered = dataset["x"][[0, 50]]
    assert gathered.flags.writeable and gathered.flags.owndata and gathered.flags.c_contiguous


@given(st.data())
def test_any_shards_of_any_array_read_as_the_array(tmp_path_factory, data):
    dtype = np.dtype(data.draw(st.sampled_from(["u1", "<i2", "<f8", "c8", "?", "S3", "M8[s]", "u1,<f4"])))
    shape = data.draw(st.integers(0, 40)), *data.draw(st.sampled_from([(), (1,), (0,), (3,), (5, 7), (1031,)]))
    array = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(array)), max_size=6)))
    paths = save_pieces(tmp_path_factory.mktemp("any"), array, cuts)
    field = mmaptool.open(paths)["data"]
    for _ in range(5):
        key = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
        assert_same(np.asarray(field[key]), np.asarray(array[key]))
    if array.size:
        key = data.draw(hnp.integer_array_indices(shape))
        assert_same(field[key], array[key])
        assert_same(field[key[0]], array[key[0]])


@pytest.mark.parametrize("cuts", [[50_000, 100_000], [40_000, 90_000], [1, 2, 150_000]])
def test_even_uneven_and_tiny_shards(tmp_path, cuts):
    array = np.arange(150_001, dtype=np.int32)
    order = np.random.default_rng(0).permutation(len(array))
    assert_same(mmaptool.open(save_pieces(tmp_path, array, cuts))["data"][order], array[order])


def test_columns_are_picked_from_a_field_in_chunks(tmp_path):
    array = np.arange(36 * 3 * 40_000).reshape(36, 3, -1)  # 33 MiB, which is three chunks
    field = mmaptool.open(save_pieces(tmp_path, array, [11]))["data"]
    s = np.s_
    for key in [s[:, 1], s[::-2, 1, 2], s[..., 0], s[3:, [0, 2]], s[:, [0, 1], None, [2, 3]], s[:, 0, None, [1, 2]]]:
        assert_same(field[key], array[key])


def test_byte_orders_and_fortran_order_mix(tmp_path, access):
    array = np.arange(60 * 6, dtype=np.float32).reshape(60, 2, 3)
    forms = [np.copy, lambda piece: piece.astype(">f4"), np.asfortranarray]
    for number, (first, second) in enumerate(itertools.product(forms, repeat=2)):
        np.save(tmp_path / f"{number}a.npy", first(array[:25]))
        np.save(tmp_path / f"{number}b.npy", second(array[25:]))
        field = mmaptool.open(tmp_path / f"{number}?.npy")["data"]
        for key in (3, -1, slice(2, 9), slice(20, 40), [59, 0, 25, 24]):
            assert_same(field[key], array[key])


def test_unaligned_and_strided_files(tmp_path, access):
    array = np.arange(40 * 25, dtype=np.float32).reshape(40, 25)
    for number, piece in enumerate(np.split(array, [1, 17])):
        (tmp_path / f"{number}.bin").write_bytes(b"abc" + piece.tobytes())
        (tmp_path / f"{number}.fvecs").write_bytes(b"".join(struct.pack("<i", 25) + row.tobytes() for row in piece))
    raw = mmaptool.open(tmp_path / "*.bin", dtype="float32", row_shape=25, offset=3)
    for dataset in (raw, mmaptool.open(tmp_path / "*.fvecs")):
        for key in (0, 39, slice(2, 9), slice(None), [39, 0, 17, 16]):
            assert_same(dataset["data"][key], array[key])
    assert_same(mmaptool.open(tmp_path / "2.fvecs")["data"][[22, 0]], array[[39, 17]])


def test_a_dataset_with_no_rows(tmp_path):
    np.save(tmp_path / "none.npy", np.zeros((0, 4), "f4"))
    mmaptool.convert(tmp_path / "none.npy", tmp_path / "out")
    opened = mmaptool.open(tmp_path / "out")
    for dataset in (opened, opened.share()):
        assert dataset[:]["data"].shape == dataset["data"][[]].shape == (0, 4)
        assert len(dataset) == len(dataset["data"].windows(2)) == len(list(dataset.batches(4))) == 0


def test_bfloat16_reads_as_exact_float32(tmp_path):
    values = np.array([[1.0, -2.5], [2.0**100, 0.15625]], np.float32)
    (values.view("<u4") >> 16).astype("<u2").tofile(tmp_path / "a.bin")
    field = mmaptool.open(tmp_path / "a.bin", dtype="bf16", row_shape=2)["data"]
    assert field.dtype == np.float32
    for key in (1, slice(None), [1, 0], (1, 1)):
        assert_same(field[key], values[key])
    assert mmaptool.open(tmp_path / "a.bin", dtype="bf16")["data"][2] == 2.0**100
    assert next(field.batches(2)).flags.owndata


def test_columns_and_categories(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,kind\n1,2,cat\n3,4,dog\n5,6,cat\n")
    mmaptool.convert(tmp_path / "a.csv", tmp_path / "out", field=["x=a,b", "kind:category"])
    dataset = mmaptool.open(tmp_path / "out")
    assert dataset["x"].columns == ("a", "b")
    assert [dataset["kind"].categories[code] for code in dataset["kind"][:]] == ["cat", "dog", "cat"]


def test_windows_run_over_the_whole_stream(dataset, samples):
    for name, (length, stride) in itertools.product(
        ["tokens", "x", "id"], [(1, 1), (8, None), (9, 4), (90, 7), (3, 10)]
    ):
        stream = (np.concatenate if name == "tokens" else np.stack)([sample[name] for sample in samples])
        expected = np.moveaxis(np.lib.stride_tricks.sliding_window_view(stream, length, 0), -1, 1)[:: stride or length]
        windows = dataset[name].windows(length, stride=stride)
        assert windows.shape == expected.shape
        for key in (0, -1, slice(None), slice(1, 1), [-1, 0], np.s_[:, 1:]):
            assert_same(windows[key], expected[key])
        with pytest.raises(IndexError):
            windows[len(expected)]
    assert dataset["tokens"].windows(10**6)[:].shape == (0, 10**6)


@pytest.mark.parametrize(("name", "lengths"), [("audio", (30, 30)), ("audio", (25, 35)), ("x", (25, 35))])
def test_windows_of_stereo_keep_the_channels_apart(tmp_path, name, lengths):
    frames = np.arange(120, dtype="f4").reshape(60, 2)
    mmaptool.write(tmp_path / "out", [{name: clip} for clip in np.split(frames, lengths[:1])])
    field = mmaptool.open(tmp_path / "out")[name]
    for each in (field, field.subset([0, 1])):
        assert_same(each.windows(24)[:], frames[:48].reshape(2, 24, 2))


def test_windows_of_a_table_are_runs_of_rows_and_those_of_tokens_are_not(tmp_path):
    values = np.arange(120).reshape(60, 2)
    mmaptool.write(tmp_path / "out", [{"x": row, "input_ids": row} for row in values])
    dataset = mmaptool.open(tmp_path / "out")
    assert_same(dataset["x"].windows(24)[:], values[:48].reshape(2, 24, 2))
    assert_same(dataset["input_ids"].windows(24)[:], values.reshape(5, 24))


def test_windows_refuse_text_and_bad_lengths(folder):
    dataset = mmaptool.open(folder)
    for name, length, stride in [
        ("text", 4, None),
        ("tokens", 0, None),
        ("tokens", 4, 0),
        ("tokens", 2.5, None),
        ("grid", 4, None),
    ]:
        with pytest.raises(mmaptool.MmaptoolError):
            dataset[name].windows(length, stride=stride)


def test_megatron_pairs_read_in_place(tmp_path, folder, samples, access):
    mmaptool.convert(folder, tmp_path / "corpus", format="megatron", field=["tokens"])
    opened = mmaptool.open([tmp_path / "corpus", tmp_path / "corpus"])
    expected = [sample["tokens"] for sample in samples] * 2
    for dataset in (opened, opened.share()):
        assert_same(dataset["tokens"][:], expected)
        assert_same(list(dataset["tokens"]), expected)


def test_large_batches_and_single_rows_of_text_are_those_that_were_written(tmp_path):
    notes = ["", "a\0", *("é🙂x" * (row % 5) for row in range(198))]
    mmaptool.write(tmp_path / "out", ({"note": note, "blob": note.encode()} for note in notes), shard_rows=49)
    dataset, order = mmaptool.open(tmp_path / "out"), np.random.default_rng(0).permutation(200)
    for rows in (order, np.zeros(40, int)):
        expected = [notes[row] for row in rows]
        assert dataset[rows] == {"note": expected, "blob": [note.encode() for note in expected]}
        assert [dataset["note"][row] for row in rows] == dataset.subset(rows)["note"][:] == expected
