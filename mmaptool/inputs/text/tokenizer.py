"""A Hugging Face tokenizer, from a file or the Hub, behind one interface for tokenizers 0.x and 1.x."""

from __future__ import annotations

import array
import functools
import operator
import os
import re
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mmaptool.errors import UsageError, require
from mmaptool.inputs.content import is_measuring
from mmaptool.inputs.text.frames import Frame
from mmaptool.inputs.text.model_files import CONFIG_NAME, HINT, ModelFiles
from mmaptool.store.checksum import checksum_bytes
from mmaptool.store.columns import Ragged, offsets_of
from mmaptool.units import KiB, MiB

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "<EOS>", "[EOS]", "[SEP]")
# Dropout skips merges at random. A quote inside a token is escaped, so this cannot match in the vocabulary.
_DROPOUT = re.compile(rb'"dropout"\s*:\s*0\.[\d.eE+-]+')
_TRUNCATES_LEFT = re.compile(rb'"truncation"\s*:\s*\{[^{}]*"direction"\s*:\s*"Left"')
# By whether the library is 1.x. While it works, 0.x holds about 130 bytes for each byte of text.
_PIECE_BYTES = {True: 512 * KiB, False: 64 * KiB}
_KEPT_BYTES = 8 * MiB  # of the text and ids by which an output was sized


class Tokenizer:
    """A Tokenizer never truncates or pads. It encodes bare text, and `frame` gives what goes around that.

    Threads may share it.
    """

    def __init__(self, name: str) -> None:
        library = require("tokenizers", extra="text", purpose="tokenizing")
        self.files = ModelFiles(name)
        self.name = self.files.name
        content = self.files.path.read_bytes()
        self.checksum = checksum_bytes(content)
        self._is_compiled = hasattr(library.Tokenizer, "compile")
        try:
            self._encoder = _build(library, _DROPOUT.sub(b'"dropout":null', content).decode("utf-8-sig"))
        except Exception as error:  # 0.x raises nothing narrower
            raise UsageError(f"tokenizers {library.__version__} cannot load {name}: {error}", HINT) from error
        _encode_serially(library, self)
        self._file_truncates_left = bool(_TRUNCATES_LEFT.search(content))
        self._measured: dict[object, Ragged] = {}
        self._room_to_keep = _KEPT_BYTES
        self.piece_bytes = _PIECE_BYTES[self._is_compiled]
        self.memory = 24 * len(content)  # measured on vocabularies of 30,000 to 50,000; Unigram's trie takes the most

    @functools.cached_property
    def vocab_size(self) -> int:
        """Return one more than the largest id, which is not the count of tokens where ids have gaps."""
        return int(max(self._encoder.get_vocab().values(), default=0)) + 1

    def id_of(self, token: str) -> int | None:
        found: int | None = self._encoder.token_to_id(token)
        return found

    def token_of(self, number: int) -> str:
        return str(self._encoder.id_to_token(number))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._encoder.decode(ids, skip_special_tokens=False))

    def end_token(self) -> str | None:
        """Return the end token that the model's configuration names, or else the first usual one in the vocabulary."""
        token = self.files.settings(CONFIG_NAME).get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and token:
            return token
        return next((each for each in _USUAL_END_TOKENS if self.id_of(each) is not None), None)

    def truncates_left(self) -> bool:
        """Return whether the model's files say that truncation keeps the end of a text, and not its start."""
        side = self.files.settings(CONFIG_NAME).get("truncation_side")
        return bool(side == "left") if side else self._file_truncates_left

    def frame(self, *, pair: bool = False, bare: bool = False) -> Frame:
        """Return what the tokenizer itself puts around any text, or any `pair`, such as `[CLS]` and `[SEP]`.

        A `bare` frame has only the token types. Trial texts show where the texts go among the special tokens.
        """

        def encode(*texts: str) -> Any:
            return self._encoder.encode_batch([texts if pair else texts[0]], add_special_tokens=not bare)[0]

        added = list(encode("", "").ids)
        if not added and not pair:
            return Frame(((), ()), (0,))
        tokens = (
            self._encoder.id_to_token(number) for number in reversed(range(self.vocab_size)) if number not in added
        )
        word = next(token for token in tokens if token and len(self.encode([token]).values))
        texts = [word, f"{word} {word}"] if pair else [word]
        framed, plain = encode(*texts), self.encode(texts)
        ids, type_ids = list(framed.ids), list(framed.type_ids)
        around, types, start = [], [], 0
        for own in (plain.row(number).tolist() for number in range(len(texts))):
            place = next((at for at in range(start, len(ids)) if ids[at : at + len(own)] == own), len(ids))
            around.append(tuple(ids[start:place]))
            types += type_ids[start : place + 1]
            start = place + len(own)
        frame = Frame((*around, tuple(ids[start:])), (*types, *type_ids[start:]))
        if start > len(ids) or frame.size != len(added):
            cause = f"it is unclear where {self.name} puts its special tokens"
            raise UsageError(cause, "give --no-special-tokens")
        return frame

    def added_tokens(self) -> list[str]:
        """Return the tokens that were added to the vocabulary whole, as special ones are."""
        added = self._encoder.added_tokens if self._is_compiled else self._encoder.get_added_tokens_decoder()
        return [token.content for token in added.values()]

    def encode(self, texts: Sequence[str], dtype: DTypeLike = np.uint32) -> Ragged:
        """Return a row of ids for each text.

        The first block is converted once to size the output and again to write it, so its ids are kept meanwhile.
        """
        key = (dtype, *texts)
        if not is_measuring():
            kept = self._measured.pop(key, None) if self._measured else None
            return self._encode(texts, dtype) if kept is None else kept
        ids = self._encode(texts, dtype)
        size = sum(map(len, texts)) + ids.nbytes
        if size <= self._room_to_keep:
            self._measured[key] = Ragged(ids.values.copy(), ids.offsets.copy())  # --map may change its input.
            self._room_to_keep -= size
        return ids

    def _encode(self, texts: Sequence[str], dtype: DTypeLike) -> Ragged:
        """Tokenize some texts with the batch methods, since in 0.x only they release the GIL."""
        encode = getattr(self._encoder, "encode_batch_fast", self._encoder.encode_batch)
        encodings = encode(texts, add_special_tokens=False)
        offsets = offsets_of(list(map(len, encodings)))
        if self._is_compiled:
            rows = list(map(np.from_dlpack, map(operator.attrgetter("ids_dlpack"), encodings)))
            return Ragged(np.concatenate(rows, dtype=dtype, casting="unsafe"), offsets)
        ids = array.array("I")
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        return Ragged(np.asarray(ids, dtype), offsets)


def _build(library: Any, content: str) -> Any:
    """Return the library's tokenizer for the content of a tokenizer.json, with truncation and padding turned off."""
    tokenizer = library.Tokenizer.from_str(content)
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _encode_serially(library: Any, owner: object) -> None:
    """Turn off the library's own threads while `owner` lives, so that --jobs alone decides how many cores are used."""
    if hasattr(library, "set_max_threads"):
        before = library.get_max_threads()
        if before > 1:
            library.set_max_threads(1)
            weakref.finalize(owner, library.set_max_threads, before)
    elif "TOKENIZERS_PARALLELISM" not in os.environ:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        weakref.finalize(owner, os.environ.pop, "TOKENIZERS_PARALLELISM", None)
