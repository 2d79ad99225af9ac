"""The C++ extension against Python's `float`, and against a conversion without it."""

import json
import math
import random
import struct
import warnings
from fractions import Fraction

import numpy as np
import pytest

import mmaptool
from mmaptool.inputs.tables.scanning import IS_BUILT

needs_extension = pytest.mark.skipif(not IS_BUILT, reason="the extension is not built")
SCANNED = "scanned by the extension"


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


@pytest.mark.parametrize("built", [pytest.param(True, marks=needs_extension), False])
@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_every_value_is_the_nearest_float(convert, shrink, debug, built, suffix):
    shrink(IS_BUILT=built)
    rng = random.Random(suffix)
    rows = [[hard_number(rng) for _ in range(5)] for _ in range(2000)]
    line = "{}\r\n" if suffix == ".csv" else '{{"data": [{}]}}\n'
    data = convert("".join(line.format(",".join(row)) for row in rows), suffix=suffix)["data"]
    assert data.tobytes() == np.array([[float(cell) for cell in row] for row in rows]).tobytes()
    assert bool(debug(SCANNED)) == built


@pytest.mark.parametrize("padding", [0, 600_000])
def test_arrow_reads_a_block_of_several_windows_even_if_a_record_outgrows_one(convert, shrink, debug, padding):
    shrink(IS_BUILT=False)
    values = np.random.default_rng(0).standard_normal(60_000)
    values[::97] = np.nan
    lines = [f"{value!r},{'x' * padding * (row == 30_000)}y\r\n" for row, value in enumerate(values.tolist())]
    rows = convert("a,b\r\n" + "".join(lines), field=["a"])
    np.testing.assert_array_equal(rows["a"], values)
    assert not debug("line by line")


@needs_extension
@pytest.mark.parametrize(
    ("header", "line", "options"),
    [
        ("a,b\n", "1.25,-3\n", {"dtype": "float32"}),
        ("a,b,c\n", "0.12345678901234567,,1\n1e-5,2,NA\n", {"field": ["x=b,a"]}),
        ("a;b;\r\n", '1,5;"x; ""y""\nz";\r\n', {"field": ["a", "b:category"]}),
        ("", "1.5 2.5\n", {}),
        ("", '{"id": "é", "n": 1, "v": [1.5, 2]}\n{"id":"b","n":2,"v":[]}\n', {"suffix": ".jsonl"}),
    ],
)
def test_everyday_files_are_scanned(convert, small_blocks, debug, header, line, options):
    content = header + line * 500
    convert(content, **options)
    assert debug(SCANNED) >= len(content) // 800
    assert not debug("surveying")


@needs_extension
def test_escapes_are_read_as_python_reads_them(convert, debug):
    texts = ["".join(map(chr, range(start, start + 256))) for start in (0, 0x780, 0xD700, 0xE000, 0xFF80, 0x10FF00)]
    assert convert("\n".join(json.dumps({"é\n": text}) for text in texts), suffix=".jsonl").lists() == {"é\n": texts}
    assert debug(SCANNED)


def outcome(convert, content, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            rows = convert(content, **options)
        except mmaptool.MmaptoolError as error:
            return type(error), str(error).rpartition("0" + options["suffix"])[2]
    manifest = json.loads((rows.folder / "manifest.json").read_text(encoding="utf-8"))
    return manifest["fields"], manifest["shards"], len({str(each.message) for each in caught})


USUAL_CELLS = [["1", "-20", "0"], ["1.5", "-0.25", "3"], ["1.5", ""], ["word", '"a, ""b"""', "é"], ["true"], ['"7"']]
ODD_CELLS = [
    "",
    " ",
    "NA",
    "n/a",
    "nan",
    "-0",
    "-0.0",
    "007",
    "01.5",
    ".5",
    "5.",
    "+1",
    "1e3",
    "1e999",
    "1e",
    "-",
    " 8",
]
ODD_CELLS += [
    "8 ",
    str(2**53),
    str(2**63),
    "0." + "1" * 30,
    "inf",
    '""',
    '"a\nb"',
    '"a\tb"',
    'a"b',
    '"a"b',
    ' "a"',
    '"',
]
ODD_CELLS += ["1,5", "1;5", "\r", "\n", "\0", "0x1F", "2024-01-31"]
USUAL_VALUES = [["1", "-20"], ["1.5", "3"], ['"word"', '"é"', '""'], ["[1, 2]"], ["[]", "[0.5,1e-3, 2]"], ['"12"']]
ODD_VALUES = [
    "null",
    "true",
    "-0",
    "[-0]",
    "01",
    "1.",
    "1e999",
    "NaN",
    str(2**53 + 1),
    '"a\\nb"',
    '"\t"',
    "[1,]",
    "[[1]]",
]
ODD_VALUES += ["[null]", '{"x": 1}', '1, "a": 2', '1, "z": 2', "1}", "2.5", "[2.5]", "[]", '"NA"', "1\r", "1}\n\n{"]
ODD_VALUES += [r'"\"\\\/\b\f\r\t\u0000\u00e9\u20AC\ud83d\ude00"', r'"\ud83d"', r'"\ude00"', r'"\u12"', r'"\x"'] * 2


def random_table(rng):
    is_json = rng.random() < 0.35
    usual, odd = (USUAL_VALUES, ODD_VALUES) if is_json else (USUAL_CELLS, ODD_CELLS)
    kinds = [rng.choice(usual) for _ in range(rng.randint(1, 3))]
    rows, names = [list(map(rng.choice, kinds)) for _ in range(150)], "abc"[: len(kinds)]
    for _ in range(rng.randint(0, 2)):
        rng.choice(rows[-100:])[rng.randrange(len(kinds))] = rng.choice(odd)
    if is_json:
        lines = ["{" + ", ".join(map('"{}": {}'.format, names, row)) + "}" for row in rows]
    else:
        lines = list(map(rng.choice(",,;\t ").join, [names, *rows]))
    line_end = rng.choice(["\n", "\r\n"])
    choices = [{}, {}, {"dtype": "float32"}, {"field": ["a:text"]}, {"field": ["a:category"]}, {"field": ["x=*"]}]
    options = rng.choice(choices) | {"suffix": ".jsonl" if is_json else ".csv", "skip_bad": rng.random() < 0.3}
    return line_end.join(lines) + rng.choice(["", line_end]), options


@needs_extension
@pytest.mark.parametrize("seed", range(60))
def test_the_same_files_come_of_a_conversion_without_it(convert, small_blocks, shrink, seed):
    content, options = random_table(random.Random(seed))
    scanned = outcome(convert, content, options)
    shrink(IS_BUILT=False)
    assert scanned == outcome(convert, content, options)
