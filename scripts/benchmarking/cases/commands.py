"""The commands that convert nothing: `verify`, and how soon the short ones answer."""

from benchmarking.case import Case, timed
from benchmarking.cases.arrays import dataset


def hash_loop(source, output):
    import xxhash

    with timed():
        for path in source.glob("data/*"):
            digest = xxhash.xxh3_128()
            with open(path, "rb", buffering=0) as file:
                while block := file.read(2**18):
                    digest.update(block)


def import_numpy(source, output):
    import numpy  # noqa: F401


def start_up(name, arguments):
    return Case(
        f"`{name}`",
        dataset,
        (1000,),
        lambda source, _: [name, *arguments(source)],
        peers={"import numpy": import_numpy},
    )


CASES = {
    "verify": Case(
        "`verify`",
        dataset,
        (20_000, 2_000_000),
        command=lambda source, _: ["verify", source],
        peers={"an xxhash loop": hash_loop},
    ),
    "host": start_up("host", lambda source: []),
    "plan": start_up("plan", lambda source: [source, "--workers", "4"]),
    "inspect": start_up("inspect", lambda source: [source]),
}
HELD_OUT = {}
