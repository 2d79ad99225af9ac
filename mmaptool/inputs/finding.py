"""From the arguments of a command to input files."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs, urls
from mmaptool.inputs import lakehouse, registry
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.store.compact import NameIndex, compact, in_sorted_order
from mmaptool.store.manifest import MANIFEST_NAME, SPARE_MANIFEST, is_dataset

# What operating systems, Spark and publishers leave beside data. Not every name with a leading underscore: cameras
# write _DSC0001.JPG.
_STRAY = re.compile(
    r"\..*|~\$.*|.*~|__MACOSX|__pycache__|\$RECYCLE\.BIN|lost\+found|@eaDir|(?:eh)?thumbs\.db|desktop\.ini|Icon\r"
    r"|_SUCCESS|_temporary|_(?:common_)?metadata|_(?:started|committed)_.*|meta\.pkl|dataset_(?:infos?|dict)\.json"
    r"|.*_\$folder\$|cache-[0-9a-f]{16}(?:_[0-9]+_of_[0-9]+)?\.arrow"
    r"|(?:README|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG)(?:\.(?:md|txt|rst|html|cff))?"
    r"|(?:MD5|SHA\d+)SUMS?(?:\.txt)?|.*\.(?:crc|md5|sha1|sha256|sha512)",
    re.IGNORECASE | re.DOTALL,
)
_DIGITS = re.compile(r"([0-9]+)")
_WILDCARD = re.compile(r"[*?[]")


def natural_key(name: str) -> str:
    """Sorts 2 before 10, alike on every OS and in every locale. One string, since there may be millions."""
    return f"{_DIGITS.sub(_ranked, name)}\0\0{name}"


def _ranked(number: re.Match[str]) -> str:
    digits = number[0].lstrip("0")
    return f"\0{chr(ord('0') + len(digits))}{digits}"


def _in_natural_order(paths: Iterable[str]) -> Iterator[str]:
    """Of names, or of paths with forward slashes."""
    for keys in in_sorted_order("\0/".join(map(natural_key, path.split("/"))) for path in paths):
        yield "/".join(key.rpartition("\0\0")[2] for key in keys.split("\0/"))


def folders_of(inputs: Iterable[Input]) -> Iterator[str]:
    """One for each run of inputs in the same folder. A set would grow with them where each has its own."""
    return (folder for folder, _ in itertools.groupby(fs.parent(item.path) for item in inputs))


def shared_start(sequences: Iterable[Sequence[str]]) -> Sequence[str]:
    """The items that they all start with."""
    sequences = iter(sequences)
    shared = next(sequences, ())
    for each in sequences:
        while each[: len(shared)] != shared:
            shared = shared[:-1]
    return shared


def is_stray(name: str) -> bool:
    """Whether a file or folder of this name is passed over, when it is found and not named."""
    return _STRAY.fullmatch(name) is not None


def expand(
    arguments: Iterable[fs.PathName], options: ReadOptions, *, exclude: fs.PathName | None = None
) -> Sequence[Input]:
    """The inputs, in the arguments' order. `exclude` is a file or folder that folders and globs never lead to."""
    finder = _Finder(options, exclude)
    inputs = compact(item for argument in arguments for item in finder.find(os.fspath(argument)))
    if not inputs:
        raise UsageError("there is no input", "name a file, a folder or a pattern such as 'data/*.npy'")
    parquet = (item.path for item in inputs if item.format.name == "parquet")
    lakehouse.warn_of_stale_files(path for path in parquet if path not in finder.current)
    return _count_pairs_once(inputs)


def files_of(item: Input) -> list[str]:
    """The files that make up an input."""
    if not item.size and fs.is_folder(item.path):
        return [path for path in fs.glob("**/*", item.path) if fs.is_file(path) and not is_stray(fs.name(path))]
    return [item.path] if item.error else item.format.reader.files(item.path)


class _Finder:
    def __init__(self, options: ReadOptions, exclude: fs.PathName | None) -> None:
        self._options = options
        self._excluded = fs.status(exclude).identity if exclude and fs.exists(exclude) else None
        self.current: set[str] = set()  # the files that a table's log has listed

    def find(self, argument: str) -> Sequence[Input]:
        argument = urls.parse(argument) or argument
        argument = argument if fs.exists(argument) else os.path.expanduser(argument)
        if fs.exists(argument):
            path = fs.parse(argument)
            found = compact(self._visit(path, path if fs.is_folder(path) else None, (), named=True))
            _refuse_raw_sidecars(found, argument)
        elif fs.is_file(f"{argument}.idx"):  # Megatron names a pair by its prefix
            found = list(self._visit(fs.parse(f"{argument}.idx"), None, (), named=True))
        elif _WILDCARD.search(argument):
            if argument.startswith(urls.WEB):
                raise UsageError(f"{argument} is a pattern, and a web server has no listing to match", "name each file")
            found = compact(self._match(argument))
        else:
            raise UsageError(f"{argument} does not exist", "check the path")
        if not found:
            raise UsageError(f"there are no input files in {argument}", "check the path; hidden files are passed over")
        return found

    def _match(self, pattern: str) -> Iterator[Input]:
        fixed = list(itertools.takewhile(lambda name: not _WILDCARD.search(name), fs.parts(pattern)))
        root, depth = fs.join(*fixed or ["."]), len(fixed)
        below = "/".join(fs.parts(pattern)[depth:])
        matches = fs.each_match(below, root) if fs.is_url(root) else fs.each_match(pattern)
        found = compact("/".join(fs.parts(path)[depth:]) for path in matches)
        # `**` matches a folder as well as what is in it, and visiting the folder covers both.
        index = NameIndex(found)
        is_covered = functools.lru_cache(lambda folder: any(each in index for each in _above(f"{folder}/")))
        found = compact(path for path in found if not (path and is_covered(path.rpartition("/")[0])))
        found = compact(path for path in found if not any(map(is_stray, path.split("/")))) or found
        is_excluded = functools.lru_cache(lambda folder: fs.status(fs.join(root, folder)).identity == self._excluded)
        paths = (
            fs.join(root, path)
            for path, _ in itertools.groupby(_in_natural_order(found))
            if not (self._excluded and any(map(is_excluded, _above(path)[1:])))
        )
        return self._visit_all(paths, root, ())

    def _visit_all(self, paths: Iterable[str], root: str | None, above: tuple[object, ...]) -> Iterator[Input]:
        for are_remote, run in itertools.groupby(paths, lambda path: fs.is_url(path) and fs.is_file(path)):
            visits = (self._visit(path, root, above) for path in run)
            # Telling a remote file's format takes a request or two.
            yield from itertools.chain.from_iterable(fs.ask_each(list, [*visits], root or "") if are_remote else visits)

    def _visit(self, path: str, root: str | None, above: tuple[object, ...], *, named: bool = False) -> Iterator[Input]:
        kind, size, identity = fs.status(path)
        if identity and (identity in above or (identity == self._excluded and not named)):
            return
        if kind == "file":
            yield self._file(path, size, root)
        elif kind != "folder":
            if named:
                raise UsageError(f"{path} is a pipe or a device, and inputs are read twice", "save it to a file first")
        else:
            if not above:
                fs.list_ahead(path)
            if not self._options.reader and (whole := registry.detect_folder(path, self._options)):
                yield Input(path, whole, 0, root)
            elif not self._options.reader and (current := lakehouse.current_files(path)) is not None:
                self.current.update(current)
                yield from self._visit_all(current, root, (*above, identity))
            else:
                children = itertools.filterfalse(is_stray, _in_natural_order(fs.each_name(path)))
                yield from self._visit_all((fs.join(path, child) for child in children), root, (*above, identity))

    def _file(self, path: str, size: int, root: str | None) -> Input:
        try:
            found = registry.USER_READER if self._options.reader else registry.detect(path, self._options)
        except InputError as error:
            self._options.skip(error)
            return Input(path, registry.UNREADABLE, size, root, error.with_traceback(None))
        return Input(path, found, size, root)


def _above(path: str) -> list[str]:
    """The folders that a relative path lies in, from "" down."""
    return ["", *(path[:end] for end, mark in enumerate(path) if mark == "/")]


def _refuse_raw_sidecars(found: Sequence[Input], folder: str) -> None:
    """Any bytes pass for raw values, so the indexes that dolma and datatrove write beside them would too."""
    suffixes = sorted({_DIGITS.sub("", fs.suffix(item.path)) for item in found if item.format.name == "raw"})
    if len(suffixes) > 1:
        raise UsageError(
            f"{folder} holds several kinds of file ({', '.join(map(repr, suffixes))}), and all would be read as values",
            "name the right ones with a pattern, such as 'FOLDER/*.bin'",
        )


def _count_pairs_once(inputs: Sequence[Input]) -> Sequence[Input]:
    """Each input of several files once, under its first file's name and with the size of all."""
    named = {item.path for item in inputs if item.format.name == "megatron"}
    if not named:
        return inputs
    kept = []
    for item in inputs:
        files = files_of(item) if item.path in named else [item.path]
        if len(files) == 1:
            kept.append(item)
        elif item.path == files[0] or files[0] not in named:
            size = sum(fs.size(file) for file in files if fs.is_file(file))
            kept.append(Input(files[0], item.format, size, item.root))
    return kept


def splits_in(arguments: Sequence[fs.PathName]) -> dict[str, str]:
    """Each split's path by its name, if the one argument is a folder that `--split` wrote, or holds only datasets."""
    folder = fs.parse(arguments[0]) if len(arguments) == 1 else ""
    if not (folder and fs.is_folder(folder)) or fs.exists(fs.join(folder, MANIFEST_NAME)):
        return {}
    splits, was_written_here = {}, is_dataset(folder)
    for name in itertools.filterfalse(is_stray, fs.names(folder)):
        if is_dataset(path := fs.join(folder, name)) or fs.is_file(fs.join(path, SPARE_MANIFEST)):
            splits[name] = path
        elif not was_written_here:
            return {}
    return splits
