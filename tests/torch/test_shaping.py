"""`transform`, `pad` by field and `max_tokens`."""

import os
from unittest import mock

import numpy as np
import pytest

import mmaptool
from tests.reading.support import START_METHODS

torch = pytest.importorskip("torch")
loader = pytest.importorskip("mmaptool.torch").loader


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shaping") / "out"
    lengths = np.random.default_rng(0).lognormal(4, 1, 3000).clip(0, 1000).astype(int)
    rows = ({"id": row, "tokens": np.full(n, 7, "u2"), "loss_mask": np.ones(n, bool)} for row, n in enumerate(lengths))
    mmaptool.write(folder, rows)
    return mmaptool.open(folder)


def where_and_what(batch):
    return os.getpid(), batch


@pytest.mark.skipif("fork" not in START_METHODS, reason="other start methods import torch again, slowly")
def test_transform_gets_each_finished_batch_in_the_worker(chats):
    made = loader(chats["id"], 3, transform=where_and_what, num_workers=1, multiprocessing_context="fork")
    process, batch = next(iter(made))
    assert process != os.getpid() and batch.tolist() == [0, 1, 2]
    assert next(iter(loader(chats["id"], 3, collate_fn=sum, transform=int))) == 3
    with pytest.raises(mmaptool.MmaptoolError, match="returned None"):
        next(iter(loader(chats, transform=lambda batch: None)))


def test_each_field_has_its_own_pad(chats):
    for pad in ({"tokens": 1, "loss_mask": False}, 1):
        batch = next(iter(loader(chats, 8, pad=pad)))
        assert set(batch["tokens"].unique().tolist()) == {1, 7} and torch.equal(
            batch["loss_mask"], batch["tokens"] == 7
        )
    assert isinstance(next(iter(loader(chats, 8, pad={"tokens": 0})))["loss_mask"], list)
    with pytest.raises(mmaptool.MmaptoolError, match="'token', which is no field"):
        loader(chats, pad={"token": 0})


@pytest.mark.parametrize("shard_rows", [1, 4, 50])
def test_rows_at_the_ends_of_shards_are_padded_like_any_others(tmp_path, shard_rows):
    random = np.random.default_rng(0)
    rows = [random.integers(1, 99, length) for length in random.integers(1, 30, 50)]
    mmaptool.write(tmp_path / "out", [{"id": n, "tokens": row} for n, row in enumerate(rows)], shard_rows=shard_rows)
    for batch in loader(mmaptool.open(tmp_path / "out"), 6, True, pad=-1):
        expected = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(rows[n]) for n in batch["id"]], True, -1)
        assert torch.equal(batch["tokens"], expected)


def test_padding_is_never_trained_on(tmp_path):
    mmaptool.write(
        tmp_path / "out", [dict.fromkeys(["input_ids", "labels", "attention_mask"], [1] * n) for n in (1, 2)]
    )
    (batch,) = loader(mmaptool.open(tmp_path / "out"), 2, pad=9)
    assert {name: rows[0, 1] for name, rows in batch.items()} == {"input_ids": 9, "labels": -100, "attention_mask": 0}


def test_the_attention_mask_goes_by_length_and_not_by_the_pad_value(chats):
    expected = torch.nn.utils.rnn.pad_sequence([torch.ones(len(row)).long() for row in chats["tokens"][:8]], True)
    for source in (chats, chats["tokens"]):
        mask = next(iter(loader(source, 8, pad=7, attention_mask=True)))["attention_mask"]
        assert mask.dtype == torch.int64 and torch.equal(mask, expected)


def test_each_padded_input_has_its_own_attention_mask(tmp_path):
    lengths = {"a": (1, 2), "a.token_type_ids": (1, 2), "b": (3, 1), "b.loss_mask": (3, 1), "attention_mask": (1, 2)}
    mmaptool.write(tmp_path / "out", [{name: [1] * each[row] for name, each in lengths.items()} for row in (0, 1)])
    dataset = mmaptool.open(tmp_path / "out")
    (batch,) = loader(dataset, 2, pad=9, attention_mask=True)
    assert set(batch) - set(lengths) == {"a.attention_mask", "b.attention_mask"}
    assert batch["a.attention_mask"].tolist() == batch["a.token_type_ids"].tolist() == [[1, 0], [1, 1]]
    assert batch["b.attention_mask"].tolist() == batch["b.loss_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    (batch,) = loader(dataset.select("a", "a.token_type_ids"), 2, pad=9, attention_mask=True)
    assert list(batch) == ["a", "a.token_type_ids", "attention_mask"]
    with pytest.raises(mmaptool.MmaptoolError, match="already has a field named 'attention_mask'"):
        loader(dataset.select("a", "attention_mask"), pad=0, attention_mask=True)
    with pytest.raises(mmaptool.MmaptoolError, match="no field is padded"):
        loader(dataset, attention_mask=True)


def test_a_mono_clip_sounds_on_both_channels_of_a_stereo_batch(tmp_path):
    clips = [np.ones(shape, "f4") for shape in [(2, 1), (3, 2), (3, 6)]]
    mmaptool.write(tmp_path / "out", [{"wav": clip, "sample_rate": 8000} for clip in clips])
    field = mmaptool.open(tmp_path / "out")["wav"]
    (batch,) = loader(field.subset([0, 1]), 2, pad=0)
    assert batch.tolist() == [[[1, 1], [1, 1], [0, 0]], [[1, 1]] * 3]
    with pytest.raises(mmaptool.MmaptoolError, match="of 2 and of 6 channels"):
        list(loader(field, 3, pad=0))


def test_a_torch_that_cannot_use_this_numpy_is_named(chats, monkeypatch):
    monkeypatch.setattr(torch, "from_numpy", mock.Mock(side_effect=RuntimeError("Numpy is not available")))
    with pytest.raises(mmaptool.MmaptoolError, match=r"(?s)does not work with numpy.*numpy<2"):
        loader(chats)


@pytest.mark.parametrize("cap", [1, 16])
def test_max_tokens_fills_its_budget_with_little_padding(chats, cap):
    made = loader(chats, cap, True, max_tokens=2000, pad=0)
    epochs = [list(made), list(made)]
    for batches in epochs:
        assert len(batches) == len(made) and sorted(torch.cat([each["id"] for each in batches])) == list(range(3000))
        padded = [each["tokens"].numel() for each in batches]
        assert max(padded) <= 2000 and sum(int(each["loss_mask"].sum()) for each in batches) > 0.93 * sum(padded)
        assert max(len(each["id"]) for each in batches) == 16 if cap > 1 else np.mean(padded) > 1750
        widths = [each["tokens"].shape[1] for each in batches]
        assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.3
    first, second = ({frozenset(each["id"].tolist()) for each in batches} for batches in epochs)
    assert len(first & second) < len(first) / 4


def test_max_tokens_says_where_it_does_not_apply(chats):
    for cause, options in {
        "a row has 1,000 tokens": {"dataset": chats, "max_tokens": 999},
        "vary in length": {"dataset": chats.packed(64), "max_tokens": 999},
        "blocks": {"dataset": chats, "max_tokens": 1000, "shuffle": "blocks"},
        "sampler": {"dataset": chats, "max_tokens": 1000, "sampler": [0]},
    }.items():
        with pytest.raises(mmaptool.MmaptoolError, match=cause):
            loader(**options)


def test_mixed_windows_are_ready_for_an_embedding(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40, dtype="i2"))
    windows = mmaptool.open(tmp_path / "a.npy")["data"].windows(4)
    assert next(iter(loader(mmaptool.mix([windows, windows.subset([0])]), 2))).dtype == torch.int64


def test_a_device_other_than_cuda_needs_nothing_of_cuda(chats, monkeypatch):
    """On a Mac, even `torch.cuda.stream(None)` raises."""
    monkeypatch.delattr(torch.cuda, "stream")
    assert next(iter(loader(chats, 2, pad=0, device="meta")))["tokens"].is_meta


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_padded_batches_are_those_of_pad_sequence(tmp_path, batch_size):
    random = np.random.default_rng(0)
    rows = [random.integers(1, 60000, length, np.uint16) for length in random.integers(0, 300, 200) // 20 * 20]
    mmaptool.write(tmp_path / "out", ({"tokens": row, "id": at} for at, row in enumerate(rows)), shard_rows=90)
    for batch in loader(mmaptool.open(tmp_path / "out"), batch_size, True, pad=-100):
        own = [torch.from_numpy(rows[at].astype(np.int64)) for at in batch["id"]]
        assert torch.equal(batch["tokens"], torch.nn.utils.rnn.pad_sequence(own, True, -100))


def test_masks_and_labels_are_known_by_the_names_that_transformers_gives_them(tmp_path):
    names = ("chosen_input_ids", "chosen_attention_mask", "chosen_labels")
    mmaptool.write(tmp_path / "out", [dict.fromkeys(names, [1] * length) for length in (1, 2)])
    [batch] = loader(mmaptool.open(tmp_path / "out"), 2, pad=7)
    assert [batch[name][0].tolist() for name in names] == [[1, 7], [1, 0], [1, -100]]
