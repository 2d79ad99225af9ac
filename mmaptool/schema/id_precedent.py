"""Recording how each field's ids were coded, and holding the rows of --append and --like to that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmaptool.errors import UsageError
from mmaptool.schema import Precedent, Rules
from mmaptool.schema.choice import Choice
from mmaptool.schema.coding import IDS_OF, Coding
from mmaptool.schema.picks import GROUP

_CONVERT_AGAIN = "convert all the data again"


def meaning_with_ids(meaning: Mapping[str, Any], choices: Sequence[Choice]) -> dict[str, Any]:
    """Add how each field's ids are coded to what an input says that its values mean, for the manifest.

    Raise if the input is a dataset whose field holds codes already, since those would be taken for ids.
    """
    meaning = _renamed(meaning, choices)
    coded = {name: coding for choice in choices for name, coding in _codings(choice) if coding}
    for name, coding in coded.items():
        if IDS_OF + name in meaning:
            cause = f"{name!r} of the input was already coded by {_described(meaning[IDS_OF + name])}"
            raise UsageError(f"{cause}, so {coding} would code it twice", "convert the files that have the raw ids")
    return {**meaning, **{IDS_OF + name: coding.coder.record for name, coding in coded.items()}}


def _renamed(meaning: Mapping[str, Any], choices: Sequence[Choice]) -> dict[str, Any]:
    """Return an input's meaning with each coded field under the name that --field gives it."""
    picks = [choice.pick for choice in choices if not choice.pick.packed and choice.pick.name != GROUP]
    old_subjects = {IDS_OF + pick.name: IDS_OF + pick.columns[0] for pick in picks}
    moved = {new: meaning[old] for new, old in old_subjects.items() if old in meaning}
    involved = {*old_subjects, *old_subjects.values()}
    return {subject: value for subject, value in meaning.items() if subject not in involved} | moved


def refuse_other_codes(choices: Sequence[Choice], meaning: Mapping[str, Any], rules: Rules) -> None:
    """Raise if an id would get another code than it has in the existing dataset. No field's type would show that.

    `meaning` is that of the new rows, from `meaning_with_ids`.
    """
    precedent = rules.precedent
    assert precedent
    packed = {spec.name: spec.columns for spec in rules.model.fields if spec.columns} if rules.model else {}
    for name, coding in (each for choice in choices for each in _codings(choice)):
        if coding:
            _check_coding(name, coding, precedent.meaning.get(IDS_OF + name), precedent)
        else:
            for column in packed.get(name, [name]):
                _check_uncoded(column, meaning, precedent)
    if rules.split_by and rules.split_by == precedent.options.get("split_by"):
        _check_groups(rules.split_by, meaning, rules)


def _check_uncoded(name: str, meaning: Mapping[str, Any], precedent: Precedent) -> None:
    """Raise unless a column that no option codes holds codes on both sides, or on neither."""
    held, is_coded = precedent.meaning.get(IDS_OF + name), IDS_OF + name in meaning
    if held and not is_coded:
        cause = f"{name!r} of {precedent.path} was coded by {_described(held)}, and no option codes the input's ids"
        raise UsageError(cause, "repeat the --vocabulary or --hash that the dataset was made with")
    if is_coded and not held:
        cause = f"{name!r} of the input holds codes, and {precedent.path} has ids that were not coded"
        raise UsageError(cause, "convert the files that have the raw ids")


def _check_groups(column: str, meaning: Mapping[str, Any], rules: Rules) -> None:
    """Raise if --split-by would go by codes where it went by ids, or the reverse, which puts a group in two splits."""
    assert rules.precedent
    went_by_ids = any(option in rules.precedent.options for option in ("vocabulary", "hash"))
    if IDS_OF + column in meaning and went_by_ids != bool(rules.codings):
        held, given = ("ids", "codes") if went_by_ids else ("codes", "ids")
        raise UsageError(
            f"{rules.precedent.path} was split by the {held} of {column!r}, and the input has its {given}",
            "split the new rows in the way that its rows were, and append that folder of splits",
        )


def _codings(choice: Choice) -> Iterator[tuple[str, Coding | None]]:
    """Yield a field's name with its coding or, if it is packed, each column's."""
    pick = choice.pick
    names = pick.columns if pick.packed else [pick.name]
    yield from zip(names, pick.codings or [None] * len(names), strict=True)


def _check_coding(name: str, coding: Coding, held: Mapping[str, Any] | None, precedent: Precedent) -> None:
    """Raise unless a coding is the one that the existing dataset `held`, or its vocabulary with more lines."""
    subject = f"{name!r} of {precedent.path}"
    if held is None:
        cause = f"{subject} was made without {coding.flag}, so its old and new values would mean different things"
        raise UsageError(cause, f"leave out {coding.flag}, or {_CONVERT_AGAIN}")
    if held == coding.coder.record:
        return
    if not coding.coder.extends(held):
        raise UsageError(
            f"{subject} was coded by {_described(held)}, and {coding} gives other codes",
            f"give the one that it was made with, or {_CONVERT_AGAIN}; a vocabulary may only grow at its end",
        )
    if precedent.has_unknown_code:
        raise UsageError(
            f"{coding.value} has grown, but {subject} was made with --unknown last, "
            f"so the code {held['size']} already stands for its unknown ids",
            f"give a vocabulary of the first {held['size']:,} lines, or {_CONVERT_AGAIN}",
        )


def _described(record: Mapping[str, Any]) -> str:
    return f"a hash below {record['size']:,}" if "hash" in record else f"a vocabulary of {record['size']:,} ids"
