"""The step of `--tokenizer`, by which text becomes the ragged field `tokens`, or the fields that `:tokens` names."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.conversion.steps.encoder import TOKENS, Encoder
from mmaptool.conversion.steps.token_picks import TokenField, TokenPicks
from mmaptool.errors import InputError, UsageError
from mmaptool.inputs.intake import Intake
from mmaptool.inputs.reader import Block, Input
from mmaptool.inputs.settling import settle_inputs
from mmaptool.inputs.source import Lessons, Source, Survey
from mmaptool.inputs.text.cuts import Cutter, Passage
from mmaptool.inputs.text.frames import TYPE_DTYPE
from mmaptool.schema.picks import UnknownColumnError
from mmaptool.schema.rows import TRUNCATED, Batch
from mmaptool.store.columns import Column, Ragged, concatenate, count_rows, offsets_of
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB

_DOCUMENTS_AT_ONCE = 2048  # Each costs a few hundred bytes, however short it is.
_TYPE_IDS = ".token_type_ids"  # follows the name of a pair's field


def text_picks(inputs: Sequence[Input], given: tuple[str, ...]) -> tuple[str, ...]:
    """Return the --field arguments that read the text for --tokenizer.

    If the user has `given` none, it is the column `text`, or the .txt members of an archive.
    """
    if not given:
        return ("txt:text",) if inputs[0].format.name in ("tar", "zip") else ("text:text",)
    named = TokenPicks.parse(given)
    if named.fields:
        return (*named.text_arguments, *named.others)
    is_one_bare_column = len(given) == 1 and not any(mark in given[0] for mark in (":", ",", "*", ".."))
    # A column of documents is text even if they all look like numbers.
    return (f"{given[0]}:text",) if is_one_bare_column else given


def settle_tokens(intake: Intake, given: tuple[str, ...], encoder: Encoder, survey: Survey, lessons: Lessons) -> Source:
    """Return the source for --tokenizer: the inputs' rows, with their text replaced by token ids.

    `given` holds the --field arguments. Any fields that they pick besides the text pass through unchanged.
    """
    picks, named = text_picks(intake.inputs, given), TokenPicks.parse(given)
    if picks != intake.options.field:
        intake = intake.with_options(replace(intake.options, field=picks))
    try:
        texts = settle_inputs(intake, survey, lessons)
    except UnknownColumnError as error:
        if named.fields:  # No other column can stand in for one of these.
            raise UsageError(error.cause, error.hint) from None
        if given:
            raise
        cause = f"there is no text to tokenize: nothing in the input is named {picks[0].removesuffix(':text')!r}"
        raise UsageError(cause, f"name the text with --field; {error.hint}") from None
    if named.fields:
        made = [spec for field in named.fields for spec in _specs_of(field, encoder)]
        others = named.passed_through(texts.fields, made)
        step, fields = Tokenize(encoder, named.fields, [spec.name for spec in others]), [*made, *others]
    else:
        name = _text_field(texts.fields)
        step = Tokenize(
            encoder, [TokenField(TOKENS, (name,))], [spec.name for spec in texts.fields if spec.name != name]
        )
        fields = [encoder.field if spec.name == name else spec for spec in texts.fields]
    return replace(texts.with_step(step, fields), memory=encoder.added_to(texts.memory))


def _specs_of(field: TokenField, encoder: Encoder) -> Iterator[FieldSpec]:
    """Yield what is stored for a named field: its tokens and, for a pair, their types."""
    yield replace(encoder.field, name=field.name)
    if len(field.texts) == 2:
        yield FieldSpec(field.name + _TYPE_IDS, "ragged", TYPE_DTYPE, (None,))


def _text_field(fields: Sequence[FieldSpec]) -> str:
    """Return the name of the field to tokenize: the only one of text, or else the one named `text`."""
    texts = [spec.name for spec in fields if spec.kind == "text"]
    if len(texts) != 1 and "text" not in texts:
        found = ", ".join(f"{spec.name} ({spec})" for spec in fields)
        raise UsageError(
            f"--tokenizer needs one text field, and the fields are {found}",
            "pick one with --field, or tokenize several, each with --field COLUMN:tokens",
        )
    name = "text" if "text" in texts else texts[0]
    if name != TOKENS and any(spec.name == TOKENS for spec in fields):
        raise UsageError(f"the input already has a field named {TOKENS}", f"rename it: --field NAME={TOKENS}")
    return name


@dataclass(frozen=True)
class Tokenize:
    """This step makes the `fields` of tokens from fields of text. Of the rest, it keeps only the `others`."""

    encoder: Encoder
    fields: Sequence[TokenField]
    others: Sequence[str]

    def apply(self, blocks: Iterator[Block[Batch]]) -> Iterator[Block[Batch]]:
        """Yield blocks that tokenize their text as they are read. A document too large for one block is streamed."""
        for block in blocks:
            if not block.streamed:
                yield Block(functools.partial(self._encode_block, block), block.size, block.rows)
            elif self.encoder.max_length:
                yield self._truncate_document(self._passages(itertools.chain([block], blocks)))
            else:
                yield from self._stream_document(self._passages(itertools.chain([block], blocks)))

    def _encode_block(self, block: Block[Batch]) -> Batch:
        """Read a block of whole documents, and return it with their tokens in place of their text."""
        batch = block.read()
        if not count_rows(batch.columns):
            return batch
        assert not batch.unfinished
        names = dict.fromkeys(name for field in self.fields for name in field.texts)
        return self._framed(batch, {name: self._encode_column(batch.columns[name], batch) for name in names})

    def _framed(self, batch: Batch, ids: dict[str, Ragged]) -> Batch:
        """Return a batch with its fields of tokens, which are made from the bare `ids` of each field of text."""
        columns, tally = {name: batch.columns[name] for name in self.others}, Counter(batch.tally)
        for field in self.fields:
            texts, tally[TRUNCATED + field.name] = self.encoder.truncated([ids[name] for name in field.texts])
            frame = self.encoder.frames[len(texts)]
            columns[field.name] = frame.ids(texts)
            if len(texts) == 2:
                columns[field.name + _TYPE_IDS] = frame.type_ids(texts)
        return replace(batch, columns=columns, tally=tally)

    def _encode_column(self, texts: Column, batch: Batch) -> Ragged:
        """Tokenize documents as many at a time as the tokenizer's memory allows, and a longer one in passages."""
        assert isinstance(texts, Ragged)
        data, piece_bytes = np.ascontiguousarray(texts.values).data, self.encoder.tokenizer.piece_bytes
        runs, first = [], 0
        while first < len(texts):
            stop = int(np.searchsorted(texts.offsets, texts.offsets[first] + piece_bytes, "right")) - 1
            if stop == first:
                runs.append(
                    self._encode_long(data[texts.offsets[first] : texts.offsets[first + 1]], batch.locate(first))
                )
            else:
                bounds = texts.offsets[first : min(stop, first + _DOCUMENTS_AT_ONCE) + 1].tolist()
                runs.append(
                    self.encoder.encode([str(data[start:end], "utf-8") for start, end in itertools.pairwise(bounds)])
                )
            first += len(runs[-1])
        ids = concatenate(runs)
        assert isinstance(ids, Ragged)
        return ids

    def _encode_long(self, text: memoryview, where: str) -> Ragged:
        """Return the ids of a document that is too long to encode at once, as one row."""
        cutter, runs = Cutter(self.encoder.tokenizer, where), []
        for start in range(0, len(text), MiB):
            runs += [self._encode_passage(passage, where) for passage in cutter.feed(bytes(text[start : start + MiB]))]
        return _one_row(self.encoder.join([*runs, self._encode_passage(cutter.finish(), where)]))

    def _encode_passage(self, passage: Passage, where: str) -> NDArray[Any]:
        return self.encoder.join([passage.encode(self.encoder.tokenizer, where)])

    def _passages(self, blocks: Iterator[Block[Batch]]) -> Iterator[_Stretch]:
        """Take the blocks of one huge document, up to its last, and yield its text in passages.

        The text is read here and not on the pool, because it must be cut in order.
        """
        cutter, size = None, 0
        for block in blocks:
            batch = block.read()
            (text,), where, is_last = batch.columns.values(), batch.locate(0), not batch.unfinished
            assert isinstance(text, Ragged)
            if sum(len(field.texts) for field in self.fields) > 1:
                raise InputError(f"{where} is too large to tokenize more than once", "give only one field of :tokens")
            cutter = cutter or Cutter(self.encoder.tokenizer, where)
            passages = list(cutter.feed(text.values.tobytes()))
            size += block.size
            if is_last:
                yield _Stretch([*passages, cutter.finish()], where, size, batch.tally, is_last=True)
                return
            if passages:
                yield _Stretch(passages, where, size, batch.tally, is_last=False)
                size = 0

    def _stream_document(self, stretches: Iterable[_Stretch]) -> Iterator[Block[Batch]]:
        """Yield a block of tokens for each stretch of a document that is too large to hold whole."""
        for number, stretch in enumerate(stretches):
            yield Block(functools.partial(self._encode_stretch, stretch, number == 0), stretch.size, streamed=True)

    def _encode_stretch(self, stretch: _Stretch, is_first: bool) -> Batch:
        """Return the tokens of a stretch as part of one row. The special tokens go in its first and last parts."""
        opening, ending = (np.array(ids, np.int64) for ids in self.encoder.frames[1].around)
        runs = [passage.encode(self.encoder.tokenizer, stretch.where) for passage in stretch.passages]
        if is_first:
            runs.insert(0, opening)
        if stretch.is_last:
            runs.append(ending)
        columns = {self.fields[0].name: _one_row(self.encoder.join(runs))}
        return Batch(columns, lambda _: stretch.where, unfinished=not stretch.is_last, tally=stretch.tally)

    def _truncate_document(self, stretches: Iterable[_Stretch]) -> Block[Batch]:
        """Return a huge document as one block of one row, holding no more of its ids than --max-length needs."""
        assert self.encoder.max_length
        enough, size = self.encoder.max_length + 1, 0  # One more id than is kept shows that the row was cut.
        ids: NDArray[Any] = np.empty(0, np.int64)
        for stretch in stretches:
            size += stretch.size
            for passage in stretch.passages:
                if self.encoder.keeps_end or len(ids) < enough:
                    ids = self.encoder.join([ids[-enough:], self._encode_passage(passage, stretch.where)])
        batch = Batch({}, lambda _: stretch.where, tally=stretch.tally)
        return Block(functools.partial(self._framed, batch, {self.fields[0].texts[0]: _one_row(ids)}), size, 1)


class _Stretch(NamedTuple):
    """A _Stretch is the next few passages of a huge document, with the bytes of input that they came from."""

    passages: Sequence[Passage]
    where: str
    size: int
    tally: Counter[str]
    is_last: bool


def _one_row(ids: NDArray[Any]) -> Ragged:
    return Ragged(ids, offsets_of([len(ids)]))
