"""Common Voice's layout: one folder of clips, and a table for each split."""

import io

import numpy as np
import pytest

import mmaptool
from tests.inputs.samples.files import encoded, pack, palette_mask, png, put, shades, soundfile, tone
from tests.support import invoke, refused

SENTENCES = ['"Stop," she said.', 'It is 5" long.', '"Never closed', "Plain.", '"Wholly quoted."', 'It ends."']
ROWS = {"train": [4, 0, 2], "dev": [1], "test": [5, 3]}
CLIPS = {f"clips/{number}.wav": tone(100 + number) for number in range(8)}


def write_tables(folder, rows=ROWS):
    for split, numbers in rows.items():
        lines = [f"c{number}\t{number}.wav\t{SENTENCES[number % 6]}\t\t\n" for number in numbers]
        put(folder, {f"{split}.tsv": "client_id\tpath\tsentence\tage\tsegment\n" + "".join(lines)})
    return [folder / f"{split}.tsv" for split in rows]


def numbers_in(output):
    return {split: [len(row) - 100 for row in mmaptool.open(output, split=split)["audio"][:]] for split in ROWS}


@pytest.mark.parametrize("source", ["clips", ".", "clips.tar"])
def test_each_table_is_a_split_and_other_files_are_never_decoded(tmp_path, source):
    folder, files = tmp_path / "in", CLIPS | {"clips/6.wav": b"\0broken"}
    labels = [word for table in write_tables(folder) for word in ("--labels", table)]
    if source == "clips.tar":
        pack(folder / source, files.items())
    else:
        put(folder, files | {"validated.tsv": "path\tx\n1.wav\t1\n", "blob": b"\0\1\2"})
    command = ["convert", folder / source, "-o", tmp_path / "out", *labels, "--split", "auto", "--only-labelled"]
    command += ["--field", "audio:int16", "--field", "sentence"]
    assert f"left out {4 if source == '.' else 2} unlabelled files" in invoke(*command).stdout
    assert numbers_in(tmp_path / "out") == {split: sorted(numbers) for split, numbers in ROWS.items()}
    train = mmaptool.open(tmp_path / "out", split="train")
    assert train["sentence"][:] == [SENTENCES[number] for number in (0, 2, 4)]
    np.testing.assert_array_equal(train["audio"][0][:, 0], soundfile.read(io.BytesIO(tone(100)), dtype="int16")[0])
    assert "Up to date" in invoke(*command).stdout


def test_a_file_that_gains_a_row_is_appended_to_its_split(tmp_path):
    put(tmp_path, CLIPS)
    options = {"split": "auto", "only_labelled": True, "field": ["audio"]}
    mmaptool.convert(tmp_path / "clips", tmp_path / "out", labels=write_tables(tmp_path), **options)
    tables = write_tables(tmp_path, ROWS | {"dev": [7, 1]})
    with pytest.warns(UserWarning, match="passing over 6 inputs"):
        mmaptool.convert(tmp_path / "clips", tmp_path / "out", labels=tables, append=True, **options)
    assert numbers_in(tmp_path / "out") == {"train": [0, 2, 4], "dev": [1, 7], "test": [3, 5]}


def test_one_table_gives_its_split_unless_the_folders_name_several(tmp_path):
    put(tmp_path, {"a/train/1.png": png(1), "a/val/2.png": png(2), "b/1.png": png(1), "b/2.png": png(2)})
    put(tmp_path, {"train.csv": "file_name,n\n1.png,1\n2.png,2\n"})
    for name, rows in (("a", {"train": 1, "val": 1}), ("b", {"train": 2})):
        report = mmaptool.convert(tmp_path / name, tmp_path / f"{name}2", labels=tmp_path / "train.csv", split="auto")
        assert report.to_dict()["splits"] == rows


def test_a_table_with_only_its_header_gives_no_split(tmp_path):
    tables = write_tables(put(tmp_path, CLIPS), ROWS | {"dev": []})
    report = mmaptool.convert(tmp_path / "clips", tmp_path / "out", labels=tables, split="auto", only_labelled=True)
    assert report.to_dict()["splits"] == {"train": 3, "test": 2}


def test_mistakes_are_refused_and_change_nothing(tmp_path):
    put(tmp_path, CLIPS)
    tables, other = write_tables(tmp_path), write_tables(tmp_path, {"other": [6], "val": [0]})
    both = {"split": "auto", "only_labelled": True}

    def assert_refused(message, **options):
        with refused(message):
            mmaptool.convert(tmp_path / "clips", tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()

    assert_refused("train and dev and test, and their rows would be merged", labels=tables, only_labelled=True)
    assert_refused(r"6\.wav: it has no row", labels=tables, split="auto")
    assert_refused("a table whose name gives no split", labels=[*tables, other[0]], **both)
    assert_refused("as an earlier row does", labels=[*tables, other[1]], **both)
    assert_refused("no effect without a table", only_labelled=True)
    put(tmp_path, {"clips/3.wav": tone()[:-50]})
    assert_refused(r"3\.wav: not a readable audio file", labels=tables, **both)
    report = mmaptool.convert(tmp_path / "clips", tmp_path / "out", labels=tables, skip_bad=True, **both).to_dict()
    assert (report["account"]["unlabelled_files"], report["account"]["bad_rows"]) == (2, 1)


def test_pairs_and_a_folders_own_table_keep_only_what_is_labelled(converted, tmp_path):
    files = {f"images/{number}.png": png(number) for number in range(3)}
    files |= {f"masks/{number}.png": encoded(palette_mask(2, 3)) for number in range(3)}
    folder = put(tmp_path / "in", files | {"metadata.csv": "file_name,n\nimages/2.png,7\nimages/0.png,8\n"})
    ds = converted(folder, field=["images", "masks:mask", "n"], only_labelled=True)
    assert (shades(ds["images"]), ds["n"][:].tolist()) == ([0, 2], [8, 7])
    assert converted.report["account"]["unlabelled_files"] == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Validation clips\npath,sentence\n1.wav,Yes\n3.wav,No\n", "dev.csv, line 2: expected 1 cell"),
        ("path,sentence,notes\n1.wav,Yes\n3.wav,No\n", "dev.csv, line 2: expected 3 cells"),
        ("1.wav,Yes\n", "dev.csv"),
    ],
)
def test_a_table_whose_rows_cannot_be_read_is_not_passed_over(tmp_path, text, cause):
    put(tmp_path, CLIPS | {"train.csv": "path,sentence\n0.wav,Well\n2.wav,Good\n", "dev.csv": text})
    tables = [tmp_path / "train.csv", tmp_path / "dev.csv"]
    with refused(cause):
        mmaptool.convert(tmp_path / "clips", tmp_path / "out", labels=tables, split="auto", only_labelled=True)
