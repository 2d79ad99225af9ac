"""Holding new input to the way that a dataset's earlier input was read."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from mmaptool.errors import InputError, UsageError
from mmaptool.inputs.dataset import meaning_of
from mmaptool.inputs.intake import Intake
from mmaptool.schema import FULL_SCALE_OF, Precedent
from mmaptool.store.manifest import Manifest
from mmaptool.store.schema import FieldSpec


def changed_rule(intake: Intake, manifest: Manifest) -> str | None:
    """Say how this release reads these inputs differently from the release that made a dataset, or return None.

    After such a change, the dataset is not up to date, and appended rows would not match its own.
    """
    for name, reader in intake.readers.items():
        revision = min(_revisions(name, manifest.conversions), default=reader.revision)
        change = reader.changed_since(revision, manifest.fields) if revision < reader.revision else None
        if change:
            return f"it was made by an earlier release, and {change}"
    return None


def _revisions(format_name: str, conversions: Iterable[Mapping[str, Any]]) -> Iterable[int]:
    """Yield the revision of a format's reader in each conversion that used it. One too old to say had the first."""
    for conversion in conversions:
        if format_name in conversion["options"].get("input_formats", ()):
            yield conversion.get("read_as", {}).get("formats", {}).get(format_name, {}).get("revision", 1)


def refuse_changed_rule(intake: Intake, path: str, manifest: Manifest) -> None:
    """Raise if this release reads the input differently from the one that made the dataset of --append or --like.

    Old and new rows would look alike, and mean different things.
    """
    change = changed_rule(intake, manifest)
    if change:
        raise UsageError(f"new rows cannot be made like those of {path}: {change}", "convert that dataset again first")


def refuse_other_meaning(precedent: Precedent, read_as: Mapping[str, Any]) -> None:
    """Raise if new input has other units, or another sample rate, than the dataset of --append or --like.

    The types would match, so nothing else would notice. `read_as` is the readers' record of the new input.
    """
    for subject, value in meaning_of([read_as]).items():
        held = precedent.meaning.get(subject)
        if held is None and precedent.read_as is None:
            warnings.warn(f"{precedent.path} does not record {subject}; check that it is {value}", stacklevel=1)
        elif held is not None and held != value:
            raise InputError(
                f"{precedent.path} has {held} as {subject}, and the input has {value}",
                "convert the input to the same first, or write it to a dataset of its own",
            )


def refuse_unscaled_sound(fields: Iterable[FieldSpec], read_as: Mapping[str, Any]) -> None:
    """Raise if 16-bit PCM would be stored as floats, where it would be 32,768 times as loud as any other recording."""
    meaning = meaning_of([read_as])
    for spec in fields:
        if FULL_SCALE_OF + spec.name in meaning and spec.dtype.kind == "f":
            raise InputError(
                f"{spec.name!r} is 16-bit PCM in an input and would be stored as {spec.dtype}, without being scaled",
                "convert all the recordings in the same way, with :int16 or without it",
            )
