"""Coding ids by --vocabulary and --hash. A size is a number of ids, and the vocabulary has a quarter as many."""

import numpy as np

from benchmarking.case import Case, converting, kept, save, timed
from benchmarking.cases.tables import lists, write_table

BUCKETS = 1_000_000
MOST_LINES = 5_000_000  # The memory grows with the vocabulary, so --scaling grows only the table.


def numbers(codes):
    """Return the sparse numeric id that has each code."""
    import pyarrow as pa

    return pa.array(codes * 2_654_435_761 % (10**10 + 19))


def names(codes):
    """Return ids like B2654435761."""
    import pyarrow.compute

    return pyarrow.compute.binary_join_element_wise("B", numbers(codes).cast("string"), "")


def addresses(codes):
    import pyarrow.compute

    return pyarrow.compute.binary_join_element_wise("https://shop.example/items/", names(codes), ".html", "")


def log_of(spell, suffix, *, list_length=1):
    """Return the maker of a folder with a vocabulary, and a table whose ids are drawn evenly from it."""

    @kept(f"ids-{spell.__name__}-{list_length}{suffix}-{{}}")
    def folder(path, size):
        import polars

        def column(chance, rows):
            ids = spell(chance.integers(0, lines, rows * list_length))
            return {"item": ids if list_length == 1 else lists(ids, np.full(rows, list_length))}

        path.mkdir()
        lines = min(size // 4, MOST_LINES)
        polars.DataFrame({"item": spell(np.arange(lines))}).write_csv(path / "items.txt", include_header=False)
        write_table(column, path / f"log{suffix}", size // list_length)

    return lambda parent, size: folder(parent, size) / f"log{suffix}"


def scanned_ids(source):
    import polars

    frame = polars.scan_csv(source) if source.suffix == ".csv" else polars.scan_parquet(source)
    return frame.explode("item") if frame.collect_schema()["item"] == polars.List else frame


def polars_join(source, output):
    import polars

    with timed():
        vocabulary = polars.scan_csv(source.with_name("items.txt"), has_header=False, new_columns=["item"])
        joined = scanned_ids(source).join(vocabulary.with_row_index("code"), "item", "left", maintain_order="left")
        save(
            output, joined.select(polars.col("code").cast(polars.Int64)).collect(engine="streaming")["code"].to_numpy()
        )


def polars_hash(source, output):
    """Hash with polars' own function, which gives other codes, and may change from one of its releases to the next."""
    import polars

    with timed():
        codes = (polars.col("item").hash() % BUCKETS).cast(polars.Int64)
        save(output, scanned_ids(source).select(codes).collect(engine="streaming")["item"].to_numpy())


def zlib_loop(source, output):
    import zlib

    import polars  # noqa: F401  # A peer's imports are not timed.

    with timed():
        slices = scanned_ids(source).collect().iter_slices(2**16)
        ids = (each.encode() for frame in slices for each in frame["item"].to_list())
        save(output, np.fromiter(map(zlib.crc32, ids), np.int64) % BUCKETS)


def same_codes(ours, theirs):
    import mmaptool

    np.testing.assert_array_equal(mmaptool.open(ours)["item"][:].ravel(), np.load(theirs))


def as_even(ours, theirs):
    """Check that the buckets are filled as evenly, which is all that two different hashes can agree on."""
    import mmaptool

    own, other = mmaptool.open(ours)["item"][:], np.load(theirs)
    np.testing.assert_allclose(np.bincount(own).std(), np.bincount(other).std(), rtol=0.02)


def vocabulary_case(title, make, *, scales=False):
    options = converting(lambda source: {"vocabulary": f"item={source.with_name('items.txt')}"})
    peers = {"a polars join": polars_join}
    return Case(title, make, (200_000, 20_000_000), **options, peers=peers, check=same_codes, scales=scales)


CASES = {
    "numbers": vocabulary_case("`--vocabulary` of numbers, in Parquet", log_of(numbers, ".parquet")),
    "names": vocabulary_case("`--vocabulary` of text, in Parquet", log_of(names, ".parquet"), scales=True),
    "hash": Case(
        "`--hash` of text, in Parquet",
        log_of(names, ".parquet"),
        (200_000, 20_000_000),
        **converting(hash=f"item={BUCKETS}"),
        peers={"polars' own hash": polars_hash, "a loop of zlib": zlib_loop},
        check=as_even,
    ),
}
HELD_OUT = {
    "csv": vocabulary_case("`--vocabulary` of numbers, in CSV", log_of(numbers, ".csv")),
    "histories": vocabulary_case("`--vocabulary` of lists of URLs", log_of(addresses, ".parquet", list_length=20)),
}
