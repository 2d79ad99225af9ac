"""Working out which columns become which fields, from `--field [NAME=]COLUMNS[:TYPE]`, --drop and a model's fields."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mmaptool.errors import UsageError
from mmaptool.schema import Model, Rules
from mmaptool.schema.coding import Coding
from mmaptool.schema.hints import listed_names
from mmaptool.store.schema import FieldSpec
from mmaptool.units import bfloat16, format_dtype, parse_dtype

GROUP = "\0group"  # a field that is never stored: what --split-by keeps together
KINDS = ("text", "category", "mask", "jpeg", "bytes")  # the types that are no dtypes


class UnknownColumnError(UsageError):
    """An option names a column that the input lacks."""


@dataclass(frozen=True)
class Pick:
    """A pick names one field of the output, the columns that it is made from, and any type that the user gave it."""

    name: str
    columns: tuple[str, ...]
    type: str | None = None  # one of KINDS, or a dtype that `parse_dtype` reads
    may_round: bool = True  # not if the type is a model's, for which nobody asked
    codings: tuple[Coding, ...] = ()  # for each column, if they hold ids

    @property
    def packed(self) -> bool:
        """Return whether the field holds several columns side by side."""
        return len(self.columns) > 1

    @property
    def is_dates(self) -> bool:
        """Return whether the user gave the field a type of dates."""
        return self.type is not None and self.type not in KINDS and parse_dtype(self.type).kind == "M"


def resolve_picks(names: Sequence[str], rules: Rules, optional: Collection[str] = ()) -> list[Pick]:
    """Return the fields that the options ask for among these columns. With no --field, each column is one.

    `optional` columns, such as pandas' index, are left out unless --field spells out their names.
    """
    # The --field and --drop of a model apply only where they match.
    ignored_errors = [UnknownColumnError] if rules.model and rules.model.inherited else []
    dropped: set[str] = set()
    with contextlib.suppress(*ignored_errors):
        dropped = {name for argument in rules.drop for name in _columns(f"--drop {argument}", argument, names)}
    picks: list[Pick] = []
    if not rules.field:
        usual = [name for name in names if name not in optional] or names
        picks = [Pick(name, (name,)) for name in usual]
    for argument in rules.field:
        with contextlib.suppress(*ignored_errors):
            matched = _resolve(argument, names)
            unnamed = {name for name in optional if name not in argument}
            picks = _joined(picks, _without(matched, unnamed) or matched)
    picks = _without(picks, dropped)
    _refuse_clashes(picks)

    if rules.model:
        picks = _as_in(rules.model, picks, names, rules)
    if dropped and not picks:
        raise UsageError("--drop leaves no column", "drop fewer")
    if rules.codings:
        picks = _with_codings(picks, names, rules.codings)
    if rules.split_by:
        if rules.split_by not in names:
            raise _unknown(f"--split-by {rules.split_by}", rules.split_by, names)
        picks.append(Pick(GROUP, (rules.split_by,), "text"))
    return picks


def _refuse_clashes(picks: Sequence[Pick]) -> None:
    """Raise if two fields have one name, or if a column would have to be read in two ways at once."""
    for name, count in Counter(pick.name for pick in picks).items():
        if count > 1:
            raise UsageError(f"--field makes {count} fields named {name!r}", "give each its own name: NAME=COLUMNS")
    forms = {pick.columns[0]: pick.type for pick in picks if pick.type in ("mask", "jpeg", "bytes")}
    for pick in picks:
        name = pick.columns[0]
        if name in forms and forms[name] != pick.type:
            raise UsageError(f"--field takes {name!r} both as {forms[name]} and otherwise", "convert it once for each")


def _with_codings(picks: list[Pick], names: Sequence[str], codings: Sequence[Coding]) -> list[Pick]:
    """Give --vocabulary and --hash to the picks of the columns that they name. A column picked as text stays text."""
    codable = [pick for pick in picks if pick.type not in KINDS or pick.type == "category"]
    fields, kept = {pick.name: pick.columns for pick in codable}, columns_of(codable)
    by_column: dict[str, Coding] = {}
    for coding in codings:
        for item in [coding.columns] if coding.columns in names else coding.columns.split(","):
            columns = _match(item, names) or fields.get(item.strip(), ())
            if not (coding.is_inherited or columns):
                raise _unknown(str(coding), item, names)
            if not coding.is_inherited and kept.keys().isdisjoint(columns):
                cause = f"{coding} has no effect on {item!r}, since no field holds it as ids"
                raise UsageError(cause, "pick it with --field, with no type or an integer one")
            for name in columns:
                if by_column.setdefault(name, coding) is not coding and not coding.is_inherited:
                    raise UsageError(f"{by_column[name]} and {coding} both name {name!r}", "leave it out of one")
    return [_coded(pick, by_column) if pick in codable else pick for pick in picks]


def _coded(pick: Pick, by_column: Mapping[str, Coding]) -> Pick:
    """Return a pick with the codings of its columns, if they have any. Raise if its field could not hold codes."""
    codings = tuple(by_column[name] for name in pick.columns if name in by_column)
    if not codings:
        return pick
    if len(codings) < len(pick.columns):
        cause = f"{pick.name!r} would pack the ids of {codings[0]} together with columns that are no ids"
        raise UsageError(cause, "give the ids a field of their own")
    dtype = None if pick.type == "category" else pick.type
    if dtype and parse_dtype(dtype).kind not in "iu":
        raise UsageError(f"{pick.name!r} holds the codes of ids, which cannot become {dtype}", "give an integer type")
    return replace(pick, type=dtype, codings=codings)


def _without(picks: list[Pick], columns: Collection[str]) -> list[Pick]:
    """Return the picks without these columns, as for --drop. A pick that has no column left goes too."""
    if not columns:
        return picks
    kept = (replace(pick, columns=tuple(name for name in pick.columns if name not in columns)) for pick in picks)
    return [pick for pick in kept if pick.columns]


def _joined(earlier: list[Pick], later: list[Pick]) -> list[Pick]:
    """Add the fields of one more --field argument to those of the earlier ones.

    A field that is picked again with a type keeps its place, so `--field '*' --field x:float32` changes just one.
    """
    retyped = {(pick.name, pick.columns): pick for pick in later if pick.type}
    if retyped.keys().isdisjoint((pick.name, pick.columns) for pick in earlier):
        return earlier + later
    known = {(pick.name, pick.columns) for pick in earlier}
    new = [pick for pick in later if (pick.name, pick.columns) not in known]
    return [retyped.get((pick.name, pick.columns), pick) for pick in earlier] + new


def _as_in(model: Model, picks: list[Pick], names: Sequence[str], rules: Rules) -> list[Pick]:
    """Return the picks that give the fields of the `model`, the existing dataset of --append or --like.

    They come in its order and types. Any pick of other columns follows, so that comparing the fields will refuse it.
    """
    by_name, present = {pick.name: pick for pick in picks}, set(names)
    matched = []
    for spec in model.fields:
        pick = by_name.pop(spec.name, None)
        if model.inherited or not rules.field:
            columns = _columns_for(spec, pick, present)
            is_bare_array = spec.name == "data" and len(model.fields) == 1 and not spec.columns
            if is_bare_array and not pick and "data" not in present:
                columns = tuple(columns_of(picks))  # A table of numbers may follow an array that named no columns.
            for name in columns:
                if name not in present:
                    raise _unknown(f"for the field {spec.name!r} of {model.path}", name, names)
            pick = Pick(spec.name, columns, pick.type if pick else None)
        if pick:
            matched.append(pick if pick.type else _typed_like(spec, pick, rules))
    used = columns_of(matched)
    return matched + [pick for pick in by_name.values() if not used.keys() >= set(pick.columns)]


def _columns_for(spec: FieldSpec, pick: Pick | None, present: set[str]) -> tuple[str, ...]:
    """Return the input's columns that fill a field of the existing dataset, for --append or --like.

    They are those that the field was packed from, or else the one of its name.
    """
    has_field_itself = pick is not None or spec.name in present  # as a dataset that is an input does
    if spec.columns and (present.issuperset(spec.columns) or not has_field_itself):
        return spec.columns
    return pick.columns if pick else (spec.name,)


def _typed_like(spec: FieldSpec, pick: Pick, rules: Rules) -> Pick:
    """Give a pick the type of the existing dataset's field `spec`, so that new rows are parsed as the old were.

    It stays untyped if --dtype decides, or if the dtype is not one that cells are parsed as.
    """
    if spec.categories is not None or spec.kind in ("text", "bytes"):
        return replace(pick, type=spec.kind if spec.categories is None else "category")
    was_cast = _was_cast(spec, rules)
    is_plain = spec.dtype.kind in "biufM" or spec.dtype == bfloat16()
    if not is_plain or (rules.dtype and spec.is_numeric and not was_cast):
        return pick
    return replace(pick, type=format_dtype(spec.dtype), may_round=was_cast)


def _was_cast(spec: FieldSpec, rules: Rules) -> bool:
    """Return whether the user chose the dtype of an existing dataset's field, with --dtype or --field.

    If so, rows that are appended may be rounded to it too.
    """
    options = rules.precedent.options if rules.precedent else {}
    asked = [options.get("dtype")]
    for argument in options.get("field", ()):
        body, _, type_name = argument.rpartition(":")
        name, equals, _ = body.partition("=")
        if name == spec.name or (not equals and any(_may_match(item, spec.name) for item in body.split(","))):
            asked.append(type_name)
    for type_name in filter(None, asked):
        with contextlib.suppress(UsageError):  # What follows a colon may be part of a name.
            if parse_dtype(type_name) == spec.dtype:
                return True
    return False


def _may_match(item: str, name: str) -> bool:
    """Return whether one item of a list of columns can have stood for this name. A range can stand for any."""
    return ".." in item or bool(_match(item, [name]))


def resolve_fills(picks: Sequence[Pick], names: Sequence[str], rules: Rules) -> tuple[str | None, dict[str, str]]:
    """Parse the --fill arguments into the value for all columns, and those of `COLUMN=VALUE` by column.

    A column that does not exist is an error, unless its value is empty or the argument was inherited from the existing
    dataset.
    """
    plain = None
    by_column: dict[str, str] = {}
    arguments = [rules.fill] if isinstance(rules.fill, str) else rules.fill or ()
    for argument in arguments:
        own = _fills_by_column(argument, picks, names)
        by_column |= own
        if "=" not in argument:
            plain = argument
        elif not own and not argument.endswith("=") and argument not in _inherited_fills(rules):
            raise UnknownColumnError(
                f"--fill {argument}: nothing in the input is named {argument.partition('=')[0]!r}",
                f"give COLUMN=VALUE, even for a value with = in it; the input has: {listed_names(names)}",
            )
    return plain, by_column


def _inherited_fills(rules: Rules) -> Sequence[str]:
    """Return the --fill arguments of a precedent, which apply only to the columns that new input has."""
    fills: str | Sequence[str] = rules.precedent.options.get("fill", ()) if rules.precedent else ()
    return [fills] if isinstance(fills, str) else fills


def _fills_by_column(argument: str, picks: Sequence[Pick], names: Sequence[str]) -> dict[str, str]:
    """Return the value for each column that one --fill names, if any. A field's name stands for all its columns."""
    fields = {pick.name: pick.columns for pick in picks}
    for equals in re.finditer("=", argument):  # A name may hold `=`, and so may a value.
        listed, value = argument[: equals.start()], argument[equals.end() :]
        with contextlib.suppress(UnknownColumnError):
            return dict.fromkeys(fields.get(listed) or _columns("--fill", listed, names), value)
    return {}


def columns_of(picks: Iterable[Pick]) -> dict[str, None]:
    """Return the columns that some picks are made from, in order and each once, as the keys of a dict."""
    return dict.fromkeys(name for pick in picks for name in pick.columns)


def mentioned(arguments: Sequence[str]) -> list[str]:
    """Return every name that some --field arguments could be spelling out, in order.

    It serves readers that have a column only when it is asked for, and so must know before any name is resolved.
    """
    bodies = [body for each in arguments for body in (each, each.rpartition(":")[0])]
    lists = [listed for body in bodies for listed in (body, body.partition("=")[2])]
    return list(dict.fromkeys(item.strip() for listed in lists for item in (listed, *listed.split(",")) if item))


def stated_type(argument: str) -> str:
    """Return the TYPE of a --field argument in lower case, or "". Only the columns' names tell if it is part of one."""
    _, colon, type_name = argument.rpartition(":")
    return type_name.strip().lower() if colon else ""


def typed_as(kind: str, arguments: Sequence[str]) -> list[str]:
    """Return the names that some --field arguments give a type such as `mask`."""
    return mentioned([argument for argument in arguments if stated_type(argument) == kind])


def _resolve(argument: str, names: Sequence[str]) -> list[Pick]:
    """Return the fields that one --field argument asks for.

    Column names may hold `=` and `:`, so each way to split it is tried, and the first whose columns all exist wins.
    """
    for name, listed, type_name in _readings(argument):
        try:
            columns = _columns(f"--field {argument}", listed, names)
        except UnknownColumnError as error:
            unknown = error
            continue
        picks = [Pick(name, columns)] if name else [Pick(column, (column,)) for column in columns]
        return [replace(pick, type=_checked_type(type_name, pick)) for pick in picks]
    raise unknown


def _readings(argument: str) -> Iterator[tuple[str | None, str, str | None]]:
    """Yield each way to read `[NAME=]COLUMNS[:TYPE]`, as those three parts.

    Column names may hold `=` and `:`, so the reading that takes the most as columns comes first.
    """
    before_colon, colon, after_colon = argument.rpartition(":")
    bodies: list[tuple[str, str | None]] = [(argument, None)]
    if colon:
        bodies.append((before_colon, after_colon.strip()))
    for body, type_name in bodies:
        yield None, body, type_name
    for body, type_name in bodies:
        name, equals, listed = body.partition("=")
        if name.strip() and equals:
            yield name.strip(), listed, type_name


def _columns(option: str, listed: str, names: Sequence[str]) -> tuple[str, ...]:
    """Return the columns that `a,b`, `first..last` or a pattern stands for. Raise if any item matches none."""
    matches = {listed: [listed]} if listed in names else {item: _match(item, names) for item in listed.split(",")}
    for item, match in matches.items():
        if not match:
            raise _unknown(option, item, names)
    return tuple(dict.fromkeys(column for match in matches.values() for column in match))


def _unknown(option: str, missing: str, names: Sequence[str]) -> UnknownColumnError:
    """Return the error for a column that does not exist, with the first of those that do."""
    cause = f"{option}: nothing in the input is named {missing!r}"
    return UnknownColumnError(cause, f"it has: {listed_names(names)}")


def _match(item: str, names: Sequence[str]) -> Sequence[str]:
    """Return the columns that one item stands for: its own name, a range `first..last`, or a pattern with `*`."""
    if item in names:
        return [item]
    item = item.strip()
    first, dots, last = item.partition("..")
    if dots and first in names and last in names:
        return names[names.index(first) : names.index(last) + 1]
    pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+", item))), re.DOTALL)
    return [name for name in names if pattern.fullmatch(name)]


def _checked_type(type_name: str | None, pick: Pick) -> str | None:
    """Return the TYPE of a --field argument, once it is known to be a dtype or a kind that suits the pick."""
    if type_name is None:
        return None
    if type_name.lower() not in KINDS:
        parse_dtype(type_name)
        return type_name
    if pick.packed:
        raise UsageError(f"several columns cannot pack into the {type_name} field {pick.name!r}", "leave out NAME=")
    return type_name.lower()
