import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

import mmaptool
from tests import internals
from tests.conversion.helpers import numbered, saved, snapshot
from tests.inputs.text.tiny_tokenizers import families
from tests.support import MMAPTOOL, has_private_tmpfs, private_tmpfs

distributed = pytest.importorskip("distributed")
needs_an_unshared_folder = pytest.mark.skipif(not has_private_tmpfs(), reason="needs a private mount namespace")

WARNS_ON_A_WORKER = """
import os, warnings
def step(batch):
    if os.getpid() != {client}:
        warnings.warn("seen only by a worker")
    return batch
"""


class Cluster(ExitStack):
    """A real scheduler and workers, on loopback."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        note = folder / "scheduler.json"
        self.scheduler = self.start("scheduler", "--port", "0", "--scheduler-file", note)
        while not (note.exists() and note.read_text().endswith("}")):
            time.sleep(0.05)
        self.address = json.loads(note.read_text())["address"]
        self.client = self.enter_context(distributed.Client(self.address, set_as_default=False))

    def start(self, role, *arguments, prefix=()):
        common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [*prefix, sys.executable, "-m", f"distributed.cli.dask_{role}", *common, *arguments]
        process = self.enter_context(subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL))
        self.callback(process.kill)
        return process

    def add_workers(self, count, prefix=()):
        options = [self.address, "--no-nanny", "--nthreads", "1"]
        workers = [self.start("worker", *options, prefix=prefix) for _ in range(count)]
        self.client.wait_for_workers(count, timeout=200)
        return workers


@pytest.fixture
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.mark.slow
def test_a_cluster_gives_the_same_files_though_a_worker_is_killed(tmp_path, cluster, monkeypatch, override):
    override(internals.A_UNIT_FOR_EACH_SHARD | internals.SMALL_SHARDS)
    monkeypatch.chdir(tmp_path)
    for number in range(6):
        mmaptool.convert(saved(f"{number}.npy", numbered(500) + number), f"in/{number}")
    (tmp_path / "a.csv").write_text("n,word\n" + "".join(f"{n},w{n % 3}\n" for n in range(500)))
    victim, _ = cluster.add_workers(2)

    def is_writing():
        return any(file.path.endswith("journal") for file in psutil.Process(victim.pid).open_files())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(mmaptool.convert, "in", "there/killed", shard_rows=10, scheduler=cluster.address)
        while not is_writing():
            assert not running.done(), running.result()
        victim.kill()
        running.result()
    mmaptool.convert("in", "here/killed", shard_rows=10)
    for source, name, options in [
        ("in", "shuffled", {"shuffle": True, "split": "a=0.5,b=0.5"}),
        ("in", "joined.npy", {}),
        ("a.csv", "table", {"field": ["n", "word:category"]}),
        ("0.npy", "table", {"add": True}),
        (mmaptool.open("in/0").subset(slice(None, None, -3)), "view", {}),
    ]:
        mmaptool.convert(source, f"there/{name}", scheduler=cluster.address, **options)
        mmaptool.convert(source, f"here/{name}", **options)
    assert snapshot("there") == snapshot("here")

    (tmp_path / "on_a_worker.py").write_text(WARNS_ON_A_WORKER.format(client=os.getpid()))
    for name in ("warned", "again"):
        with pytest.warns(UserWarning, match="seen only by a worker"):
            mmaptool.convert("0.npy", name, map=f"{tmp_path / 'on_a_worker.py'}:step", scheduler=cluster.address)

    with pytest.raises(mmaptool.MmaptoolError, match=r"0\.npy, row 64, .* outside the range"):
        mmaptool.convert("0.npy", "narrow", dtype="uint8", scheduler=cluster.address)
    cluster.client.run(exec, "import mmaptool; mmaptool.__version__ = '0.0.1'")
    with pytest.raises(mmaptool.MmaptoolError, match=r"has mmaptool version 0\.0\.1"):
        mmaptool.convert("0.npy", "other", scheduler=cluster.address)


@pytest.fixture(scope="module")
def one_worker(tmp_path_factory):
    """A cluster whose worker, where the system allows, has a folder of its own in place of `.unshared`."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        started.unshared = tmp_path_factory.mktemp("unshared")
        started.add_workers(1, prefix=private_tmpfs("1m", started.unshared) if has_private_tmpfs() else ())
        yield started


@needs_an_unshared_folder
def test_a_worker_that_cannot_see_the_files_says_so(out, one_worker):
    with pytest.raises(mmaptool.MmaptoolError, match=r"cannot see .*\n.*shared filesystem"):
        mmaptool.convert(saved(one_worker.unshared / "a.npy", numbered(3)), out, scheduler=one_worker.address)


def test_a_worker_runs_a_reader(tmp_path, out, one_worker):
    (tmp_path / "reader_for_a_worker.py").write_text("def read(path): yield int(path.stem)")
    for number in (1, 2, 10):
        (tmp_path / f"{number}.odd").write_text("?")
    reader = f"{tmp_path / 'reader_for_a_worker.py'}:read"
    mmaptool.convert(tmp_path / "*.odd", out, reader=reader, scheduler=one_worker.address)
    assert mmaptool.open(out)["data"][:].tolist() == [1, 2, 10]


@needs_an_unshared_folder
def test_a_worker_loads_the_same_tokenizer_or_none(tmp_path, one_worker):
    pytest.importorskip("tokenizers")
    text, tokenizer = tmp_path / "a.txt", one_worker.unshared / "tiny.json"
    text.write_text("the cat")
    tokenizer.write_text(json.dumps(families()["gpt2"]))
    mmaptool.convert(text, tmp_path / "here", tokenizer=tokenizer)
    one_worker.client.run(tokenizer.write_text, json.dumps(families()["llama3"]))
    with pytest.raises(mmaptool.MmaptoolError, match="differs"):
        mmaptool.convert(text, tmp_path / "other", tokenizer=tokenizer, scheduler=one_worker.address)
    one_worker.client.run(tokenizer.write_text, tokenizer.read_text())
    mmaptool.convert(text, tmp_path / "there", tokenizer=tokenizer, scheduler=one_worker.address)
    assert snapshot(tmp_path / "there") == snapshot(tmp_path / "here")


def test_an_absent_scheduler_is_named(tmp_path, out, override):
    override(internals.SHORT_WAIT_FOR_A_SCHEDULER)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = "tcp://{}:{}".format(*unanswered.getsockname())
        with pytest.raises(mmaptool.MmaptoolError, match="no Dask scheduler answers"):
            mmaptool.convert(saved(tmp_path / "a.npy", numbered(3)), out, scheduler=address)


@pytest.mark.slow
def test_a_scheduler_that_goes_away_is_named(tmp_path, out, cluster):
    source = saved(tmp_path / "a.npy", numbered(3))
    command = [*MMAPTOOL, "convert", source, "-o", out, "--scheduler", cluster.address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as converting:
        while not cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            assert converting.poll() is None
            time.sleep(0.05)
        cluster.client.close()
        cluster.scheduler.kill()
        said = converting.communicate(timeout=100)[1]
    assert converting.returncode == 2 and "went away" in said and "Traceback" not in said, said
