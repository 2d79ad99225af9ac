"""Refusing the options for images and recordings where the inputs give them nothing to act on."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from mmaptool.errors import UsageError
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.schema.picks import typed_as

_CONTAINERS = ("tar", "zip", "parquet", "arrow")  # Only their readers can tell which media these hold.


def refuse_idle_options(inputs: Sequence[Input], options: ReadOptions) -> None:
    """Raise if an option for images or recordings can have no effect, as far as the inputs' formats show."""
    if options.quality and not typed_as("jpeg", options.field):
        raise UsageError("--quality has no effect without a field of JPEGs", "add --field image:jpeg, or leave it out")
    if options.short_side or options.sample_rate or options.mono or typed_as("jpeg", options.field):
        formats = {item.format.name for item in inputs if not item.error}
        if formats and formats.isdisjoint(_CONTAINERS):
            refuse_missing_media(formats, options, inputs[0].path)


def refuse_missing_media(kinds: Collection[str], options: ReadOptions, subject: str) -> None:
    """Raise if an option is for a kind of media, "image" or "audio", that is not among the `kinds` in `subject`."""
    uses = (
        ("--short-side", options.short_side, "image", "images"),
        (":jpeg", typed_as("jpeg", options.field), "image", "images"),
        ("--sample-rate", options.sample_rate, "audio", "recordings"),
        ("--mono", options.mono, "audio", "recordings"),
    )
    for option, is_given, kind, plural in uses:
        if is_given and kind not in kinds:
            raise UsageError(f"{option} is for {plural}, and {subject} holds none", "leave it out")
