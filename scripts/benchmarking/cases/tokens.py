"""Tokenizing documents, pairs and conversations, with whichever release of tokenizers is installed.

The tokenizers come from the Hugging Face Hub. transformers holds tokenizers below 1.0, so with 1.x its rows are absent.
"""

import functools
import importlib.util
import itertools
import json
import os
import shutil

import numpy as np

from benchmarking.case import Case, converting, kept, sync, timed

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
T5, SMOLLM = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
HAS_TRANSFORMERS = bool(importlib.util.find_spec("transformers"))
SCALE = 1 if HAS_TRANSFORMERS else 8  # tokenizers 1.x is so much faster that it needs larger inputs
MAX_LENGTH = 64
BATCH_CHARACTERS = 2**21
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # SmolLM2's, if a conversation has none
MARKED_TEMPLATE = (
    "{% if messages[0]['role'] != 'system' %}<|im_start|>system\n" + SYSTEM + "<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% if m['role'] == 'assistant' %}"
    "{% generation %}{{ m['content'] }}<|im_end|>\n{% endgeneration %}"
    "{% else %}{{ m['content'] }}<|im_end|>\n{% endif %}{% endfor %}"
)


def model_folder(source, model):
    """Return the folder beside an input that holds a model's tokenizer, so that no contender waits for the Hub."""
    folder = source.parent / model.replace("/", "--")
    if not folder.exists():
        from huggingface_hub import hf_hub_download

        paths = [hf_hub_download(model, name) for name in ("tokenizer.json", "tokenizer_config.json", "config.json")]
        folder.mkdir()
        for path in paths:
            shutil.copy(path, folder)
    return folder


def texts(count, words, seed=0):
    """Yield English texts of about so many words, cut from Python's manual, with a number in one place of thirty."""
    from pydoc_data.topics import topics

    manual = [word for word in " ".join(topics.values()).split() if len(word) < 20]
    generator = np.random.default_rng(seed)
    for length in generator.integers(words // 3 + 1, 5 * words // 3 + 1, count).tolist():
        starts = generator.integers(0, len(manual) - 30, length // 30 + 1).tolist()
        yield " ".join([word for start in starts for word in (*manual[start : start + 29], str(start))][:length])


def write_lines(path, rows):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def messages(turns):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), turns)]


@kept("short-{}.jsonl")
def short_documents(path, rows):
    write_lines(path, ({"text": text} for text in texts(rows, 20)))


@kept("long-{}")
def long_documents(path, files):
    path.mkdir()
    for number, text in enumerate(texts(files, 15_000)):
        (path / f"{number:06}.txt").write_text(text, "utf-8")


@kept("pairs-{}.jsonl")
def pairs(path, rows):
    both = zip(texts(rows, 24), texts(rows, 12, seed=1), strict=True)
    write_lines(path, ({"a": a, "b": b, "label": len(a) % 3} for a, b in both))


@kept("chats-{}.jsonl")
def chats(path, rows):
    turns = texts(6 * rows, 40)
    write_lines(path, ({"messages": messages(itertools.islice(turns, 2 + row % 3 * 2))} for row in range(rows)))


@kept("preferences-{}.jsonl")
def preferences(path, rows):
    both = zip(texts(rows, 30), texts(rows, 60, seed=1), texts(rows, 60, seed=2), strict=True)
    write_lines(path, ({"chosen": messages([q, good]), "rejected": messages([q, bad])} for q, good, bad in both))


@kept("multilingual-{}.parquet")
def multilingual(path, rows):
    import pyarrow.parquet

    cyrillic = str.maketrans("abvgdezijklmnoprstuf", "абвгдезийклмнопрстуф")
    column = [text.translate(cyrillic) if len(text) % 3 == 0 else text for text in texts(rows, 300, seed=3)]
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), path, row_group_size=1000)


@kept("long-chats-{}.jsonl")
def long_chats(path, rows):
    turns = (text.replace(". ", ".\n\n") for text in texts(40 * rows, 15, seed=4))
    system = {"role": "system", "content": "Answer briefly."}
    chosen = (messages(itertools.islice(turns, 2 + row % 20 * 2)) for row in range(rows))
    write_lines(path, ({"messages": [system, *each]} for each in chosen))


def tokenizing(model, **options):
    return converting(lambda source: {"tokenizer": model_folder(source, model)}, **options)


def read_rows(source):
    """Yield an input's rows as dicts."""
    if source.is_dir():
        yield from ({"text": path.read_bytes().decode()} for path in sorted(source.iterdir()))
    elif source.suffix == ".parquet":
        import pyarrow.parquet

        for batch in pyarrow.parquet.ParquetFile(source).iter_batches(1000):
            yield from batch.to_pylist()
    else:
        with open(source, encoding="utf-8") as file:
            yield from map(json.loads, file)


def read_texts(source):
    """Yield an input's documents in batches. pyarrow reads JSON Lines much faster than `json` does."""
    if source.suffix == ".jsonl":
        import pyarrow.json

        batches = pyarrow.json.open_json(source, pyarrow.json.ReadOptions(block_size=BATCH_CHARACTERS))
        yield from (batch["text"].to_pylist() for batch in batches)
    else:
        yield from in_batches((row["text"] for row in read_rows(source)), 64 if source.is_dir() else 1000)


def in_batches(items, size):
    return iter(lambda: list(itertools.islice(items, size)), [])


def as_chatml(source):
    """Yield batches of conversations as SmolLM2's template spells them, without running that template."""
    for rows in in_batches(read_rows(source), 1000):
        whole = ([{"role": "system", "content": SYSTEM}, *row["messages"]] for row in rows)
        yield ["".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in each) for each in whole]


def tokenizer_alone(source, output, model, batches=read_texts, end=()):
    """Write one stream of ids, without the rows' lengths. The tokenizer spreads each batch over all cores."""
    import pyarrow.json
    import pyarrow.parquet  # noqa: F401
    import tokenizers

    folder = model_folder(source, model)
    with timed(), open(output, "wb") as file:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        is_compiled = hasattr(tokenizer, "compile")
        encode = tokenizer.compile().encode_batch if is_compiled else tokenizer.encode_batch_fast
        ending = np.array(end, np.int64)
        for batch in batches(source):
            if is_compiled:
                runs = [run for each in encode(batch) for run in (np.from_dlpack(each.ids_dlpack), ending)]
                file.write(np.concatenate(runs, dtype="uint16", casting="unsafe"))
            else:
                runs = (run for each in encode(batch) for run in (each.ids, end))
                file.write(np.fromiter(itertools.chain.from_iterable(runs), "uint16"))
        file.flush()
        sync(output)


def transformers_chat(source, output, columns=("messages",)):
    """Write one stream of ids from `apply_chat_template`, in batches. It makes no loss mask, which would cost more."""
    from transformers import PreTrainedTokenizerFast

    folder = model_folder(source, SMOLLM)
    with timed(), open(output, "wb") as file:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        for rows in in_batches(read_rows(source), 1000):
            ids = tokenizer.apply_chat_template([row[name] for row in rows for name in columns], return_dict=False)
            file.write(np.fromiter(itertools.chain.from_iterable(ids), "uint16"))
        file.flush()
        sync(output)


def transformers_masks(source, output):
    """Write the ids and the assistant's mask, as --chat does. That needs a template in which the turns are marked."""
    from transformers import PreTrainedTokenizerFast

    folder = model_folder(source, SMOLLM)
    with timed(), open(output, "wb") as ids, open(output.with_name("masks"), "wb") as masks:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        for rows in in_batches(read_rows(source), 1000):
            options = {"chat_template": MARKED_TEMPLATE, "return_assistant_tokens_mask": True}
            found = tokenizer.apply_chat_template([row["messages"] for row in rows], **options)
            ids.write(np.fromiter(itertools.chain.from_iterable(found["input_ids"]), "uint16"))
            masks.write(np.fromiter(itertools.chain.from_iterable(found["assistant_masks"]), bool))
        ids.flush()
        masks.flush()
        sync(output.parent)


def datasets_map(source, output, processes):
    """Tokenize pairs as transformers' examples do. With one process, the tokenizer's own threads use every core."""
    import datasets
    from transformers import AutoTokenizer, BertTokenizer  # noqa: F401

    folder = model_folder(source, BERT)
    output.mkdir()
    with timed():
        tokenizer = AutoTokenizer.from_pretrained(folder)
        options = {"truncation": True, "max_length": MAX_LENGTH, "return_attention_mask": False}
        datasets.Dataset.from_json(str(source), cache_dir=str(output / "cache"), keep_in_memory=True).map(
            lambda batch: tokenizer(batch["a"], batch["b"], **options),
            batched=True,
            num_proc=processes,
            remove_columns=["a", "b"],
            cache_file_name=str(output / "rows.arrow"),
        )
        sync(*output.glob("*.arrow"))


def same_ids(ours, theirs, names=("tokens",)):
    import mmaptool

    dataset = mmaptool.open(ours)
    rows = zip(*(dataset[name][:] for name in names), strict=True)
    np.testing.assert_array_equal(np.concatenate([ids for row in rows for ids in row]), np.fromfile(theirs, "uint16"))
    if theirs.with_name("masks").exists():
        masks = np.concatenate(list(dataset["loss_mask"][:]))
        np.testing.assert_array_equal(masks, np.fromfile(theirs.with_name("masks"), bool))


def same_pairs(ours, theirs):
    import pyarrow

    import mmaptool

    table = pyarrow.concat_tables(pyarrow.ipc.open_stream(path).read_all() for path in sorted(theirs.glob("*.arrow")))
    for name, column in [("pair", "input_ids"), ("pair.token_type_ids", "token_type_ids")]:
        expected = table[column].combine_chunks().flatten().to_numpy()
        np.testing.assert_array_equal(np.concatenate(list(mmaptool.open(ours)[name][:])), expected)


def if_installed(peers):
    return peers if HAS_TRANSFORMERS else {}


GPT2_ALONE = {"the tokenizer alone": functools.partial(tokenizer_alone, model=GPT2, end=(50256,))}
CHAT_ALONE = {"the tokenizer alone": functools.partial(tokenizer_alone, model=SMOLLM, batches=as_chatml)}
CHAT_PEERS = if_installed({"transformers": transformers_masks, "transformers, with no mask": transformers_chat})
BOTH_ANSWERS = "chosen", "rejected"
CASES = {
    "short": Case(
        "Short documents to tokens",
        short_documents,
        (2_000, 100_000 * SCALE),
        **tokenizing(GPT2),
        peers=GPT2_ALONE,
        check=same_ids,
        scales=True,
    ),
    "long": Case(
        "Long documents to tokens",
        long_documents,
        (4, 120 * SCALE),
        **tokenizing(GPT2),
        peers=GPT2_ALONE,
        check=same_ids,
    ),
    "pairs": Case(
        "Sentence pairs to tokens",
        pairs,
        (1_000, 50_000 * SCALE),
        **tokenizing(BERT, field=["pair=a,b:tokens", "label"], max_length=MAX_LENGTH),
        peers=if_installed(
            {
                "datasets.map": functools.partial(datasets_map, processes=None),
                "datasets.map, a process for each core": functools.partial(datasets_map, processes=os.cpu_count()),
            }
        ),
        check=same_pairs,
    ),
    "chat": Case(
        "Conversations, with `--chat`",
        chats,
        (200, 10_000 if HAS_TRANSFORMERS else 20_000),
        **tokenizing(SMOLLM, chat=True),
        peers=CHAT_PEERS | CHAT_ALONE,
        check=same_ids,
        scales=True,
    ),
    "preferences": Case(
        "Preferences, with `--chat`",
        preferences,
        (100, 8_000),
        **tokenizing(SMOLLM, chat=True, field=[f"{name}:tokens" for name in BOTH_ANSWERS]),
        peers=if_installed({"transformers, with no mask": functools.partial(transformers_chat, columns=BOTH_ANSWERS)}),
        check=functools.partial(same_ids, names=BOTH_ANSWERS),
    ),
}
HELD_OUT = {
    "multilingual": Case(
        "Parquet in two alphabets, to T5's tokens",
        multilingual,
        (100, 4_000 * SCALE),
        **tokenizing(T5),
        peers={"the tokenizer alone": functools.partial(tokenizer_alone, model=T5)},
        check=same_ids,
    ),
    "long_chats": Case(
        "Conversations of up to 40 short turns",
        long_chats,
        (40, 3_000),
        **tokenizing(SMOLLM, chat=True),
        peers=CHAT_PEERS,
        check=same_ids,
    ),
}
