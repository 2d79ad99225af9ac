"""Which file a table's cell names. People write whole paths, their last parts, or names without a suffix."""

from __future__ import annotations

import itertools
import posixpath
import unicodedata
from collections.abc import Mapping, Sequence

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.store.compact import NameIndex

NO_FILE, SEVERAL_FILES = -1, -2
_USUAL_COLUMN = "file_name"  # Hugging Face's


def _normal(path: str) -> str:
    """Alike for Windows' backslashes and macOS's decomposed accents."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


class FileFinder:
    def __init__(self, files: Sequence[str], *, exact: bool) -> None:
        """If `exact`, a cell is a path from its table's folder, and nothing else."""
        self._files, self._exact = files, exact
        self._indexes: dict[tuple[int, bool], NameIndex] = {}

    def find(self, cell: str | None, folder: str) -> tuple[int, bool]:
        """The file's place, or NO_FILE or SEVERAL_FILES, and whether the cell lacks its suffix."""
        name = _normal(cell.strip() if cell else "")
        whole = _normal(posixpath.join(folder, name))
        readings = [(whole, 0), *[(name, name.count("/") + 1)] * (not self._exact)]
        for is_bare in (False, True):
            for path, depth in readings:
                if found := [*itertools.islice(self._index(depth, is_bare).places(path), 2)]:
                    return found[0] if len(found) == 1 else SEVERAL_FILES, is_bare
        return NO_FILE, False

    def _index(self, depth: int, is_bare: bool) -> NameIndex:
        """Of the last `depth` parts of each path, or of all of them."""
        if (depth, is_bare) not in self._indexes:
            paths = ("/".join(_normal(fs.absolute(path)).split("/")[-depth:]) for path in self._files)
            self._indexes[depth, is_bare] = NameIndex(
                posixpath.splitext(path)[0] if is_bare else path for path in paths
            )
        return self._indexes[depth, is_bare]

    def _ends_like_a_file(self, cell: str | None) -> bool:
        """So that no index is made for each depth of a column of links, say."""
        name = posixpath.basename(_normal(cell.strip() if cell else ""))
        return any(name in self._index(1, is_bare) for is_bare in (False, True))

    def choose_column(self, table: str, columns: Mapping[str, Sequence[str | None]]) -> str:
        """The one that names the most files, from a table's first rows."""
        if _USUAL_COLUMN in columns:
            return _USUAL_COLUMN
        folder = fs.absolute(fs.parent(table))
        found = {
            name: [self.find(cell, folder) for cell in set(cells) if self._ends_like_a_file(cell)]
            for name, cells in columns.items()
        }
        with_suffix = {name: sum(not is_bare for _, is_bare in each) for name, each in found.items()}
        if any(with_suffix.values()):
            return max(with_suffix, key=with_suffix.__getitem__)
        # Bare numbers could as well be classes, or the numbers of the rows.
        most = max(map(len, found.values()), default=0)
        likely = [name for name, each in found.items() if 2 * len(each) > most]
        if not likely:
            raise InputError(
                f"no column of {table} starts with the names of input files, such as {fs.name(self._files[0])}",
                f"if one holds them, name it {_USUAL_COLUMN}; its columns are: {', '.join(list(columns)[:20])}",
            )
        likely = [name for name in likely if len(set(columns[name])) == len(columns[name])] or likely
        if other := next((name for name in likely if columns[name] != columns[likely[0]]), None):
            raise InputError(
                f"{table}: either of the columns {likely[0]!r} and {other!r} could hold the names of the files",
                f"rename the right one to {_USUAL_COLUMN}",
            )
        return likely[0]
