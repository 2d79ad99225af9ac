"""A conversion accounts for its input, and loses no meaning in silence."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmaptool
from tests.support import invoke

TABLE = "id,age,ok,note,junk\n1,,true,a,x\n2,3.5,,b,x\n3,4,true\n,,,,\n,5,false,c,x\n"


def test_rows_columns_and_cells_add_up(tmp_path):
    (tmp_path / "a.csv").write_text(TABLE)
    arguments = ["--drop", "junk", "--fill", "ok=false", "--fill", "age=0", "--fill", "-1", "--skip-bad"]
    shown = invoke("convert", tmp_path / "a.csv", "-o", tmp_path / "out", *arguments).stdout
    assert "Read 5 rows, wrote 3; left out 1 blank row, 1 bad row" in shown
    assert "Columns left out: junk" in shown
    ds = mmaptool.open(tmp_path / "out")
    assert {name: ds[name][:].tolist() for name in ("id", "age", "ok")} == {
        "id": [1, 2, -1],
        "age": [0, 3.5, 5],
        "ok": [True, False, False],
    }
    result = json.loads(
        invoke("convert", tmp_path / "a.csv", "-o", tmp_path / "out", *arguments, "--force", "--json").stdout
    )
    assert result["account"] == {
        "rows_read": 5,
        "rows_written": 3,
        "blank_rows": 1,
        "bad_rows": 1,
        "bad_files": 0,
        "columns_left_out": ["junk"],
        "cells_filled": {"id": 1, "age": 1, "ok": 1},
        "unknown_categories": {},
        "rows_truncated": {},
        "nan_values": {},
        "infinite_values": {},
        "tokens": None,
        "unlabelled_files": 0,
        "files_left_out": [],
    }


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"split": "a=0.37,b=0.63"}, {"shard_rows": 7}])
def test_each_row_is_counted_once_however_it_is_cut(tmp_path, small_pieces, options):
    mmaptool.write(tmp_path / "in", ({"x": np.nan if n % 10 == 0 else float(n), "y": n} for n in range(1000)))
    account = mmaptool.convert(tmp_path / "in", tmp_path / "out", field=["x:int16"], fill=-1, **options).to_dict()[
        "account"
    ]
    assert (account["rows_read"], account["rows_written"]) == (1000, 1000)
    assert (account["cells_filled"], account["columns_left_out"]) == ({"x": 100}, ["y"])


def test_fills_and_drops_reach_into_a_packed_field(tmp_path):
    (tmp_path / "a.csv").write_text("f0,f1,f2,f3\n1.5,,,4\n")
    mmaptool.convert(tmp_path / "a.csv", tmp_path / "out", field=["x=f*"], drop=["f3"], fill={"f1": 9})
    np.testing.assert_array_equal(mmaptool.open(tmp_path / "out")["x"][:], [[1.5, 9, np.nan]])


def test_a_fill_may_have_an_equals_sign_in_its_value(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"s": "x"}\n{"s": null}\n')
    mmaptool.convert(tmp_path / "a.jsonl", tmp_path / "out", fill="s=a=b")
    assert mmaptool.open(tmp_path / "out")["s"][:] == ["x", "a=b"]


@pytest.mark.parametrize(
    ("suffix", "options", "before"),
    [
        (".csv", {"field": ["x=id,score:float32"]}, 1),
        (".csv", {"dtype": "float32"}, 40_000),
        (".jsonl", {"dtype": "bfloat16"}, 1),
        (".parquet", {"dtype": "float32"}, 1),
    ],
)
def test_an_id_packed_beside_floats_is_never_rounded(tmp_path, suffix, options, before):
    def convert(last):
        ids, path = [7] * before + [last], tmp_path / f"{last}{suffix}"
        if suffix == ".parquet":
            pq.write_table(pa.table({"id": ids, "score": [0.1] * len(ids)}), path)
        elif suffix == ".csv":
            path.write_text("id,score\n" + "".join(f"{each},0.1234\n" for each in ids))
        else:
            path.write_text("".join(f'{{"id": {each}, "score": 0.1}}\n' for each in ids))
        mmaptool.convert(path, tmp_path / str(last), **options)
        return next(iter(mmaptool.open(tmp_path / str(last)).fields.values()))[-1][0]

    assert convert(2**25) == 2**25
    with pytest.raises(mmaptool.MmaptoolError, match="column 'id': 16777217 cannot be held exactly"):
        convert(16_777_217)


@pytest.mark.parametrize("lines", [2, 20_000])
@pytest.mark.parametrize("order", [1, -1])
def test_a_corpus_without_the_text_column_is_named(tmp_path, lines, order):
    (tmp_path / "a.jsonl").write_text('{"text": "one", "id": 1}\n' * lines)
    (tmp_path / "b.jsonl").write_text('{"content": "two", "id": 2}\n' * lines)
    with pytest.raises(mmaptool.MmaptoolError, match=r"no record of .*b\.jsonl has 'text'; it has: content, id"):
        mmaptool.convert(
            [tmp_path / "a.jsonl", tmp_path / "b.jsonl"][::order], tmp_path / "out", field=["text:text", "id"]
        )


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"split": "a=0.37,b=0.63"}])
def test_nan_and_infinite_values_are_counted(tmp_path, small_pieces, dtype, options):
    values = np.random.default_rng(0).choice([1, -2, np.nan, -np.nan, np.inf, -np.inf], (300, 3))
    np.savez(tmp_path / "a.npz", embedding=values, clean=np.ones(300))
    account = mmaptool.convert(tmp_path / "a.npz", tmp_path / "out", dtype=dtype, **options).to_dict()["account"]
    assert account["nan_values"] == {"embedding": np.isnan(values).sum()}
    assert account["infinite_values"] == {"embedding": np.isinf(values).sum()}


def test_the_command_prints_the_nan_values_of_each_append(tmp_path):
    mmaptool.write(tmp_path / "out", [np.array([np.nan, 1])])
    mmaptool.write(tmp_path / "day", [np.array([np.nan, np.nan]), np.array([np.nan, np.inf])])
    printed = invoke("convert", tmp_path / "day", "-o", tmp_path / "out", "--append").stdout
    assert "NaN values: 3 in data\nInfinite values: 1 in data" in printed
