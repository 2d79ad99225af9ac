"""`--tokenizer`: the text field of any source becomes the ragged field `tokens`."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError, UsageError
from mmaptool.inputs.input_source import InputSource
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.inputs.source import Part, Source, Step, Survey, Task
from mmaptool.inputs.text.cuts import Cutter, Passage
from mmaptool.inputs.text.tokenizer import Tokenizer
from mmaptool.schema.picks import UnknownColumnError
from mmaptool.schema.rows import Batch
from mmaptool.store.columns import Ragged, count_rows, offsets_of
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB, parse_dtype

_FIELD = "tokens"
_DOCUMENTS_AT_ONCE = 2048  # each costs a few hundred bytes, however short
_ENCODING_MEMORY = 10 * MiB  # of one piece
_loading = threading.Lock()


def open_tokenized(inputs: Sequence[Input], options: ReadOptions) -> Source:
    if options.field:
        # A column of documents is text even if they all look like numbers.
        untyped = len(options.field) == 1 and not any(mark in options.field[0] for mark in ":,*")
        field = (f"{options.field[0]}:text",) if untyped and ".." not in options.field[0] else options.field
    else:
        field = ("txt:text",) if inputs[0].format.name in ("tar", "zip") else ("text:text",)
    return TokenSource(InputSource(inputs, replace(options, field=field, dtype=None)), options)


class TokenizingSource(Step):
    """It holds a tokenizer, which each worker loads for itself."""

    def __init__(self, texts: Source, options: ReadOptions) -> None:
        super().__init__(texts, options)
        name = options.tokenizer or ""
        self._loaded: Tokenizer | None = None
        self._location = os.path.abspath(name) if os.path.exists(name) else name
        tokenizer = self._loaded = Tokenizer(name)
        vocab_size = tokenizer.vocab_size()
        self._record: dict[str, Any] = {
            "name": tokenizer.name,
            "checksum": tokenizer.checksum,
            "vocab_size": vocab_size,
        }
        self._dtype = np.min_scalar_type(vocab_size - 1).newbyteorder("<")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loaded": None}

    @property
    def _tokenizer(self) -> Tokenizer:
        with _loading:
            if self._loaded is None:
                loaded = Tokenizer(self._location)
                if loaded.checksum != self._record["checksum"]:
                    raise InputError(
                        f"a worker's copy of {loaded.name} differs", "give every worker the same tokenizer"
                    )
                self._loaded = loaded
            return self._loaded

    def recipe(self) -> Mapping[str, Any]:
        return {**self.inner.recipe(), "tokenizer": self._record}

    def _settle_tokens(self) -> FieldSpec:
        """Once the texts are settled."""
        self.base_memory = self.inner.base_memory + self._tokenizer.memory
        self.job_memory = self.inner.job_memory + _ENCODING_MEMORY
        dtype = parse_dtype(self.options.dtype).newbyteorder("<") if self.options.dtype else self._dtype
        return FieldSpec(_FIELD, "ragged", dtype, (None,), tokenizer=self._record)

    def _joined(self, ids: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """The dtype holds the whole vocabulary, so this cast needs no check."""
        return np.concatenate(ids, dtype=self._dtype, casting="unsafe")


class TokenSource(TokenizingSource):
    """Other fields that --field picks go through unchanged."""

    def __init__(self, texts: Source, options: ReadOptions) -> None:
        super().__init__(texts, options)
        eos = None if options.no_eos else _end_token(self._tokenizer, options.eos)
        eos_id = None if eos is None else self._tokenizer.id_of(eos)
        self._record |= {"eos": eos, "eos_id": eos_id}
        self._end = np.array([] if eos_id is None else [eos_id], np.int64)

    def settle(self, survey: Survey, *, thorough: bool) -> list[Part]:
        try:
            parts = self.inner.settle(survey, thorough=thorough)
        except UnknownColumnError as error:
            if self.options.field:
                raise
            implied = self.inner.options.field[0].removesuffix(":text")
            cause = f"there is no text to tokenize: nothing in the input is named {implied!r}"
            raise UsageError(cause, f"name the text with --field; {error.hint}") from None
        self._name = _text_field(self.inner.fields)
        tokens = self._settle_tokens()
        self.fields = tuple(tokens if spec.name == self._name else spec for spec in self.inner.fields)
        return parts

    def tasks(self, part: Part) -> Iterator[Task]:
        cutter, size = None, 0
        for task in self.inner.tasks(part):
            if not task.streamed:
                yield Task(functools.partial(self._run_documents, task), task.size, task.rows)
                continue
            batch = task.run()  # here, because cutting for a tokenizer must be done in order
            text, where, last = batch.columns[self._name], batch.locate(0), not batch.unfinished
            assert isinstance(text, Ragged)
            cutter = cutter or Cutter(self._tokenizer, where)
            pieces = [*cutter.feed(text.values.tobytes()), *([cutter.finish()] if last else [])]
            size += task.size
            if pieces:
                yield Task(functools.partial(self._run_pieces, pieces, where, last=last), size, streamed=True)
                cutter, size = None if last else cutter, 0

    def _run_pieces(self, pieces: Sequence[Passage], where: str, *, last: bool) -> Batch:
        ids = self._joined([*(piece.encode(self._tokenizer, where) for piece in pieces), *([self._end] * last)])
        return Batch({_FIELD: Ragged(ids, offsets_of([len(ids)]))}, lambda _: where, unfinished=not last)

    def _run_documents(self, task: Task) -> Batch:
        batch = task.run()
        if not count_rows(batch.columns):
            return batch
        texts = batch.columns[self._name]
        assert isinstance(texts, Ragged) and not batch.unfinished
        others = {name: column for name, column in batch.columns.items() if name != self._name}
        return replace(batch, columns={**others, _FIELD: self._encode_column(texts, batch)})

    def _encode_column(self, texts: Ragged, batch: Batch) -> Ragged:
        tokenizer = self._tokenizer
        data = np.ascontiguousarray(texts.values).data
        values: list[NDArray[Any]] = []
        lengths: list[int] = []
        while (first := len(lengths)) < len(texts):
            fitting = int(np.searchsorted(texts.offsets, texts.offsets[first] + tokenizer.piece_bytes, "right")) - 1
            if fitting == first:
                pieces = self._encode_long(data[texts.offsets[first] : texts.offsets[first + 1]], batch.locate(first))
                values += pieces
                lengths.append(sum(map(len, pieces)) - len(self._end))
                continue
            bounds = texts.offsets[first : min(fitting, first + _DOCUMENTS_AT_ONCE) + 1].tolist()
            rows = tokenizer.encode([str(data[start:stop], "utf-8") for start, stop in itertools.pairwise(bounds)])
            lengths += map(len, rows)
            ended = [self._end] * (2 * len(rows))
            ended[::2] = rows
            values.append(self._joined(ended))
        offsets = offsets_of(np.array(lengths, np.int64) + len(self._end))
        return Ragged(values[0] if len(values) == 1 else self._joined(values), offsets)

    def _encode_long(self, text: memoryview, where: str) -> list[NDArray[Any]]:
        cutter = Cutter(self._tokenizer, where)
        pieces = (
            piece for start in range(0, len(text), MiB) for piece in cutter.feed(bytes(text[start : start + MiB]))
        )
        ids = [self._joined([piece.encode(self._tokenizer, where)]) for piece in pieces]
        return [*ids, self._joined([cutter.finish().encode(self._tokenizer, where), self._end])]


def _end_token(tokenizer: Tokenizer, chosen: str | None) -> str:
    token = tokenizer.end_token() if chosen is None else chosen
    hint = "name the token that ends a document with --eos, as the vocabulary spells it, or give --no-eos"
    if token is None:
        raise UsageError(f"{tokenizer.name} has none of the usual end tokens", hint)
    if tokenizer.id_of(token) is None:
        raise UsageError(f"{token!r} is not a token of {tokenizer.name}", hint)
    return token


def _text_field(fields: Sequence[FieldSpec]) -> str:
    texts = [spec.name for spec in fields if spec.kind == "text"]
    if len(texts) != 1 and "text" not in texts:
        found = ", ".join(f"{spec.name} ({spec})" for spec in fields)
        raise UsageError(f"--tokenizer needs one text field, and the fields are {found}", "pick one with --field")
    name = "text" if "text" in texts else texts[0]
    if any(spec.name == _FIELD != name for spec in fields):
        raise UsageError(f"the input already has a field named {_FIELD}", f"rename it: --field NAME={_FIELD}")
    return name
