"""The options of `convert`, as keywords and as flags, sorted into what is read, what is written, and how it is run.

A new option is a row of `WriteKeywords` or `ConvertKeywords`, and a field of the same name in one of `ReadOptions`,
`WriteOptions` and `RunOptions`. `--help` loads this module, so it loads no numpy.
"""

import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar, get_type_hints

from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.inputs.options import DELIMITER_NAMES, ReadOptions
from mmaptool.schema.spelling import date_pattern
from mmaptool.units import format_dtype, parse_dtype, parse_shape, parse_size

AUTO = "auto"  # the share of a split that the inputs' names decide
NONE = "none"  # the --split that asks for no splits, whatever the names of the inputs
OUTPUT_FORMATS = ("npy", "raw", "megatron", "llmc")
TOPICS = OUTPUT, FIELDS, ORDER, INPUT, TABLES, RAW, TEXT, MEDIA, RUN = (
    "Output",
    "Fields and types",
    "Shuffling and splitting",
    "Any input",
    "Tables",
    "Headerless input",
    "Text",
    "Images and audio",
    "Running",
)


@dataclass(frozen=True)
class WriteOptions:
    """The options that decide how the rows are ordered, split and cut into shards."""

    format: str | None = None
    shard_size: int | None = None
    shard_rows: int | None = None
    shuffle: bool = False
    seed: int = 0
    split: tuple[tuple[str, str], ...] = ()  # names, and exact fractions that add up to 1 or else AUTO

    @property
    def is_split_by_name(self) -> bool:
        """Return whether this is --split auto, where the inputs' names decide the splits."""
        return any(share == AUTO for _, share in self.split)


@dataclass(frozen=True)
class RunOptions:
    """The options that decide how a conversion runs. None of them changes a byte of the rows that are written."""

    jobs: int | None = None
    max_memory: int | None = None
    scheduler: str | None = None
    append: bool = False
    add: bool = False
    force: bool = False
    update: bool = False
    dry_run: bool = False
    merges_splits: bool = False  # --split none, which allows inputs that are named as different splits


class Option(NamedTuple):
    """How one option is shown in `--help`, and how its value is parsed."""

    topic: str
    metavar: str | None  # None for a switch
    help: str
    parse: Callable[[Any], Any] | None = None
    least: int | None = None  # for a whole number
    repeats: bool = False
    negation: str = ""  # a switch's opposite flag


def _parse_dtype(value: Any) -> str:
    """Return the usual name of a dtype of numbers, so that its spellings compare equal. Keep any other as typed."""
    dtype = parse_dtype(value)
    return format_dtype(dtype) if dtype.kind in "biufc" or not isinstance(value, str) else value


def _parse_path(value: Any) -> str:
    return os.path.expanduser(fs.parse_pattern(value))


def _parse_paths(values: Iterable[object]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_parse_path, values)))


def _parse_from(value: Any) -> str:
    """Check that --from names an input format. It is returned as typed, since that is how manifests record it."""
    from mmaptool.inputs.registry import format_named  # It loads numpy.

    format_named(str(value))
    return str(value)


def _parse_encoding(value: Any) -> str:
    """Check that the value names a codec for text, and not one such as base64."""
    try:
        "".encode(str(value))
    except (LookupError, ValueError):
        hint = "give one such as utf-8, cp1252, cp1251, shift_jis or gbk"
        raise UsageError(f"{value!r} is not a known text encoding", hint) from None
    return str(value)


def _parse_delimiter(value: Any) -> str:
    """Check that the value is, or names, one ASCII character that can separate columns."""
    character = DELIMITER_NAMES.get(str(value).lower(), str(value))
    if len(character) != 1 or not character.isascii() or character in '"\r\n\0':
        raise UsageError(f"{value!r} cannot be a delimiter", "give one ASCII character, or `tab` or `space`")
    return str(value)


def _parse_decimal(value: Any) -> str:
    if value not in (".", ","):
        raise UsageError(f"{value!r} is not a decimal mark", "--decimal takes . or ,")
    return str(value)


def _parse_format(value: Any) -> str:
    if str(value).lower() not in OUTPUT_FORMATS:
        raise UsageError(f"--format {value} is not known", f"choose one of: {', '.join(OUTPUT_FORMATS)}")
    return str(value).lower()


def _parse_fill(value: Any) -> str | tuple[str, ...] | None:
    """Return the --fill arguments. A single one is not put in a tuple, since that is how manifests record it."""
    values = tuple(map(str, value))
    return values[0] if len(values) == 1 else values or None


def _parse_unknown(value: Any) -> str:
    if value not in ("error", "last", "add"):
        raise UsageError(f"--unknown {value} is not known", "choose one of: error, last, add")
    return str(value)


def _parse_image_size(value: Any) -> tuple[int, ...]:
    """Parse --image-size into a height and a width. One number stands for both."""
    size = parse_shape(value)
    if len(size) not in (1, 2) or 0 in size:
        raise UsageError(f"--image-size {value} is not a height and a width", "write it like 224x224")
    return size[0], size[-1]


def _parse_quality(value: Any) -> int:
    quality = _at_least(1, "quality", value)
    if quality > 100:
        raise UsageError(f"--quality is {value!r}", "give a whole number from 1 to 100")
    return quality


def _parse_na(values: Iterable[object]) -> tuple[str, ...]:
    return tuple(str(value).strip() for value in values)


def _parse_date_format(value: Any) -> str:
    date_pattern(str(value))
    return str(value)


def _parse_split(value: str | Mapping[str, float]) -> tuple[tuple[str, str], ...]:
    """Parse --split into each split's name and share, from text like `train=0.9,val=10%` or from a mapping.

    Shares are exact fractions, as text, so that rounding never moves a row to another split.
    """
    from mmaptool.store.manifest import folder_names

    if value == AUTO:
        return (("", AUTO),)  # until the inputs are known
    if value == NONE:
        return ()
    hint = "write it like train=0.9,val=0.1, or as auto or none"
    pairs = value.items() if isinstance(value, Mapping) else [item.split("=") for item in str(value).split(",")]
    try:
        shares = [(name.strip(), Fraction(re.sub("%$", "e-2", str(share).strip()))) for name, share in pairs]
    except (ValueError, ZeroDivisionError):
        raise UsageError(f"--split {value} is not a list of names and fractions", hint) from None
    names = [name for name, _ in shares]
    if list(folder_names(names).values()) != names:
        raise UsageError(f"--split {value} needs distinct names that are valid for folders on every OS", hint)
    total = sum(share for _, share in shares)
    if not math.isclose(total, 1) or min(share for _, share in shares) <= 0:
        raise UsageError(f"the fractions of --split {value} must be positive and add up to 1", hint)
    return tuple((name, str(share / total)) for name, share in shares)


Text = str | None
Number = int | str | None  # or as it is typed: "1e6", "64MiB"
Shape = Iterable[int] | int | str | None
Switch = bool | None
_FIELD_HELP = (
    "Keep only the fields that are given as [NAME=]COLUMNS[:TYPE]. Repeatable. "
    "COLUMNS is a,b,c or first..last or a pattern with *. "
    "NAME packs them into one field. TYPE is a dtype, text, category, tokens, mask, jpeg or bytes."
)
_FILL_HELP = (
    "Put this value in missing cells whose type has no NaN. With COLUMN=, put it in every missing "
    "cell of that column. Repeatable."
)
_UNKNOWN_HELP = (
    "What to do with a name that --like, --append or --vocabulary does not know: "
    "error, last (one further code for all such names) or add."
)
_HASH_HELP = "Turn this column's ids into integers below N, by a fixed hash. Repeatable."
_VOCABULARY_HELP = "Turn these columns' ids into their line numbers in FILE, from 0. Repeatable."


class WriteKeywords(TypedDict, total=False):
    """The keywords of `write`. None is the same as leaving one out. A dtype is a name, or numpy's or torch's."""

    format: Annotated[Text, Option(OUTPUT, "FORMAT", "Write npy (the default), raw, megatron or llmc.", _parse_format)]
    shard_size: Annotated[
        Number, Option(OUTPUT, "SIZE", "The most bytes in a shard. The default is 256MiB.", parse_size, 1)
    ]
    shard_rows: Annotated[Number, Option(OUTPUT, "N", "The most rows in a shard.", least=1)]
    append: Annotated[Switch, Option(OUTPUT, None, "Add the rows that the dataset does not have yet.")]
    force: Annotated[
        Switch,
        Option(
            OUTPUT,
            None,
            "Replace the output. With --update, allow rows or fields to be lost. With --add, replace a field"
            " that was added earlier, or say that the input follows a shuffled dataset's order.",
        ),
    ]
    field: Annotated[Iterable[str] | None, Option(FIELDS, "SPEC", _FIELD_HELP, repeats=True)]
    dtype: Annotated[
        object,
        Option(
            FIELDS,
            "T",
            "Cast all numbers to this type. Floats may be rounded, but any other loss is an error.",
            _parse_dtype,
        ),
    ]
    shuffle: Annotated[Switch, Option(ORDER, None, "Put all rows in random order.")]
    seed: Annotated[Number, Option(ORDER, "N", "The seed of --shuffle. The default is 0.", least=0)]
    split: Annotated[
        Mapping[str, float] | Text,
        Option(
            ORDER,
            "SHARES",
            "Shares such as train=0.9,val=0.1 write OUT/train and OUT/val. auto goes by the inputs' names, "
            "and none merges inputs that are named train and val.",
            _parse_split,
        ),
    ]
    jobs: Annotated[
        Number, Option(RUN, "N", "The number of cores to use. By default, it is as many as the memory allows.", least=1)
    ]
    max_memory: Annotated[Number, Option(RUN, "SIZE", "The most memory to use. The default is 256MiB.", parse_size, 1)]


class ConvertKeywords(WriteKeywords, total=False):
    """The keywords of `convert`: those of `write`, and those that concern files."""

    update: Annotated[Switch, Option(OUTPUT, None, "Replace the output only if the inputs or options changed.")]
    add: Annotated[Switch, Option(OUTPUT, None, "Add the input's rows, in order, as further fields of the dataset.")]
    drop: Annotated[
        Iterable[str] | None, Option(FIELDS, "COLUMNS", "Leave these columns out, and keep the rest.", repeats=True)
    ]
    fill: Annotated[
        float | Text | Sequence[str] | Mapping[str, object],
        Option(FIELDS, "[COLUMN=]VALUE", _FILL_HELP, _parse_fill, repeats=True),
    ]
    like: Annotated[
        os.PathLike[str] | Text,
        Option(
            FIELDS, "DATASET", "Use the same fields, types, category codes and tokenizer as this dataset.", _parse_path
        ),
    ]
    vocabulary: Annotated[
        Iterable[str] | Mapping[str, os.PathLike[str] | str] | None,
        Option(FIELDS, "COLUMNS=FILE", _VOCABULARY_HELP, repeats=True),
    ]
    hash: Annotated[Iterable[str] | Mapping[str, int] | None, Option(FIELDS, "COLUMN=N", _HASH_HELP, repeats=True)]
    unknown: Annotated[Text, Option(FIELDS, "WHAT", _UNKNOWN_HELP, _parse_unknown)]
    map: Annotated[
        Text, Option(FIELDS, "MODULE:FUNC", "Pass each batch to this function, and write the fields that it returns.")
    ]
    split_by: Annotated[
        Text, Option(ORDER, "COLUMN", "Keep rows that have the same value in this column in one split.")
    ]
    from_format: Annotated[
        Text, Option(INPUT, "FORMAT", "The input's format, if it is not recognised correctly.", _parse_from)
    ]
    encoding: Annotated[
        Text, Option(INPUT, "NAME", "The encoding of text and tables, such as utf-8 or cp1252.", _parse_encoding)
    ]
    skip_bad: Annotated[Switch, Option(INPUT, None, "Leave out corrupt files and lines, and record them.")]
    reader: Annotated[
        Text,
        Option(INPUT, "MODULE:FUNC", "Read each file with this function, which is given its path and yields samples."),
    ]
    delimiter: Annotated[Text, Option(TABLES, "CHAR", "The column separator.", _parse_delimiter)]
    decimal: Annotated[Text, Option(TABLES, "CHAR", "The decimal mark.", _parse_decimal)]
    header: Annotated[Switch, Option(TABLES, None, "Whether a row names the columns.", negation="--no-header")]
    skip_rows: Annotated[Number, Option(TABLES, "N", "The number of lines above the header.", least=0)]
    na: Annotated[
        Iterable[str] | None,
        Option(TABLES, "TEXT", "Take this text for a missing value too. Repeatable.", _parse_na, repeats=True),
    ]
    date_format: Annotated[
        Text,
        Option(TABLES, "FORMAT", "How dates are written, in strptime's codes, such as %d/%m/%Y.", _parse_date_format),
    ]
    raw_dtype: Annotated[object, Option(RAW, "T", "The type of its values.", _parse_dtype)]
    raw_shape: Annotated[Shape, Option(RAW, "D,D", "The shape of one row.", parse_shape)]
    raw_offset: Annotated[Number, Option(RAW, "N", "The number of bytes to skip at its start.", parse_size)]
    tokenizer: Annotated[
        os.PathLike[str] | Text,
        Option(
            TEXT,
            "NAME",
            "Turn text into tokens with this tokenizer: a name on the Hugging Face Hub, or a tokenizer.json.",
            str,
        ),
    ]
    eos: Annotated[int | Text, Option(TEXT, "TOKEN", "The token that follows each document.", str)]
    no_eos: Annotated[Switch, Option(TEXT, None, "Add no token after a document.")]
    no_special_tokens: Annotated[
        Switch, Option(TEXT, None, "Leave out the tokens that the tokenizer itself adds, such as <s> or [CLS].")
    ]
    chat: Annotated[Switch, Option(TEXT, None, "Apply the chat template to messages, and add a loss_mask.")]
    max_length: Annotated[
        Number, Option(TEXT, "N", "Truncate each row to this many tokens, keeping its special tokens.", least=1)
    ]
    image_size: Annotated[Shape, Option(MEDIA, "HxW", "Resize and crop images to one shape.", _parse_image_size)]
    short_side: Annotated[
        Number, Option(MEDIA, "N", "Shrink each image until its shorter side is N, without cropping.", least=1)
    ]
    quality: Annotated[Number, Option(MEDIA, "N", "The quality of a :jpeg field. The default is 90.", _parse_quality)]
    sample_rate: Annotated[Number, Option(MEDIA, "HZ", "Resample recordings to this rate.", least=1)]
    mono: Annotated[Switch, Option(MEDIA, None, "Average the channels of each recording.")]
    labels: Annotated[
        os.PathLike[str] | Text | Iterable[os.PathLike[str] | str],
        Option(MEDIA, "FILE", "A table of file names and their labels. Repeatable.", _parse_paths, repeats=True),
    ]
    only_labelled: Annotated[Switch, Option(MEDIA, None, "Leave out the files that no table of labels names.")]
    scheduler: Annotated[Text, Option(RUN, "ADDRESS", "Run on this Dask cluster.")]
    dry_run: Annotated[Switch, Option(RUN, None, "Only show the fields and the size, and whether the disk has room.")]


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(ConvertKeywords, include_extras=True).items()
}
# The dataset has settled its order and its shards, and a row that is skipped would shift all that follow it.
_NOT_WITH_ADD = ("append", "update", "shuffle", "split_by", "shard_size", "shard_rows", "skip_bad")
_CONTRADICTORY = [
    ("append", "update"),
    ("append", "force"),
    ("image_size", "short_side"),
    *(("add", other) for other in _NOT_WITH_ADD),
    ("eos", "no_eos"),
    ("chat", "eos"),
    ("chat", "no_eos"),
]
_NEEDS = {
    "eos": "tokenizer",
    "chat": "tokenizer",
    "no_special_tokens": "tokenizer",
    "seed": "shuffle",
    "raw_shape": "raw_dtype",
    "split_by": "split",
}
Group = TypeVar("Group", ReadOptions, WriteOptions, RunOptions)


def parse_options(
    keywords: Mapping[str, Any], *, from_files: bool = True
) -> tuple[ReadOptions, WriteOptions, RunOptions]:
    """Check the keywords of `convert`, or of `write` if not `from_files`, and sort them into their three groups."""
    unknown = sorted(set(keywords) - set(OPTIONS))
    if unknown:
        raise UsageError(f"there is no option {unknown[0]!r}", f"the options are: {', '.join(sorted(OPTIONS))}")
    parsed = {name: _parse(name, value) for name, value in keywords.items() if value is not None}
    _check_combinations(parsed)
    parsed["merges_splits"] = keywords.get("split") == NONE
    reading, writing, running = _take(ReadOptions, parsed), _take(WriteOptions, parsed), _take(RunOptions, parsed)
    if not from_files:
        given = {*changed_from_defaults(reading), *(name for name in OPTIONS if getattr(running, name, None))}
        for name in sorted(given - WriteKeywords.__optional_keys__):
            raise UsageError(f"write() has no use for {flag(name)}, which concerns files", f"leave out {name}=")
        if writing.is_split_by_name:
            cause = "samples have no names for split='auto' to go by"
            raise UsageError(cause, "give shares, or write each split on its own")
    return reading, writing, running


def _check_combinations(parsed: Mapping[str, Any]) -> None:
    """Raise for options that contradict each other, or that would have no effect without another."""
    for first, second in _CONTRADICTORY:
        if parsed.get(first) and parsed.get(second):
            raise UsageError(f"{flag(first)} and {flag(second)} contradict each other", "leave one out")
    for name, needed in _NEEDS.items():
        if parsed.get(name) and not parsed.get(needed):
            raise UsageError(f"{flag(name)} has no effect without {flag(needed)}", f"add {flag(needed)}")
    if parsed.get("unknown") and not any(parsed.get(name) for name in ("like", "append", "vocabulary")):
        raise UsageError("--unknown has no effect without --like, --append or --vocabulary", "add --like DATASET")
    if parsed.get("max_length") and not any(parsed.get(name) for name in ("tokenizer", "like", "append")):
        raise UsageError("--max-length has no effect without --tokenizer", "add --tokenizer")
    if parsed.get("add") and any(share != AUTO for _, share in parsed.get("split", ())):
        raise UsageError("--add keeps the splits that the dataset has", "leave out --split")
    if parsed.get("split_by") and parsed["split"][0][1] == AUTO:
        raise UsageError("--split-by needs shares, and not --split auto", "write them like train=0.9,val=0.1")


def flag(name: str) -> str:
    """Return the command line's spelling of a keyword."""
    return "--from" if name == "from_format" else "--" + name.replace("_", "-")


def changed_from_defaults(options: ReadOptions | WriteOptions) -> dict[str, Any]:
    """Return the options that were given.

    Without the defaults, a manifest's bytes stay the same when a later release adds an option.
    """
    recorded = (field for field in fields(options) if field.name in OPTIONS)
    values = {field.name: (getattr(options, field.name), field.default) for field in recorded}
    return {name: value for name, (value, default) in values.items() if value != default}


def _take(kind: type[Group], parsed: Mapping[str, Any]) -> Group:
    """Return one group of options, made from those of the parsed keywords that belong to it."""
    return kind(**{field.name: parsed[field.name] for field in fields(kind) if field.name in parsed})


def _parse(name: str, value: Any) -> Any:
    """Parse and check the value of one option of `convert`, by the rules in its row of `OPTIONS`.

    Flags and Python keywords both come through here, so they accept the same values.
    """
    option = OPTIONS[name]
    if option.repeats:
        if isinstance(value, Mapping):
            value = [f"{column}={each}" for column, each in value.items()]
        value = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    value = option.parse(value) if option.parse else value
    return value if option.least is None else _at_least(option.least, name, value)


def _at_least(least: int, name: str, value: Any) -> int:
    """Return the option `name` as a whole number, which may be spelled as "1e6". Raise unless it is `least` or more."""
    try:
        (number,) = parse_shape(value) if isinstance(value, str) else [operator.index(value)]
    except (TypeError, ValueError):
        number = least - 1
    if not least <= number < 2**63:
        raise UsageError(f"{flag(name)} is {value!r}", f"give a whole number, {least} or more")
    return number
