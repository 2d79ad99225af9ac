import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmaptool
from tests.reading.support import assert_same

SPAN = 10_000  # source n holds numbers from n × SPAN


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    for source in range(6):
        np.save(folder / f"{source}.npy", np.arange(SPAN) + source * SPAN)
    return [mmaptool.open(folder / f"{source}.npy")["data"] for source in range(6)]


sources = st.lists(st.tuples(st.integers(1, 300), st.floats(0.01, 100)), min_size=1, max_size=6)


@given(sources, st.integers(0, 2**40))
def test_weights_hold_over_any_stretch(numbers, described, start):
    sizes, weights = zip(*described, strict=True)
    mixed = mmaptool.mix(
        [each.subset(slice(n)) for each, n in zip(numbers, sizes, strict=False)], weights, length=2**41
    )
    drawn = mixed[start : start + 2000] // SPAN
    for source, weight in enumerate(weights):
        ahead = np.cumsum(drawn == source) - np.arange(1, 2001) * weight / sum(weights)
        assert np.ptp(ahead) <= math.ceil(math.log2(len(weights))) + 0.01


@given(sources, st.integers(0, 9))
def test_a_source_is_used_whole_before_it_repeats(numbers, described, seed):
    sizes, weights = zip(*described, strict=True)
    parts = [each.subset(slice(n)) for each, n in zip(numbers, sizes, strict=False)]
    drawn = mmaptool.mix(parts, weights, seed=seed, length=3000)[:]
    for source, size in enumerate(sizes):
        own = drawn[drawn // SPAN == source] % SPAN
        assert own.max(initial=0) < size
        assert all(len(set(each)) == len(each) for each in np.split(own, range(size, len(own), size)))
    assert sorted(mmaptool.mix(parts, seed=seed)[:]) == [row for part in parts for row in part]


def test_by_default_it_ends_when_every_source_has_been_used(numbers):
    parts = [numbers[0].subset(slice(70)), numbers[1].subset(slice(90)), numbers[2].subset([])]
    drawn = mmaptool.mix(parts, [7, 3, 0])[:]
    assert len(set(drawn)) == 160 > len(set(drawn[:-1]))
    assert np.bincount(mmaptool.mix(numbers[:2], [0.7, 0.3], length=1000)[:] // SPAN).tolist() == [700, 300]


def test_each_seed_and_each_repeat_has_an_unrelated_order(numbers):
    """Chi-squared over 20 × 20 cells has the mean 361 and the deviation 27."""
    first, second = mmaptool.mix(numbers[:1], length=2 * SPAN)[:].reshape(2, -1)
    for other in (
        np.arange(SPAN),
        second,
        mmaptool.mix(numbers[:1], seed=1)[:],
        np.roll(first, 1),
        np.roll(first, 101),
    ):
        for cell in (lambda row: row * 20 // SPAN, lambda row: row % 20):
            counts = np.bincount(cell(first) * 20 + cell(other), minlength=400)
            assert 240 < ((counts - 25) ** 2 / 25).sum() < 490


def test_the_order_is_the_same_in_every_release(numbers):
    assert mmaptool.mix(numbers[:3], [5, 3, 2], seed=1, length=10**12)[-4:].tolist() == [5162, 22473, 15323, 5388]


def test_every_way_of_reading_gives_the_same_rows(folder, samples):
    dataset = mmaptool.open(folder)
    mixed = mmaptool.mix([dataset, dataset.subset(slice(10)).select(*reversed(dataset.fields))], [1, 2], length=9000)
    ids = pickle.loads(pickle.dumps(mixed))["id"][:]
    assert_same(np.concatenate([batch["id"] for batch in mixed.batches(1500, shuffle=False)]), ids)
    for rows in np.random.default_rng(0).integers(0, 9000, (8, 5)):
        assert_same(mixed.__getitems__(rows), [samples[row] for row in ids[rows]])
    assert_same(mixed[77], samples[ids[77]])


def test_sources_that_differ_are_refused(folder, tmp_path):
    dataset = mmaptool.open(folder)
    pets = []
    for name in ("cat", "dog"):
        (tmp_path / f"{name}.csv").write_text(f"pet,age\n{name},1\n")
        mmaptool.convert(tmp_path / f"{name}.csv", tmp_path / name, field=["pet:category"])
        pets.append(mmaptool.open(tmp_path / name))
    for cause, arguments in {
        "has x, but source 0 has x, id": [[dataset.select("x", "id"), dataset.select("x")]],
        r"is uint16 \[5\] in source 1": [[dataset["tokens"].windows(4), dataset["tokens"].windows(5)]],
        "other categories": [pets],
        "list of datasets": [[dataset, dataset["x"]]],
        "expected 1 weights": [[dataset], [1, 2]],
        "at least 0": [[dataset, dataset], [1, float("nan")]],
        "has no rows": [[dataset, dataset.subset([])], [1, 1]],
    }.items():
        with pytest.raises(mmaptool.MmaptoolError, match=cause):
            mmaptool.mix(*arguments)


def test_tokenizers_must_agree(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    (tmp_path / "a.txt").write_text("a b a")
    made = []
    for name, vocabulary in {"one": {"a": 0, "b": 1}, "two": {"b": 0, "a": 1}}.items():
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
        tokenizer.save(str(tmp_path / f"{name}.json"))
        mmaptool.convert(tmp_path / "a.txt", tmp_path / name, tokenizer=str(tmp_path / f"{name}.json"), no_eos=True)
        made.append(mmaptool.open(tmp_path / name))
    for view in (lambda each: each, lambda each: each.packed(4), lambda each: each["tokens"].windows(1)):
        with pytest.raises(mmaptool.MmaptoolError, match=r"two tokenizers .* one\.json and two\.json"):
            mmaptool.mix(map(view, made))
    mmaptool.write(tmp_path / "bare", [np.arange(n, dtype=made[0]["tokens"].dtype) for n in (1, 2)])
    with pytest.warns(UserWarning, match="which tokenizer"):
        mmaptool.mix([made[0]["tokens"], mmaptool.open(tmp_path / "bare")["data"]])


@pytest.mark.parametrize("coded_by", ["vocabulary", "hash"])
@pytest.mark.parametrize("field", ["item", "item=user,item"])
def test_ids_that_were_coded_differently_are_not_read_as_one(tmp_path, coded_by, field):
    (tmp_path / "log.csv").write_text("item,user,n\na,x,1\nb,y,2\n")
    for name, lines, buckets in [("one", "a\nb\n", 50), ("same", "a\nb\n", 50), ("other", "b\na\n", 60)]:
        (tmp_path / f"{name}.txt").write_text(lines)
        coding = {coded_by: {"item": tmp_path / f"{name}.txt" if coded_by == "vocabulary" else buckets}}
        if "user" in field:
            coding["hash"] = {"user": 9, **coding.get("hash", {})}
        mmaptool.convert(tmp_path / "log.csv", tmp_path / name, field=[field, "count=n"], header=True, **coding)
    one, same, other = (mmaptool.open(tmp_path / name) for name in ("one", "same", "other"))
    both = mmaptool.open([tmp_path / "one", tmp_path / "same"])
    with pytest.raises(mmaptool.MmaptoolError, match="ids of 'item' were coded by another vocabulary or hash"):
        mmaptool.open([tmp_path / "one", tmp_path / "other"])
    for view in (one, both, one.subset([1]), one.share(), mmaptool.mix([one, same])):
        assert len(mmaptool.mix([view, same])) == len(view) + 2
        for sources in ([view, other], [view["item"], other["item"]]):
            with pytest.raises(mmaptool.MmaptoolError, match="another vocabulary or hash in source 1 of the mix"):
                mmaptool.mix(sources)
    assert len(mmaptool.mix([one.select("count"), other.select("count")])) == 4
    assert len(mmaptool.mix([mmaptool.join(one["item"], other["count"]), same])) == 4
