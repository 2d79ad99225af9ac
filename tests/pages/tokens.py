"""A tiny corpus, and a table of questions and answers."""

import gzip
from pathlib import Path

Path("corpus").mkdir()
Path("corpus/0.jsonl.gz").write_bytes(gzip.compress(b'{"text": "The cat sat."}\n{"text": "So did the dog."}\n'))
Path("qa.csv").write_text("title,question,answer,label\nPets,Who sat?,The cat did.,1\nPets,Who ran?,The cat sat.,0\n")
