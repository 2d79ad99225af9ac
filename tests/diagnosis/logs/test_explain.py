import bz2
import gzip
import json
import lzma
import random
import re
import tempfile
import textwrap
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmaptool.diagnosis.logs.rules import RULES
from tests.support import ROOT, GiB, cli, cli_json, invoke, invoke_json

GPU_OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of 8 GiB"
SHM_WRITE = "RuntimeError: unable to write to file </torch_1_2_3>: No space left on device (28)"
NOISE = [
    "Epoch 3:  45%|████▌     | 450/1000 [01:02<01:15,  7.2it/s, loss=0.23]\rEpoch 3:  46%|████▌     | 460/1000",
    "config: DataLoader(batch_size=32, pin_memory=True, shared_memory=False) mmap=True",
    "\x1b[32mINFO\x1b[0m iter 1455 error: 0.137 memory: 10240 time: 0.28",
    "node1:12:40 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct",
    "Lower the batch size if you get CUDA out of memory errors",
    "saved checkpoint to /data/run-137/last.pt",
]


def findings(log):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log").write_bytes(log.encode() if isinstance(log, str) else log)
        return invoke_json("explain", Path(folder, "log"), code=None)["findings"]


def codes(log):
    return [finding["code"] for finding in findings(log)]


def prefixed(text, prefix):
    return "\n".join(prefix + line for line in text.split("\n"))


def cut(text, width):
    return "\n".join(line[start : start + width] for line in text.split("\n") for start in range(0, len(line), width))


def buried(text, seed=0):
    choose = random.Random(seed).choices
    return "\n".join([*choose(NOISE, k=30), text, *choose(NOISE, k=10), ""])


DISGUISES = {
    "alone": lambda text: text,
    "buried": buried,
    "prefixed": lambda text: buried(prefixed(text, "2025-01-02 10:00:01,123 [rank3]: \x1b[31m")),
    "cut": lambda text: buried(prefixed(cut(text, 60), "[rank0]: ")),
    "wrapped": lambda text: buried("\n".join(textwrap.fill(line, 72) for line in text.split("\n"))),
    "docker json": lambda text: "\n".join(json.dumps({"log": f"{line}\n"}) for line in buried(text).split("\n")),
    "powershell": lambda text: buried(text).replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_public_messages(public_data, disguise, tmp_path):
    host, log = tmp_path / "host.json", tmp_path / "log"
    host.write_text('{"platform": "linux"}')  # which spares probing this machine for each message
    for line in (public_data / "errors.jsonl").read_text(encoding="utf-8").splitlines():
        message = json.loads(line)
        text = DISGUISES[disguise](message["text"])
        log.write_bytes(text.encode() if isinstance(text, str) else text)
        found = invoke_json("explain", log, "--host", host, code=None)["findings"]
        assert (found[0]["code"] if found else "not-memory") in message["causes"], message
        if message["bytes"]:
            assert found[0]["bytes"] == pytest.approx(message["bytes"], rel=0.01), message


@pytest.mark.parametrize(
    ("message", "code", "size"),
    [
        ("Out of memory allocating 200,000,000,000 bytes (allocated so far: 4,096 bytes).", "gpu-oom", 2 * 10**11),
        (
            "Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.15GiB (rounded to 1233125376)",
            "gpu-oom",
            1233125376,
        ),
        ("OOM when allocating tensor with shape[10,20] and type float on /device:GPU:0", "gpu-oom", 800),
        ("OOM when allocating tensor with shape[10] and type double on /device:CPU:0", "host-alloc-refused", 80),
        ("Cuda Error in allocate: 2 (out of memory)", "gpu-oom", None),
        ("MemoryError: Unable to allocate 4. GiB for an array with shape (247985, 2)", "host-alloc-refused", 2**32),
        ("pyarrow.lib.ArrowMemoryError: realloc of size 2147483648 failed", "host-alloc-refused", 2**31),
        ("NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory", "pinned-alloc", None),
        (
            "    return data.pin_memory(device)\n    ^^^^^^\nRuntimeError: CUDA error: out of memory",
            "pinned-alloc",
            None,
        ),
        ("    ForkingPickler(file, protocol).dump(obj)\nMemoryError", "pickled-data", None),
        ("    x = pickle.load(file)\n_pickle.UnpicklingError: pickle data was truncated", "file-truncated", None),
        ("OSError: [WinError 1455] Le fichier d’échange est trop petit", "commit-limit", None),  # noqa: RUF001
        ("OSError: [Errno 28] Auf dem Gerät ist kein Speicherplatz mehr verfügbar: '/dev/shm/x'", "shm-full", None),
        ("OSError: [Errno 28] No space left on device: '/data/last.pt'", "disk-full", None),
        ("Resource exhausted: Out of memory while trying to allocate 68852648264 bytes.", "gpu-oom", 68852648264),
        (r'OSError: [WinError 1455] Error loading "C:\lora-train\mysql\cudnn.dll"', "commit-limit", None),
        ("OSError: [Errno 28] No space left on device: '/media/usb/a.npy'", "disk-full", None),
        ("Killed" + "\n." * 99 + "\nJOB 1 ON n1 CANCELLED DUE TO TIME LIMIT", "host-oom-kill", None),
        ("ValueError: too many fds", "open-files", None),
        (" 45%|██ | 4/9 [00:01<00:02, 3it/s]Killed", "host-oom-kill", None),
        ("./run.sh: line 12: 31337 Killed                  python train.py", "host-oom-kill", None),
        ("    Last State:     Terminated\n      Reason:       OOMKilled", "host-oom-kill", None),
        ("1234567      train  gpu  4 OUT_OF_ME+    0:125", "host-oom-kill", None),
        ("failed (exitcode: -7) local_rank: 0 (pid: 37386)", "shm-full", None),
        ('    "\\u001b[0;31mMemoryError\\u001b[0m: "', "host-alloc-refused", None),
    ],
)
def test_kinds_of_message(message, code, size):
    first = findings(buried(message))[0]
    assert (first["code"], first["bytes"]) == (code, size)


@pytest.mark.parametrize(
    "message",
    [
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
        "OSError: [Errno 24] inotify instance limit reached",
        "RuntimeError: unable to mmap 4976698672 bytes from file <m.safetensors>: No such device (19)",
        "RuntimeError: unable to open shared memory object </torch_1_2> in read-write mode: Permission denied (13)",
        "pcieport 0000:00:1c.0: PCIe Bus Error: severity=Corrected",
        "429 RESOURCE_EXHAUSTED: Quota exceeded",
        "ValueError: cannot reshape array of size 10 into shape (3,4)",
        '"OOMKilled": false,\n"ExitCode": 137',
        "*** STEP 1.0 ON n1 CANCELLED AT 2025-01-01T00:00:00 DUE TO TIME LIMIT ***\nsrun: error: n1: task 0: Killed",
        '  File "a.py", line 3, in f\n    check("CUDA out of memory")\nKeyError: 3',
        "    except torch.cuda.OutOfMemoryError:",
        "tests/test_oom.py::test_cuda_out_of_memory PASSED",
        "mutants: 12 killed",
        "[2025-01-01 10:00:00] the process finished with exit code 1\n37%|███",
        "",
    ],
)
def test_look_alikes(message):
    assert codes(message) == codes(buried(message)) == []


def test_no_wording_slows_the_search_with_a_clue_that_any_log_holds():
    assert min(len(wording.clue) for rule in RULES for wording in rule.wordings) >= 4


@pytest.mark.parametrize("width", range(40, 110, 3))
def test_wrapped_anywhere(width):
    [found] = findings(prefixed(cut(GPU_OOM, width), "0: "))
    assert (found["code"], found["bytes"]) == ("gpu-oom", 2.5 * 2**30)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("gbk"),
    ],
)
def test_encodings(encode):
    [found] = findings(encode("开始\r\na\rb\r\nOSError: [WinError 1455] 页面文件太小\r\n"))
    assert (found["code"], found["evidence"][0]["line"]) == ("commit-limit", 3)


def test_unfinished_gzip_is_read_as_far_as_it_goes(tmp_path):
    (tmp_path / "log").write_bytes(gzip.compress(buried(GPU_OOM).encode())[:-12])
    result = invoke("explain", tmp_path / "log")
    assert result.stdout.startswith("gpu-oom") and "only in part" in result.stderr


def test_ranks_are_merged_and_keep_their_own_tracebacks():
    calls = {0: "    x = x.pin_memory()", 1: "    y = model(x)", 2: "    y = model(x)"}
    log = [f"[rank{rank}]: {call}" for rank, call in calls.items()]
    log += [f"[rank{rank}]: RuntimeError: CUDA error: out of memory" for rank in calls]
    [found] = findings("\n".join(log))
    assert found["code"] == "pinned-alloc"
    assert [(item["line"], item["count"]) for item in found["evidence"]] == [(4, 1), (5, 2)]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["Killed", GPU_OOM], ["gpu-oom", "host-oom-kill"]),
        (["Bus error (core dumped)", "OSError: [Errno 122] Disk quota exceeded"], ["disk-full"]),
        (["ValueError: cannot mmap an empty file", "OSError: Disk quota exceeded"], ["disk-full", "file-truncated"]),
        (["WARNING: CUDA out of memory, skipping the batch", SHM_WRITE], ["shm-full", "gpu-oom"]),
        (["Using synchronous transfer as pinned memory (512 bytes) failed", GPU_OOM], ["gpu-oom", "pinned-alloc"]),
    ],
)
def test_root_cause_comes_first(lines, expected):
    assert codes("\n".join(lines)) == expected


def test_several_causes_are_told_apart():
    found = findings("Bus error (core dumped)")
    assert [(item["code"], item["certainty"]) for item in found] == [
        ("shm-full", "likely"),
        ("file-truncated", "possible"),
        ("disk-full", "possible"),
    ]
    assert len({item["check"] for item in found}) == 3


@pytest.mark.parametrize("lines_before", range(1305, 1316))
def test_message_across_a_block_boundary(lines_before):
    message = "    x = x.pin_memory()\n" + cut(
        "RuntimeError: in thread 3, for the device 0, CUDA error: out of memory", 55
    )
    [found] = findings(("." * 99 + "\n") * lines_before + message + "\n" + ("." * 99 + "\n") * 20)
    [evidence] = found["evidence"]
    assert (found["code"], evidence["line"], evidence["count"]) == ("pinned-alloc", lines_before + 2, 1)


@pytest.mark.parametrize("filler", ["step 1 loss 0.25\n", "45%|###| 4/9\r", "x"])
def test_memory_does_not_grow_with_the_log(filler):
    def peak(size):
        log = gzip.compress((filler * (size // len(filler)) + " " + GPU_OOM).encode(), 1)
        tracemalloc.start()
        [found] = findings(log)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert "CUDA out of memory" in found["evidence"][0]["text"]
        assert len(found["evidence"][0]["text"]) < 500
        return most

    peak(0)  # The first search also imports and compiles.
    small = 3 * 2**19 if filler == "x" else 2**19  # Both ends of an enormous line are held.
    assert peak(small * 5 // 2) < peak(small) + 2**18


@given(st.lists(st.sampled_from([*NOISE, GPU_OOM[:60], "\n", "\r", '{"log": ', '"', "İ", "Killed"]) | st.text()))
def test_any_text_is_read(parts):
    text = "".join(parts) + "\n\n" + SHM_WRITE
    assert "shm-full" in codes(b"\n" + text.encode(errors="replace"))


def test_command_quotes_the_log_as_text(tmp_path):
    log = tmp_path / "job.log"
    log.write_text(buried(f"[bold]\a {GPU_OOM}"), encoding="utf-8")
    output = " ".join(invoke("explain", log).stdout.split())
    assert output.startswith("gpu-oom")
    assert r"line 31: [bold]\x07 torch.OutOfMemoryError" in output
    assert "2.5 GiB" in output


def test_saved_host_gives_its_limit_and_fixes(tmp_path):
    host = {"platform": "linux", "environment": "docker", "shm": {"total": 2**26, "free": 2**25}}
    (tmp_path / "host.json").write_text(json.dumps(host))
    [found] = cli_json("explain", "-", "--host", tmp_path / "host.json", input=SHM_WRITE)["findings"]
    assert found["host_limit"] == "/dev/shm: 32 MiB free of 64 MiB"
    assert any("--shm-size" in fix["text"] for fix in found["fixes"])


def test_unexplained_death_exits_1():
    result = cli("explain", input="RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly", code=1)
    assert "line 1" in result.stdout
    assert "mmaptool watch" in result.stdout


def test_codes_are_described():
    refusal = invoke("explain", "--code", "oom", code=2).stderr
    every_code = refusal.partition("choose from ")[2].strip().split(", ")
    assert "shm-full" in every_code
    page = (ROOT / "docs" / "a-job-died.md").read_text(encoding="utf-8")
    for code in every_code:
        described = invoke_json("explain", "--code", code)
        assert f"| `{code}` | {described['message']} |" in page
        assert described["meaning"] and described["check"]


def test_a_refusal_of_our_own_is_known_by_its_code():
    assert codes("NoRoomError: 2 GiB of shared memory cannot fit (open-files): needs 9 open files") == ["open-files"]


@pytest.mark.parametrize(
    ("message", "code", "size"),
    [
        ("RuntimeError: One of the subprocesses has abruptly died during map operation.", "host-oom-kill", None),
        ("MaybeEncodingError: Error sending result: '[array([1])]'. Reason: 'MemoryError()'", "pickled-data", None),
        ("_pickle.PicklingError: Could not serialize object: MemoryError: ", "pickled-data", None),
        ("MemoryError when serializing dict item 'data'", "pickled-data", None),
        ("    return Pickler.dump(self, obj)\nMemoryError", "pickled-data", None),
        ("box systemd[1]: app.scope: systemd-oomd killed 12 process(es) in this unit.", "host-oom-kill", None),
        ("systemd-oomd[22]: Killed /a.service due to memory used (32305) / total (33046)", "host-oom-kill", None),
        (
            "[ 46.04] __vm_enough_memory: pid: 9, comm: python, bytes: 2147483648 not enough",
            "host-alloc-refused",
            2**31,
        ),
        ("__vm_enough_memory: pid: 19, comm: python, no enough memory for the allocation", "host-alloc-refused", None),
        ("RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with", "cuda-after-fork", None),
    ],
)
def test_deaths_reported_at_second_hand(message, code, size):
    first = findings(buried(message))[0]
    assert (first["code"], first["bytes"]) == (code, size)


SLURM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch."


@pytest.mark.parametrize(
    ("log", "named", "absent"),
    [
        ("Killed", "mmaptool check -- COMMAND", "SIZE"),
        (SLURM_KILL, "#SBATCH --mem", "docker"),
        ("SLURM_MEM_PER_CPU=4096\n" + SLURM_KILL, "#SBATCH --mem-per-cpu", "--mem "),
        (f"{SHM_WRITE}\nsrun: error: n1: task 0: Exited with exit code 1", "administrators", "docker"),
        ("    Last State:     Terminated\n      Reason:       OOMKilled", "resources.limits.memory", "SBATCH"),
        ('"OOMKilled": true,', "docker run --memory", "SBATCH"),
        ("=>> PBS: job killed: mem 9000kb exceeded limit 8000kb", "#PBS -l mem", "docker"),
        ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.", "#BSUB -M", "docker"),
    ],
)
def test_the_fix_is_for_the_place_that_the_log_shows(log, named, absent):
    fixes = [fix["text"] for fix in findings(log)[0]["fixes"] if "mmaptool run" not in fix["text"]]
    assert named in fixes[0] and absent not in " ".join(fixes)


@pytest.mark.parametrize(
    ("log", "places"),
    [
        (SHM_WRITE, [0]),
        ("RuntimeError: DataLoader worker (pid 12) is killed by signal: Bus error.", [0]),
        ("RuntimeError: received 0 items of ancdata", [0]),
        (f"    data.share_memory_()\n{SHM_WRITE}", [1]),
        (f"kubelet\n    data.share_memory_()\n{SHM_WRITE}", [0]),
        (f"mmaptool run: shared tensors avoid /dev/shm\n{SHM_WRITE}", []),
        (f"Error: failed to extend /dev/shm/nccl-a to 9637892 bytes\n{SHM_WRITE}", []),
        ("Bus error (core dumped)", []),
        ("OSError: [Errno 24] Too many open files", [0]),
        ("OSError: [Errno 23] Too many open files in system", []),
    ],
)
def test_run_is_offered_only_for_what_it_cures(log, places):
    fixes = findings(log)[0]["fixes"]
    assert [place for place, fix in enumerate(fixes) if "`mmaptool run -- COMMAND`" in fix["text"]] == places


def test_a_target_or_a_what_if_gives_the_fix_its_number(tmp_path):
    (tmp_path / "log").write_text(SLURM_KILL)
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH -c 4\n#SBATCH --mem-per-cpu=2G\n")
    for options, fix in [
        (["--target", tmp_path / "job.sh"], "job.sh line 3: change it to `#SBATCH --mem-per-cpu=4G`"),
        (["--memory", "1g", "--platform", "linux"], "#SBATCH --mem=2G"),
    ]:
        assert invoke_json("explain", tmp_path / "log", *options)["findings"][0]["fixes"][0]["text"].endswith(fix)


def test_all_of_a_node_is_not_a_limit_of_nothing(tmp_path):
    (tmp_path / "log").write_text(SLURM_KILL)
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH --mem=0\n")
    found = invoke_json("explain", tmp_path / "log", "--target", tmp_path / "job.sh")["findings"][0]
    assert found["host_limit"] is None
    assert "use a node with more" in found["fixes"][0]["text"]


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("RuntimeError: Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", "gpu-oom"),
        ("zeMemAllocDevice: ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY", "gpu-oom"),
        ("Native API returns: -4 (PI_ERROR_MEM_OBJECT_ALLOCATION_FAILURE)", "gpu-oom"),
        ("vkAllocateMemory: VK_ERROR_OUT_OF_DEVICE_MEMORY", "gpu-oom"),
        ("level_zero backend failed with error: 38 (UR_RESULT_ERROR_OUT_OF_HOST_MEMORY)", "host-alloc-refused"),
    ],
)
def test_the_constants_of_other_gpu_runtimes(message, code):
    assert codes(buried(message))[0] == code


@pytest.mark.parametrize(
    ("message", "least"),
    [
        ("ValueError: The configured object store size (10.24 GB) exceeds /dev/shm size (8.0 GB).", 10.24e9),
        ("/dev/shm has only 67108864 bytes available. Increase it by passing '--shm-size=30.5gb'", 30.5 * GiB),
        ("WARNING: using /tmp because /dev/shm has only 17179869184 bytes available.", 16 * GiB),
        ('Usage of EmptyDir volume "dshm" exceeds the limit "16Gi".', 16 * GiB),
    ],
)
def test_shm_is_made_larger_than_the_log_shows_it(message, least):
    number, unit = re.search(r"(\d+)([mg])i?}?$", findings(buried(message))[0]["fixes"][0]["text"].lower()).groups()
    assert least < int(number) * {"m": 2**20, "g": GiB}[unit]


@pytest.mark.parametrize(
    ("volume", "message", "sizes"),
    [
        ("64Mi", SHM_WRITE, ["1Gi"]),
        ("1Gi", SHM_WRITE, ["8Gi", "9Gi"]),
        ("64Mi", "ValueError: The configured object store size (10.24 GB) exceeds /dev/shm size", ["12Gi", "14Gi"]),
        ("64Mi", "Error: failed to extend /dev/shm/nccl-a to 1073741824 bytes", ["5Gi", "7Gi"]),
    ],
)
def test_a_pods_shm_is_never_made_larger_than_its_memory(tmp_path, volume, message, sizes):
    (tmp_path / "log").write_text(message)
    (tmp_path / "pod").write_text(
        "kind: Pod\nspec:\n  containers:\n  - resources: {limits: {memory: 2Gi}}\n"
        "    volumeMounts: [{name: shm, mountPath: /dev/shm}]\n"
        f"  volumes: [{{name: shm, emptyDir: {{medium: Memory, sizeLimit: {volume}}}}}]"
    )
    fixes = invoke_json("explain", tmp_path / "log", "--target", tmp_path / "pod")["findings"][0]["fixes"]
    fix = fixes[1 if message == SHM_WRITE else 0]["text"]
    assert re.findall(r"`(\w+): (\w+)`", fix) == list(zip(["sizeLimit", "memory"], sizes, strict=False))


UNFINISHED = "RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 704 vs 598"


@pytest.mark.parametrize("call", ["pickler.dump(obj)", "zip_file.write_record(name, storage, num_bytes)"])
def test_a_save_that_ran_out_of_ram_is_no_full_disk(call):
    frame = f'  File "/env/torch/serialization.py", line 9, in _save\n    {call}\n'
    found = findings(f"{frame}MemoryError\n\nDuring handling of the above exception:\n\n{UNFINISHED}")
    assert [item["code"] for item in found if item["certainty"] != "possible"] == ["host-alloc-refused"]
    assert "disk-full" not in [item["code"] for item in found]
    assert codes(UNFINISHED)[0] == "disk-full"
    assert codes(f"PytorchStreamWriter failed writing file data/0: file write failed\n{UNFINISHED}") == ["disk-full"]


NO_MAPPING = "RuntimeError: Couldn't open shared file mapping: <torch_57_15>, error code: <1455>"


@pytest.mark.parametrize("options", [[], ["--platform", "windows", "--memory", "192g"]])
@pytest.mark.parametrize(
    ("log", "is_shared"),
    [
        (f"    data.share_memory_()\n{NO_MAPPING}", True),
        ("    self._mmap = mmap.mmap(-1, size, tagname=temp_name)\nOSError: [WinError 1455] The paging file", True),
        (f'  File "C:\\torch\\utils\\data\\_utils\\collate.py", line 1, in collate_tensor_fn\n{NO_MAPPING}', False),
    ],
)
def test_a_shared_tensor_gets_its_cure_first_and_no_guessed_pagefile(tmp_path, options, log, is_shared):
    (tmp_path / "log").write_text(log)
    fixes = [fix["text"] for fix in invoke_json("explain", tmp_path / "log", *options)["findings"][0]["fixes"]]
    assert ("shared_tensor" in fixes[0]) == is_shared
    [pagefile] = [fix for fix in fixes if "pagefile" in fix]
    assert "mmaptool plan" in pagefile and not re.search(r"\d", pagefile)


def test_only_the_ends_of_an_enormous_line_are_searched(tmp_path):
    log = tmp_path / "log.gz"
    log.write_bytes(gzip.compress(b". " * 2**21 + f" {GPU_OOM}\n".encode(), 1))
    result = invoke("explain", log)
    assert "gpu-oom" in result.stdout and "were not searched" in result.stderr
    log.write_bytes(gzip.compress(b"." * 2**21 + f" {GPU_OOM} ".encode() + b"." * 2**21, 1))
    assert "fold -w" in invoke("explain", log, code=2).stderr
    log.write_bytes(b"A" * 2**22)
    assert "No known memory failure" in invoke("explain", log, code=1).stdout


def test_shared_list_comes_first_only_for_a_worker_that_was_killed():
    of_a_worker = findings("RuntimeError: DataLoader worker (pid 12) is killed by signal: Killed.")[0]["fixes"]
    of_any_process = findings("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=1.0")[0]["fixes"]
    assert "mmaptool.shared_list" in of_a_worker[0]["text"]
    assert of_a_worker[0] in of_any_process[1:] and of_a_worker[0] not in of_a_worker[1:]


@pytest.mark.parametrize(
    ("harmless", "failure", "expected"),
    [
        ("status 0x00000000", "status 0xC0000017", "host-alloc-refused"),
        ("exit 137", "exited 137", "host-oom-kill"),
        ("done", SHM_WRITE, "shm-full"),
        ("signal=0.5", "signal 9", "host-oom-kill"),
        ("exit code 200", "exit code 137", "host-oom-kill"),
        ("error=1.37", "] error 137", "host-oom-kill"),
    ],
)
def test_failure_among_lines_with_random_ids(harmless, failure, expected):
    chance = random.Random(0)
    lines = [f"request {chance.getrandbits(128):032x}: {harmless}" for _ in range(12_000)]
    lines[11_000] = lines[11_000].replace(harmless, failure)
    found = findings("\n".join(lines))[0]
    assert (found["code"], found["evidence"][0]["line"]) == (expected, 11_001)


@pytest.mark.parametrize("tasks", ["task 0", "tasks 0-3", "tasks 0,2", "tasks 0-1,4,6-7"])
@pytest.mark.parametrize("node", ["gpu-07", "cuda3", "node12"])
def test_slurms_kill_is_of_the_host_whatever_the_node_is_called(node, tasks):
    assert codes(f"srun: error: {node}: {tasks}: Out Of Memory") == ["host-oom-kill"]
