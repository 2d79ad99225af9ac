"""--like and --append: later data in the fields of earlier data."""

import datetime
import json
import shutil

import numpy as np
import pytest

import mmaptool
from tests.inputs.text.tiny_tokenizers import families
from tests.support import ROOT, invoke


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(name, content, output, **options):
    with open(name, "w") as file:
        file.write(content)
    return mmaptool.convert(name, output, **options).to_dict()


def rows(folder):
    return {
        name: [np.asarray(row).tolist() for row in field[:]] for name, field in mmaptool.open(folder).fields.items()
    }


@pytest.fixture
def train():
    content = "a,b,n,zip,pet,junk\n1,2,5,x1,ant,?\n3,4,,x2,bee,?\n5,6,7,x3,cat,?\n"
    convert("day1.csv", content, "first", field=["x=a..b:float32", "count=n:int8", "zip", "pet:category"], fill="n=-1")
    return "first"


LATER = "pet,zip,b,other,a,n\ncat,007,20,0,10,\nbee,12,40,0,30,9\n"
LATER_ROWS = {"x": [[10, 20], [30, 40]], "count": [-1, 9], "zip": ["007", "12"], "pet": [2, 1]}


def test_fields_types_order_fills_and_codes_are_the_models(train):
    result = convert("day2.csv", LATER, "second", like=train)
    assert rows("second") == LATER_ROWS
    assert result["fields"] == json.loads(invoke("inspect", train, "--json").stdout)["fields"]
    assert result["account"]["columns_left_out"] == ["other"]
    convert("day3.csv", LATER, "third", like="second")
    assert rows("third") == LATER_ROWS


def test_an_append_needs_no_options(train):
    before = rows(train)
    convert("day2.csv", LATER, train, append=True)
    assert rows(train) == {name: before[name] + LATER_ROWS[name] for name in before}


def test_the_first_run_says_how_to_get_the_same_codes():
    with open("a.csv", "w") as file:
        file.write("pet\nant\n")
    assert "--like out" in invoke("convert", "a.csv", "-o", "out", "--field", "pet:category").stdout


def test_a_rerun_is_nothing_to_do_until_the_model_changes(train):
    convert("day2.csv", LATER, "second", like=train)
    shutil.move(train, "moved")
    assert mmaptool.convert("day2.csv", "second", like="moved").to_dict()["status"] == "unchanged"
    convert("day3.csv", LATER.replace("cat", "dog"), "moved", append=True)
    with pytest.raises(mmaptool.MmaptoolError, match="--like was"):
        mmaptool.convert("day2.csv", "second", like="moved")


@pytest.mark.parametrize(("unknown", "codes", "names"), [("last", [3, 1, 3], ""), ("add", [4, 1, 3], "dog emu")])
def test_unknown_categories(train, unknown, codes, names):
    content = "a,b,n,zip,pet\n" + "".join(f"1,1,1,z,{pet}\n" for pet in ("emu", "bee", "dog"))
    with pytest.raises(mmaptool.MmaptoolError, match=r"(?s)day2\.csv, line 2, field 'pet': 'emu' .*--unknown last"):
        convert("day2.csv", content, "second", like=train)
    result = convert("day2.csv", content, "second", like=train, unknown=unknown)
    assert rows("second")["pet"] == codes
    assert result["fields"]["pet"]["categories"] == ["ant", "bee", "cat", *names.split()]
    assert result["account"]["unknown_categories"] == {"pet": 2}


def test_a_fixed_vocabulary_stays_fixed(train):
    convert("day2.csv", LATER.replace("cat", "dog"), train, append=True, unknown="last")
    convert("day3.csv", LATER.replace("cat", "emu"), train, append=True)
    assert rows(train)["pet"] == [0, 1, 2, 3, 1, 3, 1]
    with pytest.raises(mmaptool.MmaptoolError, match="would take the code of the unknown"):
        convert("day4.csv", LATER, train, append=True, unknown="add")


def test_merging_keeps_the_unknown_code_unknown(train):
    convert("day2.csv", LATER.replace("cat", "dog"), "second", like=train, unknown="last")
    convert("day3.csv", LATER.replace("cat", "emu"), "third", like=train, unknown="add")
    mmaptool.convert(["second", "third"], "both")
    assert (mmaptool.open("both")["pet"].categories, rows("both")["pet"]) == (
        ("ant", "bee", "cat", "emu"),
        [4, 1, 3, 1],
    )


def test_a_missing_column_is_named(train):
    with pytest.raises(mmaptool.MmaptoolError, match="field 'x' of first: nothing in the input is named 'b'"):
        convert("day2.csv", "a,n,zip,pet\n1,1,z,ant\n", "second", like=train)


def test_a_new_column_is_refused_where_all_were_taken():
    convert("day1.csv", "a,b\n1,2\n", "first")
    with pytest.raises(mmaptool.MmaptoolError, match="but the input has data, c"):
        convert("day2.csv", "b,a,c\n4,3,0\n", "first", append=True)
    mmaptool.convert("day2.csv", "first", append=True, drop=["c"])
    assert rows("first") == {"data": [[1, 2], [3, 4]]}


def test_finished_fields_need_none_of_the_models_options(train):
    convert("day2.csv", LATER, "second", like=train)
    mmaptool.convert("second", train, append=True)
    assert rows(train)["x"][-2:] == LATER_ROWS["x"]


def test_the_tokenizer_is_the_models():
    pytest.importorskip("tokenizers")
    with open("tiny.json", "w") as file:
        json.dump(families()["gpt2"], file)
    first = convert("a.jsonl", '{"body": "the cat"}\n', "first", tokenizer="tiny.json", field=["body"], no_eos=True)
    second = convert("b.jsonl", '{"body": "the cat", "id": 1}\n', "second", like="first")
    convert("c.jsonl", '{"text": "the cat"}\n', "third", like="first")
    assert rows("third") == rows("second") == rows("first")
    assert first["account"]["tokens"] == second["account"]["tokens"] == len(rows("first")["tokens"][0])


@pytest.mark.parametrize("classes", [("bee", "cat"), ("cat",)])
def test_classes_and_image_size_are_the_models(tmp_path, classes):
    image = pytest.importorskip("PIL.Image")
    for folder in ("a/ant", "a/bee", "a/cat", *(f"b/{name}" for name in classes)):
        (tmp_path / folder).mkdir(parents=True)
        image.new("RGB", (9, 7)).save(tmp_path / folder / "0.png")
    mmaptool.convert("a", "first", image_size=4)
    mmaptool.convert("b", "second", like="first")
    assert rows("second")["label"] == [1, 2][-len(classes) :]
    assert mmaptool.open("second")["image"].shape[1:] == (4, 4, 3)


def test_a_dataset_of_the_first_release_is_a_model():
    model = ROOT / "tests/datasets/version-1-table"
    convert("a.csv", "a/b,y,pet,x\n2024-01-31,2,emu,1\n", "new", like=model)
    assert rows("new") == {"at": [[1, 2]], "pet": [1], "a/b": [datetime.date(2024, 1, 31)]}
    assert json.loads(invoke("inspect", "new", "--json").stdout)["fields"]["at"]["dtype"] == "bfloat16"


@pytest.mark.parametrize("columns", ["n", "n,m"])
def test_a_value_that_the_datasets_type_cannot_hold_says_what_cures_that(columns):
    width = len(columns.split(","))
    convert("a.csv", f"{columns}\n{','.join('1' * width)}\n", "out")
    with pytest.raises(mmaptool.MmaptoolError, match=r"lose its fraction.*\n.*that of out, so convert that again"):
        convert("b.csv", f"{columns}\n{','.join(['1.5'] * width)}\n", "out", append=True)
    np.save("c.npy", np.full((1, width), 1.5).squeeze(1 if width == 1 else ()))
    mmaptool.write("whole", np.load("c.npy").astype(int))
    with pytest.raises(mmaptool.MmaptoolError, match="that of whole, so convert that again"):
        mmaptool.convert("c.npy", "whole", append=True)


@pytest.mark.parametrize("model", ["absent", "a.csv"])
def test_a_model_that_is_no_dataset_is_called_so(model):
    with pytest.raises(mmaptool.MmaptoolError, match=f"--like {model} is not a dataset"):
        convert("a.csv", "n\n1\n", "out", like=model)


def test_the_code_of_unknown_categories_is_never_given_to_a_new_one_after_a_reshard():
    convert("a.csv", "site\na\n", "first", field="site:category")
    convert("b.csv", "site\nb\n", "first", append=True, unknown="last")
    mmaptool.convert("first", "again", shard_rows=1)
    convert("c.csv", "site\nc\n", "again", append=True)
    assert (rows("again"), mmaptool.open("again")["site"].categories) == ({"site": [0, 1, 1]}, ("a",))
