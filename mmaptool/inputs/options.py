"""The options that decide how input is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mmaptool.schema import Rules

if TYPE_CHECKING:
    from mmaptool.inputs.open_rows import OpenRows

DELIMITER_NAMES = {"\\t": "\t", "tab": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


@dataclass(frozen=True)
class ReadOptions(Rules):
    """Each is named after the command's option, and has been checked. None leaves the choice to detection."""

    from_format: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    raw_dtype: str | None = None
    raw_shape: tuple[int, ...] | None = None
    raw_offset: int = 0
    tokenizer: str | None = None
    eos: str | None = None
    no_eos: bool = False
    no_special_tokens: bool = False
    chat: bool = False
    max_length: int | None = None
    image_size: tuple[int, int] | None = None  # height, width
    short_side: int | None = None
    quality: int | None = None
    sample_rate: int | None = None
    mono: bool = False
    labels: tuple[str, ...] = ()
    only_labelled: bool = False
    reader: str | None = None
    like: str | None = None
    unknown: str | None = None  # "error", "last" or "add"
    map: str | None = None
    view: OpenRows | None = None  # no option, but the rows that `convert` was given in place of files
