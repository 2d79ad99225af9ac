"""Make the raw files of the guide to tables."""

from pathlib import Path

Path("logs").mkdir()
for day in 1, 2:
    rows = [f"{day}-{n},{n % 7 / 2},{n % 5},{n % 3},{'idle' if n % 7 else 'fault'}" for n in range(500)]
    Path(f"logs/day-{day}.csv").write_text("\n".join(["id,heat,load,hum,state", *rows]))
