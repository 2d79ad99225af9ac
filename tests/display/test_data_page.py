"""`inspect --html`, against numpy, Pillow and soundfile."""

import io
import json

import numpy as np
import pytest
import soundfile
from PIL import Image

import mmaptool
from tests import internals
from tests.display.pages import HOSTILE, HOSTILE_NAME, Page, inspected
from tests.inputs.text.tiny_tokenizers import families
from tests.support import ROOT, invoke


def pixels_of(content):
    return np.asarray(Image.open(io.BytesIO(content)))


def test_images_come_with_their_masks_and_labels(kinds, tmp_path):
    page = inspected(kinds / "images", tmp_path)
    pictures = list(map(pixels_of, page.files("img")))
    for number, (image, masked) in enumerate(zip(pictures[::2], pictures[1::2], strict=True)):
        np.testing.assert_array_equal(image, np.full((40, 30, 3), 20 * number))
        assert len(np.unique(masked[:20].reshape(-1, 3), axis=0)) == 1
        assert len(set(masked[19, 0])) == 1 < len(set(masked[20, 0]))  # Only the masked half has a colour.
    assert len(pictures) == 10
    assert f"{HOSTILE_NAME}: {HOSTILE}" in page.text


def test_a_folder_of_jpegs_is_sampled_across_its_classes(tmp_path, override):
    override(internals.A_SMALL_SAMPLE)
    for number in range(60):
        (tmp_path / "in" / "abc"[number // 20]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), "red").save(tmp_path / "in" / "abc"[number // 20] / f"{number}.jpg")
    page = inspected(tmp_path / "in", tmp_path)
    assert {row[0] for row in page.rows} >= {"a", "b", "c"}
    assert "20 rows from files that were chosen at random" in page.text
    mmaptool.convert(tmp_path / "in", tmp_path / "out", field=["image:bytes"])
    assert np.abs(pixels_of(inspected(tmp_path / "out", tmp_path).files("img")[0]) - [255, 0, 0]).max() < 4


def test_clips_are_the_stored_sound(kinds, tmp_path):
    clips = inspected(kinds / "speech", tmp_path).files("audio")
    for clip, stored in zip(clips, mmaptool.open(kinds / "speech")["audio"], strict=True):
        frames, rate = soundfile.read(io.BytesIO(clip))
        assert rate == 8000
        np.testing.assert_allclose(frames, stored[:, 0], atol=1e-4)


def test_tokens_are_decoded_and_the_trained_part_is_marked(kinds, tmp_path):
    assert f"the cat 3 {HOSTILE}" in inspected(kinds / "tokens", tmp_path).text
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(kinds / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    prompt, reply = (list(tokenizer.encode_batch([text])[0].ids) for text in ("the cat ", "sat on 世界"))
    mask = np.arange(len(prompt + reply)) >= len(prompt)
    mmaptool.write(tmp_path / "chat", [{"tokens": np.array(prompt + reply), "loss_mask": mask}])
    page = inspected(tmp_path / "chat", tmp_path)
    assert page.marked[0].split() == list(map(str, reply))
    assert "--tokenizer" in page.text
    assert inspected(tmp_path / "chat", tmp_path, "--tokenizer", kinds / "tokenizer.json").marked == ["sat on 世界"]


def test_another_tokenizer_is_refused(kinds, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(families()["gpt2"], indent=1))
    options = "--html", tmp_path / "page.html", "--tokenizer", tmp_path / "other.json"
    assert "another tokenizer" in invoke("inspect", kinds / "tokens", *options, code=2).stderr


def test_a_table_has_its_classes_and_gaps_by_split(kinds, tmp_path):
    page = inspected(kinds / "table", tmp_path)
    assert ["cat", "60", "15"] in page.rows
    assert ["height", "NaN", "8 (10%)", "2 (10%)"] in page.rows
    assert "The figures are of all the rows." in page.text
    bins = [each["title"] for _, each in page.elements if "title" in each]
    heights = np.concatenate([mmaptool.open(kinds / "table", split=name)["height"] for name in ("train", "val")])
    assert sum(int(each.rpartition(" ")[2]) for each in bins) == np.isfinite(heights).sum()
    assert ["cat", "75"] in inspected(kinds / "b.jsonl", tmp_path).rows


def test_a_sample_reaches_both_ends_and_the_page_says_so(tmp_path, override):
    override(internals.A_SMALL_SAMPLE)
    mmaptool.write(tmp_path / "out", ({"n": n, "list": np.full(n % 5, n)} for n in range(5000)), shard_rows=700)
    page = inspected(tmp_path / "out", tmp_path)
    assert "from 0 to 4999" in page.text
    assert ["n", "512 rows"] in page.rows
    assert "evenly spaced runs" in page.text


def test_many_long_clips_stay_within_the_size_of_a_page(tmp_path):
    mmaptool.write(tmp_path / "out", ({"audio": np.ones((170_000, 1), "int16")} for _ in range(12)))
    page = inspected(tmp_path / "out", tmp_path)
    assert (tmp_path / "page.html").stat().st_size < 4_000_000
    assert page.files("audio") and "left out, to keep the page small" in page.text


@pytest.mark.parametrize(
    "row",
    [
        np.float16("inf"),
        np.datetime64("NaT", "s"),
        np.complex64(1j),
        np.zeros((0, 3)),
        np.full((3, 9, 9), np.nan),
        np.ones((9, 9), bool),
        np.zeros(2, "i4,S3"),
        b"\xff\xd8\xff broken",
        "\x1b[31m\u202e",
        "",
    ],
    ids=repr,
)
@pytest.mark.parametrize("name", ["x", "audio", "tokens"])
def test_any_field_gives_a_page(tmp_path, name, row):
    mmaptool.write(tmp_path / "out", [{name: row}] * 3)
    page = inspected(tmp_path / "out", tmp_path)
    assert "row 2" in page.text and page.text.isprintable()


@pytest.mark.parametrize("name", ["version-1-npy", "version-1-raw", "version-1-table"])
def test_a_notebook_and_print_show_a_dataset(name):
    dataset = mmaptool.open(ROOT / "tests/datasets" / name)
    assert str(dataset).startswith(f"{len(dataset)} rows of {len(dataset.fields)} fields\n")
    page = Page(dataset._repr_html_())
    assert all(field in page.text and field in str(dataset) for field in dataset.fields)
    assert f"row {len(dataset) - 1}" in page.text and "html" not in dict(page.elements)
    assert "0 rows" in Page(dataset.subset([])._repr_html_()).text
    dataset.close()
    assert "closed" in str(dataset) and "closed" in dataset._repr_html_()


def test_a_page_never_replaces_data(kinds):
    before = (kinds / "b.jsonl").read_bytes()
    assert "may not be a page" in invoke("inspect", kinds / "table", "--html", kinds / "b.jsonl", code=2).stderr
    assert (kinds / "b.jsonl").read_bytes() == before


def test_unknown_ids_count_as_missing(tmp_path):
    (tmp_path / "log.csv").write_text("item,n\na,1\nx,2\ny,3\nz,4\n")
    (tmp_path / "items.txt").write_text("a\nb\n")
    mmaptool.convert(
        tmp_path / "log.csv", tmp_path / "out", vocabulary={"item": tmp_path / "items.txt"}, unknown="last"
    )
    assert ["item", "unknown ids", "3 (75%)"] in inspected(tmp_path / "out", tmp_path).rows


def test_a_conversion_prints_as_the_command_does(tmp_path):
    (tmp_path / "a.csv").write_text("<b>x</b>,label\n1.5,cat\n2.5,dog\n")
    printed = invoke("convert", tmp_path / "a.csv", "-o", tmp_path / "out").stdout
    result = mmaptool.convert(tmp_path / "a.csv", tmp_path / "out", force=True)
    assert "2 rows" in str(result) and printed.startswith(f"{result}\n")
    assert "<b>x</b>" in Page(result._repr_html_()).text
