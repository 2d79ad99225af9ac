"""The arguments `--field NAME[=COLUMN[,COLUMN]]:tokens`, which the readers are given as picks of text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mmaptool.errors import UsageError
from mmaptool.schema.picks import mentioned, stated_type
from mmaptool.store.schema import FieldSpec


class TokenField(NamedTuple):
    """A TokenField names a field of tokens, and the one or two fields of text that it is made from."""

    name: str
    texts: tuple[str, ...]


@dataclass(frozen=True)
class TokenPicks:
    """TokenPicks are the --field arguments, sorted into the fields of tokens and the `others`."""

    fields: tuple[TokenField, ...]
    columns: dict[str, str]  # the column that each field of text is read from
    others: tuple[str, ...]

    @classmethod
    def parse(cls, given: Sequence[str]) -> TokenPicks:
        """Sort some --field arguments. A column is read under its own name, unless another argument may take that."""
        others = tuple(argument for argument in given if not is_for_tokens(argument))
        taken = {*mentioned(others), *(argument.partition("=")[0] for argument in others)}
        may_take_any = any("*" in argument or ".." in argument for argument in others)
        fields = []
        columns: dict[str, str] = {}
        for argument in filter(is_for_tokens, given):
            for name, own in _fields_in(argument):
                texts = tuple(f"{column} as text" if may_take_any or column in taken else column for column in own)
                fields.append(TokenField(name, texts))
                columns |= dict(zip(texts, own, strict=True))
        return cls(tuple(fields), columns, others)

    @property
    def text_arguments(self) -> tuple[str, ...]:
        """Return the --field arguments that read the columns to tokenize as text."""
        return tuple(
            f"{column}:text" if name == column else f"{name}={column}:text" for name, column in self.columns.items()
        )

    def passed_through(self, read: Sequence[FieldSpec], made: Sequence[FieldSpec]) -> list[FieldSpec]:
        """Return the fields that were `read` and are stored unchanged, beside those that are `made` by tokenizing.

        Raise if a column to tokenize was not read, or if two fields would have one name.
        """
        names = {spec.name for spec in read}
        for name, column in self.columns.items():
            if name not in names:
                cause = f"no column named {column!r} is left to tokenize"
                raise UsageError(cause, "write out the name of each column before :tokens, and do not --drop it")
        # As with any other type, `--field '*' --field text:tokens` changes the field that `*` picked.
        replaced = {field.name for field in self.fields if field.name in map(self.columns.get, field.texts)}
        others = [spec for spec in read if spec.name not in self.columns and spec.name not in replaced]
        _refuse_repeats([spec.name for spec in (*made, *others)])
        return others


def is_for_tokens(argument: str) -> bool:
    return stated_type(argument) == "tokens"


def without_tokens(given: Sequence[str], *, inherited: bool) -> tuple[str, ...]:
    """Return the --field arguments for a conversion that has no tokenizer. Raise if the user asked for `:tokens`.

    Those `inherited` from the dataset of --append or --like are left out, since the input holds finished fields.
    """
    for argument in () if inherited else filter(is_for_tokens, given):
        raise UsageError(f"--field {argument} needs a tokenizer", "add --tokenizer, with a model's name or folder")
    return tuple(argument for argument in given if not is_for_tokens(argument))


def _fields_in(argument: str) -> list[tuple[str, list[str]]]:
    """Return the name and the columns of each field that one argument asks for. With no NAME, each column is one."""
    name, _, listed = argument.rpartition(":")[0].rpartition("=")
    columns = [column.strip() for column in listed.split(",")]
    if not all(columns) or (name and len(columns) > 2):
        raise UsageError(
            f"--field {argument} must name one column or a pair of columns",
            "write it like --field text:tokens, or --field pair=first,second:tokens",
        )
    return [(name.strip(), columns)] if name else [(column, [column]) for column in columns]


def _refuse_repeats(names: Collection[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"--field makes {count} fields named {name!r}", "give each its own name: NAME=COLUMNS")
