"""The tokenizer of a conversion, with all that the manifest records of it."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.conversion.steps.token_picks import TokenPicks
from mmaptool.errors import InputError, UsageError
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.source import Memory
from mmaptool.inputs.text.frames import Frame, truncate
from mmaptool.inputs.text.templates import ChatTemplate
from mmaptool.inputs.text.tokenizer import Tokenizer
from mmaptool.store.columns import Ragged
from mmaptool.store.manifest import Manifest
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB, parse_dtype

TOKENS = "tokens"  # the name of the field
_ENCODING_MEMORY = 10 * MiB  # for the text that a job encodes at once
_MASK_RULE = 2  # Raise it whenever the same conversations come to give another mask, so that two are never mixed.

_loading = threading.RLock()


class Encoder:
    """An Encoder holds a tokenizer and its chat template. It pickles without them, and a worker loads its own.

    `frames` has the special tokens that go around one text and, if a field is made of a pair, around two.
    """

    def __init__(self, options: ReadOptions) -> None:
        """Load the tokenizer, and choose the special tokens and the smallest dtype that holds its ids.

        `record` keeps those choices for the manifest, so that an --append can tokenize in the same way.
        """
        name = options.tokenizer or ""
        self._location = os.path.abspath(name) if os.path.exists(name) else name
        tokenizer = Tokenizer(name)
        self._tokenizer: Tokenizer | None = tokenizer
        self._template: ChatTemplate | None = None
        vocab_size = tokenizer.vocab_size
        self.eos_id: int | None
        self.record: dict[str, Any] = {"name": tokenizer.name, "checksum": tokenizer.checksum, "vocab_size": vocab_size}
        self.frames: dict[int, Frame] = {}  # by the number of texts
        if options.chat:
            _refuse_other_masks(options)
            self._template = ChatTemplate(tokenizer)
            self.eos_id = tokenizer.id_of(self._template.end_token)
            self.record |= {"chat_template": self._template.checksum, "mask_rule": _MASK_RULE}
        else:
            self._choose_frames(tokenizer, options)
        self.record |= {"eos": None if self.eos_id is None else tokenizer.token_of(self.eos_id), "eos_id": self.eos_id}
        self.max_length = options.max_length
        self.keeps_end = bool(self.max_length) and tokenizer.truncates_left()
        self._refuse_short_length()

        self._id_dtype = np.min_scalar_type(vocab_size - 1).newbyteorder("<")
        stored_dtype = parse_dtype(options.dtype).newbyteorder("<") if options.dtype else self._id_dtype
        self.field = FieldSpec(TOKENS, "ragged", stored_dtype, (None,), tokenizer=self.record)

    def _choose_frames(self, tokenizer: Tokenizer, options: ReadOptions) -> None:
        """Choose the special tokens that go around each text and each pair, and note them in the record."""
        named = TokenPicks.parse(options.field).fields
        is_bare, further = _special_tokens(tokenizer, options, is_named=bool(named))
        self.frames[1] = tokenizer.frame(bare=is_bare).ending_with(further)
        opening, ending = map(list, self.frames[1].around)
        self.eos_id = ending[-1] if ending else None
        self.record |= {name: ids for name, ids in [("start_ids", opening), ("ids_before_eos", ending[:-1])] if ids}
        if any(len(field.texts) == 2 for field in named):
            self.frames[2] = tokenizer.frame(pair=True, bare=is_bare).ending_with(further)
            self.record["separator_ids"] = list(self.frames[2].around[1])

    def _refuse_short_length(self) -> None:
        """Raise if the special tokens alone would fill --max-length."""
        size = max((frame.size for frame in self.frames.values()), default=0)
        if self.max_length and self.max_length <= size:
            cause = f"--max-length {self.max_length} leaves no room for text, since special tokens take {size}"
            raise UsageError(cause, f"give --max-length {size + 1} or more")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_tokenizer": None, "_template": None}

    @property
    def tokenizer(self) -> Tokenizer:
        """Return the tokenizer. A worker loads it on first use, and checks that it is the same one."""
        with _loading:
            if self._tokenizer is None:
                loaded = Tokenizer(self._location)
                if loaded.checksum != self.record["checksum"]:
                    cause = f"a worker's copy of {loaded.name} differs"
                    raise InputError(cause, "give every worker the same tokenizer")
                self._tokenizer = loaded
            return self._tokenizer

    @property
    def template(self) -> ChatTemplate:
        """Return the chat template. A worker loads it on first use, and checks that it is the same one."""
        with _loading:
            if self._template is None:
                loaded = ChatTemplate(self.tokenizer)
                if loaded.checksum != self.record["chat_template"]:
                    raise UsageError("a worker's chat template differs", "give every worker the same tokenizer")
                self._template = loaded
            return self._template

    def added_to(self, memory: Memory) -> Memory:
        """Return the memory that reading some text takes, once tokenizing it is added."""
        return memory._replace(base=memory.base + self.tokenizer.memory, per_job=memory.per_job + _ENCODING_MEMORY)

    def truncated(self, texts: Sequence[Ragged]) -> tuple[Sequence[Ragged], int]:
        """Cut one or two columns of ids so that each row, with its special tokens, is within --max-length.

        Return them, and the number of rows that were cut.
        """
        if not self.max_length:
            return texts, 0
        special = self.frames[len(texts)].size if self.frames else 0
        return truncate(texts, self.max_length - special, keeps_end=self.keeps_end)

    def encode(self, texts: Sequence[str]) -> Ragged:
        """Return a row of bare ids for each text, in the dtype that `join` gives."""
        return self.tokenizer.encode(texts, self._id_dtype)

    def join(self, ids: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Join runs of ids in the narrowest dtype that holds the whole vocabulary, so the cast needs no check."""
        return np.concatenate(ids, dtype=self._id_dtype, casting="unsafe")


def _special_tokens(tokenizer: Tokenizer, options: ReadOptions, *, is_named: bool) -> tuple[bool, list[int]]:
    """Return whether the tokenizer's own special tokens, such as <s>, are left out, and any id that follows them.

    Documents get an end token, once, so that a model sees where they meet. Named fields get one only from --eos. With
    --append or --like, whatever the options leave open is as it was for that dataset.
    """
    eos, no_eos, is_bare = options.eos, options.no_eos, options.no_special_tokens
    earlier = _earlier_record(options)
    if earlier.get("checksum") == tokenizer.checksum:
        is_bare = is_bare or not any(map(earlier.get, ("start_ids", "ids_before_eos", "separator_ids")))
        if eos is None and not no_eos:
            eos, no_eos = earlier["eos"], earlier["eos"] is None
        elif no_eos and not options.no_special_tokens and tokenizer.frame().around == ((), (earlier["eos_id"],)):
            is_bare = False  # The dataset's end token is the tokenizer's own, which --no-eos keeps.
    _, ending = tokenizer.frame(bare=is_bare).around
    if no_eos or (eos is None and (ending or is_named)):
        return is_bare, []
    end_id = _end_id(tokenizer, eos)
    return is_bare, [] if ending[-1:] == (end_id,) else [end_id]


def _end_id(tokenizer: Tokenizer, chosen: str | None) -> int:
    """Return the id of the token that separates documents: the one that --eos chose, or else the model's own."""
    token = tokenizer.end_token() if chosen is None else chosen
    hint = "name the token that ends a document with --eos, as the vocabulary spells it, or give --no-eos"
    if token is None:
        raise UsageError(f"{tokenizer.name} has none of the usual end tokens", hint)
    number = tokenizer.id_of(token)
    if number is None:
        raise UsageError(f"{token[:40]!r} is not a token of {tokenizer.name}", hint)
    return number


def _earlier_record(options: ReadOptions) -> Mapping[str, Any]:
    """Return what the dataset of --append or --like records of its tokenizer, which is empty if there is none."""
    made_with = options.precedent.options.get("tokenizer") if options.precedent else None
    return made_with or _record_in(options.model.fields if options.model else ())


def _record_in(fields: Sequence[FieldSpec]) -> Mapping[str, Any]:
    return next((spec.tokenizer for spec in fields if spec.tokenizer), {})


def _refuse_other_masks(options: ReadOptions) -> None:
    """Raise if the dataset of --append or --like has conversations that were masked by another rule."""
    earlier = _earlier_record(options)
    if options.model and "chat_template" in earlier and earlier.get("mask_rule") != _MASK_RULE:
        raise UsageError(
            f"{options.model.path} was made by another release, whose loss_mask covers other tokens",
            "convert its conversations again, with --force",
        )


def options_to_tokenize_like(manifest: Manifest) -> dict[str, Any]:
    """Return the options by which --append or --like tokenizes new text as a dataset's was, with no need to repeat
    them.

    They name the tokenizer and the end token. An `Encoder` takes the rest from the dataset's record.
    """
    record = _record_in(manifest.fields)
    if not record:
        return {}
    if "chat_template" in record:  # The template says what ends a turn.
        return {"tokenizer": record["name"]}
    ending = {"no_eos": True} if record["eos"] is None else {"eos": record["eos"]}
    return {"tokenizer": record["name"], **ending}
