"""Run `mmaptool demo` in a virtual environment of its own, which has torch."""

import subprocess
import sys

from environment import TORCH, prepare

if __name__ == "__main__":
    sys.exit(subprocess.run([prepare("demo", [TORCH], ["--editable", "."]) / "mmaptool", "demo"]).returncode)
