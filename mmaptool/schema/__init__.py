"""This package is the one place that decides types, for every format.

A reader gives `Records`. The `Evidence` on their columns adds up to a `Choice` for each field that --field picks, and
an `Assembly` turns each block into a `Batch` of those fields. Only the modules for `Cells` load pyarrow.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from mmaptool.errors import InputError

if TYPE_CHECKING:
    from mmaptool.schema.coding import Coding
    from mmaptool.store.schema import FieldSpec


# With a field's name, these are keys of a `Precedent.meaning`.
SAMPLE_RATE_OF, FULL_SCALE_OF = "the sample rate of ", "the full scale of "


class Model(NamedTuple):
    """A model is the dataset whose fields new rows must have: the one that --like names, or that is appended to."""

    path: str
    fields: tuple[FieldSpec, ...]
    inherited: bool  # --field and --drop are that dataset's own, and apply only where they match


class Precedent(NamedTuple):
    """A precedent is how a model's first input was read. New input that leaves a choice open is read the same way."""

    path: str  # of the model
    options: Mapping[str, Any]  # those that it was made with, as its manifest records them
    read_as: Mapping[str, Any] | None  # the manifest's entry of that name; None if it is too old to have one
    meaning: Mapping[str, Any] = {}  # what must be the same in all its rows, from all its conversions
    has_unknown_code: bool = False  # --unknown last has given the code after the last one a meaning

    def conventions(self, format_name: str) -> Mapping[str, Any]:
        """Return what `Reader.conventions` said of the first input in a format, or nothing if that is not known."""
        return dict((self.read_as or {}).get("formats", {}).get(format_name, {}))


@dataclass(frozen=True)
class Rules:
    """The options that apply to the rows of any format."""

    field: tuple[str, ...] = ()  # as typed: only the input's column names tell `a:b` from a name with a colon
    dtype: str | None = None  # `units.parse_dtype` reads it
    drop: tuple[str, ...] = ()
    fill: str | tuple[str, ...] | None = None  # as typed, likewise
    vocabulary: tuple[str, ...] = ()  # as typed, likewise
    hash: tuple[str, ...] = ()  # as typed, likewise
    na: tuple[str, ...] = ()
    date_format: str | None = None
    skip_bad: bool = False
    split_by: str | None = None
    model: Model | None = None  # no option of its own, and so never recorded
    precedent: Precedent | None = None  # likewise; it stays where a step such as --map comes before the model
    codings: tuple[Coding, ...] = ()  # `vocabulary` and `hash`, once they have been opened

    @property
    def coding_memory(self) -> int:
        """Return the memory that the vocabularies hold. One that several codings share is counted once."""
        return sum({id(coding.coder): coding.coder.memory for coding in self.codings}.values())

    @property
    def takes_all(self) -> bool:
        """Return whether every column of the input must be in the output."""
        return not (self.field or self.drop)

    def skip(self, error: InputError) -> str:
        """Return the note that records a bad row or file as left out. Without --skip-bad, raise its error."""
        if not self.skip_bad:
            raise error
        return error.cause
