"""Reading: single rows, batches, views and loaders.

Each input is a folder with the same rows as a dataset and as a peer's files. A contender opens its files, and is timed
on random reads. It then saves a few rows, by which `check` sees that both gave the same Python objects.
"""

import itertools
import os
import pickle

import numpy as np

from benchmarking.case import Case, kept, remove, timed

BATCH = 256
SHARDS = 16
IGNORED = -100
PACKED_LENGTH = 2048


def convert(source, output, rows, **options):
    import mmaptool

    mmaptool.convert(source, output, shard_rows=-(-rows // SHARDS), **options)


def opened(folder, name="dataset"):
    import mmaptool

    return mmaptool.open(folder / name)


def mapped(path):
    """Map a .npy file as a plain array, which is quicker to index than an np.memmap."""
    return np.asarray(np.load(path, mmap_mode="r"))


def tables(name, shapes):
    """Return the maker of float32 fields with these row shapes: as .npy files, as a dataset, and cut in two."""

    @kept(name + "-{}")
    def make(folder, rows):
        (folder / "npy").mkdir(parents=True)
        random = np.random.default_rng(0)
        fields = {f"f{number:03}": random.random((rows, *shape), np.float32) for number, shape in enumerate(shapes)}
        for field, values in fields.items():
            np.save(folder / f"npy/{field}.npy", values)
        np.savez(folder / "all.npz", **fields)
        convert(folder / "all.npz", folder / "dataset", rows, field=list(fields))
        first, *others = fields
        if others:
            convert(folder / "all.npz", folder / "left", rows, field=[first])
            convert(folder / "all.npz", folder / "right", 3 * rows, field=others)
        else:
            for half, values in zip(("first", "second"), np.split(fields[first], 2), strict=True):
                np.savez(folder / "all.npz", **{first: values})
                convert(folder / "all.npz", folder / half, rows)
        (folder / "all.npz").unlink()

    return make


def sequences(name, draw_lengths, draw_values, field):
    """Return the maker of rows that vary in length: as values with their offsets, and as a dataset."""

    @kept(name + "-{}")
    def make(folder, rows):
        import pyarrow as pa

        folder.mkdir()
        random = np.random.default_rng(0)
        offsets = np.append(0, draw_lengths(random, rows).astype(np.int64).cumsum())
        values = draw_values(random, offsets[-1])
        np.save(folder / "offsets.npy", offsets)
        np.save(folder / "values.npy", values)
        if field == "text":
            column = pa.LargeStringArray.from_buffers(rows, pa.py_buffer(offsets), pa.py_buffer(values))
        else:
            column = pa.LargeListArray.from_arrays(offsets, values)
        table = pa.table({field: column})
        with pa.ipc.new_file(folder / "rows.arrow", table.schema) as file:
            file.write(table)
        convert(folder / "rows.arrow", folder / "dataset", rows)
        remove(folder / ("values.npy" if field == "text" else "rows.arrow"))

    return make


def letters(random, count):
    return random.integers(ord("a"), ord("z"), count, np.uint8)


def cyrillic(random, count):
    return np.frombuffer(random.integers(0x430, 0x450, count // 2, "<u2").tobytes().decode("utf-16-le").encode(), "u1")


def token_ids(random, count):
    return random.integers(1, 50_000, count, np.uint16)


def floats(random, count):
    return random.random(count, np.float32)


wide = tables("wide", [()] * 100)
narrow = tables("narrow", [(128,), (), ()])
vectors = tables("embeddings", [(128,)])
texts = sequences("texts", lambda random, rows: random.integers(10, 200, rows), letters, "text")
chats = sequences("chats", lambda random, rows: random.integers(1, 512, rows), token_ids, "tokens")
documents = sequences("documents", lambda random, rows: random.lognormal(5.5, 1, rows) + 1, token_ids, "tokens")
series = sequences("series", lambda random, rows: random.integers(50, 1000, rows), floats, "series")
books = sequences("books", lambda random, rows: random.lognormal(10, 1, rows) + 1, token_ids, "tokens")
queries = sequences("queries", lambda random, rows: random.geometric(0.08, rows), token_ids, "tokens")
articles = sequences("articles", lambda random, rows: random.lognormal(7.5, 0.8, rows), letters, "text")


def save_result(output, result):
    output.write_bytes(pickle.dumps(result))


def assert_same(ours, theirs):
    """Raise unless two results have the same values, in the same types and dtypes."""
    assert isinstance(theirs, type(ours)), (type(ours), type(theirs))
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, list):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


def same_results(ours, theirs):
    assert_same(pickle.loads(ours.read_bytes()), pickle.loads(theirs.read_bytes()))


def similar_figures(ours, theirs):
    """Compare contenders that draw different rows at random, by statistics of what they drew."""
    np.testing.assert_allclose(pickle.loads(ours.read_bytes()), pickle.loads(theirs.read_bytes()), rtol=0.03)


def indexing(prepare, *, reads, batch_size=None, summary=None):
    """Return a contender that makes so many reads of random rows, each of one row or of a batch.

    `prepare` takes the input, and returns the number of rows and the function that reads them.
    """

    def contender(source, output):
        rows, read = prepare(source)
        random = np.random.default_rng(1)
        keys = (
            list(random.integers(0, rows, (reads, batch_size)))
            if batch_size
            else random.integers(0, rows, reads).tolist()
        )
        with timed():
            for key in keys:
                read(key)
        results = [read(key) for key in keys[:20]]
        save_result(output, summary(results) if summary else results)

    return contender


def by_index(title, make, sizes, ours, peers, *, check=same_results, **how):
    """Return a case in which each contender, as `indexing` prepares it, reads the same random rows."""
    peers = {name: indexing(prepare, **how) for name, prepare in peers.items()}
    return Case(title, make, sizes, call=indexing(ours, **how), peers=peers, check=check)


def view_of(choose):
    """Return the `prepare` of the view or field that `choose` takes of the input's dataset."""

    def prepare(source):
        view = choose(opened(source))
        return len(view), view.__getitem__

    return prepare


whole = view_of(lambda dataset: dataset)


def arrays_by_hand(load):
    def prepare(source):
        arrays = {path.stem: load(path) for path in sorted(source.glob("npy/*.npy"))}
        return len(arrays["f000"]), lambda key: {name: array[key] for name, array in arrays.items()}

    return prepare


NUMPY = {
    "np.memmap": arrays_by_hand(lambda path: np.load(path, mmap_mode="r")),
    "plain mapped arrays": arrays_by_hand(mapped),
}


def text_in_arrow(source):
    import pyarrow as pa

    return pa.ipc.open_file(pa.memory_map(str(source / "rows.arrow"))).get_batch(0)["text"]


def arrow_row(source):
    column = text_in_arrow(source)
    return len(column), lambda row: column[row].as_py()


def arrow_take(source):
    import pyarrow.compute  # noqa: F401  # `take` would import it on its first call.

    column = text_in_arrow(source)
    return len(column), lambda rows: column.take(rows).to_pylist()


def packed_by_hand(source):
    """Read packed rows from a list of each row's pieces, which is made beforehand, and is not timed."""
    values = mapped(source / "values.npy")
    layout = pickle.loads((source / "layout.pickle").read_bytes())
    ramp = np.arange(PACKED_LENGTH)

    def fill(row, ids, labels, positions):
        used = 0
        for start, size in layout[row]:
            ids[used : used + size] = labels[used : used + size] = values[start : start + size]
            labels[used] = IGNORED
            positions[used : used + size] = ramp[:size]
            used += size
        if used < PACKED_LENGTH:
            ids[used:], labels[used:], positions[used:] = 0, IGNORED, ramp[: PACKED_LENGTH - used]

    def read(key):
        if isinstance(key, int):
            ids, labels, positions = (np.empty(PACKED_LENGTH, np.int64) for _ in range(3))
            fill(key, ids, labels, positions)
        else:
            ids, labels, positions = (np.empty((len(key), PACKED_LENGTH), np.int64) for _ in range(3))
            for each in zip(key.tolist(), ids, labels, positions, strict=True):
                fill(*each)
        return {"input_ids": ids, "labels": labels, "position_ids": positions}

    return len(layout), read


def with_layout(make):
    """Return a maker that adds the start and size of each packed row's pieces, so that the peer packs as we do."""

    def make_with_layout(folder, rows):
        import pyarrow as pa

        import mmaptool

        source = make(folder, rows)
        if not (source / "layout.pickle").exists():
            # With each token replaced by its place, counted from 1, a packed row shows where its pieces lie.
            offsets = np.load(source / "offsets.npy")
            table = pa.table(
                {"tokens": pa.LargeListArray.from_arrays(offsets, np.arange(1, offsets[-1] + 1, dtype=np.uint32))}
            )
            with pa.ipc.new_file(source / "places.arrow", table.schema) as file:
                file.write(table)
            mmaptool.convert(source / "places.arrow", source / "places")
            layout = []
            for row in opened(source, "places").packed(PACKED_LENGTH):
                firsts = np.flatnonzero(row["position_ids"] == 0)
                pieces = zip(
                    row["input_ids"][firsts].tolist(), np.diff(firsts, append=PACKED_LENGTH).tolist(), strict=True
                )
                layout.append([(place - 1, size) for place, size in pieces if place])
            save_result(source / "layout.pickle", layout)
            remove(source / "places.arrow")
            remove(source / "places")
        return source

    return make_with_layout


packed = view_of(lambda dataset: dataset.packed(PACKED_LENGTH))


def joined(source):
    import mmaptool

    view = mmaptool.join(opened(source, "left"), opened(source, "right"))
    return len(view), view.__getitem__


def mix_of_halves(source, length):
    import mmaptool

    return mmaptool.mix([opened(source, "first"), opened(source, "second")], [0.7, 0.3], length=length)


def mixed(length):
    def prepare(source):
        view = mix_of_halves(source, length)
        return len(view), view.__getitem__

    return prepare


def mean_of_batches(batches):
    return np.mean([batch["f000"] for batch in batches])


def windows_by_hand(source, length=96):
    values, offsets = mapped(source / "values.npy"), np.load(source / "offsets.npy")
    firsts = np.append(0, np.maximum(np.diff(offsets) - length + 1, 0).cumsum())
    windows, shifts = np.lib.stride_tricks.sliding_window_view(values, length), offsets - firsts
    return firsts[-1], lambda rows: windows[rows + shifts[firsts.searchsorted(rows, "right") - 1]]


def uncached(prepare):
    """Return a `prepare` that first drops the input's files from the page cache."""

    def prepare_uncached(source):
        for path in source.rglob("*.npy"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return prepare(source)

    return prepare_uncached


def loading(make_loader, summary, most_batches=None):
    """Return a contender that is timed from making a loader to the end of its epoch, or to `most_batches`."""

    def contender(source, output):
        import mmaptool.torch  # noqa: F401  # Imports are not timed, for us or for a peer.
        from mmaptool import open  # noqa: F401  # mmaptool imports it on first use.

        with timed():
            figures = [summary(batch) for batch in itertools.islice(make_loader(source), most_batches)]
        save_result(output, np.mean(figures, axis=0))

    return contender


def our_loader(field=None, batch_size=BATCH, **options):
    def make_loader(source):
        from mmaptool.torch import loader

        return loader(opened(source)[field] if field else opened(source), batch_size, True, **options)

    return make_loader


def with_a_worker(choose):
    """Return a contender that takes 1,900 batches from a worker, of the view that `choose` makes of the input."""

    def make_loader(source):
        from mmaptool.torch import loader

        return loader(choose(source)["f000"], BATCH, True, num_workers=1)

    return loading(make_loader, shape_of, 1_900)


def stock_loader(source):
    import torch

    class Rows(torch.utils.data.Dataset):
        array = mapped(source / "npy/f000.npy")

        def __len__(self):
            return len(self.array)

        def __getitem__(self, row):
            return torch.from_numpy(self.array[row].copy())

    return torch.utils.data.DataLoader(Rows(), BATCH, shuffle=True)


def padded_by_hand(source, batch_size=BATCH):
    import torch

    values, offsets = mapped(source / "values.npy"), mapped(source / "offsets.npy")
    order = np.random.default_rng(0).permutation(len(offsets) - 1)
    for first in range(0, len(order), batch_size):
        rows = order[first : first + batch_size]
        starts, stops = offsets[rows], offsets[rows + 1]
        batch = np.zeros((len(rows), (stops - starts).max()), np.int64)
        for place, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            batch[place, : stop - start] = values[start:stop]
        yield torch.from_numpy(batch)


def shape_of(batch):
    return batch.shape


@kept("weights-{}.npy")
def weights(path, rows):
    np.save(path, floats(np.random.default_rng(0), rows))


def drawn_by_us(source):
    import mmaptool
    from mmaptool.torch import loader

    return loader(mmaptool.open(source)["data"], 1024, weights=mapped(source))


def drawn_by_hand(source):
    """torch's WeightedRandomSampler is slower, and refuses more than 2²⁴ rows."""
    import torch

    values, random = mapped(source), np.random.default_rng(0)
    totals = values.cumsum(dtype=np.float64)
    for _ in range(len(values) // 1024):
        yield torch.from_numpy(values[totals.searchsorted(random.random(1024) * totals[-1], "right")])


def mean_of(batch):
    return batch.numpy().mean()


def photos_of(name, sizes):
    """Return the maker of photos of these sizes: as a folder of classes, and as a dataset of smaller JPEGs."""

    @kept(name + "-{}")
    def make(folder, count):
        from PIL import Image

        import mmaptool

        random = np.random.default_rng(0)
        for number in range(count):
            path = folder / f"photos/{number % 10}/{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            if number >= 200:  # The rest are copies, which take as long to decode.
                path.write_bytes(path.with_stem(str(number % 200)).read_bytes())
                continue
            # Broad shapes with grain on them take about as many bytes a pixel as ImageNet's photos.
            size = sizes[number % len(sizes)]
            shapes = Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8)).resize(size)
            pixels = np.asarray(shapes) + random.normal(0, 12, (*size[::-1], 1))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
        mmaptool.convert(folder / "photos", folder / "dataset", short_side=256, field=["image:jpeg", "label"])

    return make


def decoded_by_us(source):
    from mmaptool.torch import decode_images, loader

    return (batch["image"] for batch in loader(opened(source), 64, True, transform=decode_images(224, augment=True)))


def decoded_by_torchvision(source):
    import torch
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    photos = datasets.ImageFolder(source / "photos", transforms.Compose(steps))
    return (images for images, _ in torch.utils.data.DataLoader(photos, 64, shuffle=True, num_workers=2))


def with_torchvision(contender):
    """Return a contender that imports torchvision before it is timed."""

    def importing(source, output):
        import torchvision  # noqa: F401

        contender(source, output)

    return importing


def shape_and_brightness(batch):
    return *batch.shape, batch.numpy()[:, :, ::32, ::32].mean()


def augmenting(title, make, sizes):
    peer = with_torchvision(loading(decoded_by_torchvision, shape_and_brightness))
    call = loading(decoded_by_us, shape_and_brightness)
    return Case(title, make, sizes, call=call, peers={"ImageFolder, 2 workers": peer}, check=similar_figures)


def padding(title, make, sizes, batch_size, scales=False):
    call = loading(our_loader("tokens", batch_size, pad=0), shape_of)
    peer = loading(lambda source: padded_by_hand(source, batch_size), shape_of)
    return Case(title, make, sizes, call=call, peers={"numpy": peer}, check=similar_figures, scales=scales)


text = view_of(lambda dataset: dataset["text"])
ONE_DATASET = {"one dataset": whole}
BY_THEIR_MEANS = {"summary": mean_of_batches, "check": similar_figures}

CASES = {
    "row": by_index("`ds[i]`, 3 fields", narrow, (10_000, 500_000), whole, NUMPY, reads=500_000),
    "wide_row": by_index("`ds[i]`, 100 fields", wide, (2_000, 100_000), whole, NUMPY, reads=100_000),
    "text_row": by_index("One row of text", texts, (10_000, 1_000_000), text, {"Arrow": arrow_row}, reads=1_000_000),
    "packed_row": by_index(
        "`packed[i]`", with_layout(documents), (5_000, 200_000), packed, {"numpy": packed_by_hand}, reads=50_000
    ),
    "cached": by_index(
        "Cached random batches", vectors, (10_000, 500_000), whole, NUMPY, batch_size=BATCH, reads=20_000
    ),
    "uncached": by_index(
        "The first random batches, not cached",
        vectors,
        (10_000, 500_000),
        uncached(whole),
        {"np.memmap": uncached(NUMPY["np.memmap"])},
        batch_size=BATCH,
        reads=4,
    ),
    "text": by_index(
        "Batches of text",
        texts,
        (10_000, 1_000_000),
        text,
        {"Arrow's take": arrow_take},
        batch_size=BATCH,
        reads=10_000,
    ),
    "packed": by_index(
        "Batches of packed rows",
        with_layout(documents),
        (5_000, 200_000),
        packed,
        {"numpy": packed_by_hand},
        batch_size=16,
        reads=4_000,
    ),
    "padded": padding("Batches of padded tokens", chats, (20_000, 500_000), BATCH),
    "join": by_index(
        "Batches of a join", narrow, (10_000, 500_000), joined, ONE_DATASET, batch_size=BATCH, reads=20_000
    ),
    "mix": by_index(
        "An epoch of a mix of 8 million rows, by index",
        vectors,
        (10_000, 500_000),
        mixed(8_000_000),
        ONE_DATASET,
        batch_size=BATCH,
        reads=31_250,
        **BY_THEIR_MEANS,
    ),
    "long_mix": by_index(
        "A mix of a billion rows, by index",
        vectors,
        (10_000, 500_000),
        mixed(10**9),
        ONE_DATASET,
        batch_size=BATCH,
        reads=10_000,
        **BY_THEIR_MEANS,
    ),
    "mix_in_worker": Case(
        "A mix of a billion rows, through a loader's worker",
        vectors,
        (500_000,),
        call=with_a_worker(lambda source: mix_of_halves(source, 10**9)),
        peers={"one dataset": with_a_worker(opened)},
        check=similar_figures,
    ),
    "windows": by_index(
        "Batches of windows within rows",
        series,
        (1_000, 100_000),
        view_of(lambda dataset: dataset["series"].windows(96, stride=1, within_rows=True)),
        {"numpy": windows_by_hand},
        batch_size=BATCH,
        reads=10_000,
    ),
    "loader": Case(
        "An epoch of `loader`",
        vectors,
        (10_000, 500_000),
        call=loading(our_loader("f000"), shape_of),
        peers={"DataLoader over a mapped array": loading(stock_loader, shape_of)},
        check=similar_figures,
    ),
    "weights": Case(
        "Two million rows drawn by weight",
        weights,
        (2_100_000, 100_000_000),
        call=loading(drawn_by_us, mean_of, 2000),
        peers={"numpy's cumsum and searchsorted": loading(drawn_by_hand, mean_of, 2000)},
        check=similar_figures,
    ),
    "images": augmenting("Augmented images", photos_of("imagenet", [(500, 375), (375, 500), (500, 333)]), (512, 6_400)),
    "books": by_index(
        "Batches of packed rows, of long books",
        with_layout(books),
        (100, 2_000),
        packed,
        {"numpy": packed_by_hand},
        batch_size=4,
        reads=10_000,
    ),
    "queries": padding("Batches of 32 short padded queries", queries, (20_000, 1_000_000), 32, scales=True),
    "articles": by_index(
        "Batches of 32 long articles",
        articles,
        (2_000, 100_000),
        text,
        {"Arrow's take": arrow_take},
        batch_size=32,
        reads=20_000,
    ),
}

titles = sequences("titles", lambda random, rows: 2 * random.integers(0, 40, rows), cyrillic, "text")
sentences = sequences("sentences", lambda random, rows: random.poisson(25, rows) + 1, token_ids, "tokens")
reports = sequences("reports", lambda random, rows: random.integers(1_000, 8_000, rows), token_ids, "tokens")

HELD_OUT = {
    "titles": by_index(
        "Batches of 1,024 Cyrillic titles",
        titles,
        (10_000, 2_000_000),
        text,
        {"Arrow's take": arrow_take},
        batch_size=1024,
        reads=3_000,
    ),
    "sentences": by_index(
        "Batches of packed rows, of sentences",
        with_layout(sentences),
        (10_000, 500_000),
        packed,
        {"numpy": packed_by_hand},
        batch_size=8,
        reads=2_000,
    ),
    "reports": padding("Batches of 8 long padded reports", reports, (4_000, 40_000), 8),
}
