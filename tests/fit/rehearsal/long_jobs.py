"""Jobs that would take from minutes to weeks, each with something late in it. The first argument names one."""

import itertools
import random
import sys
import time
from collections import deque
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset

MiB = 2**20
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def step(batch=None):
    time.sleep(0.02)
    optimizer.zero_grad()
    model(torch.ones(4) if batch is None else batch).mean().backward()
    optimizer.step()


def floats(mebibytes):
    return torch.ones(int(mebibytes * MiB) // 4)


def rows(count):
    return torch.ones(1, 4).expand(count, -1)


@torch.no_grad()
def evaluate(mebibytes=300):
    model(floats(mebibytes).view(-1, 4)[:4])


def counts_in_a_while():
    """As nanoGPT does."""
    count, every, most = 0, 7000, 600_000
    while True:
        if count and count % every == 0:
            evaluate()
        step()
        count += 1
        if count > most:
            break
    Path(f"stopped-at-{count}").touch()


def counts_batches():
    for index, batch in enumerate(DataLoader(rows(200_000), 4)):
        step(batch)
        if index % 2500 == 2499:
            evaluate()
    Path(f"stopped-at-{index}").touch()


def counts_through_epochs():
    """The evaluation is in the fortieth epoch or so, of a thousand."""
    loader, steps = DataLoader(rows(1000), 4), 0
    for epoch in range(1000):  # noqa: B007
        for batch in loader:
            step(batch)
            steps += 1
            if steps % 10_000 == 0:
                evaluate()
    Path(f"stopped-at-{epoch}-{steps}").touch()


def accumulates_in_a_progress_bar():
    from tqdm import trange

    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(rows(1000), 4)))
    for update in trange(50_000, disable=None):
        for _ in range(4):
            time.sleep(0.005)
            model(next(batches)).mean().backward()
        optimizer.step()
        if update == 30_000:
            evaluate()
    Path(f"stopped-at-{update}").touch()


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.repeat(torch.ones(4))


def streams_for_so_many_steps():
    for steps, batch in enumerate(DataLoader(Endless(), 4), 1):
        step(batch)
        if steps >= 80_000:
            break
    evaluate()
    Path(f"stopped-at-{steps}").touch()


def joins_its_predictions():
    """1,000 batches of 0.5 MiB are kept, and then copied."""
    step()
    predictions = []
    with torch.no_grad():
        for batch in DataLoader(rows(1000)):
            time.sleep(0.03)
            predictions.append(model(batch).flatten() * floats(0.5))
    print(torch.cat(predictions).mean())


def keeps_through_the_epochs():
    """20 epochs of 200 steps keep 0.25 MiB each, for good or until the epoch ends."""
    outputs = []
    for _epoch in range(20):
        if sys.argv[2] == "clears":
            outputs.clear()
        for batch in DataLoader(rows(200)):
            step(batch)
            step(batch)
            outputs.append(floats(0.25))


def fills_a_replay_buffer():
    """It holds 4,000 frames of 128 KiB, of a million."""
    buffer = deque(maxlen=4000)
    for frame in range(1_000_000):
        buffer.append(floats(1 / 8))
        if frame >= 16:
            step(random.choice(buffer)[:4])


def needs_every_prediction():
    step()
    with torch.no_grad():
        predictions = [model(batch) for batch in DataLoader(rows(int(sys.argv[2]))) if not time.sleep(0.03)]
    assert len(predictions) == int(sys.argv[2]), "a prediction for each row"
    evaluate()


def evaluates_at_random():
    val = DataLoader(rows(8), 2)
    for batch in DataLoader(rows(100_000)):
        step(batch)
        if random.Random(0).random() < 1e-4:
            print(list(val))


def records_an_episode():
    """The longer it has trained, the longer the episode lasts: 300 frames of 1 MiB in the end."""
    learnt = []
    for _ in range(int(sys.argv[2])):
        step()
        learnt.append(None)
    frames = []
    with torch.no_grad():
        while len(frames) < min(len(learnt), 300):
            model(torch.ones(4))
            frames.append(floats(1))


class Config:
    every = 1537


def is_due(count, began):
    """No number that says when is in sight of the loop."""
    return {
        "class": lambda: count % Config.every == 0,
        "share": lambda: count == len(rows(50_000)) // 3,
        "list": lambda: count in [30_011, 40_009],
        "clock": lambda: time.time() > began + 600,
    }[sys.argv[2]]()


def evaluates_by_a_helper():
    began = time.time()
    for count in itertools.count(1):
        step()
        if is_due(count, began):
            evaluate()
        if count >= 50_000:
            break
    Path(f"stopped-at-{count}").touch()


def keeps_now_and_then():
    """100 snapshots of 8 MiB."""
    snapshots = []
    for count in range(1, 20_001):
        step()
        if count % 200 == 0:
            snapshots.append(floats(8))


def leaks_a_little_in_slow_steps():
    kept = []
    for _ in range(32_000):
        step()
        time.sleep(0.1)
        kept.append(floats(1 / 32))


def keeps_python_floats_in_slow_steps():
    kept = []
    for _ in range(32_000):
        step()
        time.sleep(0.1)
        kept.append(torch.rand(16, 50).tolist())  # 40 bytes for each number, and 64 for each list


def keeps_a_little_now_and_then():
    kept = []
    for count in range(200_000):
        step()
        if count % 100 == 0:
            kept.append(floats(0.5))


def keeps_a_little_of_each_evaluation():
    loader, kept = DataLoader(rows(200), 4), []
    for _ in range(32):
        for batch in loader:
            step(batch)
        for _ in range(500):
            evaluate(1 / 64)
            time.sleep(0.15)
            kept.append(floats(1 / 16))


def keeps_nothing_for_long():
    for _ in range(50_000_000):
        model(torch.ones(4)).mean().backward()
        optimizer.step()


class SlowAndCached(torch.utils.data.Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 600_000

    def __getitem__(self, index):
        time.sleep(0.2)
        self.cache[index] = floats(1 / 64)
        return torch.ones(4)


def caches_slowly():
    for batch in DataLoader(SlowAndCached(), 2):
        step(batch)


def leaks_after_a_warm_up():
    outputs = []
    for count in range(5000):
        step()
        if count >= 1000:
            outputs.append(floats(0.25))


class Words(torch.utils.data.Dataset):
    def __init__(self):
        self.vocabulary = {}

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        return self.vocabulary.setdefault(f"word {index}", len(self.vocabulary))


def sizes_its_model_by_a_pass():
    words = Words()
    list(DataLoader(words, 10))
    _embedding = floats(len(words.vocabulary) / 10)
    step()


def keeps_each_epoch():
    """Three epochs over 100 rows, with no loader. It keeps 20 MiB of each, and 0.03 MiB a step within one."""
    models = []
    for _epoch in range(3):
        outputs = []
        for _row in range(100):
            model(torch.ones(4)).backward()
            outputs.append(floats(0.03))
        models.append(floats(20))


def is_compiled():
    class Twice(torch.nn.Linear):
        def forward(self, x):
            for _ in range(2):
                x = super().forward(x)
            return x

    compiled = torch.compile(Twice(4, 4), backend="eager", fullgraph=True)
    for _ in range(3):
        compiled(torch.ones(4)).sum().backward()


def asks_for_cuda():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.save(model.to(device).state_dict(), "model.pt")
    model.load_state_dict(torch.load("model.pt", map_location=device))
    scaler, noise = torch.amp.GradScaler(), torch.Generator(device)
    for batch in DataLoader(rows(8), 2, pin_memory=True):
        with torch.autocast("cuda"):
            loss = model(batch.cuda(non_blocking=True) + torch.rand(4, device=device, generator=noise)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()
    Path(device.type).touch()


class Crops(torch.utils.data.Dataset):
    side = 1

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return floats(self.side)


def grows_its_images():
    """First in a loop over sizes, whose variable's name means nothing, and then in place."""
    crops = Crops()
    for fold_size in (2, 4):
        for batch in DataLoader(crops, fold_size, num_workers=1):
            step(batch[:, :4])
    loader = DataLoader(crops, 2, num_workers=1)
    for crops.side in (1, 8):
        for batch in loader:
            step(batch[:, :4])


def saves_a_copy():
    step()
    weights = floats(200)
    torch.save({"weights": weights.clone()}, "model.pt")


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = model

        def training_step(self, batch):
            time.sleep(0.02)
            return self.layer(batch).sum()

        def validation_step(self, batch):
            evaluate()

        def test_step(self, batch):
            evaluate(500)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def test_dataloader(self):
            return DataLoader(rows(2))

    length = {"epochs": {"max_epochs": 900}, "steps": {"max_steps": 2_345_678}}[sys.argv[2]]
    trainer = lightning.Trainer(accelerator="cpu", val_check_interval=0.37, num_sanity_val_steps=0, **length)
    trainer.fit(Model(), DataLoader(rows(10_000)), DataLoader(rows(2)))
    trainer.test(trainer.lightning_module)
    Path(f"stopped-at-{trainer.global_step}").touch()


def transformers():
    """The metric is given 2,000 batches of 0.25 MiB, which the Trainer holds twice as it adds the last."""
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            time.sleep(0.02)
            return {"loss": super().forward(x).sum(), "logits": floats(0.25)[None]}

    def data(count):
        return torch.utils.data.StackDataset(x=rows(count), labels=torch.zeros(count))

    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments("out", use_cpu=True, eval_strategy="steps", eval_steps=0.41, save_steps=5000, **sizes)
    datasets = {"train_dataset": data(20_000), "eval_dataset": data(2000)}
    Trainer(Model(4, 1), arguments, compute_metrics=lambda found: {"rows": len(found[0])}, **datasets).train()


def ranks():
    """Only the first rank is slow, so each would skip at another step if they did not agree."""
    torch.distributed.init_process_group("gloo")
    shared = torch.nn.parallel.DistributedDataParallel(model)
    for _epoch in range(30):
        for batch in DataLoader(rows(5000)):
            time.sleep(0.02 if torch.distributed.get_rank() == 0 else 0)
            shared(batch).sum().backward()
            optimizer.step()
    if torch.distributed.get_rank() == 0:
        evaluate()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
