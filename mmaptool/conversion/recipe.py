"""A recipe is what a conversion was asked to do: its inputs and its options. It tells one conversion from another."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mmaptool import __version__
from mmaptool.conversion.checksums import whole_content
from mmaptool.conversion.options import WriteOptions, changed_from_defaults, flag
from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs
from mmaptool.files.fs import Stamp
from mmaptool.inputs.content import COMPRESSION_SUFFIXES
from mmaptool.inputs.finding import shared_start
from mmaptool.inputs.intake import Intake
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.inputs.user_code import UserFunction
from mmaptool.store import integrity
from mmaptool.store.checksum import checksum_bytes
from mmaptool.store.compact import MANY, as_json, checksum_of, compact, in_chunks
from mmaptool.store.manifest import SHARD_NAME, InputList
from mmaptool.units import MiB, format_count

if TYPE_CHECKING:
    from mmaptool.conversion.steps.encoder import Encoder

_IMAGE_HOLDERS = ("image", "tar", "zip", "parquet", "arrow")
# Decompressing the inputs a second time, to know them later in another compression, is worth it only up to this.
_MOST_DECOMPRESSED_BYTES = 16 * MiB
_MOST_DECOMPRESSED_FILES = 1000


@dataclass(frozen=True)
class Recipe:
    """The inputs and options of a conversion, with the readers, tokenizer and function that those name."""

    inputs: Sequence[Input]
    reading: ReadOptions
    writing: WriteOptions
    intake: Intake
    encoder: Encoder | None = None
    user_map: UserFunction | None = None
    grown_from: Sequence[str] = ()  # in an append, the checksums of the earlier files that some inputs go on from

    @classmethod
    def open(
        cls, inputs: Sequence[Input], reading: ReadOptions, writing: WriteOptions, among: Sequence[Input] = ()
    ) -> Recipe:
        """Make a recipe, with the readers, tokenizer and --map function that its inputs and options call for.

        An --append reads only the new `inputs`. It passes all that the user named as `among`, so that what a reader
        infers from the whole set of files stays the same.
        """
        if reading.image_size and not any(item.format.name in _IMAGE_HOLDERS for item in inputs):
            raise UsageError(f"--image-size is for image files, and {inputs[0].path} holds none", "leave it out")
        if reading.vocabulary or reading.hash:
            from mmaptool.conversion.codings import with_codings

            reading = with_codings(reading)
        if reading.codings:
            from mmaptool.conversion.codings import without_vocabularies

            inputs, among = (without_vocabularies(each, reading.codings) for each in (inputs, among))
        intake = Intake(inputs, _options_before_steps(inputs, reading), among)
        encoder = None
        if reading.tokenizer:
            from mmaptool.conversion.steps.encoder import Encoder

            encoder = Encoder(reading)
        return cls(inputs, reading, writing, intake, encoder, UserFunction(reading.map) if reading.map else None)

    @property
    def base_memory(self) -> int:
        """Return the memory that the libraries for these inputs hold, whatever their rows are."""
        tokenizer_memory = self.encoder.tokenizer.memory if self.encoder else 0
        return self.intake.first_reader.base_memory + tokenizer_memory + self.reading.coding_memory

    @cached_property
    def stamps(self) -> Sequence[Stamp]:
        """Return the stamp of every input file, as it was when this was first asked."""
        return compact(_stamps_of(self.intake.files()))

    @cached_property
    def options(self) -> dict[str, Any]:
        """Return all that decides the output besides the inputs' bytes, as it reads back from a manifest's JSON.

        A later run compares it with the manifest's, to tell whether the dataset is up to date.
        """
        options = changed_from_defaults(self.reading) | changed_from_defaults(self.writing)
        options["input_formats"] = sorted({item.format.name for item in self.inputs})
        if self.writing.is_split_by_name:  # Moving a file to another split changes no file's content.
            words = (f" {item.split}" if index else item.split for index, item in enumerate(self.inputs))
            options["splits"] = checksum_of(map(str.encode, words))
        options |= self.intake.first_reader.recipe()
        if self.encoder:
            options["tokenizer"] = self.encoder.record
        if self.reading.codings:
            from mmaptool.conversion.codings import recorded_options

            options |= recorded_options(self.reading.codings)
        if self.user_map:
            options |= self.user_map.recipe("map")
        if self.reading.model and self.reading.like:
            fields = {spec.name: spec.to_dict() for spec in self.reading.model.fields}
            options["like"] = checksum_bytes(json.dumps(fields).encode())
        return dict(json.loads(json.dumps(options)))

    def refuse_altered_datasets(self) -> None:
        """Raise if an input is an altered manifest or shard, whose damage would otherwise get fresh checksums.

        The shards of a whole dataset are checked as it is cut.
        """
        for item in self.inputs:
            if item.format.name == "dataset":
                integrity.refuse(integrity.check_manifest(item.path))
        # A date and a commit make a name like a shard's too, but a field's shards count from 0.
        holds_a_field = cache(lambda folder: any(fs.each_match("00000000-*", under=folder)))
        for item in self.inputs:
            if SHARD_NAME.fullmatch(fs.name(item.path)) and holds_a_field(fs.parent(item.path)):
                integrity.refuse(integrity.check_named_shard(item.path))

    def check_unchanged(self) -> None:
        """Raise if an input file changed while it was being read, since the output could mix its old and new rows."""
        fs.refresh()
        for before, now in zip(self.stamps, _stamps_of(stamp.path for stamp in self.stamps), strict=True):
            if now != before:
                raise InputError(f"{before.path} changed while it was being converted", "run the command again")

    def job(self, *, appending: bool) -> dict[str, Any]:
        """Return, as JSON, all that must be the same for one run to take up the unfinished work of another."""
        versions = {"mmaptool": __version__, "numpy": np.__version__}
        job = {"options": self.options, "stamps": [*self.stamps[:MANY]], "versions": versions, "appending": appending}
        if len(self.stamps) > MANY:
            job["all_stamps"] = checksum_of(as_json(self.stamps))
        return job

    def record(
        self, checksums: Sequence[str], conventions: Mapping[str, Any], skipped: Sequence[str], skipped_count: int
    ) -> dict[str, Any]:
        """Return the manifest's entry for this conversion: what was asked, what was read and how, and what was not.

        Later runs read it to tell whether the dataset is up to date, and which files an --append can pass over.
        """
        inputs = InputList(lambda: as_json(zip((stamp.size for stamp in self.stamps), checksums, strict=True)))
        record = {"options": self.options, "inputs": inputs, "read_as": conventions}
        runs = itertools.groupby(map(self.intake.context, self.intake.owners()))
        contexts = [[context, sum(1 for _ in run)] for context, run in runs]
        if any(context for context, _ in contexts):
            record["contexts"] = contexts
        contents = list(self._contents())
        if contents:
            record["contents"] = contents
        if self.grown_from:
            record["grown_from"] = self.grown_from
        if skipped_count:
            record |= {"skipped_count": skipped_count, "skipped": self._without_folders(skipped)}
        return record

    def _contents(self) -> Iterator[tuple[int, int, str]]:
        """Yield the index of each compressed input, with the size and checksum of its decompressed content.

        With those in the manifest, --append recognises the same data in another compression. To save time, only a few
        MiB of local files are done, and any that has grown, since it may well grow again.
        """
        budget = _MOST_DECOMPRESSED_BYTES
        grown = {item.path for item in self.inputs if item.start}
        compressed = (
            each for each in enumerate(self.stamps) if fs.suffix(each[1].path).lower() in COMPRESSION_SUFFIXES
        )
        for number, stamp in itertools.islice(compressed, _MOST_DECOMPRESSED_FILES):
            if stamp.path in grown or stamp.size <= budget:
                budget -= stamp.size
                yield from ((number, size, checksum) for size, checksum, _ in whole_content(stamp.path))

    def _without_folders(self, notes: Sequence[str]) -> list[str]:
        """Take the inputs' folder out of some notes, since where they lie must not change a manifest's bytes."""
        folders = compact(folder for folder, _ in itertools.groupby(os.path.dirname(item.path) for item in self.inputs))
        if fs.first_remote(folders):
            common = shared_start(map(fs.parts, folders))
            prefixes = [fs.join(*common)] if common else sorted(set(folders), key=len, reverse=True)
            return [re.sub("|".join(re.escape(f"{each}/") for each in prefixes), "", note) for note in notes]
        with suppress(ValueError):  # They are on different drives, or some are relative and some not.
            folders = [os.path.commonpath([os.path.commonpath(chunk) for chunk in in_chunks(folders)])]
        for folder in sorted(set(folders) - {"", os.sep}, key=len, reverse=True):
            notes = [note.replace(os.path.join(folder, ""), "") for note in notes]
        return list(notes)

    def change_since_job(self, job: Mapping[str, Any]) -> str:
        """Say what differs between this command and an interrupted one, for the error that refuses to resume it."""
        own = self.job(appending=False)
        stamps = [list(stamp) for stamp in own["stamps"]]
        change = self.changed_option(job["options"]) or self.changed_input(stamps, job["stamps"])
        if change:
            return change
        if job.get("all_stamps") != own.get("all_stamps"):
            return "an input has changed"
        if job["versions"] != own["versions"]:
            return "it ran with " + " and ".join(f"{name} {version}" for name, version in job["versions"].items())
        return "it was appending" if job["appending"] else "it was not appending"

    def changed_option(self, recorded: Mapping[str, Any]) -> str | None:
        """Say which option differs from those that were recorded, or return None if none does.

        The words go into the message that says why an output is not up to date, or cannot be resumed.
        """
        for name in self.options | dict(recorded):
            before, now = recorded.get(name), self.options.get(name)
            if before != now and name == "view":
                return "it was made from other rows"
            if before != now:
                is_option = hasattr(self.writing, name) or hasattr(self.reading, name)
                subject = flag(name) if is_option else name.replace("_", " ")
                if isinstance(before, dict) and isinstance(now, dict) and name in ("vocabulary", "hash"):
                    return f"{subject} now gives other codes"
                return f"{subject} was {_show(before)} and is now {_show(now)}"
        return None

    def changed_input(self, now: Sequence[object], recorded: Sequence[object]) -> str | None:
        """Say which input file differs from an earlier run's, for an error's message, or return None if none does.

        `now` and `recorded` hold a checksum, or a stamp of size and times, for each file.
        """
        changed = next((stamp for stamp, a, b in zip(self.stamps, now, recorded, strict=False) if a != b), None)
        if len(now) == len(recorded):
            return f"the input {changed.path} has changed" if changed else None
        counts = f"it had {format_count(len(recorded), 'input file')}, and now has {len(now):,}"
        if not changed and len(self.stamps) > len(recorded):
            changed = self.stamps[len(recorded)]
        return f"{counts}; the first to differ is {changed.path}" if changed else counts


def _options_before_steps(inputs: Sequence[Input], reading: ReadOptions) -> ReadOptions:
    """Return the options for the readers, without those that apply only after --map or --tokenizer has run.

    With --tokenizer, for example, --dtype is the type of the tokens, and must not be applied to the text.
    """
    is_inherited = bool(reading.model and reading.model.inherited)
    if reading.map:
        reading = replace(reading, model=None, split_by=None)
    if reading.tokenizer:
        from mmaptool.conversion.steps.tokens import text_picks

        picks = () if reading.chat else text_picks(inputs, reading.field)
        reading = replace(reading, model=None, dtype=None, field=picks)
    elif any("tokens" in argument.lower() for argument in reading.field):
        from mmaptool.conversion.steps.token_picks import without_tokens

        reading = replace(reading, field=without_tokens(reading.field, inherited=is_inherited))
    return reading


def _stamps_of(paths: Iterable[str]) -> Iterator[Stamp]:
    for chunk in in_chunks(paths, MANY):
        yield from fs.ask_each(fs.stamp, chunk, chunk[0])


def _show(value: Any) -> str:
    """Return a recorded option's value as a message shows it."""
    if value is None:
        return "not given"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
