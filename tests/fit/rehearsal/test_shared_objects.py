"""Python objects that forked workers copy, and the one line that shares them."""

import json
import sys

import pytest

from mmaptool.units import parse_size
from tests.support import cli, cli_json, linux_only

SCRIPT = """
import sys, torch, mmaptool

class Boxes(torch.utils.data.Dataset):
    def __init__(self):
        self.records = [{"path": f"images/{n:012}.jpg", "box": [n / 2, n / 4, n + 3.0]} for n in range(200_000)]
        if "shared" in sys.argv:
            self.records = mmaptool.shared_list(self.records)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return sum(record["box"]), len(record["path"])

for batch in torch.utils.data.DataLoader(Boxes(), 2048, shuffle=True, num_workers=4, multiprocessing_context="fork"):
    pass
"""


@linux_only
@pytest.mark.slow
def test_shared_list_is_the_first_fix_and_takes_no_more_than_promised(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    cli("check", "--save", "saved.json", "--", sys.executable, "train.py", cwd=tmp_path)
    peak = cli_json("check", "--from", "saved.json", cwd=tmp_path)["peak"]["ram"]
    report = cli_json("check", "--from", "saved.json", "--memory", peak - 2**20, cwd=tmp_path, code=1)
    change, _, promised = report["findings"][0]["fixes"][0]["text"].partition("; the job then needs ")
    assert change.endswith("self.records = mmaptool.shared_list(self.records)")
    cli("watch", "--report", "cured.json", "--", sys.executable, "train.py", "shared", cwd=tmp_path)
    assert json.loads((tmp_path / "cured.json").read_text())["peak"]["ram"] <= parse_size(promised) < peak
