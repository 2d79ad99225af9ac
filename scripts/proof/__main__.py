"""Runs ordinary PyTorch programs under real limits, and checks plan and dry-run against what happens. Linux only.

Example: python scripts/proof --results proof.jsonl

It needs torch, and root or unprivileged user namespaces. The limits of cgroups, swap, overcommit and the map count also
need --runner: a command that runs its last argument as root in a throwaway machine with cgroup v2, some swap and this
machine's files. Kernel settings are changed only there.

Each program first runs with no limit, while its need is sampled every 20 ms. That misses brief peaks, so the need is a
lower bound. It then runs with one limit at 0.8 and at 1.3 times that need. Where it died, the plan's first fix other
than `mmaptool run` is applied, and it runs again. A false fit is any verdict but `fails` on a run that died, and a
false alarm is any verdict but `fits` at 1.3 times the need.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from cases import SETS, SYSTEM_LIMITS
from results import Results
from scoring import AMPLE, score

from mmaptool.units import format_size

COMMANDS = ("plan", "dry_run")
MOST_FALSE_ALARMS, MOST_RAM_ERROR = 0.05, 0.10
MOST_SHM_ERROR = 1.05  # one batch, and the few pages that semaphores take


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set", action="append", choices=SETS, help="by default, calibration and held-out")
    parser.add_argument("--results", type=Path, help="keep real runs in this file, and carry on from it")
    parser.add_argument(
        "--runner",
        metavar="COMMAND",
        help="runs its last argument as root in a throwaway machine with cgroup v2, swap and this machine's files; "
        "without one, cases that change kernel settings are left out",
    )
    parser.add_argument("--report", action="store_true", help="run nothing: report on what --results holds so far")
    return parser.parse_args()


def evaluate(cases, results, arguments):
    """Each round of runs tells what the next must be: first the needs, then the limits, then the fixes."""
    cases = [case for case in cases if arguments.runner or arguments.report or case[0] not in SYSTEM_LIMITS]
    while True:
        scored = [score(results, limit, program) for limit, program in cases]
        if arguments.report or not results.wanted:
            break
        results.run_wanted(arguments.runner)
    for (limit, program), case in zip(cases, scored, strict=True):
        if case is None:
            print(f"not yet run: {limit}, {program}", file=sys.stderr)
    return list(filter(None, scored))


def print_table(cases):
    print("| Limit | Program | Need | At 0.8 × | At 1.3 × | RAM | /dev/shm |\n|---|---|--:|---|---|--:|--:|")
    for case in cases:
        need = case.need if case.limit in ("files", "maps") else format_size(case.need)
        cells = [case.limit, case.program, need, *map(describe, case.scenarios)]
        print("|", " | ".join(map(str, [*cells, f"{case.ram_error:+.1%}", f"{case.shm_error:+.1f}"])), "|")


def describe(scenario):
    verdicts = scenario.plan if scenario.plan == scenario.dry_run else f"{scenario.plan} / {scenario.dry_run or '–'}"
    return f"{'ran' if scenario.survived else 'died'}, {verdicts}" + ", FIX FAILED" * (scenario.fix_worked is False)


def summarise(cases):
    """Print the totals, and return whether they meet the targets."""
    if not cases:
        return False
    scenarios = [scenario for case in cases for scenario in case.scenarios]
    died = [scenario for scenario in scenarios if not scenario.survived]
    in_cgroup = sum(len(case.scenarios) for case in cases if case.limit.startswith("cgroup"))
    print(f"\n{len(scenarios)} scenarios, {in_cgroup} under a cgroup; {len(died)} died")
    met = []
    for command in COMMANDS:
        judged = [scenario for scenario in scenarios if getattr(scenario, command)]
        ample, dead = sum(one.factor == AMPLE for one in judged), sum(not one.survived for one in judged)
        false_fits = sum(scenario.is_false_fit(command) for scenario in scenarios)
        false_alarms = sum(scenario.is_false_alarm(command) for scenario in scenarios)
        print(f"{command.replace('_', '-')}: {false_fits} false fits in {dead}, {false_alarms} false alarms in {ample}")
        met += [not false_fits, false_alarms <= MOST_FALSE_ALARMS * ample]
    fixed = sum(bool(scenario.fix_worked) for scenario in died)
    ram, shm = max(abs(case.ram_error) for case in cases), max(abs(case.shm_error) for case in cases)
    print(f"first fix worked: {fixed} of {len(died)}\nworst error: RAM {ram:.1%}, /dev/shm {shm:.2f} batches")
    return all([*met, fixed == len(died), ram <= MOST_RAM_ERROR, shm <= MOST_SHM_ERROR])


def main():
    arguments, everything = parse_arguments(), []
    with tempfile.TemporaryDirectory() as folder:
        results = Results(arguments.results or Path(folder, "results.jsonl"))
        for name in arguments.set or ("calibration", "held-out"):
            scored = evaluate(SETS[name], results, arguments)
            print(f"\n## {name}\n")
            print_table(scored)
            summarise(scored)
            everything += scored
    print("\n## all")
    return 0 if summarise(everything) else 1


if __name__ == "__main__":
    sys.exit(main())
