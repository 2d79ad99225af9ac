"""Sets the answers of `mmaptool check` beside what happens to training scripts under real limits. Linux only.

Example: python scripts/proof/check.py --results check.jsonl

It needs Pillow, Accelerate, Lightning and transformers, and for cgroups the --runner that `scripts/proof` describes.

A script's need is the greatest that is sampled in three runs with no limit. `check` judges it for 0.8 and 1.3 times the
need of one limit. Under one of those, the script must survive with the `max_workers` that `check` gave, and should die
with three more. It then runs as it is at 1.3 times the need, and at 0.8 times if the verdict there is not `fails`.
"""

import argparse
import csv
import fcntl
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from real_run import RESULT_MARK
from scenarios import SETS

HERE = Path(__file__).parent
SHORT, AMPLE = 0.8, 1.3  # the limit, over the need
MOST_FALSE_ALARMS, MOST_RAM_ERROR, NEAR = 0.05, 0.10, 2
ATTEMPTS = 3  # the need is the greatest, since the shuffle and the heap differ from run to run
UNSHARE = ["unshare", "-m"] if os.geteuid() == 0 else ["unshare", "-rm"]
MiB = 2**20


class NotYetRunError(Exception):
    pass


class Record:
    """Every run so far, in a file that several of these processes may add to."""

    def __init__(self, arguments):
        self.arguments, self.for_runner = arguments, []
        lines = arguments.results.read_text().splitlines() if arguments.results.exists() else []
        self.results = {json.dumps(entry["key"]): entry["result"] for entry in map(json.loads, lines)}

    def add(self, key, result):
        self.results[json.dumps(key)] = result
        with self.arguments.results.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            print(json.dumps({"key": key, "result": result}), file=file)

    def get(self, key, make):
        if json.dumps(key) not in self.results and not self.arguments.report and (result := make()):
            self.add(key, result)
        if json.dumps(key) not in self.results:
            raise NotYetRunError
        if "error" in (result := self.results[json.dumps(key)]):
            print(f"{key}: {result['error']}", file=sys.stderr)
            raise NotYetRunError
        return result

    def real(self, scenario, workers=(), limit=None, attempt=0):
        """The script itself. `workers` is for each of its loaders."""
        limits = {"shm": None, "memory": None} | ({scenario.limit: limit} if limit else {})
        key = ["real", scenario.name, list(workers), limit, attempt]
        run = {"key": key, "command": scenario.command(workers), **limits}
        if limits["memory"]:
            return self.get(key, lambda: self.for_runner.append(run))
        return self.get(key, lambda: next(execute([run], lambda words: [*self.arguments.prefix, *UNSHARE, *words]))[1])

    def check(self, scenario, limit, *, for_real):
        """`for_real` puts check itself under a /dev/shm of that size, in place of telling it the size."""
        options, under = ["--memory", limit, "--shm-size", "8g"], []
        if scenario.limit == "shm":
            options = ["--memory", "16g", "--shm-size", limit]
        if scenario.limit == "shm" and for_real:
            mount = f'mount -t tmpfs -o size={limit} tmpfs /dev/shm && exec "$@"'
            options, under = [], [*UNSHARE, "sh", "-c", mount, "-"]
        words = [sys.executable, "-m", "mmaptool", "check", "--json", *options, *scenario.options.split()]

        def make():
            command = [*self.arguments.prefix, *under, *map(str, words), "--", *scenario.command()]
            ended = subprocess.run(command, capture_output=True, text=True)
            return json.loads(ended.stdout) if ended.returncode in (0, 1) else {"error": ended.stderr[-2000:]}

        answer = self.get(["check", scenario.name, limit], make)
        # The programs take the training loader's workers first, but Lightning makes that loader last.
        return answer | {"loaders": answer["loaders"][:: -1 if "lightning" in scenario.script else 1]}

    def use_runner(self):
        runs, self.for_runner = self.for_runner, []
        if runs and self.arguments.runner:
            for key, result in execute(runs, lambda words: [*shlex.split(self.arguments.runner), shlex.join(words)]):
                self.add(key, result)
        return any(json.dumps(run["key"]) in self.results for run in runs)


def execute(runs, wrap):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(runs, file)
        file.flush()
        words = [sys.executable, str(HERE / "real_run.py"), file.name]
        with subprocess.Popen(wrap(words), stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                if RESULT_MARK in line:
                    entry = json.loads(line.partition(RESULT_MARK)[2])
                    yield entry["run"]["key"], entry["result"]


def score(record, scenario):
    """Survival is taken to be monotonic: what runs with more workers, or in less room, runs with fewer or in more."""
    unlimited = [record.real(scenario, attempt=attempt) for attempt in range(ATTEMPTS)]
    rams = [run["ram"] for run in unlimited]
    need = max(run["shm"] for run in unlimited) if scenario.limit == "shm" else max(rams)
    limits = {factor: int(need * factor) // 4096 * 4096 for factor in (SHORT, AMPLE)}
    answers = {factor: record.check(scenario, limit, for_real=factor == SHORT) for factor, limit in limits.items()}
    own = [loader["workers"] for loader in answers[AMPLE]["loaders"]]
    # The edge is sought under the short limit, where max_workers is the fix, unless no number of workers is.
    is_short = scenario.edge == "short" and answers[SHORT]["loaders"] and answers[SHORT]["loaders"][0]["max_workers"]
    factor = SHORT if is_short else AMPLE
    first, *rest = [loader["max_workers"] or 0 for loader in answers[factor]["loaders"]]
    others = [min(most, workers) for most, workers in zip(rest, own[1:], strict=True)]
    wanted = {"most": ([first, *others], limits[factor]), "beyond": ([first + NEAR + 1, *others], limits[factor])}
    if is_short or [first, *others] < own or answers[AMPLE]["verdict"] != "fits":
        wanted["ample"] = (own, limits[AMPLE])
    if answers[SHORT]["verdict"] != "fails":
        wanted["short"] = (own, limits[SHORT])
    runs = {}
    for name, (workers, limit) in wanted.items():
        try:
            runs[name] = record.real(scenario, workers, limit)["survived"]
        except NotYetRunError:
            continue
    if len(runs) < len(wanted):
        raise NotYetRunError
    ran_ample, ran_short = runs.get("ample", runs["most"]), runs.get("short", False)
    died_under = [answers[at]["verdict"] for at, ran in ((SHORT, ran_short), (AMPLE, ran_ample)) if not ran]
    return {
        "scenario": scenario.name,
        "script": scenario.script,
        "limit": "cgroup" if scenario.limit == "memory" else "/dev/shm",
        "need_mib": round(need / MiB, 1),
        "at_0.8": answers[SHORT]["verdict"],
        "at_1.3": answers[AMPLE]["verdict"],
        "ran_at_1.3": ran_ample,
        "false_fit": "fits" in died_under,
        "died_tight": "tight" in died_under,
        "false_alarm": answers[AMPLE]["verdict"] != "fits",
        "ram_mib": round(max(rams) / MiB),
        "ram_spread": round(1 - min(rams) / max(rams), 3),
        "ram_error": round(answers[AMPLE]["peak"]["ram"] / max(rams) - 1, 3),
        "coverage": round(min(loader["coverage"] or 0 for loader in answers[AMPLE]["loaders"]), 2),
        "edge_at": factor,
        "max_workers": first,
        "survives": runs["most"],
        "within_two": not runs["beyond"],
    }


def summarise(rows):
    """Print the totals, and return whether they meet the targets."""
    faults = {
        "false fits": [row for row in rows if row["false_fit"]],
        "died under tight": [row for row in rows if row["died_tight"]],
        "false alarms": [row for row in rows if row["false_alarm"]],
        "RAM off by over 10%": [row for row in rows if abs(row["ram_error"]) > MOST_RAM_ERROR],
        "max_workers died": [row for row in rows if not row["survives"]],
        "max_workers over two short": [row for row in rows if not row["within_two"]],
    }
    errors = sorted(abs(row["ram_error"]) for row in rows) or [0]
    print(f"{len(rows)} scenarios, {sum(row['limit'] == 'cgroup' for row in rows)} under a cgroup")
    print(f"error in RAM: median {errors[len(errors) // 2]:.1%}, worst {errors[-1]:.1%}")
    for name, found in faults.items():
        print(f"{name}: {len(found)}", *(row["scenario"] for row in found))
    return len(faults.pop("false alarms")) <= MOST_FALSE_ALARMS * len(rows) and not any(faults.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only these scenarios")
    parser.add_argument("--set", choices=SETS, default="proved")
    parser.add_argument("--results", type=Path, required=True, help="keep every run in this file, and carry on from it")
    parser.add_argument("--runner", help="runs its last argument as root in a throwaway machine with cgroup v2")
    parser.add_argument("--prefix", type=shlex.split, default=[], help="words to put before each command run here")
    parser.add_argument("--report", action="store_true", help="run nothing: report on what --results holds so far")
    parser.add_argument("--csv", type=Path, help="write a row for each scenario")
    arguments = parser.parse_args()
    scenarios = [each for each in SETS[arguments.set] if each.name in arguments.names or not arguments.names]
    while True:
        record, rows, unrun = Record(arguments), [], []
        for scenario in scenarios:
            try:
                rows.append(score(record, scenario))
            except NotYetRunError:
                unrun.append(scenario.name)
        if not record.use_runner():
            break
    if arguments.csv and rows:
        with arguments.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    is_met = summarise(rows)
    print(f"not run: {len(unrun)}", *unrun)
    return 0 if is_met and not unrun else 1


if __name__ == "__main__":
    sys.exit(main())
