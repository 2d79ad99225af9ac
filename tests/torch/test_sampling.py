"""`weights`, `rank` and `world_size`."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest
from scipy import stats

import mmaptool
from tests import internals
from tests.reading.support import START_METHODS

torch = pytest.importorskip("torch")
loader = pytest.importorskip("mmaptool.torch").loader

WEIGHTS = np.random.default_rng(0).integers(0, 4, 1000).astype(np.float32) ** 2


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling") / "out"
    mmaptool.write(folder, ({"id": row, "w": weight} for row, weight in enumerate(WEIGHTS)), shard_rows=300)
    return mmaptool.open(folder)


@pytest.fixture(params=["each row", "blocks of rows"])
def totals(request, monkeypatch):
    if request.param == "blocks of rows":
        internals.override({"reading._MOST_BLOCKS": 150, "reading._VALUES_AT_ONCE": 700}, monkeypatch.setattr)


def ids(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


def test_rows_are_drawn_in_proportion_to_their_weights(weighted, totals):
    made = loader(weighted, 1000, weights="w")
    counts = np.bincount([row for _ in range(40) for row in ids(made)], minlength=1000)
    drawn = WEIGHTS > 0
    assert counts.sum() == 40_000 and not counts[~drawn].any()
    assert 0.001 < stats.chisquare(counts[drawn], 40_000.0 * WEIGHTS[drawn] / WEIGHTS.sum(dtype=float)).pvalue < 0.999
    assert set(ids(loader(weighted, 500, weights=np.arange(1000) == 999))) == {999}


def test_every_form_of_the_same_weights_gives_the_same_draws(weighted, totals):
    forms = ["w", weighted["w"], WEIGHTS, WEIGHTS.astype(int).tolist(), torch.tensor(WEIGHTS, requires_grad=True)]
    first, *others = (ids(loader(weighted, 300, weights=each)) for each in forms)
    assert all(each == first for each in others) and first != ids(loader(weighted, 300, weights="w", seed=1))


def test_ranks_draw_independently(weighted):
    one, other = (ids(loader(weighted, 50, weights="w", rank=rank, world_size=2)) for rank in (0, 1))
    assert len(one) == len(other) == 500 and abs(stats.pearsonr(one, other).statistic) < 0.15


def test_bad_weights_are_refused(weighted, totals):
    def with_one(value):
        return np.where(np.arange(1000) == 803, value, 1.0)

    for cause, options in {
        "row 803 is -1.0": {"weights": with_one(-1)},
        "row 803 is nan": {"weights": with_one(np.nan)},
        "row 803 is inf": {"weights": with_one(np.inf)},
        "every weight is 0": {"weights": np.zeros(1000)},
        "more than a float": {"weights": np.full(1000, 1e308)},
        r"1,000 numbers.*\(999,\)": {"weights": WEIGHTS[1:]},
        "but they are <U1": {"weights": ["a"] * 1000},
        "no field 'weight'": {"weights": "weight"},
        "blocks": {"weights": "w", "shuffle": "blocks"},
        "max_tokens": {"weights": "w", "max_tokens": 9},
        "sampler": {"weights": "w", "sampler": [0]},
    }.items():
        with pytest.raises(mmaptool.MmaptoolError, match=cause):
            loader(weighted, **options)


@pytest.mark.parametrize("workers", [0, 2] if "fork" in START_METHODS else [0])
def test_weighted_draws_resume_exactly(weighted, workers):
    unbroken, broken = (loader(weighted, 200, weights="w", seed=3) for _ in range(2))
    seen = ids(itertools.islice(broken, 2))
    context = "fork" if workers else None
    resumed = loader(weighted, 300, weights=WEIGHTS, num_workers=workers, multiprocessing_context=context)
    resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
    assert [seen + ids(resumed), ids(resumed)] == [ids(unbroken), ids(unbroken)]


def test_a_state_from_other_weights_is_refused(weighted):
    for saved, loading in itertools.permutations([None, WEIGHTS, np.append(WEIGHTS[:-1], 0.5)], 2):
        state = loader(weighted, 4, True, weights=saved).state_dict()
        with pytest.raises(mmaptool.MmaptoolError, match=r"saved with.* weights"):
            loader(weighted, 4, True, weights=loading).load_state_dict(state)


def test_a_given_rank_takes_the_place_of_the_process_group_and_resumes(weighted):
    group = {"is_initialized": lambda: True, "get_rank": lambda: 5, "get_world_size": lambda: 8}
    with mock.patch.multiple(torch.distributed, **group):
        ranks = [loader(weighted, 30, True, rank=rank, world_size=4) for rank in range(4)]
        seen = [ids(itertools.islice(each, 3)) for each in ranks]
        for rank, rows in enumerate(seen):
            resumed = loader(weighted, 30, True, rank=rank, world_size=4)
            resumed.load_state_dict(ranks[0].state_dict())
            rows.extend(ids(resumed))
            assert rows == ids(weighted.batches(30, rank=rank, world_size=4))
    assert sorted(itertools.chain(*seen)) == list(range(1000))


def test_a_bad_group_is_refused(weighted):
    for cause, options in {
        "only one of": {"rank": 0},
        "less than world_size": {"rank": 2, "world_size": 2},
        "at least 0": {"rank": -1, "world_size": 2},
        "sampler": {"rank": 0, "world_size": 2, "sampler": [0]},
    }.items():
        with pytest.raises(mmaptool.MmaptoolError, match=cause):
            loader(weighted, **options)
