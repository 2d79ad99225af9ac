"""What a reader offers if it can parse many small files as one block, which saves most of what each costs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mmaptool.inputs.reader import Block, Piece
from mmaptool.schema.rows import Request


class SmallFile(NamedTuple):
    """A SmallFile is listed in place of a file's blocks. It is opened only when its whole group is read."""

    piece: Piece
    request: Request
    rows: None = None

    @property
    def size(self) -> int:
        return self.piece.size

    @property
    def weight(self) -> int:
        """Return its share of a group's memory. Text takes about twice its size once it is parsed."""
        return 2 * self.size


class JoinsSmallFiles(ABC):
    """The base of the readers that can parse small files together."""

    @abstractmethod
    def may_join(self, piece: Piece) -> bool:
        """Return whether a piece is a whole file that is worth offering to `joined`, without opening it."""

    @abstractmethod
    def joined(self, pieces: Sequence[Piece], request: Request) -> Iterator[Block | Piece]:
        """Yield, in order, one block for each run of files that are alike, and each piece that must be read alone."""
