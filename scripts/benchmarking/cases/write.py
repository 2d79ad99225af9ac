"""`mmaptool.write`, from a generator. Each input is a file that holds only the number of samples to generate."""

import functools

import numpy as np

from benchmarking.case import Case, kept, sync, timed


@kept("samples-{}.txt")
def count(path, rows):
    path.write_text(str(rows))


def small_dicts(rows):
    vectors = np.random.default_rng(0).random((1000, 16), np.float32)
    for row in range(rows):
        yield {"id": row, "score": row / 7, "vector": vectors[row % 1000]}


def texts_and_lists(rows):
    ids = list(range(1000, 1100))
    for row in range(rows):
        yield {"text": f"document number {row}", "tokens": ids[: 1 + row % 40], "is_valid": row % 3 == 0}


def many_numbers(rows):
    names = [f"sensor_{number}" for number in range(30)]
    for row in range(rows):
        yield dict(zip(names, [row / 2] * 29 + [np.float32(row)], strict=True))


def reviews(rows):
    scores = [number / 8 for number in range(64)]
    for row in range(rows):
        yield {"title": f"Café nº {row}", "body": "Très bien. " * (1 + row % 30), "scores": scores[: 1 + row % 64]}


def examples(rows):
    ids = list(range(20_000, 21_000))
    for row in range(rows):
        yield {"input_ids": ids[row % 800 :][:128], "attention_mask": [1] * 128, "label": row % 2}


def pictures(rows):
    pixels = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    for row in range(rows):
        yield {
            "image": pixels[:, : 48 + row % 48],
            "boxes": [[0.5, 0.5, 0.1, 0.2]] * (1 + row % 5),
            "name": f"{row}.jpg",
        }


def write(samples, source, output):
    from mmaptool import write

    with timed():
        write(output, samples(int(source.read_text())))


def from_generator(samples, source, output):
    import datasets

    with timed():
        datasets.Dataset.from_generator(samples, gen_kwargs={"rows": int(source.read_text())}, cache_dir=str(output))
        sync(output)


def memmap_loop(samples, source, output):
    """Fill a memmap for each field, which needs the number of rows, the shapes and the dtypes beforehand."""
    rows = int(source.read_text())
    output.mkdir()
    with timed():
        first = {name: np.asarray(value) for name, value in next(samples(1)).items()}
        arrays = {
            name: np.asarray(np.lib.format.open_memmap(output / f"{name}.npy", "w+", value.dtype, (rows, *value.shape)))
            for name, value in first.items()
        }
        for row, sample in enumerate(samples(rows)):
            for name, value in sample.items():
                arrays[name][row] = value
        sync(output)


def same_samples(ours, theirs):
    import pyarrow

    import mmaptool

    dataset = mmaptool.open(ours)
    columns = {path.stem: np.load(path) for path in theirs.glob("*.npy")}
    if not columns:
        table = pyarrow.concat_tables(
            pyarrow.ipc.open_stream(path).read_all() for path in sorted(theirs.rglob("*.arrow"))
        )
        columns = {name: table[name] for name in table.column_names}
    assert sorted(columns) == sorted(dataset[0])
    for name, column in columns.items():
        assert len(column) == len(dataset)
        for row in range(0, len(dataset), 97):
            value = column[row]
            np.testing.assert_array_equal(dataset[name][row], value.as_py() if hasattr(value, "as_py") else value)


def case(title, samples, sizes, *, is_fixed=False, scales=False):
    peers = {"datasets.from_generator": functools.partial(from_generator, samples)}
    if is_fixed:
        peers["a memmap loop"] = functools.partial(memmap_loop, samples)
    call = functools.partial(write, samples)
    return Case(title, count, sizes, call=call, peers=peers, check=same_samples, scales=scales)


CASES = {
    "dicts": case("`write` of small dicts", small_dicts, (5_000, 600_000), is_fixed=True, scales=True),
    "lists": case("`write` of text and lists", texts_and_lists, (5_000, 400_000)),
    "wide": case("`write` of 30 numbers in each dict", many_numbers, (1_000, 150_000), is_fixed=True),
    "reviews": case("`write` of accented text and lists of floats", reviews, (1_000, 200_000)),
}
HELD_OUT = {
    "examples": case("`write` of 128 token ids, a mask and a label", examples, (1_000, 100_000)),
    "pictures": case("`write` of images of many sizes, with boxes", pictures, (100, 5_000)),
}
