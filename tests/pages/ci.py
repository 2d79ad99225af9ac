"""A day of readings, and a script that trains on the dataset that it is given."""

from pathlib import Path

Path("raw").mkdir()
Path("raw/day-1.csv").write_text("heat,load,state\n" + "".join(f"{n % 7},{n % 5},s{n % 2}\n" for n in range(1000)))
Path("train.py").write_text("""
import sys
import mmaptool
from mmaptool.torch import loader

for batch in loader(mmaptool.open(sys.argv[1]), batch_size=64, shuffle=True):
    pass
""")
