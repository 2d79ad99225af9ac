"""The table of known formats, and telling which one a file is in."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable

from mmaptool.errors import DamagedError, UnrecognisedError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.content import inner_suffix, read_head
from mmaptool.inputs.foreign import FOREIGN_FORMATS, WEB_PAGE, ZARR_MARKS
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Format, Probe
from mmaptool.store.manifest import is_dataset

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".avif"),
)
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf", ".sph"),
)
_DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".html", ".htm", ".xml", ".log")
_VECS_SUFFIXES = (".fvecs", ".ivecs", ".bvecs")
_FBIN_SUFFIXES = (".fbin", ".f16bin", ".ibin", ".u8bin", ".i8bin")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# The groups have Pillow's names. It is offered no other format: some of its plugins run programs, or take any bytes.
IMAGE_MAGIC = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff[\xc0-\xfe])|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WEBP>RIFF....WEBP)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)|(?P<TIFF>II\*\0|MM\0\*|II\+\0\x08\0|MM\0\+\0\x08)"
    rb"|(?P<PPM>P[1-6]\s+(?:#|\d+\s+\d+\s))|(?P<JPEG2000>\0\0\0\x0cjP  )|(?P<AVIF>....ftypavi[fs])",
    re.DOTALL,
)
# An MP3 without a tag has no sure sign, and is known by its suffix.
AUDIO_MAGIC = re.compile(
    rb"(?:RIF[FX]|RF64)....WAVE|fLaC[\0\x80]|OggS\0|ID3[\x02-\x04]\0|FORM....AIF[FC]|\.snd\0\0|caff\0\x01|NIST_1A\n",
    re.DOTALL,
)


def _magic(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(pattern, re.DOTALL)


def _named(*suffixes: str) -> Callable[[Probe], bool]:
    """Return a test for files with one of these suffixes. Unlike a lambda, it can be pickled with its format."""
    return functools.partial(_has_suffix, suffixes)


def _has_suffix(suffixes: tuple[str, ...], probe: Probe) -> bool:
    return probe.suffix in suffixes


def _may_be_fbin(probe: Probe) -> bool:
    """Return whether a file has the suffix, or starts with two 32-bit counts, of which one must have a zero byte."""
    return probe.suffix in _FBIN_SUFFIXES or b"\0" in probe.head[:8]


def _is_saved_by_datasets(folder: str) -> bool:
    """Return whether a folder was written by `save_to_disk` of Hugging Face's datasets."""
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all(fs.is_file(fs.join(folder, name)) for name in names) for names in marks)


_ANYTHING = _magic(rb"")
# In the order that they are tried: sure signs first, and guesses at text last.
_FORMATS = {
    each.name: each
    for each in (
        Format("npy", "arrays.npy", (".npy",), _magic(rb"\x93NUMPY")),
        Format("dataset", "dataset", recognises_folder=is_dataset),
        Format("npz", "arrays.npz", (".npz",), _magic(rb"PK\x03\x04|PK\x05\x06")),
        Format("parquet", "tables.parquet", (".parquet", ".pq"), _magic(rb"PAR1")),
        Format(
            "arrow",
            "tables.arrow",
            (".arrow", ".arrows", ".feather", ".ipc"),
            _magic(rb"ARROW1\0\0|\xff{4}"),
            recognises_folder=_is_saved_by_datasets,
        ),
        # A block of the writer's own may come first.
        Format(
            "hdf5",
            "arrays.hdf5",
            (".h5", ".hdf5", ".hdf", ".he5"),
            _magic(rb"(?:|.{512}|.{1024}|.{2048}|.{4096})\x89HDF\r\n\x1a\n"),
        ),
        Format("megatron", "arrays.megatron", (".idx",), _magic(rb"MMIDIDX|TNTIDX"), may_be=_named(".bin")),
        # Its magic is a date in 2024, such as 20240520, as a 32-bit number.
        Format("llmc", "arrays.llmc", (), _magic(rb".[\xd8\xd9]\x34\x01")),
        Format("safetensors", "arrays.safetensors", (".safetensors",), _magic(rb'.{4}\0{4}\{\s*["}]')),
        Format("image", "samples.image", IMAGE_SUFFIXES, IMAGE_MAGIC, may_be=_named(*IMAGE_SUFFIXES)),
        Format("audio", "samples.audio", AUDIO_SUFFIXES, AUDIO_MAGIC, may_be=_named(*AUDIO_SUFFIXES)),
        Format(
            "tar", "samples.archives", (".tar", ".tgz", ".tbz2", ".txz"), _magic(rb"(?=.{100,256}\0).{257}ustar[\0 ]")
        ),
        Format("zip", "samples.archives", (".zip",), _magic(rb"PK\x03\x04")),
        Format("idx", "arrays.idx", (), _magic(rb"\0\0")),
        Format("vecs", "arrays.vecs", _VECS_SUFFIXES, may_be=_named(*_VECS_SUFFIXES)),
        Format("fbin", "arrays.fbin", _FBIN_SUFFIXES, may_be=_may_be_fbin),
        # In any encoding, the first character that is no space or byte order mark is a bracket.
        Format(
            "json",
            "tables.json",
            _JSON_SUFFIXES,
            _magic(rb"[\s\0\xbb\xbf\xef\xfe\xff]*[\[{]"),
            may_be=_named(*_JSON_SUFFIXES),
        ),
        Format("csv", "tables.csv", (".csv", ".tsv", ".tab", ".psv"), _ANYTHING),
        Format("text", "text.documents", _DOCUMENT_SUFFIXES, _ANYTHING),
        Format("raw", "arrays.raw"),
    )
}
USER_READER = Format("reader", "samples.user_reader")
UNREADABLE = Format("unreadable", "")  # of an input whose `error` says why it has no format
_ALIASES = {"tsv": "csv", "jsonl": "json", "txt": "text", "images": "image", "h5": "hdf5", "webdataset": "tar"}
_ALIASES |= {suffix[1:]: name for name in ("vecs", "fbin") for suffix in _FORMATS[name].suffixes}
_TEXT_FORMATS = ("json", "csv", "text")
_BINARY_FORMATS = tuple(name for name in _FORMATS if name not in _TEXT_FORMATS)
_HEAD_BYTES = 8192
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_PICKLE_SUFFIXES = ("", ".pkl", ".pickle", ".p", ".pt", ".pth", ".joblib")


def format_named(name: str) -> Format:
    """Return the format with a name or alias that --from takes."""
    found = _FORMATS.get(_ALIASES.get(name.lower(), name.lower()))
    if found is None:
        raise UsageError(f"{name!r} is not a known format", f"--from takes one of: {', '.join(sorted(_FORMATS))}")
    return found


def detect_folder(folder: str, options: ReadOptions) -> Format | None:
    """Return the format of a folder that is one input, such as a dataset, or None for an ordinary folder."""
    if not options.from_format and any(fs.is_file(fs.join(folder, name)) for name in ZARR_MARKS):
        raise UnrecognisedError(
            f"{folder} is a Zarr store, which mmaptool does not read",
            'write its rows from Python: mmaptool.write(OUT, zarr.open_array(FOLDER, mode="r")), '
            "adding path=NAME for an array in a group",
        )
    candidates = [format_named(options.from_format)] if options.from_format else _FORMATS.values()
    return next((each for each in candidates if each.recognises_folder and each.recognises_folder(folder)), None)


def detect(path: str, options: ReadOptions, size: int | None = None) -> Format:
    """Return a file's format: as the options say, or else by its content, or else by its suffix.

    A caller that knows the file's `size` saves a look at it.
    """
    if options.from_format:
        return format_named(options.from_format)
    if options.raw_dtype is None and (options.raw_shape or options.raw_offset):
        raise UsageError("--raw-shape and --raw-offset need --raw-dtype", "add the values' type: --raw-dtype float32")
    size = fs.size(path) if size is None else size
    probe = Probe(path, size, *read_head(path, _HEAD_BYTES, size), inner_suffix(path))
    binary = _by_content(probe, _BINARY_FORMATS)
    if options.raw_dtype is not None:
        # An offset shows that the user knows of the header, and Megatron's .bin has none.
        if binary and not options.raw_offset and (binary.name, probe.suffix) != ("megatron", ".bin"):
            raise UsageError(
                f"{path} is a {binary.name} file, whose header --raw-dtype would read as values",
                "leave out --raw-dtype; if it only looks like one, add --from raw",
            )
        return format_named("raw")
    if not binary or binary.name == "zip":  # An office file is a zip too.
        _refuse_foreign(probe)
    _refuse_web_page(probe)
    return binary or _detect_text(probe, options)


def _detect_text(probe: Probe, options: ReadOptions) -> Format:
    """Tell whether a file with no binary signature is JSON, CSV or prose, so that the right reader gets it.

    Its suffix decides where its text cannot. Raise if neither does.
    """
    if options.tokenizer and probe.suffix in _DOCUMENT_SUFFIXES:
        return format_named("text")  # Prose can look like a table.
    found = _by_content(probe, _TEXT_FORMATS)
    if found and found.name != "text":
        return found
    # An error page that was saved as a.parquet is a damaged Parquet file, and no document.
    for name in _BINARY_FORMATS if found else _FORMATS:
        if probe.suffix in _FORMATS[name].suffixes:
            return _FORMATS[name]
    if found is None:
        raise _unrecognised(probe)
    return found


@functools.cache
def _foreign_formats() -> list[tuple[re.Pattern[bytes], str, str]]:
    return [(_magic(pattern), name, hint) for pattern, name, hint in FOREIGN_FORMATS]


def _refuse_foreign(probe: Probe) -> None:
    """Raise if a file is in a format that is known but not read, and say how to convert it."""
    for pattern, name, hint in _foreign_formats():
        if pattern.match(probe.head):
            raise UnrecognisedError(f"{probe.path} is {name}, which mmaptool does not read", hint)


def _refuse_web_page(probe: Probe) -> None:
    """Raise for the page that a server gives for a folder, a login or a preview, which would pass for data."""
    if not WEB_PAGE.match(probe.head):
        return
    is_named_as_table = probe.suffix in (*_FORMATS["csv"].suffixes, *_JSON_SUFFIXES)
    is_from_the_web = not fs.storage_of(probe.path).can_list
    expects_data = is_named_as_table or (is_from_the_web and probe.suffix not in _DOCUMENT_SUFFIXES)
    if expects_data:
        raise DamagedError(
            f"{probe.path} is a web page, and not a file of data",
            "fetch each file by its own address, such as its raw link; to keep the page, give --from text",
            path=probe.path,
        )


def _by_content(probe: Probe, names: Iterable[str]) -> Format | None:
    """Return the first of the named formats that recognises a file. Only a likely one's reader is loaded."""
    for name in names:
        each = _FORMATS[name]
        is_candidate = (each.magic and each.magic.match(probe.head)) or (each.may_be and each.may_be(probe))
        if is_candidate and each.reader.recognises(probe):
            return each
    return None


def _unrecognised(probe: Probe) -> UnrecognisedError:
    """Return the error for a file in no known format, with its own advice for a pickle."""
    if probe.head.startswith(_PICKLE_STARTS) and probe.suffix in _PICKLE_SUFFIXES:
        return UnrecognisedError(
            f"{probe.path} is a pickle, which can run code and is never loaded",
            "if you trust it, load it in a function of your own and name that with --reader",
        )
    return UnrecognisedError(
        f"{probe.path} is in no known format" if probe.size else f"{probe.path} is empty",
        "if it is headerless, give --raw-dtype and --raw-shape; otherwise name its format with --from",
    )
