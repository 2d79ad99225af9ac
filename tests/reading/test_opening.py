import gc
import hashlib
import os
import pickle
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmaptool
from tests.reading.support import START_METHODS, assert_same, in_child, index_each, run_script, save_pieces
from tests.support import linux_only, private_tmpfs

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits, or thousands of files")


def everything_in(dataset):
    return [dataset, dataset["x"], dataset["text"], dataset["tokens"].windows(5, stride=2)]


@pytest.fixture(scope="module")
def many_files(tmp_path_factory):
    array = np.arange(6000 * 3).reshape(-1, 3)
    return array, save_pieces(tmp_path_factory.mktemp("many"), array, 2000)


def test_pickles_are_small_before_and_after_reads(dataset):
    for source in everything_in(dataset):
        before = pickle.dumps(source)
        rows = source[np.arange(len(source))]
        assert len(pickle.dumps(source)) == len(before) < 1024
        assert_same(pickle.loads(before)[:], rows)


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_read_the_same_rows_after_a_change_of_directory(folder, method, monkeypatch, tmp_path):
    monkeypatch.chdir(folder.parent)
    dataset = mmaptool.open(folder.name)
    sources = [*everything_in(dataset), *everything_in(dataset.share()), mmaptool.open(f"{folder.name}/x/*.npy")]
    expected = index_each(sources, [99, 0, 50])
    monkeypatch.chdir(tmp_path)
    assert_same(in_child(method, index_each, sources, [99, 0, 50]), expected)


def test_threads_share_a_reader_that_is_not_yet_open(folder, access):
    opened = mmaptool.open(folder)
    keys = list(np.random.default_rng(0).integers(0, 100, (40, 16)))
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(pickle.loads(pickle.dumps(opened)).__getitem__, keys)), [opened[key] for key in keys])


def test_rows_outlive_close_and_then_the_files_are_free(folder, samples, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    with mmaptool.open(copy) as dataset:
        row, field = dataset[5], dataset["x"]
    gc.collect()
    assert_same(row, samples[5])
    for use in (lambda: dataset[0], lambda: field[0], lambda: pickle.dumps(dataset)):
        with pytest.raises(mmaptool.MmaptoolError, match="closed"):
            use()
    assert "closed" in repr(dataset) and "closed" in repr(field)
    gc.disable()  # the files must go without a collection, or deleting them fails at random on Windows
    try:
        with mmaptool.open(copy) as dataset:
            index_each(everything_in(dataset), [1, 99])
        del row
        assert sys.platform != "linux" or not mappings_of(copy)
        shutil.rmtree(copy)
    finally:
        gc.enable()


def mappings_of(path):
    """The permissions and flags of each."""
    with open("/proc/self/smaps") as file:
        entries = file.read().split("\n")
    flags = [line.split()[1:] for line in entries if line.startswith("VmFlags")]
    heads = [line for line in entries if line and not line.split()[0].endswith(":")]
    return [each for head, each in zip(heads, flags, strict=True) if str(path) in head]


@linux_only
def test_random_reads_turn_readahead_off_and_scans_turn_it_on(tmp_path):
    field = mmaptool.open(save_pieces(tmp_path, np.zeros((4000, 512), "u1"), 2))["data"]

    def random_advice():
        assert not any({"wr", "mw"} & set(flags) for flags in mappings_of(tmp_path))
        return ["rr" in flags for flags in mappings_of(tmp_path)]

    list(field)
    assert random_advice() == [False, False]
    field[[3000, 5, 900]]
    assert random_advice() == [True, True]
    field[:]
    assert random_advice() == [False, False]
    field[3000], field[5]
    assert random_advice() == [True, True]
    list(field)
    field[[3000, 5, 900]]
    list(field)  # A second scan must turn it on again, though single rows remember their last advice.
    assert random_advice() == [False, False]
    field[3000], field[5]
    for _ in range(1000):  # they all find their rows cached
        field[[3000, 5, 900]]
    assert random_advice() == [False, False]


@linux_only
@pytest.mark.parametrize("ragged", [False, True])
def test_a_cold_batch_reads_little_more_than_its_rows(tmp_path, ragged):
    import resource

    rows = np.ones((8192, 2048), "u1")
    mmaptool.write(tmp_path / "out", [rows[0, 1:], *rows[1:]] if ragged else rows, shard_rows=4096)
    for path in (tmp_path / "out/data").iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    field = mmaptool.open(tmp_path / "out")["data"]
    batches = field.batches(16)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    assert all(row.all() for _ in range(3) for row in next(batches))
    read = (resource.getrusage(resource.RUSAGE_THREAD).ru_inblock - before) * 512
    if not read:
        pytest.skip("the temporary folder is not on a disk")
    assert read < 48 * 4 * os.sysconf("SC_PAGE_SIZE")


@linux_only
def test_a_block_shuffle_has_its_window_read_ahead(tmp_path):
    import resource

    np.save(tmp_path / "a.npy", np.ones((8192, 2048), "u1"))
    with open(tmp_path / "a.npy", "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    field, threads = mmaptool.open(tmp_path / "a.npy")["data"], set(threading.enumerate())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    assert next(field.batches(4, shuffle="blocks")).all()
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    read = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512
    if not read:
        pytest.skip("the temporary folder is not on a disk")
    assert read > 0.5 * 8192 * 2048


@posix_only
def test_2000_shards_read_at_random_with_64_descriptors(many_files, tmp_path):
    script = """
    import resource
    def main(folder):
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        order = np.random.default_rng(0).permutation(6000)
        assert (mmaptool.open(folder)["data"][order][:, 0] == order * 3).all()
    """
    run_script(tmp_path, script, many_files[1][0].parent)


@linux_only
def test_more_shards_than_mappings_still_read(many_files, tmp_path):
    script = """
    import warnings
    def main(folder):
        with open("/proc/sys/vm/max_map_count", "x") as file:  # a plain file, in this process's own tmpfs
            file.write("1500")
        with warnings.catch_warnings(record=True) as caught:
            field = mmaptool.open(folder)["data"]
        assert (field[::-1][:, 0] == np.arange(6000)[::-1] * 3).all() and folder not in open("/proc/self/maps").read()
        print(caught[0].message)
    """
    printed = run_script(tmp_path, script, many_files[1][0].parent, prefix=private_tmpfs("4k", "/proc/sys/vm"))
    assert "vm.max_map_count" in printed


@linux_only
def test_a_file_larger_than_the_address_space_limit_still_reads(tmp_path):
    script = """
    import resource
    def main():
        with open("big.bin", "wb") as file:
            file.seek(2**35 - 8)
            file.write((7).to_bytes(8, "little"))
        resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34))
        assert mmaptool.open("big.bin", dtype="int64")["data"][[0, -1]].tolist() == [0, 7]
    """
    run_script(tmp_path, script)


@posix_only
def test_thousands_of_numbered_paths_pickle_small(many_files):
    array, paths = many_files
    pickled = pickle.dumps(mmaptool.open(paths[::-1]))
    assert len(pickled) < 2048
    assert_same(pickle.loads(pickled)["data"][:3], array[-3:])


def test_paths_that_do_not_compress_pickle_as_a_pattern(tmp_path, monkeypatch):
    folder = tmp_path / "not[a]glob"
    folder.mkdir()
    names = sorted(f"{hashlib.sha256(bytes([number])).hexdigest()}.npy" for number in range(80))
    for number, name in enumerate(names):
        np.save(folder / name, [number])
    for argument in (names, ".", "*.npy"):
        monkeypatch.chdir(folder)
        dataset = mmaptool.open(argument)
        monkeypatch.chdir(tmp_path)
        assert len(pickle.dumps(dataset)) < 2048
        assert_same(pickle.loads(pickle.dumps(dataset))[:], dataset[:])


@pytest.mark.parametrize("damage", ["missing", "short"])
def test_a_damaged_shard_is_named_at_open(folder, tmp_path, damage):
    copy = shutil.copytree(folder, tmp_path / "copy")
    shard = sorted((copy / "x").iterdir())[3]
    shard.unlink() if damage == "missing" else os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(mmaptool.MmaptoolError, match=f"{shard.name} is {damage}"):
        mmaptool.open(copy)


@pytest.mark.parametrize("offset", [-1, 10**6])
def test_damaged_offsets_never_give_wrong_rows(tmp_path, offset):
    mmaptool.write(tmp_path / "out", [np.arange(3), np.arange(4), np.arange(5)])
    (path,) = (tmp_path / "out/data").glob("*offsets*")
    np.load(path, mmap_mode="r+")[1] = offset
    for key in (0, 1, [0], [2, 1]):
        with pytest.raises(mmaptool.MmaptoolError, match=f"runs from .*{offset}"):
            mmaptool.open(tmp_path / "out")["data"][key]


@pytest.mark.parametrize(
    ("role", "value", "cause"),
    [("offsets", -1, "runs from"), ("offsets", 10**6, "runs from"), ("text", 255, "not UTF-8")],
)
def test_damaged_text_is_an_error_however_it_is_read(tmp_path, role, value, cause):
    mmaptool.write(tmp_path / "out", [{"note": "ab"}] * 3)
    (path,) = (tmp_path / "out/note").glob(f"*.{role}.npy")
    np.load(path, mmap_mode="r+")[1] = value
    field = mmaptool.open(tmp_path / "out")["note"]
    for key in (0, [0], [0], [0] * 100):
        with pytest.raises(mmaptool.MmaptoolError, match=cause):
            field[key]


def test_after_an_append_an_open_reader_keeps_its_rows(tmp_path, access):
    first, second = save_pieces(tmp_path, np.arange(20), [9])
    mmaptool.convert(first, tmp_path / "out", shard_rows=4)
    dataset = mmaptool.open(tmp_path / "out")
    mmaptool.convert(second, tmp_path / "out", shard_rows=4, append=True)
    for reader in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert_same(reader["data"][:], np.arange(9))
    assert len(mmaptool.open(tmp_path / "out")) == 20


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file be replaced")
@pytest.mark.parametrize("name", ["out", "out.npy"])
def test_after_a_replacement_a_reader_has_its_old_rows_or_an_error(tmp_path, access, name):
    first, second = save_pieces(tmp_path, np.arange(20), 2)
    mmaptool.convert(first, tmp_path / name)
    dataset = mmaptool.open(tmp_path / name)
    mmaptool.convert(second, tmp_path / name, force=True)
    for reader in [pickle.loads(pickle.dumps(dataset))] + [dataset] * (access == "positioned"):
        with pytest.raises(mmaptool.MmaptoolError, match="after it was opened"):
            reader[0]
    if access == "mapped":
        assert_same(dataset["data"][:], np.arange(10))


def test_what_cannot_be_one_dataset_is_refused_by_name(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((4, 2)))
    np.save(tmp_path / "b.npy", np.zeros((4, 3)))
    np.savez(tmp_path / "c.npz", x=np.zeros(3), y=np.zeros(4))
    (tmp_path / "d.csv").write_text("a,b\n1,2\n")
    mmaptool.convert(tmp_path / "a.npy", tmp_path / "split", split={"train": 0.5, "val": 0.5})
    causes = {"*.npy": r"b\.npy holds.*\[3\]", "c.npz": "3", "d.csv": "convert", "no": "not exist", "split": "several"}
    for name, cause in causes.items():
        with pytest.raises(mmaptool.MmaptoolError, match=cause):
            mmaptool.open(tmp_path / name)
    with pytest.raises(mmaptool.MmaptoolError, match="dtype="):
        mmaptool.open(tmp_path / "a.npy", row_shape=2)
