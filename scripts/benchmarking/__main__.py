"""Run the cases that the arguments choose, and print their results as a Markdown table."""

import argparse
import os
import pkgutil
import sys
from pathlib import Path
from statistics import median

from benchmarking import cases
from benchmarking.case import MMAPTOOL, remove
from benchmarking.contender import OURS, cases_of
from benchmarking.measure import compare

AREAS = [module.name for module in pkgutil.iter_modules(cases.__path__)]
COMMAND = "the command"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))


def mebibytes(result):
    return f"{result.memory / 2**20:,.0f}"


def contenders_of(area, name, case, source, scratch):
    """Return the command line and the output of each contender, by its name."""
    contenders = {}
    if case.command:
        output = scratch / "command" / "out"
        contenders[COMMAND] = [MMAPTOOL, *case.command(source, output)], output
    for number, each in enumerate([OURS, *case.peers] if case.call else case.peers):
        output = scratch / str(number) / "out"
        contenders[each] = [sys.executable, "-m", "benchmarking.contender", area, name, each, source, output], output
    return contenders


def race(area, name, case, size, folder, rounds):
    """Time one case at one size, check that the outputs agree, and print a row for each peer."""
    with case.around():
        contenders = contenders_of(area, name, case, case.make(folder, size), folder / "output")
        results = compare(contenders, rounds, case.reset)
    first = COMMAND if case.command else OURS
    seconds = median(results[COMMAND].process_seconds if case.command else results[OURS].call_seconds)
    cells = [case.title, f"{size:,}", f"{seconds:.3g}", mebibytes(results[first])]
    if not case.peers:
        print_row(*cells, "", "", "", "")
    for peer in case.peers:
        if case.check:
            case.check(contenders[first][1], contenders[peer][1])
        theirs, by_command, by_call = results[peer], "", ""
        if case.command:
            by_command = f"{median(theirs.process_seconds) / seconds:.2f}"
        if case.call:
            by_call = f"{median(theirs.call_seconds) / median(results[OURS].call_seconds):.2f}"
        print_row(*cells, peer, mebibytes(theirs), by_command, by_call)


def scale(area, name, case, folder, rounds):
    """Print how mmaptool's time and memory grow from a case's large size to ten times that."""
    first, size, results = COMMAND if case.command else OURS, case.sizes[-1], []
    for each in (size, 10 * size):
        source = case.make(folder, each)
        ours = contenders_of(area, name, case, source, folder / "output")[first]
        results.append(compare({first: ours}, rounds, case.reset)[first])
    remove(source)  # These inputs are too large to keep.
    small, large = (median(each.process_seconds) for each in results)
    growth = f"{large / small:.1f}", mebibytes(results[0]), f"{results[1].memory / results[0].memory:.2f}"
    print_row(case.title, f"{size:,}", f"{small:.3g}", *growth)


def chosen_cases(arguments):
    """Yield the area, the name and the case of each that --only and --held-out choose."""
    for area in AREAS:
        tuned, held_out = cases_of(area)
        for name, case in (held_out if arguments.held_out else tuned).items():
            if not arguments.only or area in arguments.only or f"{area}.{name}" in arguments.only:
                yield area, name, case


def main():
    parser = argparse.ArgumentParser("benchmark.py", description="Compare mmaptool with its peers. Linux only.")
    parser.add_argument("folder", type=Path, help="for about 20 GB of inputs, which are kept, and outputs")
    parser.add_argument("--only", nargs="+", metavar="AREA[.CASE]", help=f"The areas are {', '.join(AREAS)}.")
    parser.add_argument("--size", choices=["small", "large"], help="Both by default.")
    parser.add_argument("--held-out", action="store_true", help="Run the cases that mmaptool was not tuned on.")
    parser.add_argument("--scaling", action="store_true", help="Show the growth at ten times the large size.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode, as the peers do.

    if arguments.scaling:
        print_header("Work", "Size", "Seconds", "Time at 10 ×", "MiB", "Memory at 10 ×")
    else:
        print_header("Work", "Size", "Seconds", "MiB", "Peer", "Its MiB", "Speed as a command", "Speed in Python")
    for area, name, case in chosen_cases(arguments):
        if not arguments.scaling:
            for size in {"small": case.sizes[:1], "large": case.sizes[-1:], None: case.sizes}[arguments.size]:
                race(area, name, case, size, folder, arguments.rounds)
        elif case.scales:
            scale(area, name, case, folder, arguments.rounds)
        remove(folder / "output")


if __name__ == "__main__":
    main()
