"""Converting arrays: re-sharding, shuffling, HDF5, views and added fields."""

import subprocess

import numpy as np

from benchmarking.case import Case, converting, kept, save, sync, timed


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


@kept("pixels-{}.npy")
def pixels(path, rows):
    write_npy(path, rows, (64, 64, 3), "uint8")


@kept("pairs-{}.npy")
def pairs(path, rows):
    write_npy(path, rows, (2,), "int64")


def write_hdf5(path, rows, row_shape, dtype, **options):
    """Write a noisy signal, which compresses as measurements do. One block is repeated, since gzip is slow."""
    import h5py

    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("data", (rows, *row_shape), dtype, compression="gzip", **options)
        chunk_rows = dataset.chunks[0]
        noise = np.random.default_rng(0).standard_normal((chunk_rows, *row_shape))
        dataset[:chunk_rows] = (100 + noise.cumsum(-1)).round(1)
        for corner in (tuple(each.start for each in chunk) for chunk in dataset.iter_chunks()):
            dataset.id.write_direct_chunk(corner, dataset.id.read_direct_chunk((0, *corner[1:]))[1])


@kept("signals-{}.h5")
def signals(path, rows):
    write_hdf5(path, rows, (256,), "float32", chunks=(256, 256))


@kept("grids-{}.h5")
def grids(path, rows):
    write_hdf5(path, rows, (90, 180), "float64", chunks=True, shuffle=True)


@kept("dataset-{}")
def dataset(path, rows):
    import mmaptool

    mmaptool.convert(vectors(path.parent, rows), path)


def h5py_slices(source, output):
    import h5py

    with timed(), h5py.File(source) as file, open(output, "wb") as result:
        data = file["data"]
        header = {"descr": data.dtype.str, "fortran_order": False, "shape": data.shape}
        np.lib.format.write_array_header_1_0(result, header)
        step = data.chunks[0] * max(1, 2**22 // (data.chunks[0] * data[0].nbytes))
        for start in range(0, len(data), step):
            result.write(data[start : start + step])
        result.flush()
        sync(output)


def half_of(rows):
    return np.random.default_rng(0).random(rows) < 0.5


def convert_subset(source, output):
    import mmaptool
    from mmaptool import convert

    rows = mmaptool.open(source)
    with timed():
        convert(rows.subset(half_of(len(rows))), output)


def numpy_subset(source, output):
    shards = [np.load(path, mmap_mode="r") for path in sorted(source.glob("data/*"))]
    with timed():
        masks = np.split(half_of(sum(map(len, shards))), np.cumsum([len(shard) for shard in shards[:-1]]))
        save(output, np.concatenate([shard[mask] for shard, mask in zip(shards, masks, strict=True)]))


def add_field(source, output):
    from mmaptool import convert

    rows = len(np.load(source, mmap_mode="r"))
    np.save(output.with_name("ids.npy"), np.arange(rows))
    convert(output.with_name("ids.npy"), output, field="id=data", shard_rows=rows // 4)
    with timed():
        convert(source, output, add=True)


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
    "hdf5": Case(
        "Gzipped HDF5",
        signals,
        (5_000, 500_000),
        **converting(),
        peers={"h5py": h5py_slices},
        check=same_rows,
        scales=True,
    ),
    "view": Case(
        "A subset as the input",
        dataset,
        (20_000, 2_000_000),
        call=convert_subset,
        peers={"numpy in RAM": numpy_subset},
        check=same_rows,
    ),
    "add": Case(
        "`--add` of embeddings",
        vectors,
        (20_000, 2_000_000),
        call=add_field,
        peers={"cp and sync": copy_and_sync},
        check=same_rows,
    ),
}
HELD_OUT = {
    "reshard_pixels": Case(
        "Re-sharding small images",
        pixels,
        (60_000,),
        **converting(),
        peers={"cp and sync": copy_and_sync},
        check=same_rows,
    ),
    "shuffle_pairs": Case(
        "Shuffling rows of 16 bytes",
        pairs,
        (30_000_000,),
        **converting(shuffle=True),
        peers={"numpy in RAM": shuffle_in_ram},
        check=same_rows_in_any_order,
    ),
    "hdf5_grids": Case(
        "HDF5 grids in small shuffled chunks",
        grids,
        (3_000,),
        **converting(),
        peers={"h5py": h5py_slices},
        check=same_rows,
    ),
}
