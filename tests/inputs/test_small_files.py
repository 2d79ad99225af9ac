"""Many small .npy and Parquet files, which are read together, against numpy's and pyarrow's reading of each."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmaptool
from tests.support import refused

FILES = 24


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def converted(folder, **options):
    mmaptool.convert(folder, folder.with_name("out"), **options)
    return mmaptool.open(folder.with_name("out"))


def test_arrays_of_changing_forms(folder):
    chance = np.random.default_rng(0)
    arrays = [chance.integers(0, 99, (2 + number // 9, 3)).astype("i2") for number in range(FILES)]
    arrays[4], arrays[5], arrays[12] = np.asfortranarray(arrays[4]), arrays[5].astype(">i2"), arrays[12].astype("i4")
    for number, array in enumerate(arrays):
        np.save(folder / f"{number}.npy", array)
    np.testing.assert_array_equal(converted(folder, shard_rows=7)["data"][:], np.concatenate(arrays), strict=True)


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_error_names_the_file_and_its_own_row(folder, suffix):
    for number in range(FILES):
        values = np.array([1, 2, 300 if number == 19 else 3])
        if suffix == "npy":
            np.save(folder / f"{number}.npy", values)
        else:
            pq.write_table(pa.table({"data": values}), folder / f"{number}.parquet")
    with refused(rf"19\.{suffix}, row 2.*300"):
        converted(folder, field=["data:uint8"])


def test_array_that_is_cut_short_is_named(folder):
    for number in range(FILES):
        np.save(folder / f"{number}.npy", np.arange(4))
    (folder / "19.npy").write_bytes((folder / "19.npy").read_bytes()[:-1])
    with refused(r"19\.npy"):
        converted(folder)


def test_tables_of_changing_schemas(folder):
    rows = [{"id": row, "text": f"row {row}", "tokens": list(range(row % 4))} for row in range(3 * FILES)]
    for number in range(FILES):
        table = pa.Table.from_pylist(rows[3 * number : 3 * number + 3])
        if number in (7, 8):
            table = table.select(["tokens", "id", "text"])
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=2)
    dataset = converted(folder, shard_rows=10)
    assert [{**dataset[row], "tokens": dataset[row]["tokens"].tolist()} for row in range(len(dataset))] == rows


def test_each_table_keeps_its_partition(folder):
    for number in range(FILES):
        (folder / f"day={number}").mkdir()
        pq.write_table(pa.table({"id": [number, number]}), folder / f"day={number}" / "part.parquet")
    dataset = converted(folder, field=["id", "day"])
    assert dataset["day"][:].tolist() == dataset["id"][:].tolist() == sorted(2 * list(range(FILES)))


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_table_with_a_damaged_page_is_named(folder, use_dictionary):
    for number in range(FILES):
        table, options = pa.table({"text": ["first", f"row {number}"]}), {"use_dictionary": use_dictionary}
        pq.write_table(table, folder / f"{number}.parquet", compression="none", write_page_checksum=True, **options)
    (folder / "19.parquet").write_bytes((folder / "19.parquet").read_bytes().replace(b"first", b"worst"))
    with refused(r"19\.parquet is not a sound Parquet file"):
        converted(folder)
