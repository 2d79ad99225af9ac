"""An output in a bucket keeps the promises of one on a disk."""

import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mmaptool
from tests import internals
from tests.conversion.helpers import mixed_samples, numbered, saved, snapshot
from tests.support import MMAPTOOL, cli, invoke, invoke_json, linux_only, private_tmpfs, slow


def leftovers(s3):
    return [key for key in s3.names() if re.search("work-|lease-|claim-|deleting-|commit", key)]


def lists_only_what_is_there(s3):
    """Whether there is a manifest, and each one's files are there. Their names hold their checksums."""
    names = s3.names("out/")
    manifests = [name for name in names if name.endswith("/manifest.json")]
    return manifests and all(
        name.replace("manifest.json", file["path"]) in names
        for name in manifests
        if json.loads(s3.get(name)) != {"format": "mmaptool", "unfinished": True}  # while splits are replaced
        for shard in json.loads(s3.get(name))["shards"]
        for roles in shard["files"].values()
        for file in roles.values()
    )


def uploads(requests):
    return [path for method, path, *_ in requests if method == "PUT" and ".values" in path]


def test_each_step_of_a_datasets_life_gives_the_local_bytes(s3, scratch):
    Path("a.csv").write_text("n,word\n" + "".join(f"{n},w{n % 3}\n" for n in range(60)))
    Path("b.csv").write_text("n,word\n7,new\n")
    for arguments, status in [
        ("a.csv --shard-rows 40", "converted"),
        ("a.csv --shard-rows 40", "unchanged"),
        ("b.csv --append", "appended"),
        ("a.csv b.csv --field n --shuffle --split train=0.5,val=0.5 --update", "converted"),
        ("a.csv b.csv --field n --shuffle --split train=0.5,val=0.5 --update", "unchanged"),
    ]:
        here, there = (invoke_json("convert", *arguments.split(), "-o", out) for out in ("out", f"{s3.url}/out"))
        assert there == here | {"output": f"{s3.url}/out", "status": status}
        assert s3.snapshot("out") == snapshot("out") and not leftovers(s3)
    assert invoke_json("verify", f"{s3.url}/out") == invoke_json("verify", "out")
    assert "different conversion" in invoke("convert", "b.csv", "-o", f"{s3.url}/out", code=2).stderr
    s3.put("other/notes.txt", b"someone's")
    assert "not empty" in invoke("convert", "b.csv", "-o", f"{s3.url}/other", code=2).stderr
    assert list(scratch.iterdir()) == []


def test_samples_are_written_and_a_lost_manifest_is_restored(s3):
    for out in ("out", f"{s3.url}/out"):
        mmaptool.write(out, mixed_samples(5))
    s3.delete("out/manifest.json")
    invoke("convert", f"{s3.url}/out", "-o", f"{s3.url}/out")
    assert s3.snapshot("out") == snapshot("out")


@pytest.mark.parametrize(("name", "options"), [("a.npy", {}), ("a", {"format": "megatron"})])
def test_a_plain_file_is_joined_from_its_pieces(s3, override, name, options):
    override(internals.SMALL_SHARDS)
    saved("in.npy", numbered(1500, dtype="uint16"))
    for out in ("out", f"{s3.url}/out"):
        mmaptool.convert("in.npy", f"{out}/{name}", **options)
    assert {key: s3.get(key) for key in s3.names()} == {f"out/{name}": data for name, data in snapshot("out").items()}


@pytest.mark.parametrize(
    "denied", ["000002.0.values", *map(slow, ["out/manifest.json", "commit.json", "out/data/00000002"])]
)
def test_a_failure_leaves_the_old_dataset_and_the_same_command_carries_on(s3, denied):
    mmaptool.convert(saved("old.npy", numbered(10)), f"{s3.url}/out")
    old = s3.snapshot("out")
    mmaptool.convert(saved("new.npy", numbered(30) + 1), "new", shard_rows=10)
    command = "convert", "new.npy", "-o", f"{s3.url}/out", "--shard-rows", 10, "--update"
    s3.requests(deny=f"PUT .*{denied}")
    assert "could not write" in invoke(*command, code=2).stderr
    sent = uploads(s3.requests())
    assert old.items() <= s3.snapshot("out").items()
    invoke(*command)
    assert len(sent + uploads(s3.requests())) == 3
    assert s3.snapshot("out") == snapshot("new") and not leftovers(s3)


@pytest.mark.slow
def test_skipped_lines_and_a_type_that_widens_late_give_the_local_bytes(s3):
    Path("in").mkdir()
    Path("in/a.csv").write_text("n,m\n" + "1234567,1234567\n" * 40_000 + "1,2,3\n0.5,1\n")
    for source, out in [("in", "out"), (s3.upload("in", "in"), f"{s3.url}/out")]:
        invoke("convert", source, "-o", out, "--field", "n", "--skip-bad", "--shard-rows", 25_000)
    assert s3.snapshot("out") == snapshot("out") and b"a.csv, line 40002" in s3.get("out/manifest.json")


def test_bad_input_leaves_nothing_in_the_bucket(s3):
    saved("a.npy", numbered(100))
    invoke("convert", "a.npy", "-o", f"{s3.url}/out", "--shard-rows", 50, "--dtype", "uint8", code=2)
    assert s3.names() == []


@pytest.mark.slow
def test_only_a_few_shards_are_on_the_local_disk_at_once(s3, scratch):
    saved("a.npy", np.random.default_rng(0).random((24, 2**15)))
    command = "convert", "a.npy", "--shard-size", "1100KiB", "--jobs", 2, "-o"
    invoke(*command, "out")
    cli(*command, f"{s3.url}/out", prefix=private_tmpfs("2400k", scratch))
    assert s3.snapshot("out") == snapshot("out")


def paused_writer(pool, url, rows):
    """A conversion that holds the output, and then waits to be told to go on."""
    holding, go_on = threading.Event(), threading.Event()

    def samples():
        holding.set()
        assert go_on.wait(100)
        yield from rows

    writing = pool.submit(mmaptool.write, url, samples())
    assert holding.wait(100)
    return writing, go_on


def test_a_second_writer_is_refused(s3):
    with ThreadPoolExecutor(1) as pool:
        first, go_on = paused_writer(pool, f"{s3.url}/out", [1, 2])
        refusal = invoke("convert", saved("a.npy", [3]), "-o", f"{s3.url}/out", "--force", code=None)
        go_on.set()
        first.result()
    assert "another conversion is writing" in refusal.stderr
    assert mmaptool.open(f"{s3.url}/out", cache="cache")["data"][:].tolist() == [1, 2]


@pytest.mark.filterwarnings("ignore:waiting up to")
def test_a_writer_that_falls_silent_is_taken_over_from_and_then_publishes_nothing(s3, scratch, override):
    override(internals.LEASES_THAT_LAPSE)
    mmaptool.convert(saved("a.npy", [3]), "out")
    with ThreadPoolExecutor(1) as pool:
        first, go_on = paused_writer(pool, f"{s3.url}/out", [1, 2])
        for witness in scratch.glob("mmaptool-lease-*"):  # as if it ran on another machine
            witness.unlink()
        second = invoke("convert", "a.npy", "-o", f"{s3.url}/out", code=None)
        go_on.set()
        with pytest.raises(mmaptool.MmaptoolError, match="took over"):
            first.result()
    assert second.returncode == 0 and s3.snapshot("out") == snapshot("out")


def wait_for_the_pause(s3, scratch, writing):
    while not any(method == "PAUSED" for method, *_ in s3.requests(only_look=True)):
        assert not writing.done(), writing.result()
        time.sleep(0.01)
    for witness in scratch.glob("mmaptool-lease-*"):  # as if it ran on another machine
        witness.unlink()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:waiting up to")
def test_a_writer_paused_as_it_deletes_spoils_no_later_dataset(s3, scratch, override):
    override(internals.LEASES_THAT_LAPSE)
    out = f"{s3.url}/out"
    mmaptool.convert(saved("old.npy", [1]), out)
    s3.requests(pause="DELETE .*/out/data/0")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(mmaptool.convert, saved("new.npy", [2]), out, update=True)
        wait_for_the_pause(s3, scratch, first)
        second = invoke("convert", "old.npy", "-o", out, "--update", code=None)
        s3.requests(go_on=True)
        with pytest.raises(mmaptool.MmaptoolError, match="took over"):
            first.result()
    assert "may still delete" in second.stderr and lists_only_what_is_there(s3)
    invoke("convert", "old.npy", "-o", out, "--update")
    assert mmaptool.open(out, cache="cache")["data"][:].tolist() == [1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:waiting up to")
def test_a_lease_that_is_renewed_too_late_is_not_held(s3, scratch, override):
    override(internals.LEASES_THAT_LAPSE)
    mmaptool.convert(saved("a.npy", [3]), "out")
    with ThreadPoolExecutor(1) as pool:
        first, go_on = paused_writer(pool, f"{s3.url}/out", [1, 2])
        s3.requests(pause="PUT .*lease-")
        go_on.set()
        wait_for_the_pause(s3, scratch, first)
        second = invoke("convert", "a.npy", "-o", f"{s3.url}/out", "--force", code=None)
        s3.requests(go_on=True)
        with pytest.raises(mmaptool.MmaptoolError, match="took over"):
            first.result()
    assert second.returncode == 0 and s3.snapshot("out") == snapshot("out")


@pytest.mark.slow
def test_a_living_writer_on_another_machine_is_refused(s3, scratch, override):
    override(internals.LEASES_RENEWED_OFTEN)
    with ThreadPoolExecutor(1) as pool:
        first, go_on = paused_writer(pool, f"{s3.url}/out", [1, 2])
        for witness in scratch.glob("mmaptool-lease-*"):
            witness.unlink()
        refusal = invoke("convert", saved("a.npy", [3]), "-o", f"{s3.url}/out", code=None)
        go_on.set()
        first.result()
    assert "another conversion is writing" in refusal.stderr


@pytest.mark.slow
def test_writers_that_race_leave_one_whole_dataset(s3, tmp_path):
    wanted, racers = [], []
    for number in range(4):
        mmaptool.convert(saved(f"{number}.npy", numbered(60) + number), f"out{number}", shard_rows=10)
        wanted.append(snapshot(f"out{number}"))
    for number in range(4):
        (tmp_path / f"machine{number}").mkdir()
        command = [*MMAPTOOL, "convert", f"{number}.npy", "-o", f"{s3.url}/out", "--shard-rows", "10", "--force"]
        env = os.environ | {"TMPDIR": str(tmp_path / f"machine{number}")}
        racers.append(subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True))
    said = [racer.communicate()[1] for racer in racers]
    assert all(racer.returncode == 0 or "is writing" in text for racer, text in zip(racers, said, strict=True)), said
    assert s3.snapshot("out") in wanted and not leftovers(s3)


def convert_when_told(told, environment, arguments, options):
    os.environ |= environment
    tempfile.tempdir = None
    told.wait()
    mmaptool.convert(*arguments, **options)


@linux_only
@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "split": "a=0.5,b=0.5"}], ids=["plain", "shuffled"])
def test_the_bytes_are_the_same_after_twenty_kills_with_errors_and_cuts(s3, scratch, options):
    options = options | {"shard_rows": 1000, "force": True}
    s3.put("in/a.csv", content := b"n,word\n" + b"".join(b"%d,w%d\n" % (n, n % 97) for n in range(6000)))
    Path("a.csv").write_bytes(content)
    mmaptool.convert("a.csv", "out", **options)
    mmaptool.convert(saved("old.npy", numbered(10)), f"{s3.url}/out")
    context, chance = multiprocessing.get_context("forkserver"), random.Random(14)
    context.set_forkserver_preload([__name__, "mmaptool.conversion.api", "pyarrow.csv", "pyarrow.fs"])
    kills = injected = 0
    while True:
        told = context.Event()
        arguments = told, dict(os.environ), (f"{s3.url}/in", f"{s3.url}/out"), options
        (process := context.Process(target=convert_when_told, args=arguments)).start()
        # At a count of requests, so that kills land throughout however busy the machine is.
        doom = {"victim": process.pid, "kill_at": chance.randrange(10, 110)} if kills < 20 else {}
        s3.requests(errors=0.04, cuts=0.04, **doom)
        told.set()
        process.join()
        injected += sum(each[0] == "FAULT" for each in s3.requests())
        assert process.exitcode in (0, -signal.SIGKILL) and lists_only_what_is_there(s3), f"after {kills} kills"
        if not process.exitcode:
            assert s3.snapshot("out") == snapshot("out") and not leftovers(s3)
            if kills == 20:
                break
        kills += bool(process.exitcode)
    assert injected > 40 and not list(scratch.glob("mmaptool-scratch-*"))


@pytest.mark.slow
def test_dask_workers_need_no_shared_disk(s3, tmp_path, tmp_path_factory, override):
    from tests.conversion.test_cluster import Cluster

    override(internals.A_UNIT_FOR_EACH_SHARD)
    for number in range(3):
        s3.put(f"in/{number}.npy", Path(saved(f"{number}.npy", numbered(50) + number)).read_bytes())
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_workers(2, prefix=private_tmpfs("1m", tmp_path))
        for name, options in [("plain", {}), ("mixed", {"shuffle": True, "split": "a=0.5,b=0.5"})]:
            mmaptool.convert("?.npy", name, shard_rows=40, **options)
            mmaptool.convert(f"{s3.url}/in", f"{s3.url}/{name}", shard_rows=40, scheduler=cluster.address, **options)
            assert s3.snapshot(name) == snapshot(name)


def test_fields_are_added_to_a_dataset_in_a_bucket(s3, tmp_path):
    scores = saved(tmp_path / "scores.npy", np.arange(25.0))
    for output in tmp_path / "here", f"{s3.url}/out":
        mmaptool.write(output, mixed_samples(25), shard_rows=10)
        mmaptool.convert(scores, output, add=True)
    invoke("copy", f"{s3.url}/out", tmp_path / "there")
    assert snapshot(tmp_path / "there") == snapshot(tmp_path / "here")
    assert not leftovers(s3)
