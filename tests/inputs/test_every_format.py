"""What the schema does, it does alike for every kind of input."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmaptool

COLUMNS = {"a": [3, 1, 3], "b": [0.5, float("nan"), 2.0], "c": [1.0, float("nan"), 2.0]}


def rows(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


SAVERS = {
    "csv": lambda path, columns: path.write_text(
        "\n".join(",".join(map(str, row)) for row in [columns, *zip(*columns.values(), strict=True)])
    ),
    "jsonl": lambda path, columns: path.write_text("\n".join(map(json.dumps, rows(columns)))),
    "parquet": lambda path, columns: pq.write_table(pa.table(columns), path),
    "npz": lambda path, columns: np.savez(path, **columns),
    "dataset": lambda path, columns: mmaptool.write(path, rows(columns)),
}


@pytest.fixture(params=SAVERS)
def save(request, tmp_path):
    def write(name, columns):
        SAVERS[request.param](path := tmp_path / f"{name}.{request.param}", columns)
        return path

    return write


def test_columns_are_picked_packed_and_cast(converted, save):
    ds = converted(save("one", COLUMNS), field=["x=a,b", "y=a:uint8"], dtype="float32")
    np.testing.assert_array_equal(ds["x"][:], np.float32([COLUMNS["a"], COLUMNS["b"]]).T, strict=True)
    np.testing.assert_array_equal(ds["y"][:], np.uint8(COLUMNS["a"]), strict=True)


def test_a_later_file_widens_the_type(converted, save):
    ds = converted([save("one", {"a": [1, 2], "b": [0, 0]}), save("two", {"a": [0.5], "b": [0]})], field=["a"])
    np.testing.assert_array_equal(ds["a"][:], np.float64([1, 2, 0.5]), strict=True)


def test_integers_become_categories(converted, save):
    field = converted(save("one", COLUMNS), field=["a:category"])["a"]
    assert (list(field.categories), field[:].tolist()) == (["1", "3"], [1, 0, 1])


def test_a_gap_in_integers_is_filled_or_refused(converted, save):
    path = save("one", COLUMNS)
    assert converted(path, field=["c:int8"], fill="-1")["c"][:].tolist() == [1, -1, 2]
    with pytest.raises(mmaptool.MmaptoolError, match=r"one\.\w+, (row 1|line [23]), \w+ 'c'"):
        converted(path, field=["c:int8"])


def test_text_of_any_source_becomes_categories(tmp_path):
    mmaptool.write(tmp_path / "out", [{"pet": name} for name in ("dog", "cat", "dog")], field=["pet:category"])
    field = mmaptool.open(tmp_path / "out")["pet"]
    assert (list(field.categories), field[:].tolist()) == (["cat", "dog"], [1, 0, 1])


@pytest.mark.parametrize("suffix", [".csv", ".txt", ".csv.gz"])
def test_cyrillic_is_refused_and_not_garbled(converted, tmp_path, suffix):
    content = ("id,ok\n" + "1,да\n2,нет\n" * 20).encode("cp1251")
    (path := tmp_path / f"a{suffix}").write_bytes(gzip.compress(content) if suffix.endswith(".gz") else content)
    with pytest.raises(mmaptool.MmaptoolError, match="--encoding"):
        converted(path)
    assert "нет" in "".join(converted(path, encoding="cp1251")["text" if suffix == ".txt" else "ok"][:])


@pytest.mark.parametrize("suffix", [".csv", ".txt"])
@pytest.mark.parametrize("words", ["créée à", "hyvää päivää", "hétérogénéité", "3 × 4", "þú og Þór"])
def test_a_few_words_full_of_accents_are_cp1252(converted, tmp_path, suffix, words):
    (path := tmp_path / f"a{suffix}").write_bytes(f"id,text\n1,{words}\n".encode("cp1252"))
    with pytest.warns(UserWarning, match="cp1252"):
        assert words in "".join(converted(path)["text"][:])
