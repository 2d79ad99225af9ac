"""The step of `--chat`: conversations become `tokens`, and a `loss_mask` that is true where the assistant speaks."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmaptool.conversion.steps.encoder import TOKENS, Encoder
from mmaptool.conversion.steps.token_picks import TokenField, TokenPicks
from mmaptool.errors import InputError, UsageError
from mmaptool.inputs.intake import Intake
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Block
from mmaptool.inputs.records import in_groups
from mmaptool.inputs.settling import Columns, settle_inputs
from mmaptool.inputs.source import Lessons, Source, Survey, survey_here
from mmaptool.inputs.text.conversations import (
    SHAPES,
    SKIP,
    Conversation,
    is_conversation_column,
    is_optional_column,
    read_alternatives,
    read_conversation,
)
from mmaptool.inputs.text.masks import Rendering, loss_masks
from mmaptool.schema.picks import UnknownColumnError
from mmaptool.schema.rows import BAD_ROWS, TRUNCATED, Batch
from mmaptool.store.columns import Column, Ragged, concatenate, count_rows, select_rows
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB, format_size

MAX_CONVERSATION_BYTES = 4 * MiB  # it is tokenized whole
_LOSS_MASK = FieldSpec("loss_mask", "ragged", np.dtype(bool), (None,))
_ONE_CONVERSATION = "name a field for each conversation, as in --field chosen:tokens --field rejected:tokens"


def settle_chat(intake: Intake, given: tuple[str, ...], encoder: Encoder, survey: Survey, lessons: Lessons) -> Source:
    """Return the source for --chat: each conversation as tokens, with a mask of those that the assistant speaks.

    `given` holds the --field arguments. Any fields that they pick besides the conversation pass through unchanged.
    """
    names, named = _column_names(intake, survey, lessons), TokenPicks.parse(given)
    picks = _picks(names, named, intake.options.drop)
    options = replace(intake.options, field=picks, fill=_with_empty_fills(intake.options.fill, picks))
    try:
        texts = settle_inputs(intake.with_options(options), survey, lessons)
    except UnknownColumnError as error:
        if named.fields:  # No other column can stand in for one of these.
            raise UsageError(error.cause, error.hint) from None
        raise
    if named.fields:
        made = [spec for field in named.fields for spec in _specs_of(field.name, encoder)]
        others = [spec for spec in named.passed_through(texts.fields, made) if not is_optional_column(spec.name)]
    else:
        made = [encoder.field, _LOSS_MASK]
        others = [spec for spec in texts.fields if not is_conversation_column(spec.name)]
        for name in {spec.name for spec in others} & {TOKENS, _LOSS_MASK.name}:
            raise UsageError(f"the input already has a field named {name}", f"rename it: --field NAME={name}")
    step = Chat(encoder, intake.options, named.fields, [spec.name for spec in others])
    return replace(texts.with_step(step, [*made, *others]), memory=encoder.added_to(texts.memory))


def _specs_of(name: str, encoder: Encoder) -> tuple[FieldSpec, FieldSpec]:
    """Return what is stored for a named field: its tokens and their loss mask."""
    return replace(encoder.field, name=name), replace(_LOSS_MASK, name=f"{name}.{_LOSS_MASK.name}")


def _column_names(intake: Intake, survey: Survey, lessons: Lessons) -> Sequence[str]:
    """Return the names of all the input's columns, among which --chat looks for the conversation.

    In JSON, only late rows may have a `system` or `tools`, so all are read. Raise if only a later file has such a
    column, which would otherwise be dropped in silence.
    """
    everything = replace(intake.options, field=("*",), drop=(), fill="")
    columns = Columns(intake.with_options(everything), survey, lessons)
    if not columns.inquiry.is_complete:
        columns.surveyed_profile()
        return columns.inquiry.names
    known = {*columns.inquiry.names, *intake.options.drop}
    for item in itertools.islice(intake.inputs, 1, None):
        try:
            names = Columns(Intake([item], everything, intake.inputs), survey_here, lessons).inquiry.names
        except InputError:  # Reading its rows will refuse it, or skip it.
            continue
        for name in filter(is_optional_column, set(names) - known):
            cause = f"{item.path} has the column {name!r}, unlike {columns.inquiry.named_by}"
            raise InputError(cause, "convert the files that have it on their own, and --append the others")
    return columns.inquiry.names


def _with_empty_fills(fill: str | tuple[str, ...] | None, picks: Sequence[str]) -> str | tuple[str, ...] | None:
    """Return the --fill by which any row or file may lack the optional columns among these picks."""
    optional = [pick.removesuffix(":text").split("=")[-1] for pick in picks if is_optional_column(_name_of(pick))]
    given = (fill,) if isinstance(fill, str) else fill or ()
    return (*given, *(f"{column}=" for column in optional)) if optional else fill


def _name_of(pick: str) -> str:
    return re.split("[=:]", pick)[0]


def _picks(names: Sequence[str], given: TokenPicks, dropped: tuple[str, ...]) -> tuple[str, ...]:
    """Return the --field arguments by which --chat reads a conversation's columns, followed by the user's others.

    The columns are read as text, so that a list of messages arrives as JSON from any format. `names` are the input's
    columns, `given` is --field, and `dropped` is --drop.
    """
    by_name: dict[str, str] = {}
    others = []
    is_read = is_optional_column if given.fields else is_conversation_column
    for argument in given.others:
        name = _name_of(argument)
        if not is_read(name):
            others.append(argument)
        elif by_name.setdefault(name, argument) != argument:
            raise UsageError(f"--field makes 2 fields named {name!r}", _ONE_CONVERSATION)
    columns = [] if given.fields else _conversation_columns(names, by_name)
    columns += [name for name in dict.fromkeys([*by_name, *names]) if is_optional_column(name) and name not in dropped]
    texts = (by_name.get(name, name).removesuffix(":text") + ":text" for name in columns)
    return tuple(dict.fromkeys([*given.text_arguments, *texts])) + tuple(others)


def _conversation_columns(names: Sequence[str], named: Collection[str]) -> list[str]:
    """Return the columns that hold the conversation for --chat, such as `messages`, or `prompt` and `completion`.

    Those that --field has `named` come first. Otherwise it is the first usual layout among the input's `names`.
    """
    chosen = [shape for shape in SHAPES if any(name in named for name in shape)]
    if len(chosen) > 1:
        raise UsageError(f"--field names both {chosen[0][0]} and {chosen[1][0]}", _ONE_CONVERSATION)
    for shape in chosen or SHAPES:
        if set(shape) <= {*named, *names}:
            return list(shape)
    if {"chosen", "rejected"} <= set(names):
        prompt = "{0}=prompt,{0}" if "prompt" in names else "{0}"
        hint = "give " + " ".join(f"--field {prompt.format(name)}:tokens" for name in ("chosen", "rejected"))
        raise UsageError("--chat needs a field for each of the conversations chosen and rejected", hint)
    raise UsageError(
        f"--chat needs the column messages, or prompt and completion; found {', '.join(names)[:200]}",
        "name them, as in --field messages=dialog, or --field prompt=question --field completion=answer",
    )


@dataclass(frozen=True)
class Chat:
    """This step replaces the columns of each conversation with its tokens and its loss mask.

    A row has a conversation for each of the `named` fields, or else just one. The fields in `others` pass through.
    """

    encoder: Encoder
    options: ReadOptions
    named: Sequence[TokenField]
    others: Sequence[str]

    def apply(self, blocks: Iterator[Block[Batch]]) -> Iterator[Block[Batch]]:
        for block in blocks:
            rows = None if self.options.skip_bad else block.rows
            yield Block(functools.partial(self._encode_block, block), block.size, rows)

    def _encode_block(self, block: Block[Batch]) -> Batch:
        """Read a block and encode each of its conversations. With --skip-bad, rows that fail are left out."""
        batch = block.read()
        if not count_rows(batch.columns):
            return batch
        faults: dict[int, InputError] = {}  # by row
        rows, tokens, masks = self._encode_rows(batch, faults)
        columns: dict[str, Column] = {}
        was_cut = {}
        for specs, ids, mask in zip(self._specs, tokens, masks, strict=False):
            (short_ids,), (short_mask,) = (self.encoder.truncated([each])[0] for each in (ids, mask))
            columns |= {specs[0].name: short_ids, specs[1].name: short_mask}
            was_cut[specs[0].name] = np.diff(short_ids.offsets) < np.diff(ids.offsets)
            for index in np.flatnonzero(was_cut[specs[0].name]).tolist():
                if not short_mask.row(index).any():
                    faults.setdefault(rows[index], self._nothing_left(specs[0].name))
        skipped = [
            self.options.skip(InputError(f"{batch.locate(row)}: {error.cause}", error.hint))
            for row, error in sorted(faults.items())
        ]
        is_sound = ~np.isin(rows, list(faults))
        kept = np.array(rows, np.int64)[is_sound]
        others = {name: batch.columns[name] for name in self.others}
        if faults:
            columns, others = select_rows(columns, np.flatnonzero(is_sound)), select_rows(others, kept)
        tally = batch.tally + Counter({TRUNCATED + name: int(cut[is_sound].sum()) for name, cut in was_cut.items()})
        tally[BAD_ROWS] += len(skipped)
        columns = columns | others if len(kept) else {}
        return Batch(columns, lambda row: batch.locate(int(kept[row])), [*batch.skipped, *skipped], tally=tally)

    @property
    def _specs(self) -> list[tuple[FieldSpec, FieldSpec]]:
        """Return the fields of the tokens and of the mask, for each conversation of a row."""
        return [_specs_of(field.name, self.encoder) for field in self.named] or [(self.encoder.field, _LOSS_MASK)]

    def _nothing_left(self, name: str) -> InputError:
        cause = f"--max-length {self.encoder.max_length} leaves none of the assistant's tokens in {name} to train on"
        return InputError(cause, "give a larger --max-length, or leave out such conversations with --skip-bad")

    def _encode_rows(self, batch: Batch, faults: dict[int, InputError]) -> tuple[list[int], list[Any], list[Any]]:
        """Return the rows that could be rendered, and a column of ids and one of masks for each conversation of a row.

        What is wrong with any row is noted in `faults`.
        """
        rows: list[int] = []
        tokens: list[list[Ragged]] = [[] for _ in self._specs]
        masks: list[list[Ragged]] = [[] for _ in self._specs]
        template, tokenizer = self.encoder.template, self.encoder.tokenizer
        for group in in_groups(self._render_rows(batch, faults), _length, tokenizer.piece_bytes):
            numbers, rendered = zip(*group, strict=True)
            rows += numbers
            for place, conversations in enumerate(zip(*rendered, strict=True)):
                ids = self.encoder.encode([text for text, _ in conversations])
                mask, broken = loss_masks(conversations, ids, template.end_token, tokenizer)
                tokens[place].append(ids)
                masks[place].append(mask)
                cause = f"the tokenizer does not keep {template.end_token} whole, so there is no mask"
                faults |= {numbers[index]: InputError(cause, SKIP) for index in broken}
        if not rows:
            return [], [], []
        return rows, list(map(concatenate, tokens)), list(map(concatenate, masks))

    def _render_rows(self, batch: Batch, faults: dict[int, InputError]) -> Iterator[tuple[int, list[Rendering]]]:
        """Yield the number of each row with the text of its conversations, or else note its error in `faults`."""
        texts = {
            name: (column.values.tobytes(), column.offsets.tolist())
            for name, column in batch.columns.items()
            if name not in self.others and isinstance(column, Ragged)
        }
        template = self.encoder.template
        for row in range(count_rows(batch.columns)):
            cells = {name: data[offsets[row] : offsets[row + 1]] for name, (data, offsets) in texts.items()}
            try:
                yield row, [template.render(*each) for each in self._read(cells)]
            except InputError as error:
                faults[row] = error
                if not self.options.skip_bad:
                    return

    def _read(self, row: Mapping[str, bytes]) -> list[Conversation]:
        """Return the conversations in one row's cells."""
        if sum(map(len, row.values())) > MAX_CONVERSATION_BYTES:
            raise InputError(f"the conversation is longer than {format_size(MAX_CONVERSATION_BYTES)}", SKIP)
        cells = {name: cell.decode() for name, cell in row.items()}
        if not self.named:
            return [read_conversation(cells)]
        return read_alternatives({field.name: [cells[name] for name in field.texts] for field in self.named}, cells)


def _length(row: tuple[int, list[Rendering]]) -> int:
    return sum(len(text) for text, _ in row[1])
