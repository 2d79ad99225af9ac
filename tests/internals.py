"""The private constants that tests change, so that a few KiB take the paths that terabytes do.

No option reaches these. A key is a module or package of mmaptool and then a constant's name. The constant is set
in every module below that prefix which has it, so it may move within a package without a change here.
"""

import functools
import importlib
import pkgutil

SMALL_PIECES = {
    "conversion._LEAST_TASK_BYTES": 2048,
    "conversion.SPAN_BYTES": 4096,
    "conversion.FAN_IN": 3,
    "conversion.RUN_BYTES": 2048,
    "conversion._CHECKPOINT_BYTES": 512,
    "inputs.dataset.PART_BYTES": 512,
    "inputs.dataset.BATCH_BYTES": 256,
    "inputs.view.PART_BYTES": 512,
}
A_UNIT_FOR_EACH_SHARD = {"conversion._LEAST_TASK_BYTES": 1}
SMALL_SHARDS = {"conversion._DEFAULT_SHARD_BYTES": 10_000}
KEEP_ANY_WORK = {"files._WORTH_KEEPING_BYTES": 0}
SHORT_WAIT_FOR_A_SCHEDULER = {"conversion._CONNECT_SECONDS": 0.2}
LEASES_THAT_LAPSE = {"files._EXPIRY_SECONDS": 0.5, "files._RENEWAL_SECONDS": 1000}
LEASES_RENEWED_OFTEN = {"files._RENEWAL_SECONDS": 0.3}
MOUNTS_FROM_A_FILE = {"files.filesystems._MOUNTS": "mounts"}

TINY_ARRAY_TASKS = {
    "inputs.BATCH_BYTES": 1024,
    "inputs.PART_BYTES": 4096,
    "inputs._FORTRAN_BATCH_BYTES": 2048,
    "inputs._WORTH_A_READ": 128,
    "inputs._WINDOW_BYTES": 3000,
}
FEW_SAMPLES_TO_A_TASK = {"inputs.BATCH_BYTES": 2000}
SMALL_LABEL_BLOCKS = {"inputs.BLOCK_BYTES": 300, "inputs.SAMPLE_BYTES": 300, "inputs.BATCH_BYTES": 4000}
STREAMED_AUDIO = {"inputs._IN_MEMORY_BYTES": 100}
STREAMED_DOCUMENTS = {"inputs.WHOLE_DOCUMENT_BYTES": 500, "inputs._CHUNK_BYTES": 61}  # 61 cuts characters in two
SMALL_PASSAGES = {
    "inputs._PIECE_BYTES": {True: 1500, False: 1500},
    "inputs._CHUNK_BYTES": 7001,
    "inputs.WHOLE_DOCUMENT_BYTES": 60_000,
}
LITTLE_UNCUT_TEXT = {"inputs.MAX_UNCUT_BYTES": 20_000}
A_SMALL_SAMPLE = {"inspection._VALUES_READ": 1024, "inspection._RUNS_READ": 16, "inspection._FILES_READ": 20}


def many_files(many=7, chunk=3):
    """Return the constants with which a list of `many` files is handled as a list of millions is."""
    return {
        "store.MANY": many,
        "store._CHUNK_ITEMS": chunk,
        "store._PIECE_BYTES": 64,
        "conversion.MANY": many,
        "conversion._LEAST_SPAN_WEIGHT": 2**28 // many,
        # Eight cuts may be read ahead, and how many are depends on the scheduler. Together they must stay few.
        "inputs._INPUTS_PER_CUT": max(chunk, many // 8),
        "inputs._PART_FILES": many,
        "inputs._FILES_PER_BATCH": many // 4,
    }


def override(constants, set_attribute=setattr):
    """Set each constant for good, or until the test ends if `set_attribute` is `monkeypatch.setattr`."""
    for key, value in constants.items():
        prefix, _, name = key.rpartition(".")
        users = [module for module in modules_below(prefix) if name in vars(module)]
        assert users, f"mmaptool.{prefix} has no {name}"
        for module in users:
            set_attribute(module, name, value)


@functools.cache
def modules_below(prefix):
    top = importlib.import_module(f"mmaptool.{prefix}")
    below = pkgutil.walk_packages(getattr(top, "__path__", []), f"{top.__name__}.")
    return [top, *(importlib.import_module(module.name) for module in below)]
