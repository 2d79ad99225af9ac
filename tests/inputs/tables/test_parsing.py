"""Numbers, escapes and irregular lines, against Python's `float`, `json` and `csv`."""

import csv
import io
import json
import math
import random
import struct
from fractions import Fraction

import numpy as np
import pytest

import mmaptool
from tests.conversion.helpers import snapshot


def hard_number(rng):
    """Any float as programs print it, or 19 digits as near as can be to halfway between two floats."""
    value = (
        abs(struct.unpack("d", rng.randbytes(8))[0]) if rng.random() < 0.3 else rng.random() * 10 ** rng.randint(-9, 9)
    )
    value = value if value < 1e308 else 5e-324
    half = (Fraction(value) + Fraction(math.nextafter(value, math.inf))) / 2
    exponent = math.floor(math.log10(value)) - 17
    near_half = f"{int(half / Fraction(10) ** exponent) + rng.randint(0, 1)}e{exponent}"
    tie = f"{rng.randrange(2**52, 2**53)}.5"
    fixed = f"{value % 1e6:.{rng.randint(1, 12)}f}"
    return rng.choice(["", "-"]) + rng.choice([repr(value), f"{value:.18e}", f"{value:.6E}", near_half, tie, fixed])


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_every_value_is_the_nearest_float(convert, suffix):
    rng = random.Random(suffix)
    rows = [[hard_number(rng) for _ in range(5)] for _ in range(800)]
    line = "{}\r\n" if suffix == ".csv" else '{{"data": [{}]}}\n'
    data = convert("".join(line.format(",".join(row)) for row in rows), suffix=suffix)["data"]
    assert data.tobytes() == np.array([[float(cell) for cell in row] for row in rows]).tobytes()


def test_floats_with_gaps_beside_a_long_cell(convert):
    values = np.random.default_rng(0).standard_normal(12_000)
    values[::97] = np.nan
    lines = [f"{value!r},y\r\n" for value in values.tolist()]
    lines[6000] = lines[6000].replace("y", "x" * 600_000)
    np.testing.assert_array_equal(convert("a,b\r\n" + "".join(lines), field=["a"])["a"], values)


@pytest.mark.parametrize("words", [140_000, 200_000])
def test_a_json_record_of_about_a_megabyte(convert, words):
    texts = ["short", "long, " * words, "last"]
    assert convert("".join(json.dumps({"s": text}) + "\n" for text in texts), suffix=".jsonl")["s"] == texts


@pytest.mark.parametrize("seed", range(10))
def test_mended_lines_are_as_python_reads_them(convert, small_blocks, seed):
    rng = random.Random(seed)
    cells = ["word"] * 9 + ["", '"a, ""b"""', '"two\nlines"', " padded ", 'in"side', '""']
    lines = [",".join([str(number), *rng.choices(cells, k=2)]) for number in range(120)]
    for number in rng.sample(range(20, 120), 6):
        lines[number] = rng.choice(["", ",,", "1,short", "1,2,3,long", lines[number] + ",,"])
    content = rng.choice(["\n", "\r\n"]).join(["n,a,b", *lines])
    rows = list(csv.reader(io.StringIO(content, newline="")))[1:]
    expected = [row[:3] for row in rows if len(row) >= 3 and any(row) and not any(row[3:])]
    result = convert(content, field=["*:text"], skip_bad=True)
    assert [list(row) for row in zip(*result.values(), strict=True)] == expected


def test_escapes_are_read_as_python_reads_them(convert):
    texts = ["".join(map(chr, range(start, start + 256))) for start in (0, 0x780, 0xD700, 0xE000, 0xFF80, 0x10FF00)]
    assert convert("\n".join(json.dumps({"é\n": text}) for text in texts), suffix=".jsonl").lists() == {"é\n": texts}


ODD_FILES = {
    "plain": b"id,name,x\n7,b,0.5\n",
    "no line end": b"id,name,x\n7,b,0.5",
    "a byte order mark": b"\xef\xbb\xbfid,name,x\n7,b,0.5\n",
    "other line ends": b"id,name,x\r\n7,b,0.5\r\n",
    "other order": b"x,name,id\n0.5,b,7\n",
    "no header": b"7,b,0.5\n",
    "only a header": b"id,name,x\n",
    "units": b"id,name,x\n,,kg\n7,b,0.5\n8,b,0.5\n9,b,0.5\n",
    "totals": b"id,name,x\n7,b,0.5\nTotal,,0.5\n",
    "thousands": b'id,name,x\n7,b,"1,234.5"\n',
    "an open quote": b'id,name,x\n7,b,0.5\n8,"b,0.5\n',
    "a short line": b"id,name,x\n7,b,0.5\n8\n",
    "a blank row": b"id,name,x\n7,b,0.5\n,,\n",
    "spare delimiters": b"id,name,x\n7,b,0.5,\n",
    "cp1252": b"id,name,x\n7,caf\xe9,0.5\n",
    "a word": b"id,name,x\n7,b,0.5\n8,b,oops\n",
}


ODD_JSON = {
    "plain": b'{"id": 7, "name": "b", "x": 0.5}\n',
    "no line end": b'\xef\xbb\xbf{"id": 7, "name": "b", "x": 0.5}',
    "an absent key": b'{"id": 7, "name": "b"}\n',
    "other keys": b'{"key": 7}\n',
    "several lines": b'{"id": 7, "name": "b",\n "x": 0.5}\n',
    "a broken line": b'{"id": 7, "name": "b", "x": 0.5}\n{"id": 8,\n',
    "a word": b'{"id": 7, "name": "b", "x": 0.5}\n\n{"id": 8, "name": "b", "x": "oops"}\n',
}


def assert_the_same_joined_or_alone(folder, override, files, suffix, **options):
    (folder / "in").mkdir()
    for number, content in enumerate(files):
        (folder / "in" / f"{number}{suffix}").write_bytes(content)
    outcomes = []
    for many in 2, 99:
        override({"inputs._MANY_FILES": many})
        try:
            report = mmaptool.convert(folder / "in", folder / str(many), **options)
            outcomes.append((report.to_dict()["account"], snapshot(folder / str(many))))
        except mmaptool.MmaptoolError as error:
            outcomes.append(error.cause)
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("odd", ODD_FILES.values(), ids=ODD_FILES)
@pytest.mark.parametrize("delimiter", [b",", b"\t"])
@pytest.mark.filterwarnings("ignore")
def test_many_small_csv_files_give_what_each_gives_alone(tmp_path, override, odd, delimiter):
    usual = b"id,name,x\n1,a b,1.5\n2,c,2.5\n"
    files = [each.replace(b",", delimiter) for each in (usual, usual, odd, usual)]
    fields = ["id:int64", "name", "x:float64"]
    assert_the_same_joined_or_alone(tmp_path, override, files, ".csv", field=fields, skip_bad=True)


@pytest.mark.parametrize("odd", ODD_JSON.values(), ids=ODD_JSON)
@pytest.mark.parametrize("fields", [[], ["name:text", "x:float64"]])
@pytest.mark.filterwarnings("ignore")
def test_many_small_json_files_give_what_each_gives_alone(tmp_path, override, odd, fields):
    usual = b'{"id": 1, "name": "a", "x": 1.5}\n' * 2
    assert_the_same_joined_or_alone(tmp_path, override, [usual, usual, odd, usual], ".jsonl", field=fields)
