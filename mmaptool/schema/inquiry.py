"""What --field picks among an input's columns, and so what to read of each file and to learn of each column."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from mmaptool.errors import InputError, UsageError
from mmaptool.schema import Rules
from mmaptool.schema.choice import Choice, can_be_missing
from mmaptool.schema.evidence import Evidence, Profile, Questions
from mmaptool.schema.hints import listed_names, shortened
from mmaptool.schema.picks import GROUP, Pick, columns_of, resolve_picks
from mmaptool.schema.rows import Records, Request, Typed
from mmaptool.store.schema import FieldSpec


@dataclass(frozen=True)
class Inquiry:
    """An inquiry holds the names of an input's columns with the options, and says what must be read and learned of
    them.
    """

    names: tuple[str, ...]
    named_by: str  # the file that they are from
    rules: Rules
    is_complete: bool  # otherwise later rows may bring more names
    optional: frozenset[str] = frozenset()  # as in `Records`

    @functools.cached_property
    def picks(self) -> list[Pick]:
        """Return the fields that the options ask for among the columns known so far."""
        return resolve_picks(self.names, self.rules, self.optional)

    @functools.cached_property
    def is_resolved(self) -> bool:
        """Return whether all that --field names has been met. Raise if it has not, and no more names can come.

        In JSON a key may first appear in a late record, so a name that is missing so far is not yet an error.
        """
        try:
            return bool(self.picks)
        except UsageError:
            if self.is_complete:
                raise
            return False

    @functools.cached_property
    def ignores_others(self) -> bool:
        """Return whether --field names known columns one by one, so that no other column matters."""
        has_patterns = any("*" in argument or ".." in argument for argument in self.rules.field)
        return bool(self.rules.field) and not has_patterns and self.is_resolved

    @property
    def left_out(self) -> list[str]:
        """Return the columns that no field holds."""
        stored = columns_of(pick for pick in self.picks if pick.name != GROUP)
        return [name for name in self.names if name not in stored]

    def completed(self, profile: Profile) -> Inquiry:
        """Return the inquiry with the column names from all rows, once the whole input has been read.

        A key `meta` that is only ever null is dropped if there is a `meta.url`: it was a missing record, not a column.
        """
        parents = {name[:end] for name in profile.columns for end, mark in enumerate(name) if mark == "."}
        names = tuple(name for name, evidence in profile.columns.items() if evidence.rows or name not in parents)
        return replace(self, names=names, is_complete=True)

    def check_file(self, path: str, names: Sequence[str], optional: frozenset[str]) -> None:
        """Raise if a file would give other columns than the first file, since all rows must have the same fields.

        Their order may differ, and so may columns that the options leave out.
        """
        if not self.is_resolved or set(names) == set(self.names):
            return
        present, picked = set(names), columns_of(self.picks)
        everything = list(dict.fromkeys([*self.names, *names]))
        missing = [name for name in picked if name not in present]
        wanted = columns_of(resolve_picks(everything, self.rules, self.optional | optional))
        extra = [name for name in wanted if name not in picked]
        if missing or extra:
            difference = f"has {'no' if missing else 'the'} column {shortened((missing or extra)[0])!r}"
            raise InputError(
                f"{path} {difference}, unlike {self.named_by}",
                "list the columns that all files share with --field, or leave the others out with --drop",
            )

    def lacks_essentials(self, names: Collection[str]) -> bool:
        """Return whether records with these keys hold none of the columns that were picked, or lack a text column.

        Such records would become empty rows, which more likely means a misnamed key than missing data.
        """
        if not self.is_resolved or self.rules.takes_all:
            return False
        texts = columns_of(pick for pick in self.picks if pick.type == "text" and self.rules.fill is None)
        return columns_of(self.picks).keys().isdisjoint(names) or not texts.keys() <= set(names)

    def check_keys(self, keys: Mapping[str, Collection[str]]) -> None:
        """Raise if no record of some file has the keys that were asked for. `keys` has each file's keys, by its path.

        One record may lack a key, but a whole file that does probably names it otherwise.
        """
        for path, names in keys.items():
            if self.lacks_essentials(names):
                missing = next(name for name in columns_of(self.picks) if name not in names)
                raise InputError(
                    f"no record of {path} has {missing!r}; it has: {listed_names(list(names))}",
                    "convert it on its own with its --field, such as NAME=COLUMN, and --append it",
                )

    def questions(self) -> tuple[Request, Questions]:
        """Return what to read of each file, and what to learn of each column, in order to choose the fields."""
        if not self.is_resolved:
            return Request(), Questions(date_format=self.rules.date_format)

        def picked_as(*types: str | None) -> frozenset[str]:
            return frozenset(columns_of(pick for pick in self.picks if pick.type in types and not pick.codings))

        numeric = picked_as(*({pick.type for pick in self.picks} - {None, "text", "category", "jpeg", "bytes"}))
        text = picked_as("text", "category", "jpeg", "bytes")
        ids = frozenset(columns_of(pick for pick in self.picks if pick.codings))
        request = Request(
            # Where later records may bring names that a pattern matches, every column must be read.
            columns=frozenset(columns_of(self.picks)) if self.is_complete or self.ignores_others else None,
            text=text | ids | self._spelled_dates,
            ids=ids - text,
            verbatim=picked_as("text", "jpeg", "bytes"),
            masks=picked_as("mask"),
            encoded=picked_as("bytes"),
            jpeg=picked_as("jpeg"),
            ignores_others=self.ignores_others,
        )
        settled = text - numeric - picked_as(None)
        return request, Questions(settled, numeric, picked_as("category"), self.rules.date_format, ids)

    @property
    def _spelled_dates(self) -> frozenset[str]:
        """Return the columns that --date-format must see as they are written, as 20240131 would pass for a number."""
        picks = self.picks if self.rules.date_format else ()
        return frozenset(columns_of(pick for pick in picks if pick.is_dates))

    def request(self, choices: Sequence[Choice]) -> Request:
        """Return what to read of each file to fill the chosen fields, with the dtypes that a parser may use."""
        uses = Counter(name for choice in choices for name in choice.pick.columns)
        numbers = {
            name: read
            for choice in choices
            for name, read in zip(choice.pick.columns, choice.reads, strict=False)
            if read.kind in "iuf" and uses[name] == 1  # A column in two fields may be needed as text too.
        }
        text = frozenset(columns_of(choice.pick for choice in choices if not choice.reads))
        return replace(
            self.questions()[0],
            columns=frozenset(uses),
            text=text | self._spelled_dates,
            numbers=numbers,
            matrices=tuple(choice.pick.columns for choice in choices if _can_be_a_matrix(choice, numbers)),
            growth=_growth(choices),
            splits_rows=len(choices) == 1 and bool(choices[0].types),
        )


def _can_be_a_matrix(choice: Choice, numbers: Collection[str]) -> bool:
    """Return whether a reader may hand over a field's columns as one matrix, which is faster than one by one.

    They must all be among the `numbers`, and the field must be able to keep any NaN in them.
    """
    if not choice.pick.packed or not all(name in numbers for name in choice.pick.columns):
        return False
    return choice.reads[0].kind != "f" or can_be_missing(choice.spec.dtype)


def _growth(choices: Sequence[Choice]) -> int:
    """Return how many times larger the casts can make a block of typed columns.

    Readers make their blocks that much smaller, to stay within their memory.
    """
    read = {known.spec.dtype.newbyteorder("<") for choice in choices for known in choice.types}
    cast = {choice.spec.dtype for choice in choices if choice.types} - read
    return max([1, *(wide.itemsize // narrow.itemsize for wide in cast for narrow in read)])


def profile_of(rows: Records, questions: Questions) -> Profile:
    """Sum up what one block's records show of their columns' types. The fields are chosen from the sum of these."""
    columns = dict.fromkeys(rows.names, Evidence())
    alike: dict[Evidence, Evidence] = {}  # held once, since a table may have many thousands of columns
    for name, column in rows.columns.items():
        if isinstance(column, Typed) and not (name in questions.categories and lacks_categories(column.type.spec)):
            columns[name] = Evidence(rows.count, column.type)
            continue
        # These load pyarrow, which typed columns do not need.
        from mmaptool.schema.cells import cells_of_column
        from mmaptool.schema.decoding import evidence_on

        cells = cells_of_column(column.values) if isinstance(column, Typed) else column
        evidence = evidence_on(name, cells, rows.count, questions)
        columns[name] = alike.setdefault(evidence, evidence)
    return Profile(rows.count, columns, locate=rows.locate)


def lacks_categories(spec: FieldSpec) -> bool:
    """Return whether a typed column could become a category, but its values are yet to be collected."""
    return spec.kind == "text" or (spec.categories is None and not spec.shape and spec.dtype.kind in "iu")
