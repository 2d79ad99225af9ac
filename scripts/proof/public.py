"""Sets the answers of `mmaptool check` beside the true peak RAM of public training programs. Linux only.

Example: python scripts/proof/public.py PROGRAMS --results public.jsonl

PROGRAMS is a folder with a programs.json, which is a list of objects with these keys:

  name     what to call the program
  source   its repository and commit, or its package and version
  set      "development", or "held-out" if it was chosen after the code was fixed
  folder   where its command runs, relative to PROGRAMS, such as "mnist/code"
  command  a list of words
  env      the variables to add to its environment

The first part of `folder` is the program's own tree, which is compared before and after `check`. Keep its data there,
and its caches too, by setting HOME. Logs and saved measurements go in a folder beside the results.
"""

import argparse
import csv
import fcntl
import hashlib
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from real_run import RESULT_MARK

HERE = Path(__file__).resolve().parent
SHORT, AMPLE = 0.8, 1.3  # the limit, over the true peak
MOST_RAM_ERROR = 0.10
FEWEST_PROGRAMS, FEWEST_HELD_OUT = 20, 10
# The targets allow this many misses of each kind for every FEWEST_PROGRAMS programs.
ALLOWED = {"changed a file": 0, "fits or tight at 0.8x": 0, "no verdict": 1, "not within 10%": 2, "false alarms": 1}
NO_VERDICT = ("unknown", "error")
UNSHARE = ["unshare", *(["-r"] if os.geteuid() else []), "--mount-proc", "--net", "--pid", "--kill-child"]
MiB = 2**20


class NotRunError(Exception):
    pass


class Results:
    """Every run so far, in a file that several of these processes may add to. The last entry for a run counts."""

    def __init__(self, path, *, may_run):
        self.path, self.may_run = path, may_run
        lines = path.read_text().splitlines() if path.exists() else []
        self.entries = {tuple(entry["key"]): entry["result"] for entry in map(json.loads, lines)}

    @staticmethod
    def key(kind, program):
        """A program whose source, command or environment has been edited is run again."""
        recipe = json.dumps([program[part] for part in ("source", "folder", "command", "env")], sort_keys=True)
        return kind, program["name"], hashlib.sha256(recipe.encode()).hexdigest()[:12]

    def put(self, kind, program, result):
        """Add a result. None makes the file forget an earlier one."""
        self.entries[self.key(kind, program)] = result
        with self.path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            print(json.dumps({"key": self.key(kind, program), "result": result}), file=file)

    def get(self, kind, program, make):
        if not self.entries.get(self.key(kind, program)):
            if not self.may_run:
                raise NotRunError(f"the results have no {kind} run of it")
            print(f"{program['name']}: {kind} run", file=sys.stderr)
            self.put(kind, program, make())
        return self.entries[self.key(kind, program)]


def kept_file(arguments, program, ending):
    """Return the path for one of a program's logs, or for its saved measurement."""
    folder = arguments.results.with_name(f"{arguments.results.stem}-logs") / program["set"]
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{program['name']}.{ending}"


def run_for_real(arguments, program):
    """Return the program's true peak and its seconds, from a run that has no network and changes no file."""
    with tempfile.TemporaryDirectory() as scratch:
        run = {
            "root": str(arguments.programs),
            "folder": str(arguments.programs / program["folder"]),
            "command": program["command"],
            "env": program["env"],
            "scratch": scratch,
            "log": str(kept_file(arguments, program, "real.log")),
        }
        runs = Path(scratch, "runs.json")
        runs.write_text(json.dumps([run]))
        ended = subprocess.run([*UNSHARE, sys.executable, HERE / "real_run.py", runs], capture_output=True, text=True)
    if ended.returncode:
        raise NotRunError(ended.stderr[-2000:])
    result = json.loads(ended.stdout.partition(RESULT_MARK)[2])["result"]
    if "error" in result:
        raise NotRunError(result["error"])
    return result


def snapshot(tree):
    """Describe everything in a tree, so that a change of contents, kind, mode or date shows."""
    found = {}
    for path in [tree, *tree.rglob("*")]:
        status, contents = path.lstat(), None
        if path.is_symlink():
            contents = os.readlink(path)
        elif path.is_file():
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while block := file.read(MiB):
                    digest.update(block)
            contents = digest.digest()
        found[str(path.relative_to(tree.parent))] = (status.st_mode, status.st_mtime_ns, contents)
    return found


def ask(arguments, program, memory, words, log):
    """Return the JSON of one `mmaptool check`. If it crashes, that is an error like any other."""
    options = ["--json", "--memory", str(int(memory) // 4096 * 4096), "--shm-size", "8g"]
    ended = subprocess.run(
        [*arguments.prefix, sys.executable, "-m", "mmaptool", "check", *options, *words],
        cwd=arguments.programs / program["folder"],
        env=os.environ | program["env"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=log,
    )
    try:
        return json.loads(ended.stdout)
    except ValueError:
        return {"error": {"cause": f"it exited with {ended.returncode}, and its output was not JSON"}}


def run_check(arguments, program, peak):
    """Rehearse the program once, for the ample limit, and judge that measurement for the short one too."""
    tree = arguments.programs / Path(program["folder"]).parts[0]
    saved = kept_file(arguments, program, "measurement.json")
    saved.unlink(missing_ok=True)
    before = snapshot(tree)
    with kept_file(arguments, program, "check.log").open("wb") as log:
        began = time.monotonic()
        ample = ask(arguments, program, peak * AMPLE, ["--save", saved, "--", *program["command"]], log)
        seconds = round(time.monotonic() - began)
        short = ample if "error" in ample else ask(arguments, program, peak * SHORT, ["--from", saved], log)
    after = snapshot(tree)
    changed = sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))
    return {"ample": ample, "short": short, "seconds": seconds, "changed": changed}


def score(arguments, results, program):
    """Return the program's row, after making whichever runs the results lack."""
    real = results.get("real", program, lambda: run_for_real(arguments, program))
    row = {part: program[part] for part in ("name", "set", "source")}
    row |= {"true_mib": round(real["ram"] / MiB), "real_seconds": real["seconds"]}
    if arguments.peaks_only:
        return row
    checked = results.get("check", program, lambda: run_check(arguments, program, real["ram"]))
    ample, short = checked["ample"], checked["short"]
    if error := ample.get("error") or short.get("error"):
        print(f"{program['name']}: {error['cause']}", file=sys.stderr)
    if checked["changed"]:
        print(f"{program['name']}: changed", *checked["changed"][:10], file=sys.stderr)
    ram = (ample.get("peak") or {}).get("ram")
    return row | {
        "check_mib": round(ram / MiB) if ram else None,
        "check_seconds": checked["seconds"],
        "ram_error": round(ram / real["ram"] - 1, 4) if ram else None,
        "at_0.8": short.get("verdict", "error"),
        "at_1.3": ample.get("verdict", "error"),
        "unseen": len(ample.get("unseen") or []),
        "changed_a_file": bool(checked["changed"]),
    }


def print_table(rows):
    columns = [column for column in rows[0] if column != "source"]
    lines = [columns, *([cell(row[column]) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())


def cell(value):
    if isinstance(value, float):
        return f"{value:+.1%}"
    return "-" if value is None else str(value)


def misses(row):
    """Say, for each target, whether the row misses it. A peak that comes with no verdict is not counted as right."""
    has_verdict = row["at_1.3"] not in NO_VERDICT and row["at_0.8"] not in NO_VERDICT
    return {
        "changed a file": row["changed_a_file"],
        "fits or tight at 0.8x": row["at_0.8"] in ("fits", "tight"),
        "no verdict": not has_verdict,
        "not within 10%": not has_verdict or row["ram_error"] is None or abs(row["ram_error"]) > MOST_RAM_ERROR,
        "false alarms": row["at_1.3"] in ("tight", "fails"),
    }


def print_totals(title, rows):
    """Print how many programs miss each target, and return whether few enough do."""
    print(f"\n{title}: {len(rows)} programs")
    if errors := [abs(row["ram_error"]) for row in rows if row["ram_error"] is not None]:
        print(f"  error in RAM: median {statistics.median(errors):.1%}, worst {max(errors):.1%}")
    is_met = True
    for target, allowed in ALLOWED.items():
        names = [row["name"] for row in rows if misses(row)[target]]
        print(f"  {target}: {len(names)} (target: at most {allowed} in {FEWEST_PROGRAMS})", *names)
        is_met &= len(names) <= allowed * max(1, len(rows) / FEWEST_PROGRAMS)
    return is_met


def summarise(rows):
    """Print the totals of each set and of all together, and return whether the latter meet the targets."""
    sets = {row["set"]: [other for other in rows if other["set"] == row["set"]] for row in rows}
    if len(sets) > 1:
        for name, members in sets.items():
            print_totals(name, members)
    is_met = print_totals(" and ".join(sets), rows)
    if len(rows) < FEWEST_PROGRAMS or len(sets.get("held-out", [])) < FEWEST_HELD_OUT:
        print(f"\nThe whole proof needs {FEWEST_PROGRAMS} programs, of which {FEWEST_HELD_OUT} are held out.")
    return is_met


def parse():
    """Return the arguments, and the programs that they select."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, metavar="PROGRAMS", help="the folder that holds the programs")
    parser.add_argument("names", nargs="*", help="only these programs")
    parser.add_argument("--set", help="only the programs of this set")
    parser.add_argument("--list", default="programs.json", help="another list of programs in that folder")
    parser.add_argument("--results", type=Path, required=True, help="keep every run in this file, and carry on from it")
    parser.add_argument("--prefix", type=shlex.split, default=[], help="words to put before each `mmaptool check`")
    parser.add_argument("--csv", type=Path, help="write a row for each program")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--recheck", action="store_true", help="forget check's answers for these programs, not the peaks")
    mode.add_argument("--peaks-only", action="store_true", help="measure the true peaks, and do not run check")
    mode.add_argument("--report", action="store_true", help="run nothing: report on what --results holds so far")
    arguments = parser.parse_intermixed_args()
    arguments.programs, arguments.results = arguments.programs.resolve(), arguments.results.resolve()
    if not (listing := arguments.programs / arguments.list).is_file():
        parser.error(f"{listing} does not exist")
    programs = [each for each in json.loads(listing.read_text()) if arguments.set in (None, each["set"])]
    if unknown := set(arguments.names) - {each["name"] for each in programs}:
        parser.error(f"no such program: {', '.join(sorted(unknown))}")
    if not programs:
        parser.error(f"{listing} has no programs to run")
    return arguments, [each for each in programs if each["name"] in arguments.names or not arguments.names]


def main():
    arguments, programs = parse()
    results, rows = Results(arguments.results, may_run=not arguments.report), []
    if arguments.recheck:
        for program in programs:
            results.put("check", program, None)
    for program in programs:
        try:
            rows.append(score(arguments, results, program))
        except NotRunError as error:
            print(f"{program['name']}: not run: {error}", file=sys.stderr)
    if not rows:
        return 1
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    print_table(rows)
    is_met = arguments.peaks_only or summarise(rows)
    return 0 if is_met and len(rows) == len(programs) else 1


if __name__ == "__main__":
    sys.exit(main())
