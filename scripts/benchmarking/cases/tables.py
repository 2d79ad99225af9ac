"""Converting and inspecting tables: CSV, JSON Lines and Parquet."""

import contextlib
import functools
import gzip
import itertools
import json
import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarking.case import Case, converting, kept, save, sync, timed

COLUMNS = [f"c{number}" for number in range(31)]
BLOCK_ROWS = 100_000


def blocks(columns, rows):
    """Yield Arrow tables of so many rows in all, from a function that is given a generator and a number of rows."""
    import pyarrow as pa

    chance = np.random.default_rng(0)
    for start in range(0, rows, BLOCK_ROWS):
        yield pa.table(columns(chance, min(BLOCK_ROWS, rows - start)))


def write_table(columns, path, rows):
    """Write a table in the format of the path's suffix. Parquet has pyarrow's defaults, and a million rows a group."""
    import polars
    import pyarrow as pa
    import pyarrow.parquet

    tables = blocks(columns, rows)
    if path.suffix == ".parquet":
        first = next(blocks(columns, 1))
        with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
            while group := list(itertools.islice(tables, 10)):
                writer.write_table(pa.concat_tables(group))
        return
    with path.open("wb") as file:
        for number, frame in enumerate(map(polars.from_arrow, tables)):
            if path.suffix == ".csv":
                frame.write_csv(file, include_header=not number, datetime_format="%Y-%m-%d %H:%M:%S")
            else:
                frame.write_ndjson(file)


def table(columns, suffix):
    """Return the maker of a table with these columns."""
    return kept(f"{columns.__name__}-{{}}{suffix}")(functools.partial(write_table, columns))


def floats(chance, rows):
    return dict(zip(COLUMNS, chance.standard_normal((len(COLUMNS), rows)), strict=True))


def short_floats(chance, rows):
    return {name: values.round(7) for name, values in floats(chance, rows).items()}


def with_gaps(chance, rows):
    import pyarrow as pa

    columns = short_floats(chance, rows)
    return {name: pa.array(values, mask=chance.random(rows) < 0.01) for name, values in columns.items()}


def with_category(chance, rows):
    cities = np.array([f"City {number}, Region {number % 7}" for number in range(200)])
    return short_floats(chance, rows) | {"city": chance.choice(cities, rows)}


def lists(values, lengths):
    import pyarrow as pa

    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype("int32"), values)


def number_lists(chance, rows, least, most):
    lengths = chance.integers(least, most + 1, rows)
    return lists(chance.integers(0, 50_000, lengths.sum()), lengths)


def sentences(chance, rows, least, most):
    """Return sentences of made-up words, a few of which have a comma, a quote or an accent."""
    import pyarrow as pa
    import pyarrow.compute

    spelling = np.random.default_rng(1)
    words = ["".join(spelling.choice(list("etaoinshrdlucmfw"), spelling.integers(2, 9))) for _ in range(5000)]
    words[:60] = [f"{word}," for word in words[:50]] + ['"so"', "café"] * 5
    lengths = chance.integers(least, most + 1, rows)
    return pyarrow.compute.binary_join(
        lists(pa.array(words).take(chance.integers(0, 5000, lengths.sum())), lengths), " "
    )


def vectors(chance, rows):
    return {
        "id": chance.integers(0, 10**6, rows),
        "score": chance.standard_normal(rows).round(7),
        "vector": lists(chance.standard_normal(30 * rows).round(7), np.full(rows, 30)),
        "tokens": number_lists(chance, rows, 1, 31),
    }


def orders(chance, rows):
    times = np.datetime64("2020-01-01", "ms") + chance.integers(0, 10**8, rows).astype("timedelta64[s]")
    return {
        "id": chance.integers(0, 10**9, rows),
        "quantity": chance.integers(0, 100, rows),
        "day": times.astype("datetime64[D]"),
        "time": times,
        "name": sentences(chance, rows, 1, 2),
        "comment": sentences(chance, rows, 3, 20),
    }


def documents(chance, rows):
    import pyarrow as pa

    members = {
        "source": sentences(chance, rows, 1, 1),
        "day": (np.datetime64("2020-01-01") + chance.integers(0, 2000, rows)).astype(str),
        "score": chance.random(rows).round(4),
        "words": chance.integers(0, 5000, rows),
    }
    meta = pa.StructArray.from_arrays(list(map(pa.array, members.values())), list(members))
    return {"id": chance.integers(0, 10**9, rows), "text": sentences(chance, rows, 10, 150), "meta": meta}


def posts(chance, rows):
    columns = {"title": sentences(chance, rows, 2, 8), "text": sentences(chance, rows, 5, 50)}
    return {"id": chance.permutation(rows), **columns, "tokens": number_lists(chance, rows, 0, 30)}


def events(chance, rows):
    """Return the narrow rows of a server's log, with no free text."""
    times = np.datetime64("2024-01-01", "ms") + np.sort(chance.integers(0, 10**7, rows)).astype("timedelta64[s]")
    pages = np.char.add("/page/", chance.integers(0, 10**5, rows).astype(str))
    return {"time": times, "page": pages, "status": chance.choice([200, 404], rows), "ok": chance.random(rows) < 0.9}


def articles(chance, rows):
    return {"url": sentences(chance, rows, 3, 3), "text": sentences(chance, rows, 100, 1500)}


@kept("short_floats-{}.csv.gz")
def gzipped_csv(path, rows):
    with table(short_floats, ".csv")(path.parent, rows).open("rb") as plain, gzip.open(path, "wb", 6) as packed:
        shutil.copyfileobj(plain, packed)


@kept("small-csvs-{}")
def small_csvs(path, count):
    import polars

    path.mkdir()
    for number in range(count):
        polars.DataFrame(short_floats(np.random.default_rng(number), 100)).write_csv(path / f"{number:06d}.csv")


def folder_of(columns, suffix):
    """Return the maker of a folder with so many tables of 100 rows."""

    @kept(f"folder-of-{columns.__name__}{suffix}-{{}}")
    def folder(path, count):
        import polars

        path.mkdir()
        frame = polars.concat(map(polars.from_arrow, blocks(columns, 100 * count)))
        for number, rows in enumerate(frame.iter_slices(100)):
            write = rows.write_parquet if suffix == ".parquet" else rows.write_ndjson
            write(path / f"{number:06d}{suffix}")

    return folder


def polars_matrix(source, output):
    """Save a table of floats as one matrix of float32. polars is told the types, which mmaptool has to find."""
    import polars

    schema = dict.fromkeys(COLUMNS, polars.Float32)
    with timed():
        if source.suffix == ".parquet":
            frame = polars.scan_parquet(source).cast(polars.Float32).collect(engine="streaming")
        elif source.is_dir():
            frame = polars.scan_csv(sorted(source.iterdir()), schema=schema).collect()
        else:
            frame = polars.read_csv(source, schema=schema)
        save(output, frame.to_numpy(order="c"))


def polars_matrix_and_category(source, output):
    import polars

    with timed():
        frame = polars.read_csv(source, schema=dict.fromkeys(COLUMNS, polars.Float32) | {"city": polars.Categorical})
        save(output, frame.drop("city").to_numpy(order="c"))
        save(output.with_name("city"), frame["city"].to_physical().to_numpy())


def pandas_matrix(source, output):
    import pandas

    with timed():
        save(output, np.ascontiguousarray(pandas.read_csv(source, dtype="float32", engine="pyarrow").to_numpy()))


def same_matrix(ours, theirs):
    """Compare rows to the last bit but one, since parsing straight to float32 may round otherwise."""
    import mmaptool

    rows = mmaptool.open(ours)["data"][::97], np.load(theirs, mmap_mode="r")[::97]
    np.testing.assert_array_max_ulp(*(np.nan_to_num(each, nan=99) for each in rows))


def scanned(source):
    """Return a lazy polars frame of any table, with its dates parsed and a column for each nested member."""
    import polars

    if source.is_dir():
        paths = sorted(source.iterdir())
        return polars.scan_parquet(paths) if paths[0].suffix == ".parquet" else polars.scan_ndjson(paths)
    if source.suffix == ".csv":
        return polars.scan_csv(source, try_parse_dates=True)
    frame = polars.scan_parquet(source) if source.suffix == ".parquet" else polars.scan_ndjson(source)
    if "meta" not in frame.collect_schema():
        return frame
    frame = frame.with_columns(polars.col("meta").name.prefix_fields("meta.")).unnest("meta")
    return frame.with_columns(polars.col("meta.day").str.to_date("%Y-%m-%d"))


def with_polars(change=lambda frame: frame, name="polars"):
    """Return a peer that streams a table, after a change to its lazy frame, to an Arrow file that can be mapped."""

    def peer(source, output):
        import polars  # noqa: F401  # A peer's imports are not timed.

        with timed():
            change(scanned(source)).sink_ipc(output, compression="uncompressed")
            sync(output)

    return {name: peer}


def shuffled(frame):
    return frame.collect().sample(fraction=1, shuffle=True, seed=0).lazy()


def same_columns(ours, theirs):
    import polars

    import mmaptool

    dataset, frame = mmaptool.open(ours), polars.read_ipc(theirs)
    assert (len(dataset), list(dataset.fields)) == (len(frame), frame.columns)
    step = 1 + len(frame) // 2000
    for name in frame.columns:
        for own, other in zip(dataset[name][::step], frame[name].gather_every(step).to_list(), strict=True):
            np.testing.assert_array_equal(own, np.array(other, getattr(own, "dtype", None)), name)


def same_rows_in_any_order(ours, theirs):
    import polars

    import mmaptool

    dataset, frame = mmaptool.open(ours), polars.read_ipc(theirs)
    np.testing.assert_array_equal(np.sort(dataset["id"][:]), frame["id"].sort())
    assert set(dataset["text"][:1000]) <= set(frame["text"])


def lower_and_measure(batch):
    """Be the function of --map."""
    return {"text": [text.lower() for text in batch["text"]], "letters": [len(text) for text in batch["text"]]}


def lowered_and_measured(frame):
    import polars

    return frame.select(polars.col("text").str.to_lowercase(), letters=polars.col("text").str.len_chars())


def through_the_same_function(frame):
    import polars

    def call(rows):
        return polars.DataFrame(lower_and_measure({"text": rows["text"].to_list()}))

    schema = {"text": polars.String, "letters": polars.Int64}
    return frame.select("text").map_batches(call, schema=schema, streamable=True)


def our_statistics(source, output):
    import pyarrow.compute  # noqa: F401  # mmaptool imports it on first use, and a peer's imports are not timed.

    from mmaptool.cli.app import main

    sys.argv[1:] = ["inspect", str(source), "--stats", "--json"]
    with output.open("w") as file, timed(), contextlib.redirect_stdout(file), contextlib.suppress(SystemExit):
        main()


def polars_statistics(source, output):
    """Find each column's range, mean, deviation and gaps, and the same of the lengths of text, with no histogram."""
    import polars
    from polars import selectors

    with timed():
        frame = scanned(source).with_columns(selectors.string().str.len_bytes())
        measures = [getattr(polars.all(), name)().name.suffix(f" {name}") for name in ("min", "max", "null_count")]
        measures += [getattr(selectors.numeric(), name)().name.suffix(f" {name}") for name in ("mean", "std")]
        output.write_text(
            json.dumps(frame.select(measures).collect(engine="streaming").row(0, named=True), default=str)
        )


def same_statistics(ours, theirs):
    """Compare with the output of our Python call, since the command's goes to the terminal."""
    printed = Path(ours.parent.parent, "0", ours.name).read_text()
    own, other = json.loads(printed)["stats"], json.loads(theirs.read_text())
    for name in "id", "quantity":
        for measure in "min", "max", "mean", "std":
            np.testing.assert_allclose(own[name][measure], other[f"{name} {measure}"], rtol=1e-3)


def matrix_case(title, make, sizes=(7000, 700_000), **more):
    return Case(
        title, make, sizes, **converting(dtype="float32"), peers={"polars": polars_matrix, **more}, check=same_matrix
    )


def columns_case(title, make, sizes, *, scales=False):
    return Case(title, make, sizes, **converting(), peers=with_polars(), check=same_columns, scales=scales)


CASES = {
    "floats": matrix_case("CSV of short floats", table(short_floats, ".csv"), pandas=pandas_matrix),
    "digits": matrix_case("CSV with 17 digits", table(floats, ".csv")),
    "gaps": matrix_case("CSV with 1% gaps", table(with_gaps, ".csv")),
    "category": Case(
        "CSV with a quoted category",
        table(with_category, ".csv"),
        (7000, 700_000),
        **converting(field=["data=c0..c30:float32", "city:category"]),
        peers={"polars": polars_matrix_and_category},
        check=same_matrix,
    ),
    "gzip": matrix_case("Gzipped CSV", gzipped_csv),
    "parquet": matrix_case("Parquet of floats", table(short_floats, ".parquet"), (35_000, 3_500_000)),
    "folder": matrix_case("CSVs of 100 rows each", small_csvs, (100, 1500)),
    "json_folder": columns_case("JSON Lines files of 100 rows each", folder_of(posts, ".jsonl"), (100, 1500)),
    "parquet_folder": columns_case("Parquet files of 100 rows each", folder_of(posts, ".parquet"), (100, 1500)),
    "vectors": columns_case("JSON Lines of lists of numbers", table(vectors, ".jsonl"), (3500, 350_000)),
    "orders": columns_case("CSV of integers, dates and text", table(orders, ".csv"), (20_000, 2_000_000), scales=True),
    "documents": columns_case(
        "JSON Lines of text and nested members", table(documents, ".jsonl"), (5000, 500_000), scales=True
    ),
    "posts": columns_case("Parquet of text and lists", table(posts, ".parquet"), (20_000, 2_000_000), scales=True),
    "shuffled": Case(
        "Parquet of text and lists, shuffled",
        table(posts, ".parquet"),
        (20_000, 2_000_000),
        **converting(shuffle=True),
        peers=with_polars(shuffled),
        check=same_rows_in_any_order,
    ),
    "map": Case(
        "`--map` on text",
        table(posts, ".parquet"),
        (20_000, 2_000_000),
        **converting(field="text", map=f"{__name__}:lower_and_measure"),
        peers=with_polars(lowered_and_measured, "polars' own expressions")
        | with_polars(through_the_same_function, "polars, with the same function"),
        check=same_columns,
    ),
    "stats": Case(
        "`inspect --stats` of a CSV",
        table(orders, ".csv"),
        (20_000, 2_000_000),
        command=lambda source, output: ["inspect", source, "--stats"],
        call=our_statistics,
        peers={"polars": polars_statistics},
        check=same_statistics,
    ),
}
HELD_OUT = {
    "events": columns_case("CSV of a narrow log", table(events, ".csv"), (40_000, 4_000_000)),
    "articles": columns_case("Parquet of long articles", table(articles, ".parquet"), (1000, 100_000)),
    "json_posts": columns_case("JSON Lines of text and lists", table(posts, ".jsonl"), (10_000, 1_000_000)),
}
