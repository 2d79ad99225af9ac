"""--vocabulary, --hash and lists of categories, against dicts and zlib."""

import codecs
import csv
import gzip
import json
import random
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmaptool
from mmaptool.errors import MmaptoolError
from tests.conversion.helpers import manifest_of, snapshot
from tests.inputs.tables.conftest import Converted
from tests.remote import stand_ins

SUFFIXES = [".csv", ".jsonl", ".parquet"]
STOPS_ONCE = """
from pathlib import Path
def step(batch):
    mark = Path(__file__).with_name("stopped")
    if batch["row"][-1] > 700 and not mark.exists():
        mark.touch()
        raise KeyboardInterrupt
    return batch
"""


def save(path, **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path, row_group_size=50)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows)
    return path


def listed(path, ids):
    path.write_bytes("".join(f"{each}\n" for each in ids).encode())
    return path


def bucket(value, size):
    return zlib.crc32(str(value).encode()) % size


def refusal(*arguments, **options):
    with pytest.raises(MmaptoolError) as caught:
        mmaptool.convert(*arguments, **options)
    return f"{caught.value.cause}\n{caught.value.hint}"


def random_ids(kind, chance):
    if kind == "numbers":
        return list({chance.randrange(10 ** chance.randint(1, 18)) for _ in range(300)})
    if kind == "signed":
        return list(range(-150, 150))
    letters = "ab0" if kind == "words" else "aé0 ,'\"\\["
    return sorted({"x" + "".join(chance.choices(letters, k=chance.randrange(80))) + "0" for _ in range(300)})


@pytest.mark.parametrize("kind", ["numbers", "signed", "words", "odd"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_codes_are_those_of_a_dict_and_of_zlib(convert, tmp_path, override, suffix, kind):
    override({"inputs.SURVEYED_BYTES": 0})
    chance = random.Random(kind)
    ids = random_ids(kind, chance)
    known = {each: line for line, each in enumerate(chance.sample(ids, 200))}
    items, lists = chance.choices(ids, k=120), [chance.choices(ids, k=chance.randrange(4)) for _ in range(120)]
    table = save(tmp_path / f"a{suffix}", item=items, history=lists, user=items, friends=lists)
    vocabulary = {"item,history": listed(tmp_path / "ids.txt", known)}

    result = convert(table, vocabulary=vocabulary, hash=["user=1000", f"friends={2**32}"], unknown="last", header=True)

    assert result.lists() == {
        "item": [known.get(each, 200) for each in items],
        "history": [[known.get(each, 200) for each in row] for row in lists],
        "user": [bucket(each, 1000) for each in items],
        "friends": [[bucket(each, 2**32) for each in row] for row in lists],
    }


def test_a_large_vocabulary_is_searched_and_left_out_of_the_manifest(tmp_path):
    ids = np.random.default_rng(0).permutation(150_000) * 1024
    table = tmp_path / "a.parquet"
    pq.write_table(pa.table({"item": np.concatenate([ids[::-1], [1, -1024]])}), table)
    vocabulary = {"item": listed(tmp_path / "ids.txt", ids.tolist())}
    report = mmaptool.convert(table, tmp_path / "out", vocabulary=vocabulary, unknown="last").to_dict()
    assert Converted(tmp_path / "out")["item"].tolist() == [*range(149_999, -1, -1), 150_000, 150_000]
    assert report["account"]["unknown_categories"] == {"item": 2}
    assert len(json.dumps(manifest_of(tmp_path / "out"))) < 3000
    assert "--max-memory" in refusal(table, tmp_path / "b", vocabulary=vocabulary, unknown="last", max_memory="89MiB")


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + b"7\r\n42\r\n\r\n",
        b"7\r42",
        b" 7 \n42.0\n\n\n",
        "7\r\n42\r\n".encode("utf-16"),
        gzip.compress(b"7\n42\n"),
    ],
)
def test_a_vocabulary_is_the_same_however_it_was_saved(tmp_path, content):
    table, out = save(tmp_path / "a.csv", item=[42, 7], price=[1, 2]), tmp_path / "out"
    (tmp_path / "saved").write_bytes(content)
    mmaptool.convert(table, out, vocabulary={"item": tmp_path / "saved"})
    assert Converted(out).lists() == {"item": [1, 0], "price": [1, 2]}
    again = mmaptool.convert(table, out, vocabulary={"item": listed(tmp_path / "clean.txt", [7, 42])})
    assert again.to_dict()["status"] == "unchanged"
    assert "--vocabulary now gives other codes" in refusal(
        table, out, vocabulary={"item": listed(tmp_path / "clean.txt", [42, 7])}
    )


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (["a", "b", "c", "b"], {}, "line 4: the id 'b' is on line 2 too"),
        (["a", "", "b"], {}, "line 2: the line is empty"),
        ([], {}, "holds no ids"),
        (["item", "a", "b"], {}, "without a header"),
        (["a"], {}, "line 3, column 'item': the id 'b' is not in"),
        (["a", "b"], {"unknown": "add"}, "never changed"),
        (["a", "b"], {"hash": "item=5"}, "both name 'item'"),
        (["a", "b"], {"hash": "usr=5"}, "named 'usr'"),
        (["a", "b"], {"hash": "price=0"}, "number of buckets"),
        (["a", "b"], {"hash": "price=many"}, "number of buckets"),
        (["a", "b"], {"hash": "price"}, "write it like"),
        (["a", "b"], {"field": "price"}, "no effect"),
        (["a", "b"], {"field": "item:float32"}, "integer type"),
        (["a", "b"], {"field": "x=item,price"}, "a field of their own"),
    ],
)
def test_bad_input_is_refused(tmp_path, lines, options, message):
    table = save(tmp_path / "a.csv", item=["a", "b"], price=[1, 2])
    assert message in refusal(table, tmp_path / "out", vocabulary={"item": listed(tmp_path / "v", lines)}, **options)
    assert not (tmp_path / "out" / "manifest.json").exists()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_missing_ids_and_whole_floats(convert, tmp_path, suffix):
    table = save(tmp_path / f"a{suffix}", item=[42.0, None, 7.0], price=[1, 2, 3])
    vocabulary = {"item": listed(tmp_path / "v", ["none", 7, 42])}
    assert "the id is missing" in refusal(table, tmp_path / "out", vocabulary=vocabulary)
    assert convert(table, vocabulary=vocabulary, fill="item=none")["item"].tolist() == [2, 0, 1]
    assert convert(table, vocabulary=vocabulary, unknown="last")["item"].tolist() == [2, 3, 1]
    with pytest.warns(UserWarning, match="missing ids"):
        assert convert(table, hash="item=99")["item"].tolist() == [bucket(42, 99), 0, bucket(7, 99)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("known", [7, "a"])
def test_an_id_may_be_missing_within_a_list(convert, tmp_path, suffix, known):
    table = save(tmp_path / f"a{suffix}", items=[[known, None], [known]], price=[1, 2])
    codes = convert(table, hash="items=99", fill="items=none").lists()["items"]
    assert codes == [[bucket(known, 99), bucket("none", 99)], [bucket(known, 99)]]


def test_what_is_no_id_is_refused(tmp_path):
    assert "row 1" in refusal(save(tmp_path / "a.parquet", item=[1.0, 1.5]), tmp_path / "out", hash="item=9")
    table = save(tmp_path / "a.csv", item=["[1, 2]", "[3]", "[4, 5"], price=[1, 2, 3])
    assert "line 4, column 'item': expected a list" in refusal(table, tmp_path / "out", hash="item=9")


def test_zeros_and_brackets_are_part_of_an_id(convert, tmp_path):
    ids = ["007", "7", "[deleted]", "[deleted]", "[deleted]"]
    table = save(tmp_path / "a.csv", user=ids, item=ids, price=[1] * 5)
    result = convert(table, hash="user=999", vocabulary={"item": listed(tmp_path / "v", [7])}, unknown="last")
    assert result["user"].tolist() == [bucket(each, 999) for each in ids]
    assert result["item"].tolist() == [1, 0, 1, 1, 1]


def test_ids_are_packed_renamed_and_cast_only_by_name(convert, tmp_path):
    table = save(tmp_path / "a.csv", c1=["a"], c2=[5], c3=["b"], price=[2])
    fields = ["sparse=c1,c2:int32", "site=c3:category", "raw=c3:text", "price"]
    result = convert(table, field=fields, hash=["c1..c2=50", "site=70"], dtype="float32")
    assert result.types() == {"sparse": "int32 [2]", "site": "int64", "raw": "text", "price": "float32"}
    assert result["sparse"].tolist() == [[bucket("a", 50), bucket(5, 50)]]
    assert result["site"].tolist() == [bucket("b", 70)]


def test_datasets_and_arrays_hold_ids_too(convert, tmp_path):
    mmaptool.write(tmp_path / "raw", [{"user": "a", "seen": [5, 6]}, {"user": "b", "seen": [7]}])
    assert convert(tmp_path / "raw", hash="user,seen=99").lists() == {
        "user": [bucket("a", 99), bucket("b", 99)],
        "seen": [[bucket(5, 99), bucket(6, 99)], [bucket(7, 99)]],
    }
    np.save(tmp_path / "a.npy", [[5, 6]])
    np.save(tmp_path / "b.npy", [[6, 5]])
    mmaptool.convert(tmp_path / "a.npy", tmp_path / "out", vocabulary={"data": listed(tmp_path / "v", [6, 5])})
    mmaptool.convert(tmp_path / "b.npy", tmp_path / "out", append=True)
    assert Converted(tmp_path / "out")["data"].tolist() == [[1, 0], [0, 1]]


def test_an_append_keeps_the_codes(tmp_path):
    out, file = tmp_path / "out", listed(tmp_path / "v.txt", ["a", "b"])
    days = [save(tmp_path / f"{day}.csv", item=[day], user=[1], price=[5]) for day in "abcd"]
    mmaptool.convert(days[0], out, vocabulary={"item": file}, hash="user=9")
    mmaptool.convert(days[1], out, append=True)
    before = snapshot(out)
    assert "'c' is not in" in refusal(days[2], out, append=True)
    assert "other codes" in refusal(days[2], out, append=True, hash="user=10")
    assert "made without --hash" in refusal(days[2], out, append=True, hash="price=10")
    listed(file, ["b", "a", "c"])
    assert "other codes" in refusal(days[2], out, append=True)
    assert "other codes" in refusal(days[2], tmp_path / "like", like=out)
    file.unlink()
    assert "was made with, is not a file" in refusal(days[2], out, append=True)
    assert snapshot(out) == before

    grown = listed(tmp_path / "grown.txt", ["a", "b", "c"])
    mmaptool.convert(days[2], out, append=True, vocabulary={"item": grown})
    mmaptool.convert(days[3], out, append=True, unknown="last")
    assert Converted(out).lists() == {"item": [0, 1, 2, 3], "user": [bucket(1, 9)] * 4, "price": [5] * 4}
    listed(grown, "abcd")
    assert "already stands for its unknown ids" in refusal(days[0], tmp_path / "like", like=out)


def test_a_vocabulary_beside_the_tables_is_no_input(tmp_path):
    (tmp_path / "in").mkdir()
    save(tmp_path / "in" / "a.csv", item=[7], price=[5])
    mmaptool.convert(tmp_path / "in", tmp_path / "out", vocabulary={"item": listed(tmp_path / "in" / "v.txt", [3, 7])})
    save(tmp_path / "in" / "b.csv", item=[3], price=[5])
    mmaptool.convert(tmp_path / "in", tmp_path / "out", append=True)
    assert Converted(tmp_path / "out")["item"].tolist() == [1, 0]


def test_too_many_categories_lead_to_these_options(tmp_path, override):
    override({"schema.MAX_CATEGORIES": 1})
    message = refusal(save(tmp_path / "a.csv", item=[1, 2]), tmp_path / "out", field="item:category")
    assert "--vocabulary item=FILE" in message.replace('"', "") and "--hash item=N" in message.replace('"', "")


def test_a_copy_remembers_how_it_was_coded(tmp_path):
    table = save(tmp_path / "a.csv", item=[1], price=[5])
    for name, size in ("nine", 9), ("ten", 10):
        mmaptool.convert(table, tmp_path / name, hash={"item": size})
    mmaptool.convert(tmp_path / "nine", tmp_path / "copy")
    assert "the ids of item" in refusal(tmp_path / "ten", tmp_path / "copy", append=True)
    assert "code it twice" in refusal(tmp_path / "copy", tmp_path / "twice", hash="item=9")
    assert "was coded by a hash below 9" in refusal(table, tmp_path / "copy", append=True)


def test_splits_go_by_the_ids_and_not_by_their_codes(tmp_path):
    table = save(tmp_path / "a.csv", user=[f"u{n % 20}" for n in range(60)], row=list(range(60)))
    options = {"split": "train=0.5,val=0.5", "split_by": "user", "shuffle": True}
    mmaptool.convert(table, tmp_path / "plain", **options)
    mmaptool.convert(table, tmp_path / "coded", hash="user=2", **options)
    plain, coded = (Converted(tmp_path / name / "val").lists() for name in ("plain", "coded"))
    assert sorted(zip(coded["row"], coded["user"], strict=True)) == sorted(
        (row, bucket(user, 2)) for row, user in zip(plain["row"], plain["user"], strict=True)
    )


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.filterwarnings("ignore:.*missing lists")
def test_lists_of_categories(tmp_path, small_blocks, suffix):
    tags = [["b", "c"]] * 40 + [None] * 60 + [[], ["a", "c", "a"]]
    out = tmp_path / "out"
    mmaptool.convert(save(tmp_path / f"a{suffix}", tags=tags), out, field="tags:category")
    later = save(tmp_path / f"b{suffix}", tags=[["c"], ["c", "z"]])
    assert "'z' is no category" in refusal(later, tmp_path / "like", like=out)
    mmaptool.convert(later, out, append=True)
    result = Converted(out)
    names = result.dataset["tags"].categories
    assert names == ("a", "b", "c", "z")
    assert [[names[code] for code in row] for row in result["tags"]] == [row or [] for row in tags] + [
        ["c"],
        ["c", "z"],
    ]


def test_a_remote_vocabulary_is_read_and_its_secret_is_not_recorded(tmp_path):
    table = save(tmp_path / "a.csv", item=["b", "a"], price=[1, 2])
    with stand_ins.Server(stand_ins.Site) as site:
        site.files["items.txt"], site.secret = b"a\nb\n", "open-sesame"
        mmaptool.convert(table, tmp_path / "out", vocabulary=f"item={site.url}/items.txt?Signature=open-sesame")
    assert Converted(tmp_path / "out")["item"].tolist() == [1, 0]
    assert "sesame" not in json.dumps(manifest_of(tmp_path / "out"))


def test_a_stopped_conversion_goes_on_only_with_the_same_vocabulary(tmp_path, small_blocks):
    table = save(tmp_path / "a.csv", item=[row % 3 for row in range(900)], row=list(range(900)))
    (tmp_path / "step.py").write_text(STOPS_ONCE)
    options = {"vocabulary": {"item": tmp_path / "v"}, "map": f"{tmp_path / 'step.py'}:step", "shard_rows": 100}
    listed(tmp_path / "v", [2, 1, 0])
    with pytest.raises(KeyboardInterrupt):
        mmaptool.convert(table, tmp_path / "out", **options)
    listed(tmp_path / "v", [0, 1, 2])
    assert "cannot carry on: --vocabulary now gives other codes" in refusal(table, tmp_path / "out", **options)
    listed(tmp_path / "v", [2, 1, 0])
    mmaptool.convert(table, tmp_path / "out", **options)
    assert Converted(tmp_path / "out")["item"].tolist() == [2, 1, 0] * 300


@pytest.mark.slow
def test_a_cluster_gives_the_same_codes(tmp_path, monkeypatch):
    from tests.conversion.test_cluster import Cluster  # It skips this test if Dask is missing.

    monkeypatch.chdir(tmp_path)
    for number in range(20):
        save(tmp_path / f"{number}.csv", item=[f"i{number}"], user=[number])
    listed(tmp_path / "v", [f"i{number}" for number in range(30, 0, -1)])
    options = {"vocabulary": "item=v", "hash": "user=7", "unknown": "last"}
    (tmp_path / "elsewhere").mkdir()
    with Cluster(tmp_path / "elsewhere") as cluster:
        cluster.add_workers(1)
        mmaptool.convert("*.csv", "there", scheduler=cluster.address, **options)
    mmaptool.convert("*.csv", "here", **options)
    assert snapshot("there") == snapshot("here")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("a 5\nb 3\n", "no id of 'item'"),
        ('"a"\n"b"\n', "no id of 'item'"),
        ("item_id\na\nb\n", "without a header"),
        ("item_id,title\na,A\n", "a table of 2 columns"),
    ],
)
def test_a_vocabulary_that_would_be_misread_is_refused(tmp_path, lines, message):
    (tmp_path / "log.csv").write_text("item,n\na,1\nb,2\n")
    (tmp_path / "items.txt").write_text(lines)
    with pytest.raises(MmaptoolError, match=message):
        mmaptool.convert(
            tmp_path / "log.csv", tmp_path / "out", vocabulary={"item": tmp_path / "items.txt"}, unknown="last"
        )
    assert not (tmp_path / "out").exists()


def test_a_url_without_its_column_keeps_its_secrets(tmp_path):
    (tmp_path / "log.csv").write_text("item,n\na,1\n")
    with pytest.raises(MmaptoolError, match="needs a column") as raised:
        mmaptool.convert(tmp_path / "log.csv", tmp_path / "out", vocabulary="http://me:DUMMY@127.0.0.1:1/v?sig=DUMMY")
    assert "DUMMY" not in str(raised.value)


def test_ids_are_coded_as_before_in_whatever_form_they_are_appended(tmp_path):
    out, plain, coded = tmp_path / "out", tmp_path / "plain", tmp_path / "coded"
    mmaptool.convert(save(tmp_path / "a.csv", user=[10, 20]), out, hash="user=1000")
    np.savez(tmp_path / "b.npz", user=[30])
    mmaptool.write(plain, [{"user": 40}, {"user": 50}])
    mmaptool.convert(save(tmp_path / "c.csv", user=[60]), coded, like=out)
    for more in (tmp_path / "b.npz", plain, mmaptool.open(plain).subset([1]), coded):
        mmaptool.convert(more, out, append=True)
    mmaptool.write(out, [{"user": 70}], append=True)
    expected = [bucket(user, 1000) for user in (10, 20, 30, 40, 50, 50, 60, 70)]
    assert mmaptool.open(out)["user"][:].tolist() == expected
    with pytest.raises(MmaptoolError, match="was not coded"):
        mmaptool.convert([coded, plain], tmp_path / "merged")
    with pytest.raises(MmaptoolError, match="holds codes"):
        mmaptool.convert(coded, plain, append=True)


@pytest.mark.parametrize(
    ("text", "decimal"),
    [("user,x\n4.200000000000000000e+01,1\n", None), ("user;x\n42,0;1,5\n", None), ("user;x\n42,0;1\n42.0;2\n", ",")],
)
def test_a_whole_number_is_one_id_however_it_was_written(tmp_path, text, decimal):
    (tmp_path / "a.csv").write_text(text)
    mmaptool.convert(tmp_path / "a.csv", tmp_path / "out", hash="user=1000", decimal=decimal)
    assert set(mmaptool.open(tmp_path / "out")["user"][:].tolist()) == {bucket(42, 1000)}


@pytest.mark.parametrize(
    ("cells", "cause"),
    [(["[1, 2]", "3", "2", "1"], "expected a list"), ([str(np.arange(1500)), "[1 2]"], "the middle of the list")],
)
def test_a_list_is_never_hashed_as_something_else(tmp_path, cells, cause):
    with pytest.raises(MmaptoolError, match=cause):
        mmaptool.convert(save(tmp_path / "a.csv", items=cells, y=[1] * len(cells)), tmp_path / "out", hash="items=99")
