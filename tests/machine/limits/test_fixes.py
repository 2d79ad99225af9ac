import json
import re

import pytest

from mmaptool import plan
from tests.fit.hosts import as_keywords, container, finding, linux, macos, windows
from tests.support import ROOT, GiB, MiB, invoke_json, linux_only, run

CODES = re.findall(r"^\| `([a-z]+(?:-[a-z]+)+)` \|", (ROOT / "docs/a-job-died.md").read_text(encoding="utf-8"), re.M)
SHARED = {"shape": 3 * GiB, "layout": "python-shm"}
MANY_FILES = {"shape": GiB, "files": 3000}


@pytest.mark.parametrize(
    ("code", "host", "job", "words"),
    [
        ("shm-full", container(), SHARED, "docker run --shm-size=4g"),
        ("shm-full", container("kubernetes"), SHARED, "emptyDir: {medium: Memory, sizeLimit: 4Gi}"),
        ("shm-full", linux(shm=GiB), SHARED, "mount -o remount,size=4g /dev/shm"),
        ("shm-full", linux() | {"shm": {"total": 8 * GiB, "free": GiB}}, SHARED, "size=11g"),
        ("host-oom-kill", container(memory=GiB), {"reserve": "3g"}, "docker run --memory=4g"),
        ("host-oom-kill", container("kubernetes", memory=GiB), {"reserve": "3g"}, "resources.limits.memory: 4Gi"),
        ("host-oom-kill", container("slurm", memory=GiB), {"reserve": "3g"}, "#SBATCH --mem=4G"),
        ("host-oom-kill", linux(8 * GiB, environment="wsl2"), {"reserve": "9.5g"}, "memory=13GB under [wsl2]"),
        ("host-oom-kill", container(memory=GiB, ram=8 * GiB), {"reserve": "10g"}, "a machine with 13 GiB"),
        ("commit-limit", windows(), {"reserve": "39.5g"}, "size to 20480 MB"),
        (
            "commit-limit",
            linux(commit={"limit": 32 * GiB, "used": GiB, "overcommit_mode": 2}),
            {"reserve": "39g"},
            f"vm.overcommit_kbytes={49 * 2**20}",
        ),
        ("open-files", linux(), MANY_FILES, "ulimit -n 4096"),
        ("open-files", linux(limits={"open_files": {"soft": 1024, "hard": 3500}}), MANY_FILES, "ulimit -n 3500"),
        ("open-files", container(open_files={"soft": 99, "hard": 99}), MANY_FILES, "docker run --ulimit nofile=4096"),
        ("map-count", container(), {"files": 70_000}, "vm.max_map_count=131072, outside the container"),
    ],
)
def test_the_fix_is_in_the_terms_of_the_place(code, host, job, words):
    report = plan(**{"shape": MiB, "dtype": "uint8", "host": host, **job})
    assert [fix.text for fix in finding(report, code).fixes if words in fix.text]


@pytest.fixture
def fixes_on(tmp_path):
    def fixes(code, host):
        (tmp_path / "host.json").write_text(json.dumps(host))
        saved = ["--host", tmp_path / "host.json"] if host else []
        return [fix["text"] for fix in invoke_json("explain", "--code", code, *saved)["fixes"]]

    return fixes


def test_an_unknown_amount_never_lowers_the_limit(fixes_on):
    assert "size=64g" in fixes_on("shm-full", linux())[0]
    assert "--mem=16G" in fixes_on("host-oom-kill", container("slurm", memory=8 * GiB))[0]


@pytest.mark.parametrize("code", CODES)
def test_every_code_has_a_fix_whatever_is_unknown(fixes_on, code):
    for host in (None, {"platform": "linux"}, {"platform": "windows"}, linux(), windows(), macos()):
        texts = fixes_on(code, host)
        assert texts and "None" not in " ".join(texts)


@linux_only
@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize("hard", [None, 4 * GiB])
def test_the_file_size_fix_is_enough_in_any_shell(shell, hard):
    host = linux(limits={"file_size": {"soft": GiB, "hard": hard}})
    fix = finding(plan(**SHARED, dtype="uint8", host=host), "shm-full").fixes[0].text
    limited = ["prlimit", f"--fsize={GiB}:{hard or 'unlimited'}", shell, "-c"]
    assert int(run([*limited, f"{fix} && prlimit --fsize --raw --noheadings -o SOFT"]).stdout) >= 3 * GiB


def test_no_memory_at_all_is_raised_to_the_need():
    found = finding(plan(shape=MiB, dtype="uint8", host=container(), memory=0), "host-oom-kill")
    assert found.fixes[0].text == "docker run --memory=192m"
    assert "leave --memory out for no limit" in found.message


@pytest.mark.parametrize("memory", range(384, 1025, 64))
def test_the_most_that_fit_is_one_number_whichever_limit_it_cures(memory):
    job = {"shape": "1e5,3,224,224", "dtype": "uint8", "workers": 8, "batch_size": 256}
    job |= {"host": container(), "memory": memory * MiB, "shm_size": "512m"}
    report = plan(**job)
    most = {"--workers": report.capacity.max_workers, "--batch-size": report.capacity.max_batch_size}
    changes = {fix.options for found in report.findings for fix in found.fixes if set(fix.options) & set(most)}
    assert changes == {(option, str(count)) for option, count in most.items() if count is not None}
    assert all(plan(**job | as_keywords(options)).verdict == "fits" for options in changes)


@pytest.mark.parametrize("what_if", [{}, {"gpu_memory": "900g"}])
def test_a_gpu_that_shares_ram_is_one_pool_with_it(what_if):
    def ram_limit(size, ranks, gpu):
        host = linux(120 * GiB, swap=999 * GiB, gpus=[gpu] * ranks)
        report = plan(shape=size * GiB, dtype="uint8", layout="gpu", ranks=ranks, host=host, **what_if)
        return next(limit for limit in report.to_dict()["limits"] if limit["name"] == "RAM")

    for size, ranks, verdict in [(25, 1, "fits"), (25, 3, "fails"), (500, 1, "fails")]:
        shared, apart = ram_limit(size, ranks, {"unified": True}), ram_limit(size, ranks, {"free": 900 * GiB})
        assert shared["needed"] - apart["needed"] == pytest.approx(ranks * size * GiB, abs=ranks * GiB)
        assert shared["verdict"] == verdict


@pytest.mark.parametrize("limit", ["address_space", "data"])
def test_macos_holds_mapped_files_to_its_rlimits(limit):
    host = macos() | {"limits": {limit: {"soft": 500 * GiB}}}
    assert finding(plan(shape=600 * GiB, dtype="uint8", host=host), "address-space").verdict == "fails"
    assert finding(plan(shape=GiB, dtype="uint8", host=host), "address-space").verdict == "tight"
