"""The labels that one conversion gives are those of Whisper's own processor."""

import pytest

from tests.inputs.samples.files import put, tone


@pytest.mark.trainers
def test_labels_are_what_the_processor_gives(converted, tmp_path):
    processor = pytest.importorskip("transformers").WhisperProcessor.from_pretrained("openai/whisper-tiny")
    sentences = ['"Come in," she said.', "Ça va très bien.", 'It is 5" long.']
    table = "path\tsentence\n" + "".join(f"{row}.wav\t{sentence}\n" for row, sentence in enumerate(sentences))
    put(tmp_path, {f"clips/{row}.wav": tone() for row in range(3)} | {"a.tsv": table})
    fields = ["audio:int16", "labels=sentence:tokens"]
    ds = converted(tmp_path / "clips", labels=tmp_path / "a.tsv", tokenizer="openai/whisper-tiny", field=fields)
    assert [row.tolist() for row in ds["labels"][:]] == processor(text=sentences).input_ids
