"""Converting many images, recordings and small arrays, each beside a plain loop that writes the same data."""

import csv
import io
import os
import tarfile
import zipfile
from functools import partial

import numpy as np

from benchmarking.case import Case, converting, kept, sync, timed

DISTINCT = 100  # Contents repeat after this many files, which makes the inputs quickly and saves no contender any work.
SPEECH = {"sample_rate": 16000, "mono": True}


def picture(number, height, width, format, mode="RGB", **options):
    """Return the file of an image with smooth shapes and some grain."""
    from PIL import Image

    chance = np.random.default_rng(number)
    coarse = chance.integers(20, 236, (max(2, height // 16), max(2, width // 16), 3), "uint8")
    shapes = np.asarray(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))
    pixels = (shapes + chance.normal(0, 8, (height, width, 1))).clip(0, 255).astype("uint8")
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def recording(number, seconds, rate, format, channels=1, subtype=None):
    """Return the file of a tone with some noise, which lasts `seconds` on average."""
    import soundfile

    chance = np.random.default_rng(number)
    frames = int(seconds * rate * chance.uniform(0.5, 1.5))
    tone = np.sin(np.arange(frames) * chance.uniform(100, 900) * 2 * np.pi / rate)[:, None]
    samples = tone * 0.3 + chance.normal(0, 0.02, (frames, channels))
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def small_array(number):
    np.save(file := io.BytesIO(), np.random.default_rng(number).random((8, 128), "float32"))
    return file.getvalue()


def each_file(count, suffix, make, classes=10):
    """Yield the names and contents of files in class folders, in sorted order."""
    contents = [make(number) for number in range(min(count, DISTINCT))]
    for number in range(count):
        folder = f"class{number * classes // count}/" if classes else ""
        yield f"{folder}{number:07d}.{suffix}", contents[number % DISTINCT]


def folder_of(name, suffix, make, classes=10):
    """Return the maker of a folder of files."""

    @kept(name + "-{}")
    def fill(path, count):
        for file_name, content in each_file(count, suffix, make, classes):
            (path / file_name).parent.mkdir(parents=True, exist_ok=True)
            (path / file_name).write_bytes(content)

    return fill


@kept("thumbnails-{}.tar")
def tar_of_jpegs(path, count):
    with tarfile.open(path, "w") as archive:
        for name, content in each_file(count, "jpg", partial(picture, height=128, width=160, format="JPEG"), 0):
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


@kept("digits-{}.zip")
def zip_of_grey_pngs(path, count):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in each_file(count, "png", partial(picture, height=96, width=96, format="PNG", mode="L")):
            archive.writestr(name, content)


@kept("corpus-{}")
def corpus(path, count):
    """Write clips as Common Voice has them, of which a fifth are in no table."""
    (path / "clips").mkdir(parents=True)
    names = []
    for name, content in each_file(count, "mp3", partial(recording, seconds=4, rate=48000, format="MP3"), 0):
        (path / "clips" / name).write_bytes(content)
        names.append(name)
    for split, own in (("train", names[: count * 3 // 5]), ("dev", names[count * 3 // 5 : count * 4 // 5])):
        lines = [f"{name}\tThis is the sentence that {name} says.\n" for name in own]
        (path / f"{split}.tsv").write_text("path\tsentence\n" + "".join(lines))


def clips_of_corpus(folder, count):
    return corpus(folder, count) / "clips"


def tables_of(clips):
    return {"labels": [str(clips.with_name("train.tsv")), str(clips.with_name("dev.tsv"))]}


def paths_in(folder):
    return sorted(os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)


def write_rows(output, rows):
    """Write the rows end to end, and where each ends, and sync both. The rows are made as they are written."""
    with timed():
        output.mkdir()
        with open(output / "values", "wb") as file:
            sizes = [file.write(row) for row in rows()]
        np.save(output / "ends.npy", np.cumsum(sizes))
        sync(output)


def pillow_loop(change, source, output):
    from PIL import Image

    Image.preinit()
    write_rows(output, lambda: (change(Image.open(path)) for path in paths_in(source)))


def as_pixels(image):
    return (image if image.mode == "RGB" else image.convert("RGB")).tobytes()


def as_square(image):
    from PIL import ImageOps

    image.draft(None, (224, 224))
    return ImageOps.fit(image, (224, 224)).tobytes()


def as_small_jpeg(image):
    size = [256 * side // min(image.size) for side in image.size]
    image.draft(None, size)
    image.resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def zipfile_loop(source, output):
    from PIL import Image

    def rows():
        with zipfile.ZipFile(source) as archive:
            yield from (as_pixels(Image.open(io.BytesIO(archive.read(name)))) for name in archive.namelist())

    Image.preinit()
    write_rows(output, rows)


def tarfile_loop(source, output):
    def rows():
        with tarfile.open(source) as archive:
            yield from (archive.extractfile(info).read() for info in archive)

    write_rows(output, rows)


def soundfile_loop(source, output):
    import soundfile

    write_rows(output, lambda: (soundfile.read(path, dtype="float32")[0] for path in paths_in(source)))


def soxr_loop(list_paths, source, output):
    import soundfile
    import soxr

    def as_speech(path):
        samples, rate = soundfile.read(path, dtype="float32")
        samples = soxr.resample(samples.mean(1) if samples.ndim > 1 else samples, rate, 16000)
        return np.rint(samples * 32768).clip(-32768, 32767).astype("int16")

    write_rows(output, lambda: map(as_speech, list_paths(source)))


def paths_in_tables(clips):
    for table in tables_of(clips)["labels"]:
        with open(table) as file:
            yield from (clips / row["path"] for row in csv.DictReader(file, delimiter="\t"))


def numpy_loop(source, output):
    write_rows(output, lambda: map(np.load, paths_in(source)))


def same_values(name, ours, theirs, splits=(None,), tolerance=0):
    """Raise unless a field holds the values that a peer wrote end to end."""
    import mmaptool

    with open(theirs / "values", "rb") as file:
        for split in splits:
            field = mmaptool.open(ours, split=split)[name]
            for start in range(0, len(field), 256):
                rows = field[start : start + 256]
                found = np.concatenate(
                    [np.frombuffer(row, "u1") if isinstance(row, bytes) else row for row in rows], None
                )
                expected = np.fromfile(file, found.dtype, found.size)
                assert np.abs(found.astype("float32") - expected).max() <= tolerance
        assert not file.read(1)


def images(title, make, sizes, change, scales=False, **options):
    peers = {"a Pillow loop": partial(pillow_loop, change)}
    check = partial(same_values, "image")
    return Case(title, make, sizes, **converting(**options), peers=peers, check=check, scales=scales)


def clips(title, make, sizes, scales=False):
    peers = {"a soundfile loop": soundfile_loop}
    return Case(title, make, sizes, **converting(), peers=peers, check=partial(same_values, "audio"), scales=scales)


pngs = folder_of("pngs", "png", partial(picture, height=32, width=32, format="PNG"))
photos = folder_of("photos", "jpg", partial(picture, height=375, width=500, format="JPEG", quality=90))
wavs = folder_of("wavs", "wav", partial(recording, seconds=0.5, rate=16000, format="WAV"))
flacs = folder_of("flacs", "flac", partial(recording, seconds=2, rate=16000, format="FLAC"))
arrays = folder_of("arrays", "npy", small_array, classes=0)
tiles = folder_of("tiles", "jpg", partial(picture, height=64, width=64, format="JPEG"))
takes = folder_of("takes", "wav", partial(recording, seconds=8, rate=44100, format="WAV", channels=2, subtype="PCM_24"))

CASES = {
    "png": images("PNGs of 32 × 32", pngs, (1000, 20_000), as_pixels, scales=True),
    "square": images("Photos to 224 × 224", photos, (50, 1000), as_square, image_size="224x224"),
    "jpeg": images(
        "Photos to JPEGs with a short side of 256",
        photos,
        (50, 1000),
        as_small_jpeg,
        short_side=256,
        field=["image:jpeg", "label"],
    ),
    "wav": clips("WAVs of half a second", wavs, (500, 10_000), scales=True),
    "flac": clips("FLACs of two seconds", flacs, (200, 4000)),
    "speech": Case(
        "MP3s and their tables to 16 kHz int16",
        clips_of_corpus,
        (50, 800),
        **converting(tables_of, split="auto", only_labelled=True, field=["audio:int16", "sentence"], **SPEECH),
        peers={"a soundfile and soxr loop": partial(soxr_loop, paths_in_tables)},
        check=partial(same_values, "audio", splits=("train", "dev"), tolerance=1),
    ),
    "tar": Case(
        "A tar of small JPEGs, as bytes",
        tar_of_jpegs,
        (2000, 40_000),
        **converting(field=["jpg:bytes"]),
        peers={"a tarfile loop": tarfile_loop},
        check=partial(same_values, "jpg"),
        scales=True,
    ),
    "npy": Case(
        ".npy files of 4 KiB",
        arrays,
        (1000, 15_000),
        **converting(),
        peers={"a numpy loop": numpy_loop},
        check=partial(same_values, "data"),
    ),
}
HELD_OUT = {
    "tiles": images("JPEGs of 64 × 64", tiles, (500, 10_000), as_pixels),
    "zip": Case(
        "A zip of grey PNGs of 96 × 96",
        zip_of_grey_pngs,
        (300, 6000),
        **converting(),
        peers={"a zipfile and Pillow loop": zipfile_loop},
        check=partial(same_values, "image"),
    ),
    "takes": Case(
        "Stereo 24-bit WAVs to 16 kHz mono int16",
        takes,
        (10, 250),
        **converting(field=["audio:int16"], **SPEECH),
        peers={"a soundfile and soxr loop": partial(soxr_loop, paths_in)},
        check=partial(same_values, "audio", tolerance=1),
    ),
}
