"""The layouts of HDF5 files, against what h5py reads in them."""

import shlex

import numpy as np
import pytest

import mmaptool
from tests import internals
from tests.support import invoke, refused

h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def hdf5(tmp_path):
    def write(datasets, name="a.h5", **attributes):
        with h5py.File(tmp_path / name, "w") as file:
            for key, value in datasets.items():
                file[key] = value
            for key, value in attributes.items():
                file["x"].attrs[key] = value
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("name", "field", "count", "sample"),
    [
        ("img_{}", "img", 100, lambda row: np.full((1, 2, 3), row)),
        ("images/{}.jpg", "images", 100, lambda row: np.full((4, 3), row)),
        ("sample_{}", "sample", 9, lambda row: [row, row]),
        ("{}", "data", 12, lambda row: row if row % 2 else row / 4),
        ("clip{}/sound", "sound", 12, np.arange),
        ("{:032x}", "data", 9, str),
    ],
)
def test_a_dataset_for_each_sample_gives_a_row_for_each(converted, hdf5, name, field, count, sample):
    ds = converted(hdf5({name.format(row): sample(row) for row in range(count)}))
    assert list(ds.fields) == [field]
    np.testing.assert_equal(list(ds[field][:]), [sample(row) for row in range(count)])


def test_so_does_an_npz_with_an_array_for_each_sample(converted, tmp_path):
    clips = [np.arange(row * 2.0).reshape(row, 2) for row in range(1, 13)]
    np.savez(tmp_path / "a.npz", *clips)
    np.testing.assert_equal(list(converted(tmp_path / "a.npz")["arr"][:]), clips)


def test_a_group_for_each_sample(converted, hdf5):
    datasets = {f"s{row}/{name}": value for row in range(12) for name, value in [("x", [row] * 3), ("y", -row)]}
    ds = converted(hdf5(datasets), field=["x", "y", "__key__"])
    np.testing.assert_equal(ds[10], {"x": [10] * 3, "y": -10, "__key__": "s10"})
    np.testing.assert_equal(converted(hdf5(datasets))[10], {"x": [10] * 3, "y": -10})
    del datasets["s3/x"], datasets["s5/y"]
    with refused("'s4' in 'x' where 'y' has 's3'"):
        converted(hdf5(datasets))


def test_samples_or_columns(converted, hdf5, tmp_path):
    matrix = np.arange(40).reshape(10, 4)
    datasets = {f"v{row}": values for row, values in enumerate(matrix)}
    with refused("samples or fields") as refusal:
        converted(path := hdf5(datasets))
    as_rows, as_fields = (shlex.split(each.partition("give ")[2]) for each in refusal.value.hint.split(";"))
    invoke("convert", path, "-o", tmp_path / "rows", *as_rows)
    np.testing.assert_array_equal(mmaptool.open(tmp_path / "rows")["v"][:], matrix)
    invoke("convert", path, "-o", tmp_path / "fields", *as_fields)
    np.testing.assert_equal(mmaptool.open(tmp_path / "fields")[:], datasets)
    assert len(converted(hdf5({**datasets, "target": np.ones(4)})).fields) == 11


def test_links(converted, hdf5):
    links = {"x": "/v2/x", "latest": "/v2", "v2/top": "/", "broken": "/nothing", "loop": "/loop"}
    path = hdf5({"v2/x": [1, 2], **{name: h5py.SoftLink(target) for name, target in links.items()}})
    assert list(converted(path).fields) == ["v2/x"]
    assert converted(path, field=["x"])["x"][:].tolist() == mmaptool.open(path)["x"][:].tolist() == [1, 2]
    assert list(converted(path, field=["latest/*"]).fields) == ["latest/x"]
    path = hdf5({"x": [1], "more/y": h5py.ExternalLink("b.h5", "y")}, "outward.h5")
    with refused(r"(?s)link to the file 'b\.h5'.*--field"):
        converted(path)
    assert list(converted(path, field=["x"]).fields) == ["x"]


def test_a_scale_for_each_band(converted, hdf5):
    stored, scales = np.arange(24, dtype="i2").reshape(4, 3, 2), np.array([0.5, 2, 10])
    expected = stored * scales[:, None] + [1, 2]
    np.testing.assert_array_equal(
        converted(hdf5({"x": stored}, scale_factor=scales, add_offset=[1, 2]))["x"][:], expected
    )
    np.testing.assert_array_equal(converted(hdf5({"x": stored}, scale_factor="0.5"))["x"][:], stored / 2)
    for scale in ([1, 2, 3, 4, 5], "N/A"):
        with refused("scale_factor"):
            converted(hdf5({"x": stored}, scale_factor=scale))


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}])
def test_a_tiny_file_that_declares_terabytes(converted, tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**12,), "f4", **options)
        file.create_dataset("sparse", (1000,), "f4", chunks=(10,), fillvalue=7)[0] = 1
    with refused("almost none of it has been written"):
        converted(tmp_path / "a.h5")
    assert converted(tmp_path / "a.h5", field=["sparse"])["sparse"][:].tolist() == [1] + [7] * 999


@pytest.mark.parametrize("seed", range(12))
def test_gzipped_chunks_of_any_shape_give_h5py_s_values(converted, tmp_path, override, seed):
    override(internals.TINY_ARRAY_TASKS)
    chance = np.random.default_rng(seed)
    shape = tuple(chance.integers(1, 40, 1 + seed % 3))
    chunks = tuple(int(chance.integers(1, length + 1)) for length in shape)
    dtype = ["<f4", ">f8", "u1", "<i2", "S3", "<i4,<f2"][seed % 6]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", shape, dtype, chunks=chunks, compression="gzip", shuffle=seed > 4)
        written = shape[0] if seed % 2 else shape[0] // 2  # The other chunks do not exist.
        dataset[:written] = chance.integers(0, 100, (written, *shape[1:])).astype(dtype)
        expected = dataset[:]
    np.testing.assert_array_equal(converted(tmp_path / "a.h5")["x"][:], expected)


@pytest.mark.parametrize("spoil", [lambda chunk: chunk[:-1] + bytes([chunk[-1] ^ 1]), lambda chunk: chunk[:-9]])
def test_a_damaged_gzipped_chunk_is_refused(converted, tmp_path, spoil):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=np.arange(400.0), chunks=(100,), compression="gzip")
        dataset.id.write_direct_chunk((200,), spoil(dataset.id.read_direct_chunk((200,))[1]))
    with refused("cannot be read as HDF5"):
        converted(tmp_path / "a.h5")
