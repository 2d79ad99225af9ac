"""A reader written from docs/format.md with numpy alone, as an oracle, and inputs to convert."""

import json
import typing
from pathlib import Path

import numpy as np
import xxhash


def manifest_of(folder):
    return json.loads(Path(folder, "manifest.json").read_bytes())


def read_dataset(folder):
    """Each field by name: an array if it is fixed, and otherwise a list. Checks every checksum."""
    manifest = manifest_of(folder)
    fields = {}
    for field in manifest["fields"]:
        shards = [_read_shard(folder, field, shard) for shard in manifest["shards"]]
        rows = np.concatenate(shards) if field["kind"] == "fixed" else [row for shard in shards for row in shard]
        assert len(rows) == manifest["rows"]
        fields[field["name"]] = rows
    return fields


def _read_shard(folder, field, shard):
    def array(role, dtype):
        file = shard["files"][field["name"]][role]
        content = Path(folder, file["path"]).read_bytes()
        assert (len(content), xxhash.xxh3_128_hexdigest(content)) == (file["bytes"], file["xxh3_128"])
        return np.frombuffer(content, dtype, offset=file["offset"])

    descr = field["dtype"]
    values = array("values", descr if isinstance(descr, str) else [tuple(member) for member in descr])
    if field["kind"] == "fixed":
        return values.reshape(shard["rows"], *field["shape"])
    rows = np.split(values, array("offsets", "<i8")[1:])[:-1]
    if len(field["shape"]) > 1:
        shapes = array("shapes", "<i8").reshape(-1, len(field["shape"]))
        return [row.reshape(shape) for row, shape in zip(rows, shapes, strict=True)]
    decode = {"ragged": lambda row: row, "bytes": bytes, "text": lambda row: bytes(row).decode()}[field["kind"]]
    return [decode(row) for row in rows]


def snapshot(folder):
    """The content of every file that a reader may need."""
    files = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return {path.as_posix(): Path(folder, path).read_bytes() for path in files if ".state" not in path.parts}


def shard_rows(folder):
    return [shard["rows"] for shard in manifest_of(folder)["shards"]]


def saved(path, array):
    np.save(path, array)
    return path


def numbered(rows, width=4, dtype="int64"):
    return np.arange(rows * width).astype(dtype).reshape(rows, width)


def mixed_samples(count):
    """Every kind of field, each telling its row's number."""
    for number in range(count):
        yield {
            "id": number,
            "tokens": np.full(number % 7, number, "int32"),
            "patch": np.full((1 + number % 3, 2), number, "float32"),
            "title": f"né {number}",
            "blob": bytes([number % 256]) * (number % 4),
        }


def assert_mixed_samples(fields, numbers):
    expected = list(mixed_samples(max(numbers, default=0) + 1))
    for name in expected[0]:
        assert len(fields[name]) == len(numbers)
        for row, number in zip(fields[name], numbers, strict=True):
            assert np.array_equal(row, expected[number][name]), (name, number)


def keywords_of(function):
    (keywords,) = typing.get_args(typing.get_type_hints(function)["options"])
    return set(typing.get_type_hints(keywords))
