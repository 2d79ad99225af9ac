"""Make the corpus of the guide to language models, and a toy tokenizer so that the guide runs offline."""

import json
from pathlib import Path

Path("corpus.jsonl").write_text('{"text": "to be"}\n{"text": "or not to be"}\n' * 100)
vocabulary = {word: number for number, word in enumerate(["?", "</s>", "to", "be", "or", "not"])}
model = {"type": "WordLevel", "unk_token": "?", "vocab": vocabulary}
tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
Path("tokenizer.json").write_text(json.dumps(tokenizer))
