"""Make the raw files of the guide to recommendation."""

import json
from pathlib import Path

Path("items.txt").write_text("".join(f"B{number}\n" for number in range(500)))
for day in 1, 2:
    with open(f"day-{day}.jsonl", "w") as file:
        for row in range(400):
            history = [f"B{(row * day + 7 * step) % 500}" for step in range(1 + row % 5)]
            item = "B999" if day == 2 and row % 100 == 0 else f"B{row % 500}"
            print(json.dumps({"user": f"u{row % 90}", "item": item, "history": history}), file=file)
