"""Make the raw file of the guide to time series: each store's sales and price on each of its days."""

import json
import random
from pathlib import Path

chance = random.Random(0)
lines = [
    json.dumps({"store": f"s{store}", "days": [[chance.randrange(50), 2.5] for _ in range(20 + 5 * store)]})
    for store in range(20)
]
Path("stores.jsonl").write_text("\n".join(lines) + "\n")
steps = (f"s{store},{day},{chance.randrange(50)},2.5\n" for day in range(50) for store in range(20))
Path("days.csv").write_text("store,day,sales,price\n" + "".join(steps))
