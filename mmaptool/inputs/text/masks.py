"""Turning the places of a conversation's turns, which a chat template gives in characters, into a mask of tokens.

No token spans an end token, so those are at known places in both the text and the ids. Each edge of a turn is found by
encoding its lead, which is the text from the last end token up to the edge, and counting the ids.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from mmaptool.inputs.text.tokenizer import Tokenizer
from mmaptool.store.columns import Ragged

Rendering: TypeAlias = tuple[str, list[tuple[int, int]]]  # a conversation's text, and where each trained turn lies


def loss_masks(
    conversations: Sequence[Rendering], ids: Ragged, end_token: str, tokenizer: Tokenizer
) -> tuple[Ragged, list[int]]:
    """Return a mask for each conversation's `ids`, which is true in its turns.

    Also return the numbers of those that have no mask, because the tokenizer split one of their end tokens.
    """
    offsets = ids.offsets.tolist()
    all_marks = np.flatnonzero(ids.values == tokenizer.id_of(end_token))
    marks, marks_before = all_marks.tolist(), np.searchsorted(all_marks, ids.offsets).tolist()
    broken = []
    edges = []  # For each there is its lead, where that starts among the ids, and where its conversation stops.
    for number, (text, turns) in enumerate(conversations):
        id_marks = [offsets[number], *marks[marks_before[number] : marks_before[number + 1]]]
        if len(id_marks) != text.count(end_token) + 1:
            broken.append(number)
            continue
        mark, lead_start, following = 0, 0, text.find(end_token)
        for edge in (edge for turn in turns for edge in turn):
            while 0 <= following < edge:
                mark, lead_start, following = mark + 1, following, text.find(end_token, following + len(end_token))
            edges.append((text[lead_start:edge], id_marks[mark], offsets[number + 1]))

    lead_ids = _encode_each({lead for lead, _, _ in edges}, tokenizer)
    places = []
    for lead, start, stop in edges:
        own = lead_ids[lead]
        if start + len(own) <= stop and ids.values[start : start + len(own)].tolist() == own:
            places.append(start + len(own))
        else:
            places.append(start + _count_within(ids.values[start:stop].tolist(), own, tokenizer))
    mask = np.zeros(len(ids.values), bool)
    for start, stop in zip(places[::2], places[1::2], strict=True):
        mask[start:stop] = True
    return Ragged(mask, ids.offsets), broken


def _encode_each(texts: set[str], tokenizer: Tokenizer) -> dict[str, list[int]]:
    """Return the ids of each text. Most leads are just the header or the closing of a turn, so there are few."""
    listed = list(texts)
    if not listed:
        return {}
    ids = tokenizer.encode(listed)
    return {text: ids.row(number).tolist() for number, text in enumerate(listed)}


def _count_within(ids: list[int], lead: list[int], tokenizer: Tokenizer) -> int:
    """Return how many of `ids` lie wholly within a prefix of their text. A token that spans its end is not counted.

    `lead` is that prefix, tokenized on its own.
    """
    differences = (number for number, (one, other) in enumerate(zip(ids, lead, strict=False)) if one != other)
    count = next(differences, min(len(ids), len(lead)))
    # The end of a text may be cut into other tokens once more text follows it.
    rest = "".join(map(tokenizer.token_of, lead[count:]))
    while rest and count < len(ids) and rest.startswith(tokenizer.token_of(ids[count])):
        rest = rest.removeprefix(tokenizer.token_of(ids[count]))
        count += 1
    return count
