"""`decode_images`, beside Pillow, and beside torchvision where that is installed."""

import io
import itertools
import math
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy import stats

import mmaptool
from tests.reading.support import START_METHODS

torch = pytest.importorskip("torch")
loader = pytest.importorskip("mmaptool.torch").loader
decode_images = pytest.importorskip("mmaptool.torch").decode_images


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(noise(50, 30), exif=exif)


FILES = [
    *(encoded(noise(*size)) for size in [(97, 61), (61, 97), (24, 24), (1, 1), (1, 9), (7, 2)]),
    *(encoded(noise(40, 33).convert(mode)) for mode in ("L", "CMYK")),
    *(encoded(noise(40, 33).convert(mode), "PNG") for mode in ("RGB", "RGBA", "P", "L", "1")),
    *(encoded(noise(31, 45), kind) for kind in ("WEBP", "BMP", "TIFF")),
    *map(turned, range(1, 9)),
]


def upright(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")


def written(folder, files):
    rows = ({"image": file, "id": row, "blob": b"no image"} for row, file in enumerate(files))
    mmaptool.write(folder / "out", rows, shard_rows=10)
    return mmaptool.open(folder / "out")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return written(tmp_path_factory.mktemp("images"), FILES)


def centre_by_pillow(image):
    scaled = image.resize([24 * side // min(image.size) for side in image.size], Image.Resampling.BILINEAR)
    left, top = (round((side - 24) / 2) for side in scaled.size)
    return scaled.crop((left, top, left + 24, top + 24))


def centre_by_torchvision(image):
    transforms = pytest.importorskip("torchvision.transforms")
    return transforms.CenterCrop(24)(transforms.Resize(24)(image))


@pytest.mark.parametrize("oracle", [centre_by_pillow, centre_by_torchvision])
def test_images_of_every_kind_give_their_upright_centre(photos, oracle):
    (batch,) = loader(photos, len(FILES), transform=decode_images(24))
    assert batch["image"].dtype == torch.uint8 and batch["image"].is_contiguous()
    expected = np.stack([np.asarray(oracle(upright(file)), int) for file in FILES])
    assert np.abs(batch["image"].permute(0, 2, 3, 1).numpy() - expected).max() <= 2
    assert batch["blob"] == [b"no image"] * len(FILES) and batch["id"].tolist() == list(range(len(FILES)))
    assert torch.equal(next(iter(loader(photos["image"], 3, transform=decode_images(24)))), batch["image"][:3])
    assert torch.equal(decode_images(24)(photos[:3])["image"], batch["image"][:3])


def test_16_bit_grey_is_scaled_and_not_clipped():
    file = encoded(Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), "PNG")
    assert decode_images(2)([file]).unique().tolist() == [100]


def boxes_by_numpy(width, height, count):
    """Return the left, top, right and bottom of crops, drawn by the rule in torchvision's documentation."""
    random, boxes = np.random.default_rng(0), []
    for areas, logs in zip(random.uniform(0.08, 1, (count, 10)), random.uniform(-1, 1, (count, 10)), strict=True):
        sizes = np.sqrt(areas * width * height * (4 / 3) ** np.array([logs, -logs])).round().T
        fitting = sizes[(sizes <= (width, height)).all(axis=1)]
        wide, high = fitting[0] if len(fitting) else (round(height * 4 / 3), height)
        left, top = random.integers(0, (width - wide + 1, height - high + 1))
        left = left if len(fitting) else (width - wide) // 2
        boxes.append((left, top, left + wide, top + high))
    return boxes


def crops_by_pillow(image, count):
    crops = [image.crop(box).resize((8, 8), Image.Resampling.BILINEAR) for box in boxes_by_numpy(*image.size, count)]
    return [ImageOps.mirror(crop) if number % 2 else crop for number, crop in enumerate(crops)]


def crops_by_torchvision(image, count):
    transforms = pytest.importorskip("torchvision.transforms")
    torch.manual_seed(0)
    augment = transforms.Compose([transforms.RandomResizedCrop(8), transforms.RandomHorizontalFlip()])
    return [augment(image) for _ in range(count)]


@pytest.mark.parametrize("oracle", [crops_by_pillow, crops_by_torchvision])
@pytest.mark.parametrize("size", [(64, 48), (85, 17)])
def test_crops_and_flips_have_the_distribution_of_torchvision(tmp_path, oracle, size):
    """A pixel's red and green are its coordinates, so the corners of a crop show where it was taken."""
    x, y = np.meshgrid(*map(np.arange, size))
    image, count = Image.fromarray(np.dstack([3 * x, 5 * y, 0 * x]).astype(np.uint8)), 1000
    theirs = np.stack(oracle(image, count))
    mmaptool.write(tmp_path / "out", [{"image": encoded(image, "BMP")}] * count)
    (ours,) = loader(mmaptool.open(tmp_path / "out")["image"], count, transform=decode_images(8, augment=True))

    def measures(crops):
        (left, top), (right, bottom) = crops[:, 0, 0, :2].T.astype(int), crops[:, -1, -1, :2].T.astype(int)
        return left, top, right, bottom, (right - left) * (bottom - top), abs(right - left) / (bottom - top)

    for one, other in zip(measures(ours.permute(0, 2, 3, 1).numpy()), measures(theirs), strict=True):
        assert stats.ks_2samp(one, other, method="asymp").statistic < 2 * math.sqrt(2 / count)


def pixels_by_row(batches):
    return {
        int(row): image.tolist() for batch in batches for row, image in zip(batch["id"], batch["image"], strict=True)
    }


def test_crops_depend_only_on_the_seed_the_epoch_and_the_row(photos):
    decode = pickle.loads(pickle.dumps(decode_images(8, augment=True)))
    made = loader(photos, 5, True, transform=decode)
    first, second = pixels_by_row(made), pixels_by_row(made)
    assert first != second and first != pixels_by_row(loader(photos, 5, seed=1, transform=decode))
    assert first == pixels_by_row(loader(photos, 7, transform=lambda batch: decode(batch)))
    assert pixels_by_row(loader(photos, 2, rank=1, world_size=2, transform=decode)).items() < first.items()
    made.set_epoch(1)
    seen = pixels_by_row(itertools.islice(made, 2))
    resumed = loader(photos, 3, True, seed=9, transform=decode)
    resumed.load_state_dict(made.state_dict())
    assert seen | pixels_by_row(resumed) == second
    own_order = loader(photos, 5, sampler=range(5), transform=decode)
    assert pixels_by_row(own_order) != pixels_by_row(own_order)


@pytest.mark.skipif("fork" not in START_METHODS, reason="other start methods import torch again, slowly")
def test_persistent_workers_learn_of_each_epoch(photos):
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    alone, helped = (loader(photos, 12, transform=decode_images(8, augment=True), **each) for each in ({}, workers))
    assert [pixels_by_row(alone), pixels_by_row(alone)] == [pixels_by_row(helped), pixels_by_row(helped)]


@pytest.mark.parametrize("corrupt", [b"", b"<html>Not found</html>", FILES[0][:2000], FILES[8][:500]], ids=len)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_corrupt_image_is_named_by_its_row(tmp_path, corrupt, batch_size):
    dataset = written(tmp_path, [*FILES[:5], corrupt, FILES[0]])
    with pytest.raises(mmaptool.MmaptoolError, match=r"(?s)row 5 of 'image': not a readable image.*subset"):
        list(loader(dataset, batch_size, True, transform=decode_images(8)))


def test_decode_images_refuses_what_it_cannot_do(photos):
    with pytest.raises(mmaptool.MmaptoolError, match="no field of bytes"):
        list(loader(photos.select("id"), transform=decode_images(8)))
    with pytest.raises(mmaptool.MmaptoolError, match="size must be a whole number"):
        decode_images(0)


def quarters(width, height):
    """Return a mask with another class in each quarter."""
    return (np.arange(height)[:, None] >= height // 2) * np.uint8(100) + (np.arange(width) >= width // 2) * np.uint8(50)


def drawn(mask):
    return encoded(Image.fromarray(mask), "PNG")


@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize("sizes", [[(60, 40)] * 8, [(60, 40), (40, 70), (32, 32), (90, 36)] * 2], ids=["one", "many"])
def test_a_mask_is_cropped_and_flipped_with_its_image(tmp_path, augment, sizes):
    masks = [quarters(*size) for size in sizes]
    rows = [{"image": drawn(mask), "classes": mask, "object": mask > 60, "box": np.ones((1, 4), int)} for mask in masks]
    mmaptool.write(tmp_path / "out", rows)
    dataset, decode = mmaptool.open(tmp_path / "out"), decode_images(32, augment=augment)
    for batch in (*loader(dataset, 8, transform=decode), decode(dataset[:])):
        assert batch["classes"].shape == (8, 32, 32) and set(batch["classes"].unique().tolist()) <= {0, 50, 100, 150}
        assert (batch["classes"] == batch["image"][:, 0]).float().mean((1, 2)).min() > 0.75  # Edges are blended.
        assert torch.equal(batch["object"], batch["classes"] > 60) and batch["box"].shape == (8, 1, 4)


def test_the_images_of_a_row_get_the_same_relative_crop():
    small, large = drawn(quarters(60, 40)), drawn(quarters(180, 120))
    batch = decode_images(32, augment=True)({"a": [small] * 20, "b": [small] * 20, "large": [large] * 20})
    assert torch.equal(batch["a"], batch["b"]) and len(batch["a"].unique(dim=0)) > 1
    assert (batch["a"].float() - batch["large"]).abs().mean((1, 2, 3)).max() < 5


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"padded": torch.zeros((1, 50, 60), dtype=torch.uint8)}, "is 50 × 60, but its image is 40 × 60"),
        ({"mask": [quarters(30, 20)]}, "is 20 × 30, but its image is 40 × 60"),
        ({"target": [quarters(30, 20)]}, "is 20 × 30, but its image is 40 × 60"),
        ({"mask": [quarters(60, 40)], "thumbnail": [drawn(quarters(6, 4))]}, "but its image is 4 × 6"),
        ({"mask": [drawn(quarters(60, 40))]}, "(?s)would blend its class ids.*mask:mask"),
    ],
)
def test_a_mask_that_cannot_follow_its_image_is_refused(fields, cause):
    with pytest.raises(mmaptool.MmaptoolError, match=cause):
        decode_images(8)({"image": [drawn(quarters(60, 40))], **fields})
