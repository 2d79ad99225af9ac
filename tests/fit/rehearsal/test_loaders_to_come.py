"""A DataLoader that the script makes after it is stopped must not pass unseen, nor one that is known raise a doubt."""

import re
import sys

import pytest

from tests.support import cli_json, linux_only

pytestmark = linux_only

START = """\
import json, torch
import torch.utils.data as data
from torch.utils.data import DataLoader as Batches

rows, model = torch.ones(64, 4), torch.nn.Linear(4, 1)

def make(size):
    return Batches(rows, size)  # helper

def learn(loader):
    for batch in loader:
        model(batch).sum().backward()
"""
TO_COME = {
    "train.py": START
    + """
import engine as evaluation
from mmaptool.torch import loader as ours

class Prefetcher(Batches):
    pass

class Tester:
    def __init__(self):
        self.loader = data.DataLoader(rows)  # constructor

class Runner:
    def validate(self):
        Prefetcher(rows)  # subclass

    def stage(self, width):
        learn(Batches(rows[:, :width]))  # stage
        self.validate()

class Finetuner:
    def stage(self):
        Batches(rows, 32)  # method of the same name

class Options:
    is_long = False

def finish_up():
    Options.is_long = True

for side in (2, 1):
    doubled = 2 * side
    Runner().stage(doubled)
evaluation.run(model)
Finetuner().stage(), finish_up()
if Options.is_long:
    Batches(rows, 64)  # option that is set later
make(8), Tester()
ours(rows, 8)  # ours
from report import summarise as finish
finish()
""",
    "engine.py": "import torch\n\ndef run(model):\n    torch.utils.data.DataLoader([])  # imported\n",
    "report.py": "import torch\n\ndef summarise():\n    torch.utils.data.DataLoader([])  # imported later\n",
}
ALL_KNOWN = {
    "train.py": START
    + """
def load(path):
    return make(1)

@torch.no_grad()
def evaluate(model):
    return len(list(make(32)))

class Meter(dict):
    def __init__(self):
        super().__init__()

class Trainer:
    def __init__(self):
        self.loaders = {size: make(size) for size in (2, 4)}

    def train(self, epoch):
        self.last = epoch
        learn(make(4))
        model.train(), Meter()

trainer = Trainer()
evaluate(model)
for epoch in range(3):
    trainer.train(epoch)
    evaluate(model)
json.load(open("options.json"))
"""
}


def check(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    return cli_json("check", "--memory", "8g", "--", sys.executable, "train.py", cwd=folder)


def test_each_way_of_making_one_later_is_named(tmp_path):
    answer = check(tmp_path, TO_COME)
    named = {}
    for found in answer["findings"]:
        file, line, reason = re.fullmatch(r"(\S+):(\d+) (.*)", found["message"]).groups()
        named[TO_COME[file].splitlines()[int(line) - 1].partition("# ")[2]] = reason
    assert answer["verdict"] == "unknown"
    assert named.pop("stage").startswith("makes another DataLoader for each side")
    assert set(named) == set(re.findall(r"# (.*)", "".join(TO_COME.values()))) - {"stage"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "doubt"),
    [
        ("size = 2\nlearn(make(size))\nsize = 4\nlearn(make(size))", "makes a DataLoader that the script had not"),
        ("size = 2\nwhile size < 9:\n    learn(make(size))\n    size *= 2", "makes another DataLoader for each size"),
        (
            "crops = data.Subset(rows, range(64))\nloader = Batches(crops)\n"
            "for side in (2, 4):\n    crops.side = side\n    learn(loader)",
            "changes crops.side",
        ),
    ],
)
def test_what_changes_after_the_first_round_is_named(tmp_path, script, doubt):
    answer = check(tmp_path, {"train.py": START + script})
    assert answer["verdict"] == "unknown"
    assert [doubt in found["message"] for found in answer["findings"]] == [True]


@pytest.mark.slow
def test_folds_seeds_and_options_that_are_off_raise_no_doubt(tmp_path):
    script = """
import argparse

def test(args):
    if args.is_distributed and len(rows) % 2:
        make(64)

args = argparse.Namespace(mode="train", weights=None)
args.is_distributed = False
for fold, chosen in enumerate([range(32), range(32, 64)]):
    part = data.Subset(rows, chosen)
    for epoch in range(2):
        part.epoch = epoch
        learn(Batches(part, shuffle=True, generator=torch.Generator().manual_seed(epoch)))
test(args)
if args.mode != "train":
    make(32)
elif args.weights is not None:
    make(16)
"""
    answer = check(tmp_path, {"train.py": START + script})
    assert (answer["verdict"], answer["findings"]) == ("fits", [])


@pytest.mark.slow
def test_those_that_are_only_made_again_raise_no_doubt(tmp_path):
    answer = check(tmp_path, ALL_KNOWN)
    assert (answer["verdict"], answer["findings"]) == ("fits", [])


@pytest.mark.trainers
def test_lightning_asks_for_its_own_later(tmp_path):
    script = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = model

    def training_step(self, batch):
        return self.layer(batch).sum()

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def train_dataloader(self):
        return make(2)

    def val_dataloader(self):
        return Batches(rows, 3)

    def setup(self, stage):
        self.held_out = torch.ones(64, 2**20) if stage == "test" else None

    def test_dataloader(self):
        return Batches(self.held_out, 5)

    def predict_dataloader(self):
        return Batches(open("missing").readlines())

trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, num_sanity_val_steps=0, check_val_every_n_epoch=2)
trainer.fit(Model())
trainer.test(trainer.lightning_module)
trainer.predict(trainer.lightning_module)
"""
    answer = check(tmp_path, {"train.py": START + script})
    assert [each["batch_size"] for each in answer["loaders"]] == [2, 3, 5]
    assert answer["peak"]["ram"] > (256 + 200) * 2**20  # what setup() loads, beside torch
    assert answer["verdict"] == "unknown"
    assert ["makes a DataLoader" in found["message"] for found in answer["findings"]] == [True]
