"""--short-side, `:jpeg` and --quality, against Pillow."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmaptool
from tests.inputs.samples.files import Image, encoded, held_in, pack, palette_mask, photo, put
from tests.support import refused

pytestmark = pytest.mark.filterwarnings("error")
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6


def shrunk(image, side, resampling=Image.Resampling.BICUBIC):
    if min(image.size) <= side:
        return image
    return image.resize([int(side * length / min(image.size)) for length in image.size], resampling)


@pytest.mark.parametrize("kind", ["folder", "tar", "records", "plain column"])
def test_images_shrink_to_their_short_side_as_pixels_and_as_jpegs(converted, tmp_path, kind):
    sizes = [(16, 40), (3, 90), *np.random.default_rng(0).integers(5, 70, (10, 2)).tolist()]
    images = [photo(*size) for size in sizes]
    named = [(f"{'ab'[2 * row // len(images)]}/{row}.png", encoded(image)) for row, image in enumerate(images)]
    source = held_in(kind, tmp_path, "image", named)
    pixels = converted(source, short_side=16)["image"]
    jpegs = converted(source, short_side=16, field=["image:jpeg"])["image"]
    for row, image in enumerate(images):
        np.testing.assert_array_equal(pixels[row], shrunk(image, 16))
        assert jpegs[row] == encoded(shrunk(image, 16), "JPEG", quality=90)


def test_a_jpeg_is_kept_unless_it_must_change(converted, tmp_path):
    plain, grey = encoded(photo(), "JPEG"), encoded(photo().convert("L"), "JPEG")
    turned, large = encoded(photo(), "JPEG", exif=SIDEWAYS), encoded(photo(160, 320), "JPEG", exif=SIDEWAYS)
    folder = put(tmp_path / "in", {"0.jpg": plain, "1.jpg": grey, "2.jpg": turned, "3.jpg": large})
    rows = converted(folder, field=["image:jpeg"], short_side=32)["image"][:]
    images = [Image.open(io.BytesIO(row)) for row in rows]
    assert rows[0] == plain
    assert [image.size for image in images] == [(50, 30), (50, 30), (30, 50), (32, 64)]
    assert all(image.mode == "RGB" and not image.getexif() for image in images)
    again = converted(folder, field=["image:jpeg"], quality=40)["image"][0]
    assert again == encoded(Image.open(io.BytesIO(plain)), "JPEG", quality=40)
    cropped = converted(folder, field=["image:jpeg"], image_size="8x12")["image"][:]
    assert {Image.open(io.BytesIO(row)).size for row in cropped} == {(12, 8)}


@pytest.mark.parametrize("field", [["images:jpeg", "masks:mask"], ["images: JPEG", "masks: Mask "]])
def test_masks_follow_their_images(converted, tmp_path, field):
    masks = [palette_mask(45, 75), palette_mask(30, 50)]
    files = {f"images/{row}.jpg": encoded(photo(45, 76 - row), "JPEG") for row in range(2)}
    files |= {f"masks/{row}.png": encoded(mask) for row, mask in enumerate(masks)}
    ds = converted(put(tmp_path / "in", files), field=field, short_side=15)
    for row, mask in enumerate(masks):
        size = Image.open(io.BytesIO(ds["images"][row])).size
        assert size == (25, 15)
        np.testing.assert_array_equal(ds["masks"][row], mask.resize(size, Image.Resampling.NEAREST))


def test_an_append_shrinks_and_encodes_as_before(tmp_path):
    first, second = (put(tmp_path / name, {"1.png": encoded(photo(seed=len(name)))}) for name in ("a", "bb"))
    mmaptool.convert(first, tmp_path / "out", field=["image:jpeg"], short_side=10, quality=50)
    mmaptool.convert(second, tmp_path / "out", append=True)
    assert mmaptool.open(tmp_path / "out")["image"][1] == encoded(shrunk(photo(seed=2), 10), "JPEG", quality=50)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encoded(Image.fromarray(np.full((4, 4), 3000, np.uint16))), "more than 8 bits"),
        (encoded(palette_mask()), "looks like a mask"),
        (encoded(Image.new("RGB", (65501, 1))), "too long for a JPEG"),
        (encoded(photo(), "JPEG")[:-200], "not a readable image"),
    ],
    ids=["deep", "mask", "long", "cut"],
)
def test_what_a_jpeg_would_lose_is_refused(converted, tmp_path, content, message):
    folder = put(tmp_path / "in", {"1.png": content, "2.png": encoded(photo())})
    with refused(message):
        converted(folder, field=["image:jpeg"])
    assert len(converted(folder, field=["image:jpeg"], skip_bad=True)) == 1


def test_options_with_nothing_to_act_on_are_refused(converted, tmp_path):
    put(tmp_path, {"1.png": encoded(photo()), "a.csv": "x,y\n1,2\n"})
    pq.write_table(pa.table({"blob": [b"abc"]}), tmp_path / "a.parquet")
    pack(tmp_path / "a.tar", [("1.txt", b"abc")])
    for name, options, message in [
        ("1.png", {"quality": 80}, "--quality has no effect"),
        ("1.png", {"short_side": 8, "field": ["image:bytes"]}, "cannot shrink"),
        ("1.png", {"mono": True}, "--mono is for recordings"),
        ("a.csv", {"field": ["x:jpeg"]}, ":jpeg is for images"),
        ("a.parquet", {"field": ["blob:jpeg"]}, ":jpeg is for images"),
        *((name, {"short_side": 8}, "--short-side is for images") for name in ("a.csv", "a.parquet", "a.tar")),
    ]:
        with refused(message):
            converted(tmp_path / name, **options)
    with refused(":jpeg is for images"):
        mmaptool.write(tmp_path / "written", [{"x": encoded(photo())}], field=["x:jpeg"])
    assert not (tmp_path / "written").exists()


def test_an_append_to_a_copy_shrinks_and_encodes_as_the_original_did(tmp_path):
    first, second = (put(tmp_path / name, {"1.png": encoded(photo(seed=len(name)))}) for name in ("a", "bb"))
    mmaptool.convert(first, tmp_path / "0", field=["image:jpeg"], short_side=10, quality=50)
    mmaptool.convert(tmp_path / "0", tmp_path / "1", shuffle=True)
    mmaptool.convert(tmp_path / "1", tmp_path / "out")
    mmaptool.convert(second, tmp_path / "out", append=True)
    assert mmaptool.open(tmp_path / "out")["image"][1] == encoded(shrunk(photo(seed=2), 10), "JPEG", quality=50)
