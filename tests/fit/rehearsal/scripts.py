"""Training scripts as users write them. The first argument names one, and they write in the current folder."""

import argparse
import atexit
import itertools
import os
import sys
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

MiB = 2**20


class Images(Dataset):
    def __init__(self, count=256, size=MiB // 4):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.ones(self.size // 4)


class Leaky(Images):
    def __init__(self):
        super().__init__(4096, 16)
        self.log = []

    def __getitem__(self, index):
        self.log.append(b"x" * (2048 + index % 2))
        return super().__getitem__(index)


class Cached(Images):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def __getitem__(self, index):
        return self.cache.setdefault(index, super().__getitem__(index))[:4].clone()


class Stream(IterableDataset):
    def __iter__(self):
        """The last worker's part has the large samples."""
        worker = get_worker_info()
        return (torch.ones(2**16 if worker.id else 16) for _ in range(40))


def fit(loader, weights=16, epochs=1):
    weight = torch.ones(weights, requires_grad=True)
    for _epoch in range(epochs):
        for batch in loader:
            (weight[0] * batch.mean()).backward()


def two_loaders():
    """With everything that must run, and that must not be left."""
    atexit.register(Path("atexit").touch)
    SharedMemory(create=True, size=4096)
    print(f"pid {os.getpid()}")
    train, val = DataLoader(Images(), 16, shuffle=True, num_workers=4), DataLoader(Stream(), 8, num_workers=2)
    weight, model = torch.ones(16 * MiB, requires_grad=True), torch.nn.Identity()
    print("training\n", end="", flush=True)  # in one write, so that no line of progress lands inside it
    try:
        for batch in train:
            (weight.sum() * batch.mean()).backward()
            Path("log.txt").write_text("new")
        with torch.no_grad():
            for batch in val:
                model(batch)
        torch.save(weight[:1].clone(), "model.pt")
        os.remove("stale.txt")
    finally:
        Path("finally").touch()


def leaks_and_caches():
    fit(DataLoader(Leaky(), 64), epochs=int(sys.argv[2]))
    fit(DataLoader(Cached(), 16, shuffle=True, num_workers=4, persistent_workers=True), epochs=50)


def long_epoch():
    fit(DataLoader(Images(1600, MiB // 2), 8, shuffle=True, num_workers=2))


def samplers():
    varied = [torch.ones(2**10 * (1 + index % 7) ** 3) for index in range(200)]
    fit(DataLoader(varied, sampler=torch.utils.data.SubsetRandomSampler(range(50)), num_workers=1))
    fit(DataLoader(varied, sampler=torch.utils.data.WeightedRandomSampler([1] * 200, 200), num_workers=2))


def looks_first():
    """A pass for statistics comes before the model, which is left after three steps."""
    loader = DataLoader(list(torch.arange(100.0)), 5)
    print("sum", int(sum(batch.sum() for batch in loader)), flush=True)
    batches, weight = iter(loader), torch.ones(32 * MiB, requires_grad=True)
    for _step in range(3):
        (weight.sum() * next(batches).mean()).backward()
    Path("done").touch()


def keeps_batches():
    kept, weight = [], torch.ones(1, requires_grad=True)
    for batch in DataLoader(Images(2000, 16), num_workers=1):
        (weight * batch.mean()).backward()
        kept.append(batch)


def keeps_other_batches():
    """Of a pass before training, and of the longer of two loaders that are read in step."""
    weight, pool = torch.ones(1, requires_grad=True), []
    short, long, val = (DataLoader(Images(count), 4, num_workers=1) for count in (16, 400, 120))
    _seen = list(val)
    for first, second in zip(itertools.cycle(short), long):
        (weight * first.mean()).backward()
        pool.append(second)


def accumulates_and_leaks():
    """It counts steps, and not epochs."""
    weight, outputs = torch.ones(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight])
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(Images(), 4)))
    for step in range(1, 4001):
        outputs.append(next(batches) + 1)
        (weight * outputs[-1].mean()).backward()
        if step % 4 == 0:
            optimizer.step()


def accumulates_for_long():
    weight, outputs = torch.ones(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight])
    for step, batch in enumerate(DataLoader(Images(8000), 4), 1):
        outputs.append(batch + 1)
        (weight * batch.mean()).backward()
        if step % 64 == 0:
            optimizer.step()


def draws_each_batch_afresh():
    weight, loader = torch.ones(1, requires_grad=True), DataLoader(Images(size=16), 4, shuffle=True)
    for _step in range(100):
        (weight * next(iter(loader)).mean()).backward()
    Path("done").touch()


def trains_unfed():
    """On batches that it has read beforehand."""
    fit(list(DataLoader(Images(size=16))))
    Path("done").touch()


def validation_keeps_labels():
    model, labels = torch.nn.Linear(4, 1), []
    fit(DataLoader(Images(8, 16)))
    with torch.no_grad():
        for batch in DataLoader(Images(2000, 16), num_workers=1):
            time.sleep(0.01)
            model(batch)
            labels.append(batch)


class Boxes(torch.Tensor):
    """As torchvision's and MONAI's tensors are."""


class Detections(Images):
    def __getitem__(self, index):
        boxes = torch.ones(3, 4).as_subclass(Boxes)
        boxes.canvas = (480, 640)
        return boxes


def subclass_with_attributes():
    weight = torch.ones(1, requires_grad=True)
    for batch in DataLoader(Detections(16), 2, num_workers=1, collate_fn=list):
        assert batch[0].canvas == (480, 640)
        (weight * batch[0].mean()).backward()


class Shuffled(IterableDataset):
    def __iter__(self):
        buffer = []
        for index in range(4000):
            buffer.append(torch.ones(2**14))
            if len(buffer) == 1000:
                yield buffer.pop(index % 1000)


def shuffle_buffer():
    fit(DataLoader(Shuffled(), 8, num_workers=1))


def many_tensors():
    weight = torch.ones(1, requires_grad=True)
    for batch in DataLoader(Images(4000, 16), 500, num_workers=2, collate_fn=list):
        (weight * batch[0].mean()).backward()


def shares_a_tensor():
    fit(DataLoader(torch.ones(300, MiB // 4).share_memory_()[:, :4], 50, num_workers=1))


def _train_on(_rank, table):
    fit(DataLoader(table[:, :4], 50))


def shares_before_spawning():
    torch.multiprocessing.spawn(_train_on, args=(torch.ones(300, MiB // 4).share_memory_(),))


class Mapped(Dataset):
    def __init__(self):
        self.rows = np.memmap("rows.bin", "uint8", "r").reshape(-1, 4096)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.tensor(self.rows[index, :4], dtype=torch.float32)


def maps_a_huge_file():
    rows = Mapped()
    fit(DataLoader(rows, 64, sampler=torch.utils.data.RandomSampler(rows, replacement=True), num_workers=4))


def preloads_torch():
    """As the fork server of Python 3.14 does, by importing the main script."""
    torch.multiprocessing.set_start_method("forkserver")
    torch.multiprocessing.set_forkserver_preload(["torch"])
    fit(DataLoader(Images(64, 16), 4, num_workers=4))


def has_options():
    parser = argparse.ArgumentParser()
    parser.add_argument("-j", "--workers", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--eval-batch-size", type=int, default=16)
    options, model = parser.parse_args([]), torch.nn.Identity()
    parts = torch.utils.data.random_split(Images(320), [256, 64])
    train, val = (DataLoader(part, options.batch_size, num_workers=options.workers) for part in parts)
    fit(train)
    with torch.no_grad():
        for batch in val:
            model(batch)
    subclass_with_attributes()


class InShm(Images):
    def __getitem__(self, index):
        Path("/dev/shm/staged/labels").read_bytes()
        Path(f"/dev/shm/cached-{index}").write_bytes(bytes(MiB // 4))
        return torch.ones(1)


def fills_shm():
    fit(DataLoader(InShm(), 4, num_workers=1))


def crashes():
    try:
        for step, _batch in enumerate(DataLoader(Images(size=16))):
            assert step < 2, "in the third step"
    finally:
        Path("finally").touch()


def hangs():
    weight = torch.ones(1, requires_grad=True)
    for batch in DataLoader(Images(4, 16)):
        (weight * batch.mean()).backward()
        print(f"pid {os.getpid()}", flush=True)
        Path("junk").touch()
        time.sleep(600)


def distributed():
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    sampler = torch.utils.data.DistributedSampler(Images())
    for batch in DataLoader(sampler.dataset, 4, sampler=sampler, num_workers=2):
        model(batch[:, :4]).sum().backward()
    Path("done").touch()


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(), torch.nn.Linear(4, 1)
    loaders = DataLoader(Images(), 4, shuffle=True, num_workers=2), DataLoader(Images(64), 8, num_workers=1)
    model, optimizer, train, val = accelerator.prepare(model, torch.optim.SGD(model.parameters()), *loaders)
    for batch in train:
        accelerator.backward(model(batch[:, :4]).sum())
        optimizer.step()
    list(val)
    Path("done").touch()


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch[:, :4]).sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def on_train_epoch_end(self):
            Path("done").touch()

    trainer = lightning.Trainer(max_epochs=1, limit_train_batches=6, accelerator="cpu", devices=int(sys.argv[2]))
    trainer.fit(Model(), DataLoader(Images(), 4, shuffle=True, num_workers=2), DataLoader(Images(64), 8, num_workers=1))


def transformers():
    from transformers import Trainer, TrainingArguments

    class Rows(Images):
        def __getitem__(self, index):
            return {"x": super().__getitem__(index)}

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x[:, :4]).sum()}

    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 8, "dataloader_num_workers": 2}
    schedule = {"eval_strategy": "epoch"}
    if sys.argv[2:]:
        schedule = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    arguments = TrainingArguments("out", max_steps=6, use_cpu=True, **sizes, **schedule)
    Trainer(Model(4, 1), arguments, train_dataset=Rows(), eval_dataset=Rows(64)).train()
    Path("done").touch()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
