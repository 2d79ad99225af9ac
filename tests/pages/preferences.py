"""Make the raw file of the guide to preferences."""

import json

with open("preferences.jsonl", "w", encoding="utf-8") as file:
    for number in range(2, 8):
        row = {"prompt": f"What is {number} + 2?", "chosen": f"It is {number + 2}.", "rejected": "No idea."}
        print(json.dumps(row), file=file)
