"""Other kinds of data, each read as its tutorials do, under a loop that counts epochs or steps."""

import argparse
import io
import itertools
import time

import numpy as np
import torch
from device import wait_for_step
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Dataset, WeightedRandomSampler, default_collate

parser = argparse.ArgumentParser()
parser.add_argument("--data", default="photos", help="one of DATASETS")
parser.add_argument("--workers", type=int, nargs="+", help="for training, then for validation")
parser.add_argument("--batch-size", type=int, default=20)
parser.add_argument("--batches", type=int, default=24)
parser.add_argument("--size", type=int, default=128, help="a picture's side; other data is of about as many bytes")
parser.add_argument("--order", choices=["shuffled", "as-is", "sorted", "weighted"], default="shuffled")
parser.add_argument("--latency", type=float, default=0, help="milliseconds to fetch a sample, as from a network disk")
parser.add_argument("--mixup", action="store_true")
parser.add_argument("--concat", action="store_true", help="of two Datasets, the second with larger samples")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--steps", type=int, help="train for so many, in place of epochs")
parser.add_argument("--persistent", action="store_true")
args = parser.parse_args()


class Source(Dataset):
    collate = staticmethod(default_collate)

    def __init__(self, count, scale=1):
        scales = np.random.default_rng(count).lognormal(-0.2, 0.5, count) * scale
        self.lengths = ((np.sort(scales) if args.order == "sorted" else scales) * 3 * args.size**2).astype(int) + 64

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        time.sleep(args.latency / 1000)
        return self.read(index), index % 10


class Photos(Source):
    def __init__(self, count):
        super().__init__(count)
        Image.new("RGB", (2 * args.size, 3 * args.size // 2), "teal").save(encoded := io.BytesIO(), "JPEG")
        self.files = [bytearray(encoded.getvalue()) for _ in range(count)]

    def read(self, index):
        picture = Image.open(io.BytesIO(self.files[index])).crop((0, 0, args.size, args.size))
        pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous().float().div(255)
        return (pixels - 0.45) / 0.22


class Clips(Source):
    def read(self, index):
        return torch.stack([torch.full((3, args.size, args.size), frame / 8) for frame in range(8)])


class Volumes(Source):
    def read(self, index):
        return np.full((12, args.size, args.size), index, np.int16).astype(np.float32).clip(0, 99)


class Waves(Source):
    def read(self, index):
        return torch.from_numpy(np.full(self.lengths[index], 99, np.int16)) / 32768

    @staticmethod
    def collate(samples):
        waves, labels = zip(*samples, strict=True)
        return pad_sequence(waves, batch_first=True), torch.tensor(labels)


class Tokens(Source):
    def read(self, index):
        return [index % 200] * (self.lengths[index] // 16 + 64)

    @staticmethod
    def collate(samples):
        ids = pad_sequence([torch.tensor(ids) for ids, _ in samples], batch_first=True, padding_value=-1)
        return ids.clamp(min=0), torch.tensor([label for _, label in samples]), (ids >= 0).long(), ids.clone()


class Graphs(Source):
    def read(self, index):
        nodes = self.lengths[index] // 64
        return {"nodes": torch.ones(nodes, 64), "edges": torch.zeros(2, 4 * nodes, dtype=torch.int64)}

    @staticmethod
    def collate(samples):
        graphs, labels = zip(*samples, strict=True)
        nodes, edges = (torch.cat([graph[key] for graph in graphs], dim) for dim, key in enumerate(graphs[0]))
        return nodes, torch.tensor(labels), edges


DATASETS = {kind.__name__.lower(): kind for kind in (Photos, Clips, Volumes, Waves, Tokens, Graphs)}


def mixup(samples):
    inputs, labels = default_collate(samples)
    return 0.7 * inputs + 0.3 * inputs.roll(1, 0), labels


def make_loader(count, workers, order):
    kind = DATASETS[args.data]
    dataset = ConcatDataset([kind(count // 2), kind(count // 2, 2)]) if args.concat else kind(count)
    sampler = WeightedRandomSampler(1 / (1 + np.arange(count) % 10), count) if order == "weighted" else None
    options = {"collate_fn": mixup if args.mixup else kind.collate, "persistent_workers": args.persistent and workers}
    return DataLoader(dataset, args.batch_size, order == "shuffled", sampler, num_workers=workers, **options)


def loss_of(model, inputs, labels, *_):
    wait_for_step()
    return nn.functional.cross_entropy(model(inputs.flatten(1)[: len(labels), :64].float() / 200), labels)


def learn(model, batch):
    model.zero_grad()
    loss_of(model, *batch).backward()
    for weight in model.parameters():
        weight.data -= 1e-3 * weight.grad


def main():
    train = make_loader(args.batches * args.batch_size, args.workers[0], args.order)
    val = make_loader(10 * args.batch_size, args.workers[1], "as-is") if args.workers[1:] else []
    model = nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 10))
    if args.steps:
        batches = itertools.chain.from_iterable(itertools.repeat(train))
        for _step in range(args.steps):
            learn(model, next(batches))
        return
    for _epoch in range(args.epochs):
        for batch in train:
            learn(model, batch)
        with torch.no_grad():
            print(sum(loss_of(model, *batch).item() for batch in val))


if __name__ == "__main__":
    main()
