"""Run one contender of one case:  python -m benchmarking.contender AREA CASE NAME INPUT OUTPUT"""

import importlib
import sys
from pathlib import Path

OURS = "mmaptool"


def cases_of(area):
    """Return the tuned and the held-out cases of one module, by name."""
    module = importlib.import_module(f"benchmarking.cases.{area}")
    return module.CASES, module.HELD_OUT


if __name__ == "__main__":
    area, case_name, name, source, output = sys.argv[1:]
    tuned, held_out = cases_of(area)
    case = (tuned | held_out)[case_name]
    contender = case.call if name == OURS else case.peers[name]
    contender(Path(source), Path(output))
