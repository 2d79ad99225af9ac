"""A small dataset of each kind, with text that would be markup if it were not escaped."""

import json

import numpy as np
import pytest

import mmaptool
from tests.display.pages import HOSTILE, HOSTILE_NAME
from tests.inputs.text.tiny_tokenizers import families


@pytest.fixture(scope="session")
def kinds(tmp_path_factory):
    """The folder that holds the datasets `images`, `speech`, `tokens` and `table`."""
    folder, chance = tmp_path_factory.mktemp("kinds"), np.random.default_rng(0)
    mask = np.zeros((40, 30), "uint8")
    mask[20:] = 5
    images = ({"image": np.full((40, 30, 3), 20 * n, "uint8"), "mask": mask, HOSTILE_NAME: HOSTILE} for n in range(5))
    mmaptool.write(folder / "images", images)
    clips = (np.sin(np.arange(4000 * (n + 1)) / 9, dtype="float32")[:, None] / 2 for n in range(3))
    mmaptool.write(folder / "speech", ({"audio": clip, "sample_rate": 8000, "said": HOSTILE} for clip in clips))

    (folder / "tokenizer.json").write_text(json.dumps(families()["gpt2"]))
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": f"the cat {n} {HOSTILE}"}) + "\n" for n in range(4)))
    mmaptool.convert(folder / "a.jsonl", folder / "tokens", tokenizer=folder / "tokenizer.json")

    heights = [None if n % 10 == 0 else chance.normal() for n in range(100)]
    rows = [{"height": height, "pet": HOSTILE if n % 4 == 0 else "cat"} for n, height in enumerate(heights)]
    (folder / "b.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    mmaptool.convert(folder / "b.jsonl", folder / "table", field=["height", "pet:category"], split="train=0.8,val=0.2")
    return folder
