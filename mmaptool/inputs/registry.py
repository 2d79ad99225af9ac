"""The known formats, and telling which one a file is in."""

from __future__ import annotations

import re
from collections.abc import Iterable

from mmaptool.errors import UnrecognisedError, UsageError
from mmaptool.files import fs, urls
from mmaptool.inputs.compression import Stream, inner_suffix
from mmaptool.inputs.foreign import refuse_foreign, refuse_web_page
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Format, Probe
from mmaptool.store.manifest import is_dataset

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".avif"),
)
AUDIO_SUFFIXES = (
    ".wav",
    ".wave",
    ".flac",
    ".ogg",
    ".oga",
    ".opus",
    ".mp3",
    ".aif",
    ".aiff",
    ".aifc",
    ".au",
    ".caf",
    ".sph",
)
_DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".html", ".htm", ".xml", ".log")


def _starts(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(pattern, re.DOTALL)


def _is_saved_by_datasets(folder: str) -> bool:
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all(fs.is_file(fs.join(folder, name)) for name in names) for names in marks)


_NEVER = _starts(rb"(?!)")
# In the order they are tried: sure signs first, guesses at text last.
_FORMATS = {
    each.name: each
    for each in (
        Format("npy", "arrays.npy", (".npy",), _starts(rb"\x93NUMPY")),
        Format("dataset", "dataset", (), _NEVER, is_dataset),
        Format("npz", "arrays.npz", (".npz",), _starts(rb"PK\x03\x04|PK\x05\x06")),
        Format("parquet", "tables.parquet", (".parquet", ".pq"), _starts(rb"PAR1")),
        Format(
            "arrow",
            "tables.arrow",
            (".arrow", ".arrows", ".feather", ".ipc"),
            _starts(rb"ARROW1\0\0|\xff{4}"),
            _is_saved_by_datasets,
        ),
        # A block of the writer's own may come first.
        Format(
            "hdf5",
            "arrays.hdf5",
            (".h5", ".hdf5", ".hdf", ".he5"),
            _starts(rb"(?:|.{512}|.{1024}|.{2048}|.{4096})\x89HDF\r\n\x1a\n"),
        ),
        Format("megatron", "arrays.megatron", (".idx",)),
        Format("llmc", "arrays.llmc"),
        Format("safetensors", "arrays.safetensors", (".safetensors",), _starts(rb'.{4}\0{4}\{\s*["}]')),
        Format("image", "samples.image", IMAGE_SUFFIXES),
        Format("audio", "samples.audio", AUDIO_SUFFIXES),
        Format(
            "tar", "samples.archives", (".tar", ".tgz", ".tbz2", ".txz"), _starts(rb"(?=.{100,256}\0).{257}ustar[\0 ]")
        ),
        Format("zip", "samples.archives", (".zip",), _starts(rb"PK\x03\x04")),
        Format("idx", "arrays.idx", (), _starts(rb"\0\0")),
        Format("vecs", "arrays.vecs", (".fvecs", ".ivecs", ".bvecs")),
        Format("fbin", "arrays.fbin", (".fbin", ".f16bin", ".ibin", ".u8bin", ".i8bin")),
        Format("json", "tables.json", (".json", ".jsonl", ".ndjson")),
        Format("csv", "tables.csv", (".csv", ".tsv", ".tab", ".psv")),
        Format("text", "text.documents", _DOCUMENT_SUFFIXES),
        Format("raw", "arrays.raw", (), _NEVER),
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
    found = _FORMATS.get(_ALIASES.get(name.lower(), name.lower()))
    if found is None:
        raise UsageError(f"{name!r} is not a known format", f"--from takes one of: {', '.join(sorted(_FORMATS))}")
    return found


def detect_folder(folder: str, options: ReadOptions) -> Format | None:
    """The format of a folder that is one input, such as a dataset."""
    candidates = [format_named(options.from_format)] if options.from_format else _FORMATS.values()
    return next((each for each in candidates if each.recognises_folder and each.recognises_folder(folder)), None)


def detect(path: str, options: ReadOptions) -> Format:
    """A file's format: as the options say, or else by its content, or else by its suffix."""
    if options.from_format:
        return format_named(options.from_format)
    if options.raw_dtype is None and (options.raw_shape or options.raw_offset):
        raise UsageError("--raw-shape and --raw-offset need --raw-dtype", "add the values' type: --raw-dtype float32")
    with Stream(path) as stream:
        probe = Probe(path, fs.size(path), stream.compression, stream.read(_HEAD_BYTES), inner_suffix(path))
    found = _by_content(probe, _BINARY_FORMATS)
    if options.raw_dtype is not None:
        # An offset shows that the header is known of, and Megatron's .bin has none.
        if found and not options.raw_offset and (found.name, probe.suffix) != ("megatron", ".bin"):
            raise UsageError(
                f"{path} is a {found.name} file, whose header --raw-dtype would read as values",
                "leave out --raw-dtype; if it only looks like one, add --from raw",
            )
        return format_named("raw")
    if not found or found.name == "zip":
        refuse_foreign(probe.head, path)
    is_named_as_table = any(probe.suffix in _FORMATS[name].suffixes for name in ("csv", "json"))
    if is_named_as_table or (path.startswith(urls.WEB) and probe.suffix not in _DOCUMENT_SUFFIXES):
        refuse_web_page(probe.head, path)
    if not found and options.tokenizer and probe.suffix in format_named("text").suffixes:
        return format_named("text")  # prose can look like a table
    found = found or _by_content(probe, _TEXT_FORMATS)
    if found is None or found.name == "text":
        # An error page saved as a.parquet is a damaged Parquet file, and no document.
        named = map(format_named, _BINARY_FORMATS if found else _FORMATS)
        found = next((each for each in named if probe.suffix in each.suffixes), found)
    if found is None:
        raise _unrecognised(probe)
    return found


def _by_content(probe: Probe, names: Iterable[str]) -> Format | None:
    return next((_FORMATS[name] for name in names if _FORMATS[name].recognises(probe)), None)


def _unrecognised(probe: Probe) -> UnrecognisedError:
    if probe.head.startswith(_PICKLE_STARTS) and probe.suffix in _PICKLE_SUFFIXES:
        return UnrecognisedError(
            f"{probe.path} is a pickle, which can run code and is never loaded",
            "if you trust it, load it in a function of your own and name that with --reader",
        )
    return UnrecognisedError(
        f"{probe.path} is in no known format" if probe.size else f"{probe.path} is empty",
        "if it is headerless, give --raw-dtype and --raw-shape; otherwise name its format with --from",
    )
