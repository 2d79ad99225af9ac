"""Time mmaptool beside its peers, which go in a virtual environment of their own. Arguments go to `benchmarking`."""

import os
import subprocess
import sys

from environment import ROOT, prepare

PEERS = ["datasets", "duckdb", "pandas", "polars", "scipy", "torchvision", "transformers"]
OBJECT_STORE = ["moto[s3]", "flask", "flask-cors"]

if __name__ == "__main__":
    python = prepare("benchmark", ["--editable", ".[all]", *PEERS, *OBJECT_STORE]) / "python"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "scripts")}
    sys.exit(subprocess.run([python, "-m", "benchmarking", *sys.argv[1:]], env=environment).returncode)
