"""Choosing the fields that will hold some columns, from the evidence on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmaptool.errors import InputError, UsageError
from mmaptool.schema import Rules, spelling
from mmaptool.schema.cast import is_narrower_float
from mmaptool.schema.evidence import Evidence, Profile
from mmaptool.schema.hints import pasted, retyping, shortened
from mmaptool.schema.picks import GROUP, KINDS, Pick, resolve_fills
from mmaptool.schema.widening import ColumnType
from mmaptool.store.schema import INDEX_DTYPE, FieldSpec, common_type
from mmaptool.units import parse_dtype

FLOAT64, INT64, UINT64, BOOL = map(np.dtype, ("float64", "int64", "uint64", "bool"))
LISTS_FOR_TEXT = ("holds lists of text", "holds lists of records")  # A field of text can hold their JSON.


class UnfitColumnError(InputError):
    """No field can hold a column as it is."""

    def __init__(self, name: str, reason: str, hint: str) -> None:
        super().__init__(f"column {shortened(name)!r} {reason}, so no field can hold it", hint)
        self.reason = reason


@dataclass(frozen=True)
class Choice:
    """A choice is one field of the output, and how its columns are read."""

    spec: FieldSpec
    pick: Pick
    reads: tuple[np.dtype[Any], ...] = ()  # what each column is decoded as, before the cast; none for text
    zoned: bool = False
    date_order: str | None = None  # of day and month, if the column or --date-format settles it
    types: tuple[ColumnType, ...] = ()  # of each column over the whole input, if they are typed
    integers: tuple[str, ...] = ()  # the columns that are packed as floats, and must not be rounded
    fill: str | None = None  # for gaps where NaN cannot stand
    own_fills: Mapping[str, str] = field(default_factory=dict)  # by column, for any gap

    @property
    def collects_categories(self) -> bool:
        """Return whether the field's categories are the names in its cells, and not ones that a file declares."""
        return self.spec.categories is not None and not (self.types or self.reads)

    def fill_for(self, column: str) -> str | None:
        """Return what --fill gives a column's missing cells: its own value, or else the one for all columns."""
        return self.own_fills.get(column, self.fill)


def can_be_missing(dtype: np.dtype[Any]) -> bool:
    """Return whether a dtype has NaN or NaT to stand for a missing cell."""
    return dtype.kind not in "biu"


def choose(picks: Sequence[Pick], profile: Profile, rules: Rules) -> list[Choice]:
    """Decide the dtype and shape of each field, from the `profile` of what its columns were seen to hold.

    A pick says which columns make one field. With no --field, a table of nothing but single numbers is packed into one
    field, `data`.
    """
    profile = _with_earlier_date_orders(picks, profile, rules)
    stored = [pick for pick in picks if pick.name != GROUP]
    are_all_numbers = all(_is_plain_number(profile.columns[pick.columns[0]]) for pick in stored)
    if not (rules.field or rules.model or rules.codings) and len(stored) > 1 and are_all_numbers:
        picks = [Pick("data", tuple(pick.name for pick in stored)), *picks[len(stored) :]]
    fill, fills_by_column = resolve_fills(picks, list(profile.columns), rules)
    choices = []
    for pick in picks:
        own_fills = {name: fills_by_column[name] for name in pick.columns if name in fills_by_column}
        choices.append(_choose(Choice(FieldSpec(pick.name), pick, fill=fill, own_fills=own_fills), profile, rules))
    return choices


def _with_earlier_date_orders(picks: Sequence[Pick], profile: Profile, rules: Rules) -> Profile:
    """Return the profile with the order of day and month that the existing dataset's dates were read in.

    Rows for --append or --like may have only dates like 03/04/2024, which must be read as the earlier ones were. A
    column that shows its own order keeps it.
    """
    if not (rules.precedent and rules.precedent.read_as):
        return profile
    columns, dates = dict(profile.columns), rules.precedent.read_as.get("dates", {})
    for pick in picks:
        order, evidence = dates.get(pick.name, {}).get("order"), columns[pick.columns[0]]
        if order and evidence.signs.isdisjoint({spelling.DAY_FIRST, spelling.MONTH_FIRST}):
            columns[pick.columns[0]] = replace(evidence, signs=evidence.signs | {order})
    return replace(profile, columns=columns)


def _is_plain_number(evidence: Evidence) -> bool:
    """Return whether a column holds one number in each row, and so could be packed with others."""
    return evidence.is_numeric and not evidence.lengths and not evidence.refusal


def _choose(draft: Choice, profile: Profile, rules: Rules) -> Choice:
    """Decide one field's dtype and shape, and how its columns are to be decoded, from what they were seen to hold.

    The `draft` has only the columns and their --fill. The field takes their natural type unless the user asked for
    another, and integers with missing cells become floats, which have NaN.
    """
    pick = draft.pick
    if pick.codings:
        return replace(draft, spec=_field_of_codes(pick, profile))
    members = [_own_type(name, pick, profile, draft.fill_for(name), rules) for name in pick.columns]
    natural = _packed(pick, members) if pick.packed else replace(members[0], name=pick.name)
    _check_type(natural, None if pick.name == GROUP else pick.type)
    asked = _asked_dtype(pick, natural, rules)
    spec = replace(natural, dtype=(natural.dtype if asked is None else asked).newbyteorder("<"))

    if not pick.may_round and is_narrower_float(spec.dtype, natural.dtype):
        spec = replace(spec, dtype=natural.dtype.newbyteorder("<"))  # `conform` casts it, and refuses any rounding.

    columns = [profile.columns[name] for name in pick.columns]
    types = tuple(evidence.typed for evidence in columns if evidence.typed)
    if types or spec.kind in ("text", "bytes") or spec.categories is not None:
        return replace(draft, spec=spec, types=types)

    # What is left is decoded from cells: numbers, dates or truth values.
    if spec.dtype.kind in "SU":
        raise UsageError(f"a table's columns cannot become {spec.dtype}", "give the type as `text` or `category`")
    if spec.dtype.kind in "iu" and asked is None and _has_unfilled_gaps(draft, profile, bool(members[0].shape)):
        spec = replace(spec, dtype=FLOAT64)
    if columns[0].order and not (pick.type or pick.packed) and spec.dtype.kind in "iu":
        spec = replace(spec, categories=columns[0].order)  # They are codes, whose names the file has.
    return replace(
        draft,
        spec=spec,
        reads=tuple(BOOL if member.dtype == BOOL else natural.dtype for member in members),
        integers=tuple(member.name for member in members if member.dtype.kind in "iu" and natural.dtype.kind == "f"),
        zoned="zoned" in columns[0].signs,
        date_order=_date_order(columns[0], rules.date_format),
    )


def _field_of_codes(pick: Pick, profile: Profile) -> FieldSpec:
    """Return the field for the codes of some ids, whose rows have the shape that the ids have. --dtype leaves it be."""
    members = []
    for name in pick.columns:
        evidence = profile.columns[name]
        if evidence.refusal:
            raise UnfitColumnError(name, evidence.refusal, f"leave it out with --drop {pasted(name, 'COLUMN')}")
        shape = _shape(evidence, profile.rows)
        if evidence.typed and evidence.typed.spec.kind in ("fixed", "ragged"):
            shape = evidence.typed.spec.shape
        members.append(FieldSpec(name, dtype=INDEX_DTYPE).with_shape(shape))
    spec = _packed(pick, members) if pick.packed else replace(members[0], name=pick.name)
    return replace(spec, dtype=parse_dtype(pick.type).newbyteorder("<")) if pick.type else spec


def _asked_dtype(pick: Pick, natural: FieldSpec, rules: Rules) -> np.dtype[Any] | None:
    """Return the dtype that --field gives a field, or that --dtype gives all plain numbers, if either does."""
    if pick.type:
        return None if pick.type in KINDS else parse_dtype(pick.type)
    return parse_dtype(rules.dtype) if rules.dtype and natural.is_numeric else None


def _has_unfilled_gaps(draft: Choice, profile: Profile, holds_lists: bool) -> bool:
    """Return whether a column has missing cells and no --fill, so that its integers must become floats, for NaN.

    A row that lacks a list does not count: it just has an empty one.
    """
    for name in draft.pick.columns:
        evidence = profile.columns[name]
        is_absent_somewhere = evidence.rows < profile.rows and not holds_lists
        if draft.fill_for(name) is None and (evidence.gaps or is_absent_somewhere):
            return True
    return False


def _date_order(evidence: Evidence, date_format: str | None = None) -> str | None:
    """Return whether day or month comes first, as --date-format says or else as the dates show. None is unknown."""
    stated = spelling.date_order(date_format) if date_format else None
    shown = evidence.signs & {spelling.DAY_FIRST, spelling.MONTH_FIRST}
    return stated or (min(shown) if len(shown) == 1 else None)


def _own_type(name: str, pick: Pick, profile: Profile, fill: str | None, rules: Rules) -> FieldSpec:
    """Return the field that would hold one column as it is, which is the start for any cast or packing.

    Raise if no field can hold it, with the option that would leave it out or read it otherwise.
    """
    evidence = profile.columns[name]
    if evidence.typed:
        return evidence.typed.spec
    read = _read_as(pick, evidence)
    if evidence.refusal or (evidence.lengths and isinstance(read, str) and read != "category"):
        reason = evidence.refusal or ("holds lists, not text" if pick.type else "holds lists of text")
        hint = f"leave it out with --drop {pasted(name, 'COLUMN')}"
        if "numeral" in evidence.signs:
            hint = f"to read numbers in quotes as numbers, give {retyping(name, 'float64', rules)}"
        elif reason in LISTS_FOR_TEXT and not pick.type:
            hint = f"keep each list as JSON with {retyping(name, 'text', rules)}, or {hint}"
            if not evidence.refusal:
                hint = f"give its items codes with {retyping(name, 'category', rules)}, --vocabulary or --hash; {hint}"
        raise UnfitColumnError(name, reason, hint)
    if not isinstance(read, str):
        return FieldSpec(name, dtype=read).with_shape(_shape(evidence, profile.rows))
    if read != "category":
        return FieldSpec.text(name) if read == "text" else FieldSpec.blob(name)
    names = set(evidence.categories)
    if (evidence.rows < profile.rows and not evidence.lengths) or "null" in evidence.signs:
        names.add(fill or "")  # Missing cells are a category too.
    categories = (*evidence.order, *sorted(names.difference(evidence.order)))
    return FieldSpec(name, dtype=INDEX_DTYPE, categories=categories).with_shape(_shape(evidence, profile.rows))


def _packed(pick: Pick, members: Sequence[FieldSpec]) -> FieldSpec:
    """Return the field that holds several columns side by side, in their common dtype. They must be single numbers."""
    for member in members:
        if member.shape or not (member.is_numeric or member.dtype == BOOL):
            found = member if member.categories is None else "categories"
            raise UsageError(
                f"only single numbers pack into {pick.name!r}, and column {member.name!r} holds {found}",
                "leave out NAME= to keep each as its own field",
            )
    dtype = common_type([BOOL, *(member.dtype for member in members)])  # with bool, bfloat16 packs as float32
    assert dtype is not None
    return FieldSpec(pick.name, "fixed", dtype, (len(members),), columns=pick.columns)


def _check_type(spec: FieldSpec, asked: str | None) -> None:
    """Raise if --field asks for a type that a field of this kind cannot become."""
    nature = "category" if spec.categories is not None else spec.kind
    is_mask = asked == "mask" and len(spec.shape) == 2 and spec.dtype.kind in "biu"
    if asked in (None, nature) or is_mask or (asked == "jpeg" and nature == "bytes"):
        return
    if asked in KINDS or nature in ("text", "bytes"):
        raise UsageError(f"{spec.name!r} is {spec}, which cannot become {asked}", "leave out the type")
    if nature == "category" and parse_dtype(asked).kind not in "iu":
        raise UsageError(f"{spec.name!r} holds category codes, which cannot become {asked}", "give an integer type")


def _read_as(pick: Pick, evidence: Evidence) -> np.dtype[Any] | str:
    """Decide what a column's cells are parsed as: a dtype, or "text", "bytes" or "category".

    A kind that --field names wins. Otherwise it follows from what the cells were seen to hold, and a mixture is text.
    """
    if pick.type == "jpeg":
        return "bytes"
    if pick.type in KINDS:
        return _number_type(evidence) if pick.type == "mask" else pick.type
    dtypes = [kind for kind in evidence.kinds if not isinstance(kind, str)]
    if pick.type and pick.is_dates:
        found = [dtype for dtype in dtypes if dtype.kind == "M"] or [parse_dtype(pick.type)]
        return np.result_type("datetime64[D]", *found)
    if evidence.is_numeric:
        return _number_type(evidence)
    if not evidence.numbers:
        are_all_of_one_kind = len(dtypes) == len(evidence.kinds) and len({dtype.kind for dtype in dtypes}) == 1
        mixes_zones = {"zoned", "local"} <= evidence.signs
        lacks_date_order = not _date_order(evidence) and not evidence.signs.isdisjoint(spelling.DATE_ORDERS)
        if are_all_of_one_kind and not mixes_zones and not lacks_date_order:  # all dates, or all truth values
            return np.result_type(*dtypes)
        if evidence.kinds in ({"bytes"}, {"category"}):
            return next(iter(evidence.kinds))
    must_be_numbers = pick.type or (pick.packed and (evidence.numbers or not evidence.kinds))
    return _number_type(evidence) if must_be_numbers else "text"


def _number_type(evidence: Evidence) -> np.dtype[Any]:
    """Return the dtype that holds all of a column's numbers, or float64 if it has shown none."""
    common = common_type(evidence.dtypes or [FLOAT64], unsigned=not evidence.signs & {"negative", "declared"})
    assert common is not None
    return common


def _shape(evidence: Evidence, rows: int) -> tuple[int | None, ...]:
    """Return the shape of a column's rows, with None at each depth where its lists vary or are all empty."""
    depths = list(evidence.lengths)
    if depths and evidence.rows < rows:
        depths[0] |= {0}  # A row that lacks the column has an empty list.
    return tuple(max(lengths) if len(lengths) == 1 and max(lengths) else None for lengths in depths)


def is_safe_guess(choices: Iterable[Choice], sample: Profile) -> bool:
    """Return whether writing may start with types that were chosen from a sample, saving a pass over the input.

    It may if any later block that does not fit them will notice that by itself. No block can tell what all the
    categories are, so those must have been collected first.
    """
    return all(_is_safe(choice, sample.columns[name]) for choice in choices for name in choice.pick.columns)


def only_widens(before: Sequence[Choice], after: Sequence[Choice]) -> bool:
    """Return whether the types chosen `after` a wrong guess differ from those `before` only by float64 for int64.

    If so, the rows that are already written can be cast and kept, and their input need not be read again.
    """

    def widened(old: Choice, new: Choice) -> Choice:
        dtype = FLOAT64 if (old.spec.dtype, new.spec.dtype) == (INT64, FLOAT64) else old.spec.dtype
        reads = new.reads if (set(old.reads), set(new.reads)) == ({INT64}, {FLOAT64}) else old.reads
        return replace(old, spec=replace(old.spec, dtype=dtype), reads=reads, integers=new.integers)

    if len(before) != len(after) or list(before) == list(after):
        return False
    return list(map(widened, before, after)) == list(after)


def _is_safe(choice: Choice, evidence: Evidence) -> bool:
    """Return whether a column's type may be guessed from a sample, since any block that disagrees will notice."""
    if choice.types or choice.collects_categories:
        return True
    if not all(evidence.lengths):  # At some depth, no list has been seen.
        return False
    if choice.pick.codings:  # Missing cells do not show whether the column holds lists.
        return evidence.rows > 0
    if choice.reads:  # It must be all numbers, or all dates or truth values, and not a mixture or nothing yet.
        return bool(evidence.dtypes) != bool(evidence.kinds) and "text" not in evidence.kinds
    is_mostly_words = evidence.kinds in ({"text"}, {"bytes"}) and evidence.words > evidence.numbers
    return is_mostly_words or choice.pick.type in ("text", "bytes")
