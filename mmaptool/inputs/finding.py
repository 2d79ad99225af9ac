"""Finding the input files that a command's arguments lead to."""

from __future__ import annotations

import array
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mmaptool.errors import InputError, MmaptoolError, UsageError
from mmaptool.files import fs
from mmaptool.inputs import lakehouse, registry, strays
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Format, Input
from mmaptool.inputs.strays import is_litter, is_note, is_stray
from mmaptool.store.compact import NameIndex, compact, in_sorted_order
from mmaptool.store.manifest import MANIFEST_NAME, SPARE_MANIFEST, is_dataset, read_manifest

_NOTE = Format("note", "")  # of a file such as README.md, until the other inputs show whether it is data
_DIGITS = re.compile(r"([0-9]+)")
_WILDCARD = re.compile(r"[*?[]")


def natural_key(name: str) -> str:
    """Return a key that sorts 2 before 10, alike on every OS and in every locale.

    It is one string, since there may be millions, and it ends with the name itself.
    """
    return f"{_DIGITS.sub(_ranked, name)}\0\0{name}"


def _ranked(number: re.Match[str]) -> str:
    """Return a run of digits with its length in front, so that a longer number sorts after a shorter one."""
    digits = number[0].lstrip("0")
    return f"\0{chr(ord('0') + len(digits))}{digits}"


def _in_natural_order(paths: Iterable[str]) -> Iterator[str]:
    """Yield names, or paths with forward slashes, in the order of `natural_key`, in constant memory."""
    for keys in in_sorted_order("\0/".join(map(natural_key, path.split("/"))) for path in paths):
        yield "/".join(map(_name_in, keys.split("\0/")))


def _name_in(key: str) -> str:
    return key.rpartition("\0\0")[2]


def folders_of(inputs: Iterable[Input]) -> Iterator[str]:
    """Return the folder of each run of inputs. A set would grow with the inputs where each has a folder of its own."""
    return (folder for folder, _ in itertools.groupby(fs.parent(item.path) for item in inputs))


def shared_start(sequences: Iterable[Sequence[str]]) -> Sequence[str]:
    """Return the longest prefix that all the sequences share, such as the folders common to many paths."""
    sequences = iter(sequences)
    shared = next(sequences, ())
    for each in sequences:
        while each[: len(shared)] != shared:
            shared = shared[:-1]
    return shared


def expand(arguments: Iterable[fs.PathName], options: ReadOptions) -> Sequence[Input]:
    """Return the inputs that some files, folders and patterns lead to, in the arguments' order.

    Where each input is named, one may be named twice. Otherwise each comes once, however many ways lead to it.
    """
    return find(arguments, options, may_repeat=True).inputs


class Found(NamedTuple):
    """What some arguments lead to."""

    inputs: Sequence[Input]
    left_out: Sequence[str]  # the files that might have been taken for data, and are not read


def find(
    arguments: Iterable[fs.PathName],
    options: ReadOptions,
    *,
    output: fs.PathName | None = None,
    may_repeat: bool = False,
) -> Found:
    """Expand a command's files, folders and patterns into the inputs to read, and the files that are left out.

    Those left out are notes such as README.md, second paths to one file, earlier outputs, and a table's outdated files.
    With `may_repeat`, a file that is named twice is read twice. The folder `output` is not searched, so that a
    conversion does not read its own result.
    """
    finder = _Finder(options, output)
    found, formats = _joined(finder.find(os.fspath(argument)) for argument in arguments), finder.formats
    inputs = strays.without_notes(found) if _NOTE.name in formats else found
    if not inputs:
        cause = f"there is no input but {found[0].path}" if found else "there is no input"
        raise UsageError(cause, "name a file, a folder or a pattern such as 'data/*.npy'")
    keeps_repeats = may_repeat and all(item.root in (None, item.path) for item in inputs)
    if len(inputs) > 1 and not keeps_repeats:
        inputs = strays.without_outputs(strays.without_repeats(inputs) if finder.has_met_any_twice() else inputs)
    if "parquet" in formats:
        parquet = (item.path for item in inputs if item.format.name == "parquet")
        stale = lakehouse.stale_files(path for path in parquet if path not in finder.listed_by_logs)
        if stale:
            inputs = compact(item for item in inputs if item.path not in stale)
        if not inputs:
            raise UsageError(f"{found[0].path} is no longer part of its table", "name the table's folder")
    left_out: Sequence[str] = ()
    if len(inputs) < len(found):
        kept = NameIndex(item.path for item in inputs)
        left_out = compact(item.path for item in found if item.path not in kept)
    return Found(_count_pairs_once(inputs) if "megatron" in formats else inputs, left_out)


def _joined(lists: Iterator[Sequence[Input]]) -> Sequence[Input]:
    """Return some lists of inputs as one. A single list, which may be long, is not copied."""
    first, second = next(lists, []), next(lists, None)
    return first if second is None else compact(itertools.chain(first, second, itertools.chain.from_iterable(lists)))


def files_of(item: Input) -> list[str]:
    """Return the files that make up an input."""
    if not item.size and fs.is_folder(item.path):
        return [path for path in fs.glob("**/*", item.path) if fs.is_file(path) and not is_stray(fs.name(path))]
    return [item.path] if item.error else item.format.reader.files(item.path)


class _Finder:
    """It walks folders and patterns, and tells the format of each file that it finds."""

    def __init__(self, options: ReadOptions, output: fs.PathName | None) -> None:
        self._options = options
        self._excluded = fs.status(output).identity if output and fs.is_folder(output) else None
        self._reads_notes = False  # The present argument is a pattern that matches nothing else.
        self._met = array.array("q")  # a hash of the identity of each file and folder that was visited
        self.listed_by_logs: set[str] = set()  # the files that the log of a Delta table, or the like, has listed
        self.formats: set[str] = set()  # the names of those of the files that were found

    def has_met_any_twice(self) -> bool:
        """Return whether two paths may have led to one file. It is a quick test, to spare a slow search for them."""
        hashes = np.sort(np.frombuffer(self._met, np.int64))
        return bool((hashes[1:] == hashes[:-1]).any())

    def find(self, argument: str) -> Sequence[Input]:
        """Return the inputs for one argument of the command line, be it a file, a folder or a pattern.

        A path that exists is never taken for a pattern, since a file's name may hold `*` or `[`.
        """
        argument = fs.parse_pattern(argument)
        self._reads_notes = False
        if not fs.exists(argument):
            argument = os.path.expanduser(argument)
        if fs.exists(argument):
            path = fs.parse(argument)
            found = compact(self._visit(path, path if fs.is_folder(path) else None, (), named=True))
            if "raw" in self.formats:
                _refuse_raw_sidecars(found, argument)
        elif fs.is_file(f"{argument}.idx"):  # Megatron names a pair by its prefix.
            found = list(self._visit(fs.parse(f"{argument}.idx"), None, (), named=True))
        elif not _WILDCARD.search(argument):
            raise UsageError(f"{argument} does not exist", "check the path")
        elif not fs.storage_of(argument).can_list:
            raise UsageError(f"{argument} is a pattern, and a web server has no listing to match", "name each file")
        else:
            found = compact(self._match(argument))
        if not found:
            raise UsageError(f"there are no input files in {argument}", "check the path; hidden files are passed over")
        return found

    def _match(self, pattern: str) -> Iterator[Input]:
        """Return the inputs that a glob pattern matches, each once, and sorted so that part2 comes before part10.

        Litter such as .DS_Store is passed over, and so is the output's own folder.
        """
        fixed = list(itertools.takewhile(lambda name: not _WILDCARD.search(name), fs.parts(pattern)))
        root = fs.join(*fixed) if fixed else "."
        below = "/".join(fs.parts(pattern)[len(fixed) :])
        if pattern.endswith(("/", os.sep)):  # It matches only folders.
            below += "/"
        matches = fs.each_match(below, under=root)
        found = _outermost(compact("/".join(fs.parts(path)[len(fixed) :]) for path in matches))
        # Stray files count if the pattern matches nothing else, since then they were asked for.
        found = compact(path for path in found if not any(map(is_litter, path.split("/")))) or found
        self._reads_notes = all(is_note(path.rpartition("/")[2]) for path in found)

        @functools.lru_cache
        def is_excluded(folder: str) -> bool:
            return self._excluded is not None and fs.status(fs.join(root, folder)).identity == self._excluded

        distinct = (path for path, _ in itertools.groupby(_in_natural_order(found)))
        paths = (fs.join(root, path) for path in distinct if not any(map(is_excluded, _folders_above(path)[1:])))
        return self._visit_all(paths, root, ())

    def _visit_all(self, paths: Iterable[str], root: str | None, above: tuple[object, ...]) -> Iterator[Input]:
        """Visit each path in order. Telling a remote file's format takes a request or two, so those go in parallel."""

        def is_remote_file(path: str) -> bool:
            return not fs.storage_of(path).is_local and fs.is_file(path)

        for are_remote_files, run in itertools.groupby(paths, is_remote_file):
            visits: Iterable[Iterable[Input]] = (self._visit(path, root, above) for path in run)
            if are_remote_files:
                visits = fs.ask_each(list, list(visits), root or "")
            yield from itertools.chain.from_iterable(visits)

    def _visit(self, path: str, root: str | None, above: tuple[object, ...], *, named: bool = False) -> Iterator[Input]:
        """Yield the inputs at or under a path, which the user `named` or which was found under `root`.

        `above` has the identities of the folders on the way here, so that a link back to one is not followed.
        """
        kind, size, identity = fs.status(path)
        if identity and (identity in above or (identity == self._excluded and not named)):
            return
        self._met.append(hash(identity))
        if kind == "file" and not (named or self._reads_notes) and is_note(fs.name(path)):
            self.formats.add(_NOTE.name)
            yield Input(path, _NOTE, size, root)
        elif kind == "file":
            yield self._file(path, size, root)
        elif kind == "folder":
            if not above:
                fs.list_ahead(path)
            yield from self._visit_folder(path, root, (*above, identity))
        elif named:
            raise UsageError(f"{path} is a pipe or a device, and inputs are read twice", "save it to a file first")

    def _visit_folder(self, path: str, root: str | None, above: tuple[object, ...]) -> Iterable[Input]:
        """Return the inputs in a folder, which are not always just its files.

        A dataset is one input. A Delta, Iceberg or Hudi table gives only the files of its latest version. An output
        that was written among its own inputs gives those inputs.
        """
        if above[-1] and above[-1] == self._excluded and sources_beside(path):
            return self._visit_all(sources_beside(path), root, above)
        if not self._options.reader:
            whole = registry.detect_folder(path, self._options)
            if whole:
                self.formats.add(whole.name)
                return [Input(path, whole, 0, root)]
            current = lakehouse.current_files(path)
            if current is not None:
                self.listed_by_logs.update(current)
                return self._visit_all(current, root, above)
        keys = in_sorted_order(map(natural_key, itertools.filterfalse(is_litter, fs.each_name(path))))
        prefix = fs.join(path, "name").removesuffix("name")  # Joining each of a million names would be slow.
        paths = (prefix + _name_in(key) for key in keys)
        if fs.storage_of(path).is_local:
            return (item for each in paths for item in self._visit(each, root, above))
        return self._visit_all(paths, root, above)

    def _file(self, path: str, size: int, root: str | None) -> Input:
        """Return a file as an input. With --skip-bad, one of no known format carries its error, to be noted later.

        So it does with --only-labelled, where it matters only if a table names it.
        """
        try:
            found = registry.USER_READER if self._options.reader else registry.detect(path, self._options, size)
        except InputError as error:
            if not self._options.only_labelled:
                self._options.skip(error)
            return Input(path, registry.UNREADABLE, size, root, error.with_traceback(None))
        self.formats.add(found.name)
        return Input(path, found, size, root)


def sources_beside(folder: str) -> list[str]:
    """Return the source files that share a dataset's folder, as they do after `convert DIR -o DIR`, or else none.

    Converting again must read those, and not the dataset. They are recognised by a size that the manifest records.
    """
    with suppress(MmaptoolError, OSError):
        manifest = read_manifest(folder)
        own = {MANIFEST_NAME, *(file.path.partition("/")[0] for file in manifest.files())}
        names = (name for name in fs.each_name(folder) if name not in own and not is_litter(name))
        others = [fs.join(folder, name) for name in _in_natural_order(names)]
        if not others or not manifest.conversions:
            return []
        input_sizes = {size for size, _ in manifest.conversions[0]["inputs"]}
        for path in others:
            sizes = fs.sizes_under(path).values() if fs.is_folder(path) else [fs.size(path)]
            if not input_sizes.isdisjoint(sizes):
                return others
    return []


def _outermost(paths: Sequence[str]) -> Sequence[str]:
    """Drop the relative paths that lie within another of them. `**` matches a folder as well as what is in it."""
    index = NameIndex(paths)

    @functools.lru_cache
    def is_covered(folder: str) -> bool:
        return any(each in index for each in _folders_above(f"{folder}/"))

    return compact(path for path in paths if not (path and is_covered(path.rpartition("/")[0])))


def _folders_above(path: str) -> list[str]:
    """Return the folders that a relative path lies in, from "" down."""
    return ["", *(path[:end] for end, mark in enumerate(path) if mark == "/")]


def _refuse_raw_sidecars(found: Sequence[Input], folder: str) -> None:
    """Raise if a folder of raw values holds several kinds of file.

    Any bytes pass for raw values, so the indexes that dolma and datatrove write beside them would too.
    """
    suffixes = sorted({_DIGITS.sub("", fs.suffix(item.path)) for item in found if item.format.name == "raw"})
    if len(suffixes) > 1:
        raise UsageError(
            f"{folder} holds several kinds of file ({', '.join(map(repr, suffixes))}), and all would be read as values",
            "name the right ones with a pattern, such as 'FOLDER/*.bin'",
        )


def _count_pairs_once(inputs: Sequence[Input]) -> Sequence[Input]:
    """Return the inputs with each Megatron .bin and .idx pair as one, or its rows would be read twice.

    The pair goes under its first file's name, with the size of both.
    """
    in_pairs = {item.path for item in inputs if item.format.name == "megatron"}
    kept = []
    for item in inputs:
        files = files_of(item) if item.path in in_pairs else [item.path]
        if len(files) == 1:
            kept.append(item)
        elif item.path == files[0] or files[0] not in in_pairs:
            size = sum(fs.size(file) for file in files if fs.is_file(file))
            kept.append(Input(files[0], item.format, size, item.root))
    return kept


def splits_in(arguments: Sequence[fs.PathName]) -> dict[str, str]:
    """Return each split's path by its name, if the one argument is a folder of splits such as train/ and val/.

    Commands then treat each split on its own. A folder of only datasets counts too. Anything else gives {}.
    """
    if len(arguments) != 1:
        return {}
    folder = fs.parse(arguments[0])
    if not fs.is_folder(folder) or fs.exists(fs.join(folder, MANIFEST_NAME)):
        return {}
    splits, was_written_by_split = {}, is_dataset(folder)
    for name in itertools.filterfalse(is_stray, fs.names(folder)):
        path = fs.join(folder, name)
        if is_dataset(path) or fs.is_file(fs.join(path, SPARE_MANIFEST)):
            splits[name] = path
        elif not was_written_by_split:
            return {}
    return splits
