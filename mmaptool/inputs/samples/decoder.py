"""The contract for decoding an image or a recording, be it a loose file, in an archive or in a table's cell."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TypeAlias

from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input, Pending
from mmaptool.inputs.samples.encoded import Encoded
from mmaptool.schema.rows import Request, Value

Members: TypeAlias = dict[str, Pending | Value]


class Decoder(ABC):
    """A Decoder turns one kind of media file into members of a sample."""

    noun: str  # also the field of a file that stands alone
    suffixes: tuple[str, ...]
    extras: tuple[str, ...] = ()  # members that come with the main one

    def __init__(self, options: ReadOptions) -> None:
        self.options = options

    @staticmethod
    @abstractmethod
    def knows(head: bytes) -> bool:
        """Return whether a file that starts with these bytes is of this kind."""

    def of_file(self, item: Input) -> Encoded:
        """Return an input file, ready for `members`."""
        return Encoded(item.path, item.path, item.size)

    def names(self, name: str | None) -> list[str]:
        """Return the members' names: `audio` and `sample_rate`, or for the name `flac`, that and `flac.sample_rate`."""
        return [name, *(f"{name}.{extra}" for extra in self.extras)] if name else [self.noun, *self.extras]

    @abstractmethod
    def members(self, name: str | None, encoded: Encoded, request: Request, images: Mapping[str, Encoded]) -> Members:
        """Return the values that one file adds to its sample, by field name. They are decoded later, when loaded.

        `images` holds all the sample's images, against which a mask is checked. The caller may add to it until then.
        """
