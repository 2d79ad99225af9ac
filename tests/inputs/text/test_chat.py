import copy
import importlib.resources
import itertools
import json
import random
import re

import pyarrow as pa
import pyarrow.parquet
import pytest

import mmaptool
from tests.inputs.text.tiny_tokenizers import families
from tests.support import invoke, invoke_json

tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("jinja2")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = {
    "headers": """{% if tools %}<s>tools {{ tools | tojson }}</s>{% endif %}
{% for message in messages %}
<s>{{ message.role }}
{% generation %}{{ message.content }}{% for call in message.tool_calls or [] %}
{{ call | tojson }}{% endfor %}</s>
{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}<s>assistant
{% endif %}""",
    # No prompt for generation, turns in pairs, trimmed words, and the system's moved to the last question.
    "brackets": """{{ bos_token }}{% for message in messages if message.role != 'system' %}
{% if (message.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}
{% if message.role == 'user' %}[Q] {% if loop.revindex <= 2 and messages[0].role == 'system' %}
{{ messages[0].content }} {% endif %}{{ message.content | trim }} [A]{% else %}
 {{ message.content | trim }}{{ eos_token }}{% endif %}
{% endfor %}""",
    # As Cohere's: two tokens close a turn.
    "two closers": """{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{{ '<said>' if m.role == 'assistant' }}</s>
{%- endfor %}{{ '<s>assistant:' if add_generation_prompt }}""",
    # As gpt-oss's: a call, the last turn and any other each end in their own way, and an answer needs its call.
    "channels": """{% for m in messages %}
{% if m.tool_calls %}<s>assistant to={{ m.tool_calls[0].function | tojson }}<call>
{%- elif m.role == 'tool' %}<s>{{ loop.previtem.tool_calls[0].function.name }}:{{ m.content }}</s>
{%- else %}<s>{{ m.role }}:{{ m.content }}{{ '<said>' if loop.last and m.role == 'assistant' else '</s>' }}{% endif %}
{% endfor %}{{ '<s>assistant' if add_generation_prompt }}""",
    # As GLM-4's: nothing closes a turn, and the model stops by opening the next.
    "openers": """{% for m in messages %}{{ '<said>' if m.role == 'assistant' else '<s>' }}
{{ m.content }}{% endfor %}{{ '<said>' if add_generation_prompt }}""",
    # As Idefics3's: content is a list of parts.
    "parts": """{% for m in messages %}{{ m.role }}:{% for part in m.content %}{{ part.text }}{% endfor %}</s>
{% endfor %}{{ 'assistant:' if add_generation_prompt }}""",
    # Only the last turn keeps its reasoning, so a conversation does not start with the text of its earlier part.
    "reasoning": """{% for message in messages %}
<s>{{ message.role }}
{{ message.content if loop.last else message.content.split('</think>')[-1] }}</s>
{% endfor %}
{% if add_generation_prompt %}<s>assistant
{% endif %}""",
}


def conversation(*words, system=None):
    turns = [{"role": role, "content": each} for role, each in zip(itertools.cycle(["user", "assistant"]), words)]
    return [{"role": "system", "content": system}] * bool(system) + turns


CHATS = [
    conversation("the cat?", "sat on the mat"),
    conversation(
        "assistant",
        "a",
        "a </s> a",
        "<think>12</think>été 世界",
        "2024",
        "<think>not</think>12 </s> cats",
        system="there",
    ),
    conversation("cat", "", "then"),
]


def save_tokenizer(folder, template, name="chat_template.jinja"):
    document = copy.deepcopy(families()["gpt2"])
    (end,) = document["added_tokens"]
    specials = enumerate(["</s>", "<s>", "<said>", "<call>"], end["id"])
    document["added_tokens"] = [{**end, "id": number, "content": token} for number, token in specials]
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(document))
    configuration = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": "</s>"}
    configuration |= {"chat_template": template} if name == "tokenizer_config.json" else {}
    (folder / name).write_text(template)
    (folder / "tokenizer_config.json").write_text(json.dumps(configuration))
    return folder


def save_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def spelled(dataset, folder):
    """Each row's text, with « and » around what the mask keeps."""
    vocabulary = json.loads((folder / "tokenizer.json").read_text())
    names = {number: token for token, number in vocabulary["model"]["vocab"].items()}
    names |= {token["id"]: token["content"] for token in vocabulary["added_tokens"]}
    byte_of = {names[byte]: byte for byte in range(256)}

    def text(pairs):
        return bytes(byte_of[letter] for number, _ in pairs for letter in names[number]).decode()

    runs = (
        itertools.groupby(zip(row["tokens"], row["loss_mask"], strict=True), lambda pair: pair[1]) for row in dataset
    )
    return ["".join(f"«{text(pairs)}»" if kept else text(pairs) for kept, pairs in row) for row in runs]


@pytest.fixture
def convert(tmp_path):
    folders = (tmp_path / f"run-{number}" for number in itertools.count())

    def run(source, template="headers", **options):
        folder = save_tokenizer(next(folders), TEMPLATES.get(template, template))
        source = save_lines(folder / "chats.jsonl", source) if isinstance(source, list) else source
        mmaptool.convert(source, folder / "out", tokenizer=folder, chat=True, **options)
        return spelled(mmaptool.open(folder / "out"), folder)

    return run


def test_the_mask_keeps_the_assistants_turns_with_their_end_tokens(convert):
    records = [{"messages": each} for each in CHATS]
    assert convert(records) == [
        "<s>user\nthe cat?</s>\n<s>assistant\n«sat on the mat</s>\n»",
        "<s>system\nthere</s>\n<s>user\nassistant</s>\n<s>assistant\n«a</s>\n»<s>user\na </s> a</s>\n<s>assistant\n"
        "«<think>12</think>été 世界</s>\n»<s>user\n2024</s>\n<s>assistant\n«<think>not</think>12 </s> cats</s>\n»",
        "<s>user\ncat</s>\n<s>assistant\n«</s>\n»<s>user\nthen</s>\n",
    ]
    assert convert(records, "brackets")[1] == (
        "<s>[Q] assistant [A]« a</s>»[Q] a </s> a [A] «<think>12</think>été 世界</s>»"
        "[Q] there 2024 [A] «<think>not</think>12 </s> cats</s>»"
    )
    assert convert(records, "reasoning")[1].endswith(
        "<s>assistant\n«été 世界</s>\n»<s>user\n2024</s>\n<s>assistant\n«<think>not</think>12 </s> cats</s>\n»"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("two closers", "<s>user:1</s><s>assistant:«2<said></s>»<s>user:3</s><s>assistant:«4<said></s>»"),
        ("channels", "<s>user:1</s><s>assistant«:2</s>»<s>user:3</s><s>assistant«:4<said>»"),
        ("openers", "<s>\n1<said>«\n2<s>»\n3<said>«\n4»"),
        ("parts", "user:1</s>\nassistant:«2</s>\n»user:3</s>\nassistant:«4</s>\n»"),
    ],
)
def test_a_turn_runs_to_where_the_model_stops(convert, template, expected):
    assert convert([{"messages": conversation(*"1234")}], template) == [expected]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_key_that_the_template_ignores_changes_no_mask(convert, template):
    """The turns of plain messages are found by a quicker way, which any further key rules out."""
    generator = random.Random(0)
    pieces = ["cat", " ", "\n", "</s>", "<said>", "<s>assistant\n", "<think>a</think>", "世"]
    chats = [
        conversation(*("".join(generator.choices(pieces, k=generator.randrange(4))) for _ in range(turns)))
        for turns in generator.choices([2, 3, 4, 6], k=60)
    ]
    plain = [{"messages": chat} for chat in chats]
    weighted = [{"messages": [{**message, "weight": 1} for message in chat]} for chat in chats]
    rows = convert(plain, template, skip_bad=True)
    assert len(rows) > 40 and rows == convert(weighted, template, skip_bad=True)


def test_turns_in_a_prompt_or_of_no_weight_are_not_trained_on(convert):
    *prompt, answer = conversation(*"1234")
    expected = ["<s>user\n1</s>\n<s>assistant\n2</s>\n<s>user\n3</s>\n<s>assistant\n«4</s>\n»"]
    assert convert([{"prompt": prompt, "completion": [answer]}]) == expected
    assert convert([{"messages": [{**each, "weight": 0} for each in prompt] + [answer]}]) == expected


def test_sharegpts_system_column_counts_wherever_it_first_appears(convert, shrink):
    shrink(BATCH_BYTES=256, SURVEYED_BYTES=0)
    plain = {"conversations": [{"from": "human", "value": "1"}, {"from": "gpt", "value": "2"}]}
    turns = "<s>user\n1</s>\n<s>assistant\n«2</s>\n»"
    rows = convert([*[plain] * 20, {**plain, "system": "cats"}, *[plain] * 20])
    assert rows == [*[turns] * 20, f"<s>system\ncats</s>\n{turns}", *[turns] * 20]
    twice = [{"messages": conversation(*"12", system="a"), "system": "cats"}]
    with pytest.raises(mmaptool.MmaptoolError, match="--drop system"):
        convert(twice)
    assert convert(twice, drop="system") == [f"<s>system\na</s>\n{turns}"]


def test_a_system_column_in_a_later_file_is_never_dropped(convert, tmp_path):
    rows = [{"messages": CHATS[0]}, {"messages": CHATS[0], "system": "cats"}]
    for number, row in enumerate(rows):
        save_lines(tmp_path / f"{number}.jsonl", [row])
        pyarrow.parquet.write_table(pa.Table.from_pylist([row]), tmp_path / f"{number}.parquet")
    assert ["cats" in row for row in convert(tmp_path / "*.jsonl")] == [False, True]
    with pytest.raises(mmaptool.MmaptoolError, match=r"1\.parquet has the column 'system'"):
        convert(tmp_path / "*.parquet")


def test_sharegpts_calls_and_observations_are_tool_calls(convert):
    call = '{"name": "f", "arguments": {"a": 1}}'
    turns = {"human": "1", "function_call": call, "observation": "2", "gpt": "3"}
    rows = [{"conversations": [{"from": who, "value": words} for who, words in turns.items()], "tools": '[{"a": 1}]'}]
    assert convert(rows, "channels") == [f"<s>user:1</s><s>assistant« to={call}<call>»<s>f:2</s><s>assistant«:3<said>»"]
    assert convert(rows)[0].startswith('<s>tools [{"type": "function", "function": {"a": 1}}]</s>')
    with pytest.raises(mmaptool.MmaptoolError, match="leaves out a tool call of message 2"):
        convert(rows, "two closers")


def test_a_row_gives_the_template_its_own_variables(convert):
    rows = [{"messages": CHATS[0], "chat_template_kwargs": {"think": each, "effort": "low"}} for each in (False, True)]
    template = "{{ effort }}{{ '!' if think is true }}" + TEMPLATES["two closers"]
    assert [row.partition("<s>")[0] for row in convert(rows, template)] == ["low", "low!"]


@pytest.mark.parametrize(
    "field", [["messages=chosen", "messages=rejected"], ["messages=chosen", "prompt=rejected"], ["n=a", "n=b"]]
)
def test_no_pick_overrules_another(convert, field):
    with pytest.raises(mmaptool.MmaptoolError, match=r"2 fields named|names both"):
        convert([{"messages": CHATS[0], "chosen": CHATS[0], "rejected": CHATS[2], "a": 1, "b": 2}], field=field)


def test_every_way_of_saving_conversations_gives_the_same_rows(convert, tmp_path):
    expected, (question, answer) = convert([{"messages": CHATS[0]}]), CHATS[0]
    words = {"prompt": question["content"], "completion": answer["content"]}
    pyarrow.parquet.write_table(pa.table({"messages": [CHATS[0]], "id": [1]}), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("prompt,completion\nthe cat?,sat on the mat\n")
    sharegpt = [{"from": "human", "value": question["content"]}, {"from": "gpt", "value": answer["content"]}]
    for source in (
        [words],
        [{"prompt": [question], "completion": [answer]}],
        [{"messages": json.dumps(CHATS[0]), "prompt": "only a summary"}],
        [{"conversations": sharegpt}],
        tmp_path / "a.parquet",
        tmp_path / "a.csv",
    ):
        assert convert(source) == expected
    assert convert([{"dialog": CHATS[0]}], field="messages=dialog") == expected
    assert (
        convert([{"q": "the cat?", "a": "sat on the mat", "messages": 1}], field=["prompt=q", "completion=a"])
        == expected
    )
    assert "«[1, 2]</s>\n»" in convert([{"prompt": 12, "completion": "[1, 2]"}])[0]


def test_tools_and_their_calls_are_rendered_as_they_were_written(convert):
    call = {"role": "assistant", "content": "", "tool_calls": [{"z": 1, "a": "é<"}]}
    messages = [*conversation("cat"), call, {"role": "tool", "content": "12"}]
    rows = convert([{"messages": messages, "tools": [{"name": "f", "most": 2.5}]}, {"messages": CHATS[0], "tools": []}])
    assert rows[0].startswith('<s>tools [{"name": "f", "most": 2.5}]</s>') and rows[1].startswith("<s>user")
    assert rows[0].endswith('<s>assistant\n«{"z": 1, "a": "é<"}</s>\n»<s>tool\n12</s>\n')


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "where a turn ends"),
        ("{% for m in messages %}{{ m.content | upper }}</s>{% endfor %}", "where a turn ends"),
        ("{% for m in messages | reverse %}{{ m.content }}</s>{% endfor %}", "line 2: .* where .* message 5"),
        (
            "{% for m in messages %}{{ m.content | length }} {{ m.content }}</s>{% endfor %}",
            "line 2: .* where .* message 3",
        ),
        ("{{ messages.__class__.__mro__ }}", "cannot be used.*unsafe"),
        ("{% for %}", "cannot be used"),
    ],
)
def test_a_template_whose_turns_cannot_be_found_is_refused(convert, template, cause):
    with pytest.raises(mmaptool.MmaptoolError, match=cause):
        convert([{"messages": each} for each in CHATS], template)


def test_bad_conversations_are_named_or_skipped(convert, tmp_path):
    bad = {
        "roles must alternate": conversation("a") * 2 + CHATS[0][1:],
        "the roles are user, bot": [*conversation("a"), {"role": "bot", "content": "a"}],
        "message 1 has no role": [{"content": "a"}],
        "message 2 has no text": conversation("a", None),
        "not a list of records": "hello",
        "more than 1,000": conversation(*"a" * 1001),
        "the roles are none": None,
    }
    for cause, messages in bad.items():
        with pytest.raises(mmaptool.MmaptoolError, match=f"line 2: .*{cause}"):
            convert([{"messages": CHATS[0]}, {"messages": messages}], "brackets")
    rows = [{"messages": each, "id": number} for number, each in enumerate([*bad.values(), CHATS[0]])]
    folder = save_tokenizer(tmp_path / "model", TEMPLATES["brackets"], "tokenizer_config.json")
    arguments = save_lines(tmp_path / "a.jsonl", rows), "-o", tmp_path / "out", "--tokenizer", folder, "--chat"
    assert invoke_json("convert", *arguments, "--skip-bad", "--field", "id")["skipped_count"] == len(bad)
    assert mmaptool.open(tmp_path / "out")["id"][:].tolist() == [len(bad)]


def test_what_is_missing_is_named(convert, tmp_path):
    with pytest.raises(mmaptool.MmaptoolError, match=r"needs the column messages.*found text"):
        convert([{"text": "a"}])
    (tmp_path / "plain.json").write_text(json.dumps(families()["gpt2"]))
    arguments = "convert", save_lines(tmp_path / "a.jsonl", [{"messages": CHATS[0]}]), "-o", tmp_path / "out", "--chat"
    assert "add --tokenizer" in invoke(*arguments, code=2).stderr
    assert "no chat template" in invoke(*arguments, "--tokenizer", tmp_path / "plain.json", code=2).stderr


def test_more_conversations_can_be_appended_only_with_the_same_template(tmp_path):
    folder = save_tokenizer(tmp_path / "model", TEMPLATES["headers"])
    first, second, third = (save_lines(tmp_path / f"{n}.jsonl", [{"messages": CHATS[n]}]) for n in range(3))
    mmaptool.convert(first, tmp_path / "out", tokenizer=folder, chat=True)
    mmaptool.convert(second, tmp_path / "out", tokenizer=folder, append=True)
    assert len(mmaptool.open(tmp_path / "out")) == 2
    (folder / "chat_template.jinja").write_text(TEMPLATES["reasoning"])
    with pytest.raises(mmaptool.MmaptoolError, match="expected the tokens of"):
        mmaptool.convert(third, tmp_path / "out", tokenizer=folder, chat=True, append=True)


CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Paris"}}}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": CITY}}]
SUMS = conversation("What is 1234 + 5678?\n", "It is 6912. 🙂", "Sure?", "Yes.", system="Be brief.")
WITH_A_CALL = [
    *conversation("Is it warm?", system="Be brief."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "21"},
    {"role": "assistant", "content": "It is."},
]


@pytest.mark.trainers
@pytest.mark.parametrize("template", [None, *(name for name in TEMPLATES if name != "parts")])
def test_ids_are_those_of_transformers(tmp_path, template):
    import transformers

    name = save_tokenizer(tmp_path / "model", TEMPLATES[template]) if template else MODEL
    oracle = transformers.AutoTokenizer.from_pretrained(name)
    chats = [*CHATS, SUMS, conversation("1", "\n\n  It is 6912. ")]
    lines = save_lines(tmp_path / "a.jsonl", [{"messages": each} for each in chats])
    mmaptool.convert(lines, tmp_path / "out", tokenizer=name, chat=True)
    for messages, row in zip(chats, mmaptool.open(tmp_path / "out"), strict=True):
        assert row["tokens"].tolist() == oracle.apply_chat_template(messages, return_dict=True)["input_ids"]


@pytest.mark.trainers
@pytest.mark.parametrize("family", ["smollm2", "cohere", "cohere2", "gemma3", "phi3", "qwen2_5", "llama3_1", "gptoss"])
def test_masks_are_those_of_trls_training_templates(tmp_path, family):
    """We are given the model's own template, and transformers the one in which TRL has marked the turns."""
    import transformers

    own, marked = (
        importlib.resources.files("trl").joinpath(f"chat_templates/{family}{kind}.jinja").read_text("utf-8")
        for kind in ("", "_training")
    )
    oracle = transformers.AutoTokenizer.from_pretrained(MODEL)
    oracle.add_tokens(sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", own))), special_tokens=True)
    oracle.chat_template = own
    oracle.save_pretrained(tmp_path / "model")
    rows = [{"messages": CHATS[0]}, {"messages": SUMS}]
    if "tool_calls" in own:
        rows.append({"messages": WITH_A_CALL, "tools": TOOLS})
    mmaptool.convert(save_lines(tmp_path / "a.jsonl", rows), tmp_path / "out", tokenizer=tmp_path / "model", chat=True)
    for given, row in zip(rows, mmaptool.open(tmp_path / "out"), strict=True):
        expected = oracle.apply_chat_template(
            given["messages"], given.get("tools"), chat_template=marked, return_assistant_tokens_mask=True
        )
        assert row["tokens"].tolist() == expected["input_ids"]
        assert row["loss_mask"].tolist() == expected["assistant_masks"]


@pytest.mark.trainers
@pytest.mark.parametrize("row", [{"messages": SUMS}, {"prompt": SUMS[:-1], "completion": SUMS[-1:]}])
def test_labels_are_those_of_trls_trainer(tmp_path, row):
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    settings = trl.SFTConfig(tmp_path / "run", assistant_only_loss="messages" in row, use_cpu=True, bf16=False)
    trainer = trl.SFTTrainer(
        model, settings, train_dataset=datasets.Dataset.from_list([row]), processing_class=tokenizer
    )
    expected = trainer.data_collator(list(trainer.train_dataset))
    mmaptool.convert(save_lines(tmp_path / "a.jsonl", [row]), tmp_path / "out", tokenizer=MODEL, chat=True)
    (packed,) = mmaptool.open(tmp_path / "out").packed(expected["labels"].shape[1])
    assert all(packed[name].tolist() == expected[name][0].tolist() for name in ("input_ids", "labels"))
