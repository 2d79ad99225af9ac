"""Make the raw files of the guide to speech, as Common Voice lays them out. The clips hold tones in place of voices."""

from pathlib import Path

import numpy as np
import soundfile

SENTENCES = ['"Come in," she said.', "The train leaves at noon.", "It rained all day."]

Path("clips").mkdir()
for number in range(12):
    rate = [48000, 32000][number % 2]
    seconds = np.arange(rate + 1000 * number) / rate
    soundfile.write(f"clips/{number}.mp3", np.sin(2 * np.pi * (200 + 20 * number) * seconds) / 2, rate)
for split, numbers in {"train": range(6), "dev": [6, 7], "test": [8, 9]}.items():
    lines = [f"speaker{number}\t{number}.mp3\t{SENTENCES[number % 3]}\t2\t\n" for number in numbers]
    Path(f"{split}.tsv").write_text("client_id\tpath\tsentence\tup_votes\tage\n" + "".join(lines))
