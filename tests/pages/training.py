"""Make the two tokenized datasets of the guide to training."""

import numpy as np

import mmaptool

random = np.random.default_rng(0)
for name, documents in {"web": 900, "code": 100}.items():
    mmaptool.write(name, ({"tokens": random.integers(1, 500, random.integers(1, 200))} for _ in range(documents)))
