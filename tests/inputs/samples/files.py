"""Small images and archives for the tests."""

import io
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

Image = pytest.importorskip("PIL.Image")
soundfile = pytest.importorskip("soundfile")


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def png(shade):
    return encoded(Image.new("RGB", (3, 2), (shade,) * 3))


def photo(height=30, width=50, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def palette_mask(height=30, width=50, seed=0):
    ids = np.random.default_rng(seed).choice(np.array([0, 7, 20, 255], np.uint8), (height, width))
    mask = Image.fromarray(ids)
    mask.putpalette(np.random.default_rng(1).integers(0, 256, 768).tolist())
    return mask


def put(folder, files):
    for name, content in dict(files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def pack(path, members, **options):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members:
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}", **options) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def shades(field):
    return field[:][:, 0, 0, 0].tolist()


def names(field):
    return [field.categories[code] for code in field[:]]


def tone(frames=800, channels=1, rate=8000, format="WAV", pitch=440):
    """Return a recording's file, with a sine of its own in each channel."""
    phases = 2 * np.pi * pitch * np.outer(np.arange(frames) / rate, np.arange(1, channels + 1))
    soundfile.write(buffer := io.BytesIO(), np.sin(phases) / 2, rate, format=format)
    return buffer.getvalue()


def held_in(kind, folder, column, named):
    """Return a folder, an archive or a Parquet `column` that holds these pairs of a file's name and its content."""
    if kind == "folder":
        return put(folder / "in", named)
    if kind in ("tar", "zip"):
        return pack(folder / f"in.{kind}", named)
    cells = [content if kind == "plain column" else {"bytes": content, "path": name} for name, content in named]
    pq.write_table(pa.table({column: cells}), folder / "in.parquet")
    return folder / "in.parquet"
