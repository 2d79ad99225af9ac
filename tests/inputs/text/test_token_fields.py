"""`--field NAME:tokens` and `--max-length`, for single texts, pairs and preferences."""

import csv
import json
import os
import random

import pytest

import mmaptool
from tests import internals
from tests.conversion.helpers import snapshot
from tests.inputs.text.test_chat import MODEL, TEMPLATES, conversation, save_lines, save_tokenizer, spelled
from tests.inputs.text.tiny_tokenizers import families, framed, prose
from tests.support import invoke, invoke_json

tokenizers = pytest.importorskip("tokenizers")

PAIR = ["pair=a,b:tokens", "one=b:tokens", "label"]
PREFERENCES = ["chosen:tokens", "rejected:tokens"]
WITH_PROMPT = ["chosen=prompt,chosen:tokens", "rejected=prompt,rejected:tokens"]


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [
        {name: prose(generator.randrange(9), generator.random()) for name in "ab"} | {"label": number}
        for number in range(count)
    ]


def save_json(path, document):
    path.write_text(json.dumps(document))
    return path


def library_encodings(document, inputs, length=None, side="Right", special=True):
    """Return what the tokenizers library gives for some texts or pairs, with its own truncation."""
    truncation = length and {"direction": side, "max_length": length, "strategy": "LongestFirst", "stride": 0}
    loaded = tokenizers.Tokenizer.from_str(json.dumps(document | {"truncation": truncation}))
    loaded = loaded.compile() if hasattr(loaded, "compile") else loaded
    return loaded.encode_batch(inputs, add_special_tokens=special)


def rows_of(path, name):
    return [row.tolist() for row in mmaptool.open(path)[name]]


@pytest.mark.parametrize(
    ("frame", "length", "side", "special"),
    [
        ("<s> $A </s>", None, "Right", True),
        ("<s> $A </s>", 13, "Right", True),
        ("$A </s>", 12, "Left", True),
        ("<s> $A", 9, "Right", False),
        ("$A", 8, "Right", True),
    ],
)
def test_texts_and_pairs_get_the_tokenizers_own_ids_types_and_truncation(tmp_path, frame, length, side, special):
    rows, document = sentences(60), framed(frame)
    (tmp_path / "model").mkdir()
    save_json(tmp_path / "model/tokenizer.json", document)
    save_json(tmp_path / "model/tokenizer_config.json", {"truncation_side": side.lower()})
    options = {"tokenizer": tmp_path / "model", "max_length": length, "no_special_tokens": not special}
    result = mmaptool.convert(save_lines(tmp_path / "a.jsonl", rows), tmp_path / "out", field=PAIR, **options)
    assert [spec.name for spec in result.fields] == ["pair", "pair.token_type_ids", "one", "label"]
    assert mmaptool.open(tmp_path / "out")["label"][:].tolist() == list(range(60))
    for name, inputs in {"one": [row["b"] for row in rows], "pair": [(row["a"], row["b"]) for row in rows]}.items():
        expected = library_encodings(document, inputs, length, side, special)
        assert rows_of(tmp_path / "out", name) == [each.ids for each in expected]
        cut = [len(each) > length for each in library_encodings(document, inputs, special=special) if length]
        assert result.account.rows_truncated.get(name, 0) == sum(cut)
    assert rows_of(tmp_path / "out", "pair.token_type_ids") == [each.type_ids for each in expected]


@pytest.mark.parametrize("side", ["Right", "Left"])
def test_a_truncated_document_of_any_size_keeps_its_end_token(tmp_path, override, side):
    override(internals.SMALL_PASSAGES)
    texts = [prose(words) for words in (2, 40, 2000, 15_000)]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_bytes(text.encode())
    document = families()["gpt2"]
    in_file = {"direction": side, "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    model = save_json(tmp_path / "model.json", document | {"truncation": in_file})
    result = mmaptool.convert(tmp_path / "*.txt", tmp_path / "out", tokenizer=model, max_length=20)
    end = document["added_tokens"][0]["id"]
    assert rows_of(tmp_path / "out", "tokens") == [
        [*each.ids, end] for each in library_encodings(document, texts, 19, side)
    ]
    assert result.account.rows_truncated == {"tokens": 3}
    mmaptool.convert(tmp_path / "*.txt", tmp_path / "whole", tokenizer=model, field="doc=text:tokens")
    assert rows_of(tmp_path / "whole", "doc") == [each.ids for each in library_encodings(document, texts)]


@pytest.mark.parametrize("frame", ["$A", "$A </s>", "<s> $A </s>"])
@pytest.mark.parametrize("options", [{}, {"eos": "<s>"}, {"no_special_tokens": True}])
def test_append_and_like_repeat_the_fields_special_tokens_and_length(tmp_path, frame, options):
    rows, model = sentences(12), save_json(tmp_path / "model.json", framed(frame))
    first, second = save_lines(tmp_path / "1.jsonl", rows[:6]), save_lines(tmp_path / "2.jsonl", rows[6:])
    options = {"tokenizer": model, "field": PAIR, "max_length": 11, **options}
    mmaptool.convert([first, second], tmp_path / "both", **options)
    mmaptool.convert(first, tmp_path / "out", **options)
    mmaptool.convert(second, tmp_path / "like", tokenizer=model, like=tmp_path / "out")
    mmaptool.convert(second, tmp_path / "out", tokenizer=model, append=True)
    mmaptool.convert(tmp_path / "like", tmp_path / "copy")
    mmaptool.convert(first, tmp_path / "copy", tokenizer=model, append=True)
    mmaptool.convert(tmp_path / "like", tmp_path / "out", append=True)
    for name in ("pair", "pair.token_type_ids", "one"):
        expected = rows_of(tmp_path / "both", name)
        assert rows_of(tmp_path / "out", name) == expected + expected[6:]
        assert rows_of(tmp_path / "copy", name) == expected[6:] + expected[:6]
    if "eos" in options:
        assert {row[-1] for row in rows_of(tmp_path / "out", "pair")} == {framed(frame)["added_tokens"][0]["id"]}


def test_a_named_field_added_to_documents_gets_no_end_token(tmp_path):
    rows, document = sentences(5), families()["gpt2"]
    source, model = save_lines(tmp_path / "a.jsonl", rows), save_json(tmp_path / "model.json", document)
    mmaptool.convert(source, tmp_path / "out", tokenizer=model, field="a")
    mmaptool.convert(source, tmp_path / "out", tokenizer=model, field="b:tokens", add=True)
    assert rows_of(tmp_path / "out", "b") == [
        each.ids for each in library_encodings(document, [row["b"] for row in rows])
    ]


def test_an_interrupted_conversion_ends_with_the_same_files_and_counts(tmp_path, monkeypatch, override):
    def interrupt_once_written(descriptor):
        if any(journal.stat().st_size for journal in (tmp_path / "out").rglob("journal")):
            raise KeyboardInterrupt

    override(internals.KEEP_ANY_WORK)
    source, model = (
        save_lines(tmp_path / "a.jsonl", sentences(30)),
        save_json(tmp_path / "model.json", framed("$A </s>")),
    )
    options = {"tokenizer": model, "field": PAIR, "max_length": 9, "shard_rows": 8}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt_once_written)
        mmaptool.convert(source, tmp_path / "out", **options)
    resumed, whole = (mmaptool.convert(source, tmp_path / name, **options) for name in ("out", "whole"))
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole")
    assert resumed.account == whole.account and whole.account.rows_truncated


@pytest.mark.slow
def test_a_cluster_gives_the_same_pairs_and_preferences(tmp_path):
    from tests.conversion.test_cluster import Cluster

    rows = [{"prompt": f"the {number}", "chosen": "cat " * number, "rejected": "mat"} for number in range(1, 30)]
    source, model = save_lines(tmp_path / "a.jsonl", rows), save_tokenizer(tmp_path / "model", TEMPLATES["headers"])
    with Cluster(tmp_path) as cluster:
        cluster.add_workers(1)
        for chat in (False, True):
            options = {"tokenizer": model, "field": WITH_PROMPT, "chat": chat, "max_length": 40, "force": True}
            mmaptool.convert(source, tmp_path / "here", **options)
            mmaptool.convert(source, tmp_path / "there", scheduler=cluster.address, **options)
            assert snapshot(tmp_path / "there") == snapshot(tmp_path / "here")


def test_pairs_from_a_spreadsheet_keep_their_labels_and_text_through_a_shuffled_split(tmp_path):
    rows = [{"a": str(number), "b": f"the, {number % 4}", "label": number} for number in range(20)]
    with open(tmp_path / "a.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    document = framed("<s> $A </s>")
    options = {"tokenizer": save_json(tmp_path / "model.json", document), "split": "train=0.5,val=0.5", "shuffle": True}
    fields = ["*", "pair=a, b:Tokens", "b:tokens"]
    mmaptool.convert(tmp_path / "a.csv", tmp_path / "out", field=fields, split_by="b", **options)
    stored = [row for split in ("train", "val") for row in mmaptool.open(tmp_path / "out" / split)]
    assert sorted(row["a"] for row in stored) == list(range(20))
    for row in stored:
        given = rows[row["label"]]
        expected = library_encodings(document, [(given["a"], given["b"]), given["b"]])
        assert [row["pair"].tolist(), row["b"].tolist()] == [each.ids for each in expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--field x=a,b,label:tokens", "one column or a pair"),
        ("--field x=a,c:tokens", "nothing in the input is named 'c'"),
        ("--field x=a:tokens --field x=b:tokens", "2 fields named 'x'"),
        ("--field label=a:tokens --field label", "2 fields named 'label'"),
        ("--field x=a,b:tokens --drop b", "no column named 'b'"),
        ("--field x=a,b:tokens --max-length 2", "--max-length 3 or more"),
        ("--field a --field b", "--field COLUMN:tokens"),
    ],
)
def test_bad_picks_are_refused(tmp_path, arguments, message):
    model = save_json(tmp_path / "model.json", framed("<s> $A </s>"))
    command = "convert", save_lines(tmp_path / "a.jsonl", sentences(3)), "-o", tmp_path / "out", "--tokenizer", model
    error = invoke_json(*command, *arguments.split(), code=2)["error"]
    assert message in f"{error['cause']} {error['hint']}"
    assert not (tmp_path / "out").exists()


def test_tokens_need_a_tokenizer(tmp_path):
    source = save_lines(tmp_path / "a.jsonl", sentences(3))
    assert "add --tokenizer" in invoke("convert", source, "-o", tmp_path / "out", "--field", "a:tokens", code=2).stderr


@pytest.fixture
def preferences(tmp_path):
    """Convert rows with --chat, and return the text of each `chosen` and `rejected`, with its mask shown."""
    folder = save_tokenizer(tmp_path / "model", TEMPLATES["two closers"])

    def run(rows, field, **options):
        source = save_lines(tmp_path / "a.jsonl", rows)
        options |= {"tokenizer": folder, "chat": True, "field": field, "force": True}
        run.account = mmaptool.convert(source, tmp_path / "out", **options).account
        stored = mmaptool.open(tmp_path / "out")
        names = "chosen", "rejected"
        return spelled(
            [{"tokens": row[n], "loss_mask": row[f"{n}.loss_mask"]} for row in stored for n in names], folder
        )

    return run


def test_every_form_of_preferences_trains_only_on_the_completions(preferences):
    good, bad = conversation(*"1234"), conversation(*"1235")
    start = "<s>user:1</s><s>assistant:2<said></s><s>user:3</s><s>assistant:"
    expected = [f"{start}«4<said></s>»", f"{start}«5<said></s>»"]
    assert preferences([{"chosen": good, "rejected": bad}], PREFERENCES) == expected
    assert preferences([{"chosen": good, "rejected": good}], "chosen,rejected:tokens") == [expected[0]] * 2
    for row in (
        {"prompt": good[:3], "chosen": good[3:], "rejected": bad[3:]},
        {"prompt": good[:3], "chosen": "4", "rejected": "5"},
        {"prompt": "1", "chosen": good, "rejected": bad},
        {"prompt": "1\n", "chosen": good, "rejected": bad},
        {"prompt": "1", "chosen": str(good), "rejected": str(bad).replace("}, {", "}\n {")},  # pandas' and numpy's
    ):
        assert preferences([row], WITH_PROMPT) == expected
    question = json.dumps(good[:1]) + " Why does this fail?"
    assert question in preferences([{"prompt": question, "chosen": "4", "rejected": "5"}], WITH_PROMPT)[0]
    with pytest.raises(mmaptool.MmaptoolError, match="starts like a list of messages"):
        preferences([{"prompt": "1", "chosen": str(good)[:-9], "rejected": "5"}], WITH_PROMPT)
    assert preferences([{"system": "0", "prompt": "1", "chosen": "2", "rejected": "3"}], WITH_PROMPT) == [
        f"<s>system:0</s><s>user:1</s><s>assistant:«{answer}<said></s>»" for answer in "23"
    ]


@pytest.mark.parametrize("answer", ["2", conversation(*"12")[1:]])
def test_a_prompt_is_never_left_out_in_silence(preferences, answer):
    rows = [{"prompt": "1", "chosen": answer, "rejected": answer}]
    for field, hint in [(PREFERENCES, "chosen=PROMPT,COMPLETION:tokens"), (None, WITH_PROMPT[0])]:
        with pytest.raises(mmaptool.MmaptoolError) as caught:
            preferences(rows, field)
        assert hint in caught.value.hint


def test_a_row_that_truncation_leaves_nothing_to_train_on_is_named_or_skipped(preferences, tmp_path):
    texts = [("1" * 50, "2"), ("1", "3" * 50), ("1", ""), ("1", "4")]
    rows = [{"prompt": prompt, "chosen": "2", "rejected": answer, "id": n} for n, (prompt, answer) in enumerate(texts)]
    with pytest.raises(mmaptool.MmaptoolError, match="line 1: --max-length 30 leaves none"):
        preferences(rows, WITH_PROMPT, max_length=30)
    shown = preferences(rows, [*WITH_PROMPT, "id"], max_length=30, skip_bad=True)
    assert shown[0].endswith("«2<said></s>»") and shown[1].endswith("333»") and shown[3].endswith("«4<said></s>»")
    assert len(rows_of(tmp_path / "out", "rejected")[0]) == 30
    assert mmaptool.open(tmp_path / "out")["id"][:].tolist() == [1, 3]
    assert (preferences.account.bad_rows, preferences.account.rows_truncated) == (2, {"rejected": 1})


@pytest.mark.trainers
@pytest.mark.parametrize("length", [None, 11, 12])
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "openai-community/gpt2", MODEL]
)
def test_ids_and_types_are_those_of_transformers(tmp_path, name, length):
    import transformers

    # AutoTokenizer would replace SmolLM2's own rule for digits with GPT-2's.
    loader = transformers.PreTrainedTokenizerFast if name == MODEL else transformers.AutoTokenizer
    oracle, rows = loader.from_pretrained(name), sentences(200)
    source = save_lines(tmp_path / "a.jsonl", rows)
    mmaptool.convert(source, tmp_path / "out", tokenizer=name, field=PAIR, max_length=length)
    first, second = ([row[column] for row in rows] for column in "ab")
    options = {"truncation": bool(length), "max_length": length, "return_token_type_ids": True}
    assert rows_of(tmp_path / "out", "one") == oracle(second, **options)["input_ids"]
    assert rows_of(tmp_path / "out", "pair") == oracle(first, second, **options)["input_ids"]
    assert rows_of(tmp_path / "out", "pair.token_type_ids") == oracle(first, second, **options)["token_type_ids"]


@pytest.mark.trainers
@pytest.mark.parametrize("has_prompt", [False, True])
def test_preferences_are_those_of_trls_trainer(tmp_path, has_prompt):
    import datasets
    import transformers
    import trl

    good, bad = (conversation("Hi", "Hello!", "1 + 2?", last) for last in ("It is 3.", "I would say four. " * 9))
    row = (
        {"prompt": good[:3], "chosen": good[3:], "rejected": bad[3:]}
        if has_prompt
        else {"chosen": good, "rejected": bad}
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    models = [transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)) for _ in "ab"]
    settings = trl.DPOConfig(tmp_path / "run", max_length=70, use_cpu=True, bf16=False)
    trainer = trl.DPOTrainer(
        *models, settings, train_dataset=datasets.Dataset.from_list([row]), processing_class=tokenizer
    )
    expected = trainer.data_collator(list(trainer.train_dataset))
    options = {"tokenizer": MODEL, "chat": True, "max_length": 70, "field": WITH_PROMPT if has_prompt else PREFERENCES}
    result = mmaptool.convert(save_lines(tmp_path / "a.jsonl", [row]), tmp_path / "out", **options)
    assert result.account.rows_truncated == {"rejected": 1}
    for number, name in enumerate(["chosen", "rejected"]):
        is_real = expected["attention_mask"][number].bool()
        assert rows_of(tmp_path / "out", name) == [expected["input_ids"][number][is_real].tolist()]
        assert rows_of(tmp_path / "out", f"{name}.loss_mask") == [expected["completion_mask"][number][is_real].tolist()]


@pytest.mark.parametrize("name", ["input_ids", "article"])
def test_the_loader_pads_labels_so_that_the_loss_ignores_it(tmp_path, name):
    loader = pytest.importorskip("mmaptool.torch").loader
    rows = [{"a": prose(words, 0), "b": prose(words, 1)} for words in (1, 9)]
    model, field = save_json(tmp_path / "model.json", framed("$A")), [f"{name} = a:tokens", "labels=b:tokens"]
    mmaptool.convert(save_lines(tmp_path / "a.jsonl", rows), tmp_path / "out", tokenizer=model, field=field)
    [batch] = loader(mmaptool.open(tmp_path / "out"), 2, pad=0, attention_mask=True)
    short, long = rows_of(tmp_path / "out", "labels")
    assert list(batch) == [name, "labels", "attention_mask"]
    assert batch["labels"].tolist() == [short + [-100] * (len(long) - len(short)), long]
