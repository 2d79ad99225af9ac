import itertools

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
import pytest

import mmaptool


class Converted(dict):
    """A dataset's rows by field, as arrays or lists."""

    def __init__(self, folder):
        dataset = mmaptool.open(folder)
        super().__init__({name: dataset[name][np.arange(len(dataset))] for name in dataset.fields})
        self.folder, self.dataset = folder, dataset

    def types(self):
        return {name: _type_of(self.dataset[name]) for name in self}

    def lists(self):
        return {name: [_plain(row) for row in rows] for name, rows in self.items()}


def _type_of(field):
    """Return a field's type as `inspect` words it: `text`, `int64` or `float64 [n × 2]`."""
    if field.kind in ("text", "bytes"):
        return field.kind
    row_shape = " × ".join("n" if length is None else str(length) for length in field.shape[1:])
    return f"{field.dtype} [{row_shape}]" if row_shape else str(field.dtype)


def _plain(value):
    """As Python's own types, with None for NaN."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value != value else value


@pytest.fixture
def convert(tmp_path):
    """Converts paths, or file contents, which are saved as 0.csv, 1.csv, ... or with another `suffix`."""
    runs = itertools.count()

    def run(*inputs, suffix=".csv", **options):
        folder = tmp_path / str(next(runs))
        folder.mkdir()
        paths = []
        for number, given in enumerate(inputs):
            if isinstance(given, str | bytes):
                content, given = given, folder / f"{number}{suffix}"
                given.write_bytes(content.encode() if isinstance(content, str) else content)
            paths.append(given)
        mmaptool.convert(paths, folder / "out", **options)
        return Converted(folder / "out")

    return run


@pytest.fixture
def small_blocks(override):
    """Makes a file of a few KiB go the way of a huge one: sampled, guessed at, and cut many times."""
    override(
        {
            "inputs.SURVEYED_BYTES": 0,
            "inputs.BATCH_BYTES": 512,
            "inputs._PAGE_BYTES": 64,
            "inputs.PART_BYTES": 2048,
            "inputs.BLOCK_BYTES": 700,
            "inputs.SAMPLE_BYTES": 256,
            "conversion._SAMPLE_BYTES": 1,
        }
    )


class Parsed(list):
    """The tables and batches that pyarrow has given, which tell how much of the input was parsed how often."""

    def cells(self, of_kind=lambda kind: True):
        return sum(len(column) for table in self for column in table.columns if of_kind(column.type))

    def typed_cells(self):
        return self.cells(lambda kind: kind != pa.string())

    def note(self, table):
        self.append(table)
        return table


@pytest.fixture
def parsed(monkeypatch):
    """Watches pyarrow's parsers of CSV, JSON and Parquet."""
    seen, read_csv, read_json = Parsed(), pyarrow.csv.read_csv, pyarrow.json.read_json

    class WatchedReader(pyarrow.parquet.ParquetReader):
        def iter_batches(self, *arguments, **options):
            return map(seen.note, super().iter_batches(*arguments, **options))

    monkeypatch.setattr(pyarrow.csv, "read_csv", lambda *arguments: seen.note(read_csv(*arguments)))
    monkeypatch.setattr(pyarrow.json, "read_json", lambda *arguments: seen.note(read_json(*arguments)))
    monkeypatch.setattr(pyarrow.parquet, "ParquetReader", WatchedReader)
    return seen
