"""States that earlier releases saved after one batch, with the batches that those releases then gave."""

import json
from pathlib import Path

import pytest

import mmaptool
from tests.support import ROOT

loader = pytest.importorskip("mmaptool.torch").loader

RECORDED = [json.loads(line) for line in Path(__file__).with_name("released_states.jsonl").read_text().splitlines()]
VIEWS = {
    "dataset": lambda ds: ds.select("id", "tokens"),
    "subset": lambda ds: ds.subset([4, 0, 3, 1, 1])["id"],
    "windows": lambda ds: ds["tokens"].windows(2, stride=1),
    "packed": lambda ds: ds.packed(3),
    "mix": lambda ds: mmaptool.mix([ds["id"], ds["id"].subset(slice(2))], [2, 1], length=12),
    "join": lambda ds: mmaptool.join(ds["id"], ds["tokens"]),
    "series": lambda ds: ds["tokens"].windows(2, stride=1, within_rows=True),
}


def listed(batches):
    return [
        {name: rows.tolist() for name, rows in batch.items()} if isinstance(batch, dict) else batch.tolist()
        for batch in batches
    ]


@pytest.mark.parametrize("record", RECORDED, ids=lambda record: f"{record['release']}-{record['view']}")
def test_a_state_from_a_release_gives_the_same_batches(record):
    view = VIEWS[record["view"]](mmaptool.open(ROOT / "tests/datasets/version-1-npy"))
    resumed = loader(view, **record["options"])
    resumed.load_state_dict(record["state"])
    assert [listed(resumed), listed(resumed)] == record["passes"]
