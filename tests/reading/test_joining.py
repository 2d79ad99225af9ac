import pickle

import numpy as np
import pytest

import mmaptool
from tests.reading.support import assert_same


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """The second dataset's shards end at other rows than the first's."""
    path = tmp_path_factory.mktemp("joining") / "scores"
    mmaptool.write(path, ({"score": 10 * row, "note": str(row)} for row in range(100)), shard_rows=30)
    return mmaptool.open(path)


def test_a_join_has_the_fields_of_all_its_sources(folder, scores):
    dataset = mmaptool.open(folder)
    joined = mmaptool.join(dataset, scores["score"], scores.select("note"))
    for view in (joined, pickle.loads(pickle.dumps(joined)), joined.share()):
        for rows in (0, 29, 30, -1, slice(10, 40), [99, 0, 31]):
            assert_same(view[rows], dataset[rows] | scores[rows])
    assert len(pickle.dumps(joined)) < 4096
    dataset.close()
    with pytest.raises(mmaptool.MmaptoolError, match="closed"):
        joined[0]


@pytest.mark.parametrize("both_are_subsets", [False, True])
def test_rows_stay_together_in_views_of_a_join_of_views(folder, scores, both_are_subsets):
    dataset, backwards = mmaptool.open(folder).select("id", "tokens"), slice(None, None, -1)
    joined = mmaptool.join(dataset.subset(backwards), scores.subset(np.arange(100)) if both_are_subsets else scores)
    views = [joined, joined.subset([5, 70]), mmaptool.mix([joined, joined.subset(slice(20))], length=300)]
    for view in [*views, mmaptool.mix([views[-1], joined.select("score", "note", "id", "tokens")])]:
        for batch in view.batches(64):
            assert np.array_equal(batch["score"], 10 * (99 - batch["id"]))
    assert_same(joined.packed(8)[:], dataset.subset(backwards).packed(8)[:])


def test_a_join_reads_through_a_cache(folder, scores, tmp_path):
    joined = mmaptool.join(scores, mmaptool.open(folder, cache=tmp_path / "cache").select("id", "text"))
    assert_same(joined[40], scores[40] | mmaptool.open(folder).select("id", "text")[40])
    for batch in pickle.loads(pickle.dumps(joined)).batches(32, shuffle="blocks"):
        assert np.array_equal(batch["score"], 10 * batch["id"])


def test_what_cannot_be_joined_is_refused(folder, scores):
    dataset = mmaptool.open(folder)
    for cause, sources in {
        "has 99 rows, but source 0 has 100": (dataset, scores.subset(slice(99))),
        "source 2 of the join has a field 'id'": (dataset, scores, dataset["id"]),
        "given list": ([dataset, scores],),
        "given nothing": (),
    }.items():
        with pytest.raises(mmaptool.MmaptoolError, match=cause):
            mmaptool.join(*sources)
