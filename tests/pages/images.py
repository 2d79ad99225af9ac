"""Make the raw files of the guide to images: class folders, a table of labels, masks, and Hugging Face's Parquet."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


for name, colour in [("cat", "orange"), ("dog", "brown")]:
    for number in range(20):
        save(Image.new("RGB", (400 + number, 300), colour), f"pets/{name}/{number}.jpg")

rows = ["photo,breed"]
for number in range(6):
    save(Image.new("RGB", (80 + number, 60), "orange"), f"photos/{number}.jpg")
    rows.append(f"{number}.jpg,{['pug', 'beagle', 'collie'][number % 3]}")
Path("labels.csv").write_text("\n".join(rows))

mask = Image.new("P", (90, 60))
mask.putpalette([0, 0, 0] * 7 + [255, 0, 0])
mask.paste(7, (30, 20, 60, 40))
for number in range(4):
    save(Image.new("RGB", (90, 60), "grey"), f"scenes/images/{number}.jpg")
    save(mask, f"scenes/masks/{number}.png")

Path("beans").mkdir()
Image.new("RGB", (400, 300), "green").save(jpeg := io.BytesIO(), "JPEG")
features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["rust", "healthy"]}}
for split, count in [("train", 12), ("test", 4)]:
    records = [{"image": {"bytes": jpeg.getvalue(), "path": f"{row}.jpg"}, "label": row % 2} for row in range(count)]
    table = pa.Table.from_pylist(records, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, f"beans/{split}-00000-of-00001.parquet")
