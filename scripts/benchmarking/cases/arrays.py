"""Converting arrays: re-sharding, shuffling and HDF5."""

import subprocess

import numpy as np

from benchmarking.case import Case, converting, kept, save, timed


def write_npy(path, rows, row_shape, dtype):
    """Write random rows a block at a time. The first value of each row is its number, as far as the dtype allows."""
    array = np.lib.format.open_memmap(path, "w+", dtype, (rows, *row_shape))
    block = np.random.default_rng(0).integers(0, 100, (max(1, 2**22 // array[0].size), *row_shape)).astype(dtype)
    for start in range(0, rows, len(block)):
        part = array[start : start + len(block)]
        part[:] = block[: len(part)]
        part.reshape(len(part), -1)[:, 0] = np.arange(start, start + len(part)).astype(dtype)
    array.flush()


@kept("vectors-{}.npy")
def vectors(path, rows):
    write_npy(path, rows, (128,), "float32")


def copy_and_sync(source, output):
    with timed():
        subprocess.run(["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', source, output], check=True)


def shuffle_in_ram(source, output):
    with timed():
        rows = np.load(source)
        save(output, rows.take(np.random.default_rng(0).permutation(len(rows)), axis=0))


def same_rows(ours, theirs):
    import mmaptool

    np.testing.assert_array_equal(mmaptool.open(ours)["data"][::97], np.load(theirs, mmap_mode="r")[::97])


def same_rows_in_any_order(ours, theirs):
    import mmaptool

    def row_sums(rows):
        blocks = (rows[start : start + 2**14] for start in range(0, len(rows), 2**14))
        return np.sort(np.concatenate([block.reshape(len(block), -1).sum(1, "float64") for block in blocks]))

    np.testing.assert_array_equal(row_sums(mmaptool.open(ours)["data"]), row_sums(np.load(theirs, mmap_mode="r")))


CASES = {
    "reshard": Case(
        "Re-sharding .npy",
        vectors,
        (20_000, 2_000_000),
        **converting(),
        peers={"cp and sync": copy_and_sync},
        check=same_rows,
        scales=True,
    ),
    "shuffle": Case(
        "Shuffling .npy",
        vectors,
        (20_000, 2_000_000),
        **converting(shuffle=True),
        peers={"numpy in RAM": shuffle_in_ram},
        check=same_rows_in_any_order,
        scales=True,
    ),
}
HELD_OUT = {}
