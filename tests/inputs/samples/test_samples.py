"""mmaptool.write and --reader."""

import collections
import textwrap
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import mmaptool
from tests import internals


@pytest.fixture
def written(tmp_path, override):
    override(internals.FEW_SAMPLES_TO_A_TASK)

    def write(samples, **options):
        output = tmp_path / uuid.uuid4().hex
        mmaptool.write(output, samples, **options)
        return mmaptool.open(output)

    return write


@pytest.fixture
def reader(tmp_path):
    def define(source):
        path = tmp_path / f"reader_{uuid.uuid4().hex}.py"
        path.write_text("import numpy as np\n" + textwrap.dedent(source))
        return f"{path}:read"

    return define


@pytest.fixture
def logs(tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir()
    for number in (1, 2, 10):
        (folder / f"{number}.odd").write_text(str(number))
    return folder


def test_every_kind_of_value_comes_back(written):
    def sample(i):
        return {"x": np.full((2, 3), i, ">f4"), "n": i, "ok": i > 2, "ids": [7] * i, "s": "é" * i, "b": b"\0" * i}

    ds = written(sample(i) for i in range(50))
    kinds = {name: (field.kind, str(field.dtype)) for name, field in ds.fields.items() if name not in "sb"}
    assert kinds == {
        "x": ("fixed", "float32"),
        "n": ("fixed", "int64"),
        "ok": ("fixed", "bool"),
        "ids": ("ragged", "int64"),
    }
    for i in range(50):
        np.testing.assert_equal(ds[i], {**sample(i), "ids": np.full(i, 7)})


def test_the_last_sample_can_widen_type_and_shape(written):
    ds = written([*({"v": i, "m": np.ones((2, 2), "u1")} for i in range(100)), {"v": 0.5, "m": -np.ones((3, 2), "i1")}])
    assert ds["v"][:].tolist() == [*range(100), 0.5]
    assert (ds["m"].kind, ds["m"].dtype) == ("ragged", np.int16)
    assert ds["m"][0].tolist() == [[1, 1]] * 2
    assert ds["m"][100].tolist() == [[-1, -1]] * 3


def test_empty_lists_take_the_type_and_width_of_other_rows(written):
    ds = written({"boxes": [[1, 2, 3, 4]] if i == 40 else []} for i in range(80))
    assert ds["boxes"].dtype == np.int64
    assert [row.shape for row in ds["boxes"][:]] == [(int(i == 40), 4) for i in range(80)]


def test_a_buffer_that_is_filled_again_is_copied(written):
    buffer = np.zeros(3)
    assert written(np.add(buffer, 1, out=buffer) for _ in range(5))["data"][:, 0].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "values",
    [
        [[1, 2], [3], []],
        [[1, 2], [3, 4.5], [5, 6]],
        [[0.5, 2], [3, 4]],
        [[1, True], [2, 3]],
        [np.float32(0.5), np.float32(2)],
        [1, 2, 0.5],
        [True, False],
        [np.arange(6).reshape(2, 3).T, np.arange(6).reshape(3, 2)],
        [np.ones((1, 2), ">i2"), np.ones((3, 2), ">i2")],
    ],
)
def test_values_keep_numpys_own_type_and_order(written, values):
    stored = written({"x": value} for value in values * 20)["x"]
    assert [row.tolist() for row in stored] == [np.asarray(value).tolist() for value in values * 20]
    assert stored.dtype == np.result_type(*(np.asarray(value) for value in values if np.size(value)))


def test_a_dict_and_a_list_that_are_filled_again_are_copied(written):
    def samples():
        sample = {"ids": []}
        for number in range(3):
            sample["ids"].append(number)
            sample["number"] = number
            yield sample

    assert [(row["number"], row["ids"].tolist()) for row in written(samples())] == [
        (0, [0]),
        (1, [0, 1]),
        (2, [0, 1, 2]),
    ]


def test_lists_of_strings_become_json(written):
    assert written([{"tags": []}, {"tags": ["é", "b"]}])["tags"][:] == ["[]", '["é", "b"]']


def test_hashes_stay_exact(written):
    assert written([5, 2**64 - 1])["data"][:].tolist() == [5, 2**64 - 1]
    assert written([[5, 2**64 - 1]])["data"][0].tolist() == [5, 2**64 - 1]


def test_named_tuples_and_map_style_datasets(written):
    pair = collections.namedtuple("pair", "x y")

    class Endless:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return pair([index, index], -index)

    assert written(Endless())["y"][:].tolist() == [0, -1, -2]


def test_tensors(written):
    torch = pytest.importorskip("torch")
    weights = torch.tensor([1.5, -2.0], requires_grad=True)
    ds = written([{"w": weights, "half": weights.bfloat16()}], field=["w", "half:float32"])
    assert ds["w"][0].tolist() == ds["half"][0].tolist() == [1.5, -2.0]


def test_field_drops_what_could_not_be_stored(written):
    assert list(written([{"x": 1, "meta": {"a": None}}], field=["x"], dtype="uint8").fields) == ["x"]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([2**53 + 1, *range(50), 0.5], "sample 0.*9007199254740993"),
        ([[2**53 + 1, 0.5]], "sample 0.*9007199254740993"),
        ([-1, 2**63], "sample 0.*outside the range"),
        ([2**70], "more than 64 bits"),
        ([{"a": 1}] * 30 + [{"a": "x"}], "sample 30.*expected int64.*found text"),
        ([{"a": 1}] * 30 + [{"a": 1, "b": 2}], "sample 30: expected the fields a, found a, b"),
        ([np.ones(2), np.ones((2, 2))], "sample 1"),
        ([{"a": None}], "sample 0, field 'a': NoneType"),
        ([{"a": ["x", 1]}], "only numbers"),
        ([{1: 2}], "keys"),
        ([(np.ones(3), 1)], "in a dict"),
        ([np.ma.masked_equal([1, 2], 2)], "mask"),
        (["\ud800"], "sample 0"),
        ({"x": np.ones(3)}, "found one dict"),
        (pd.DataFrame({"a": [1, 2], "b": [3, 4]}), "DataFrame, which gives its columns"),
        (pa.table({"a": [1, 2], "b": [3, 4]}), "Table, which gives its columns"),
        ([], "no samples"),
    ],
)
def test_what_cannot_be_kept_is_refused(written, samples, message):
    with pytest.raises(mmaptool.MmaptoolError, match=message):
        written(samples)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    st.lists(
        arrays.arrays(
            st.sampled_from(["?", "u1", ">i2", "<i4", "f2", ">f4"]), st.tuples(st.integers(0, 3), st.integers(0, 2))
        ),
        min_size=1,
        max_size=20,
    )
)
def test_any_mix_of_arrays_keeps_its_values(written, rows):
    ds = written(iter(rows))
    for index, row in enumerate(rows):
        np.testing.assert_array_equal(ds["data"][index], row)


def test_a_reader_gets_each_path_in_order(converted, reader, logs):
    name = reader("""
        def read(path):
            for i in range(20):
                yield {"file": int(path.read_text()), "x": np.arange(3) * i}
    """)
    ds = converted(logs, reader=name)
    assert ds["file"][:].tolist() == [1] * 20 + [2] * 20 + [10] * 20
    assert ds["x"][59].tolist() == [0, 19, 38]


def test_a_reader_whose_first_samples_mislead(converted, reader, logs):
    name = reader("""
        def read(path):
            yield from [[1, 2]] * 100
            if path.stem == "10":
                yield [0.5]
    """)
    assert [row.tolist() for row in converted(logs, reader=name)["data"][:]] == [[1, 2]] * 300 + [[0.5]]


def test_a_failing_reader_names_the_file(converted, reader, logs):
    name = reader("""
        def read(path):
            yield 1 // (int(path.stem) - 2)
    """)
    with pytest.raises(mmaptool.MmaptoolError, match=r"2\.odd, sample 0: .* raised ZeroDivisionError"):
        converted(logs, reader=name)
    assert converted(logs, reader=name, skip_bad=True)["data"][:].tolist() == [-1, 0]
    assert "2.odd" in converted.report["skipped"][0]


def test_an_edited_reader_is_noticed(tmp_path, reader, logs):
    name = reader("def read(path): yield 1")
    mmaptool.convert(logs, tmp_path / "out", reader=name)
    assert str(tmp_path.name) not in (tmp_path / "out" / "manifest.json").read_text()
    with open(name.removesuffix(":read"), "a") as file:
        file.write("; yield 2")
    with pytest.raises(mmaptool.MmaptoolError, match="--force"):
        mmaptool.convert(logs, tmp_path / "out", reader=name)


def test_an_array_within_a_list_is_copied_when_it_is_yielded(tmp_path):
    def samples():
        total = np.zeros(())
        for number in range(3):
            total += 1
            yield {"x": [float(number), total]}

    mmaptool.write(tmp_path / "out", samples())
    assert mmaptool.open(tmp_path / "out")["x"][:].tolist() == [[0, 1], [1, 2], [2, 3]]
