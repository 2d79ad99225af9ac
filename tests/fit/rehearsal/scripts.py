"""Training scripts as users write them. The first argument names one, and they write in the current folder."""

import atexit
import itertools
import os
import shutil
import signal
import sys
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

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
    """With everything that must not run, and everything that must not be left."""
    atexit.register(Path("atexit").touch)
    signal.signal(signal.SIGTERM, lambda *_: Path("sigterm").touch())
    segment = SharedMemory(create=True, size=4096)
    Path("left").write_text(f"{os.getpid()} {segment.name}")
    train, val = DataLoader(Images(), 16, shuffle=True, num_workers=4), DataLoader(Stream(), 8, num_workers=2)
    weight = torch.ones(16 * MiB, requires_grad=True)
    print("training", flush=True)
    try:
        for batch in train:
            (weight.sum() * batch.mean()).backward()
            torch.save(weight[:1].clone(), "model.pt")
            Path("log.txt").write_text("new")
        Path("epoch").touch()
        list(val)
    finally:
        Path("finally").touch()


def leaks_and_caches():
    leaky = DataLoader(Leaky(), 64)
    _cached = DataLoader(Cached(), 16, shuffle=True, num_workers=4, persistent_workers=True)
    fit(leaky, epochs=int(sys.argv[2]))


def long_epoch():
    fit(DataLoader(Images(1600, MiB // 2), 8, shuffle=True, num_workers=2))


def samplers():
    varied = [torch.ones(2**10 * (1 + index % 7) ** 3) for index in range(200)]
    _split = DataLoader(varied, sampler=torch.utils.data.SubsetRandomSampler(range(50)), num_workers=1)
    fit(DataLoader(varied, sampler=torch.utils.data.WeightedRandomSampler([1] * 200, 200), num_workers=2))


def looks_first():
    """A pass for statistics comes before the model, which is left after three steps."""
    loader = DataLoader(list(torch.arange(100.0)), 5)
    print("sum", int(sum(batch.sum() for batch in loader)), flush=True)
    batches, weight = iter(loader), torch.ones(32 * MiB, requires_grad=True)
    for _step in range(3):
        (weight.sum() * next(batches).mean()).backward()
    Path("done").touch()


def validate():
    list(DataLoader(Images(), 64, num_workers=8))


def keeps_batches():
    kept, weight = [], torch.ones(1, requires_grad=True)
    for batch in DataLoader(Images(2000, 16), num_workers=1):
        (weight * batch.mean()).backward()
        kept.append(batch)
    validate()


def keeps_other_batches():
    """Of a pass before training, and of the longer of two loaders that are read in step."""
    weight, pool = torch.ones(1, requires_grad=True), []
    short, long, val = (DataLoader(Images(count), 4, num_workers=1) for count in (16, 400, 120))
    _seen = list(val)
    for first, second in zip(itertools.cycle(short), long):
        (weight * first.mean()).backward()
        pool.append(second)


def accumulates_and_leaks():
    """For as many steps as it likes, which is not a number of epochs."""
    weight, outputs = torch.ones(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight])
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(Images(), 4)))
    for step in range(1, 10_000):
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


def saves_from_compiled_code():
    import h5py

    weight = torch.ones(1, requires_grad=True)
    for batch in DataLoader(Images(size=16)):
        (weight * batch.mean()).backward()
        from safetensors.torch import save_file

        save_file({"weight": weight}, "model.safetensors")
        with h5py.File("model.h5", "w") as file:
            file["weight"] = weight.detach()


def saves_at_once():
    weight = torch.ones(1, requires_grad=True)
    for step, batch in enumerate(DataLoader(Images(size=16))):
        (weight * batch.mean()).backward()
        if step % 1000 == 0:
            torch.save(weight, "model.tmp")
            getattr(shutil, sys.argv[2])("model.tmp", "best.pt")
            os.replace("model.tmp", "model.pt")
            assert torch.load("model.pt") == weight


def trains_unfed():
    """On batches that it has read beforehand, or with no DataLoader at all."""
    fit(list(DataLoader(Images(size=16))) if sys.argv[2] == "list" else [torch.ones(1)] * 256)
    Path("done").touch()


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
    for _batch in DataLoader(Images(4, 16)):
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
