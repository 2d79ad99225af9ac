"""An output's `.state` folder: its lock, the work in progress, and the commit that publishes it."""

from __future__ import annotations

import itertools
import json
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from mmaptool.conversion.unit_folder import is_journal
from mmaptool.errors import DamagedError, InputError, MmaptoolError, UsageError
from mmaptool.files import fs
from mmaptool.files.locks import try_lock
from mmaptool.store.checksum import checksum_bytes
from mmaptool.units import GiB

JOB_NAME = "job.json"
_WORTH_KEEPING_BYTES = GiB  # after bad input, in case the fault was a passing one
_log = logging.getLogger(__name__)


class State:
    """Held under the lock. `root` is the folder that the output's files go in."""

    def __init__(self, folder: str, root: str) -> None:
        self.folder, self.root = folder, root
        self.lock = fs.join(folder, "lock")
        self._commit, self._expected = fs.join(folder, "commit.json"), fs.join(folder, "expected.json")

    def place(self, path: str) -> str:
        """The name to write a file of the output by."""
        return path

    def work_folder(self, job: Mapping[str, Any]) -> str:
        """Named after the job, so that a straggling worker of another cannot write into it."""
        return fs.join(self.folder, f"work-{checksum_bytes(json.dumps(job).encode())[:12]}")

    def _work_folders(self) -> list[str]:
        return fs.glob("work-*", self.folder)

    def unfinished_jobs(self) -> dict[str, Any]:
        """The work folders that hold finished work, each with its job."""
        jobs = {}
        for folder in self._work_folders():
            with suppress(OSError, ValueError):
                if _has_receipts(folder):
                    jobs[folder] = json.loads(fs.read(fs.join(folder, JOB_NAME)))
        return jobs

    @contextmanager
    def working(self, job: Mapping[str, Any], *, resumable: bool) -> Iterator[str]:
        """The job's work folder, with what an earlier run of it left there. That of any other job is dropped."""
        work = self.work_folder(job)
        for folder in self._work_folders():
            if folder != work or not resumable or self._is_half_discarded(folder):
                self.discard(folder)
        try:
            fs.make_folder(work)
            if resumable:
                fs.write(fs.join(work, JOB_NAME), json.dumps(job).encode())
            yield work
        except BaseException as error:
            self._keep_or_discard(work, error, resumable)
            raise

    def expect(self, paths: Sequence[str]) -> None:
        """Note files that will be put in place ahead of a commit, so that they are not left if another one comes."""
        names = sorted(set(map(self._relative, paths)).union(self._expected_names()))
        fs.write(self._expected, json.dumps(names).encode())

    def _expected_names(self) -> list[str]:
        return list(json.loads(fs.read(self._expected) or "[]")) if fs.exists(self._expected) else []

    def expected_besides(self, kept: Iterable[str]) -> list[str]:
        """The files that were noted and are not among these, and then the note itself."""
        if not fs.exists(self._expected):
            return []
        unwanted = set(self._expected_names()).difference(map(self._relative, kept))
        return [*map(self._absolute, sorted(unwanted)), self._expected]

    def commit(self, moves: Sequence[tuple[str, str]], removals: Sequence[str]) -> None:
        """Move files into place, in order, then remove others. Once this is on disk, a later run would finish it."""
        record = {
            "moves": [[self._relative(path) for path in move] for move in moves],
            "removals": [self._relative(path) for path in removals],
        }
        fs.write(self._commit, json.dumps(record).encode())
        self.finish_commit()

    def finish_commit(self) -> None:
        """Carry out the pending commit, if there is one."""
        if not fs.exists(self._commit):
            return
        if content := fs.read(self._commit):  # a mounted bucket shows a file before it is written
            record = json.loads(content)
            moves = [(self._absolute(source), self._absolute(target)) for source, target in record["moves"]]
            _log.debug("committing %d new files and %d removals", len(moves), len(record["removals"]))
            self._carry_out(moves, list(map(self._absolute, record["removals"])))
            for work in self._work_folders():
                self.discard(work)
        fs.remove(self._commit)

    def _carry_out(self, moves: Sequence[tuple[str, str]], removals: Sequence[str]) -> None:
        # Each folder's new names are durable before the next's, and so before the manifest that lists them.
        for folder, group in itertools.groupby(moves, lambda move: fs.parent(move[1])):
            _publish([(Path(source), fs.name(target)) for source, target in group if fs.exists(source)], folder)
        for path in removals:
            try:
                fs.remove(path)
            except PermissionError:
                warnings.warn(f"{path} is no longer needed, but is in use; delete it later", stacklevel=1)
            _remove_empty_folders(Path(path).parent, Path(self.root))

    def discard(self, work: str) -> None:
        """Renamed first, so that a crash midway leaves no receipt without its files."""
        with suppress(OSError):
            fs.remove(fs.join(work, JOB_NAME))
            work = str(Path(work).rename(Path(work).with_name(f"work-discarded-{os.urandom(4).hex()}")))
        fs.remove_tree(work)

    def _is_half_discarded(self, work: str) -> bool:
        return False

    def discard_passes(self, work: str) -> None:
        for folder in fs.glob("pass-*", work):
            self.discard(folder)

    def _keep_or_discard(self, work: str, error: BaseException, resumable: bool) -> None:
        if fs.exists(self._commit):
            return
        bad_input = isinstance(error, InputError | UsageError)
        # Work that has itself lost a file or bytes would stop every later run in the same way.
        lost = (
            error.path if isinstance(error, DamagedError) else isinstance(error, FileNotFoundError) and error.filename
        )
        spoilt = lost and fs.name(work) in fs.parts(lost)
        if (
            spoilt
            or not (resumable and _has_receipts(work))
            or (bad_input and staged_bytes(work) < _WORTH_KEEPING_BYTES)
        ):
            self.discard(work)
        elif bad_input:  # the same command would still carry on, and a corrected one needs no --force
            fs.remove(fs.join(work, JOB_NAME))

    def _relative(self, path: str) -> str:
        return "/".join(fs.parts(self.place(path))[len(fs.parts(self.root)) :])

    def _absolute(self, name: str) -> str:
        if Path(name).anchor or ".." in Path(name).parts:
            raise DamagedError(f"{self._commit} names {name}, which is outside the output", "delete that file")
        return fs.join(self.root, name)


@contextmanager
def hold_state(path: str, root: str, output: str) -> Iterator[State]:
    """Lock the output. If the state is empty afterwards, it is removed, with the folders that were made for it."""
    folder = Path(path)
    existing = next(parent for parent in folder.absolute().parents if parent.exists())
    state = State(path, root)
    lock = _acquire(Path(state.lock), output)
    try:
        yield state
    finally:
        is_empty = os.listdir(folder) == [fs.name(state.lock)]
        if os.name == "nt":  # an open file cannot be removed there, and neither can one that another has opened since
            lock.close()
        if is_empty:
            with suppress(PermissionError):
                os.unlink(state.lock)
        lock.close()
        _remove_empty_folders(folder.absolute(), existing)


def busy(output: str) -> MmaptoolError:
    return MmaptoolError(f"another conversion is writing {output}", "wait for it to end, or stop it")


def _acquire(path: Path, output: str) -> IO[bytes]:
    while True:
        fs.make_folder(path.parent)
        lock = path.open("a+b")
        if not try_lock(lock):
            lock.close()
            raise busy(output)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock.fileno()), path.stat()):  # or else its last holder has just removed it
                return lock
        lock.close()


def _publish(files: Sequence[tuple[Path, str]], folder: str) -> None:
    try:
        fs.publish(files, folder)
    except PermissionError as error:
        raise MmaptoolError(
            f"{error.filename2 or folder} cannot be replaced: {error.strerror}",
            "close the programs that have it open or mapped, and run the command again",
        ) from error


def _staged(work: str) -> dict[str, int]:
    return {path: size for path, size in fs.sizes_under(work).items() if path.startswith("pass-")}


def staged_bytes(work: str) -> int:
    return sum(_staged(work).values())


def _has_receipts(work: str) -> bool:
    return any(size for path, size in _staged(work).items() if is_journal(path))


def _remove_empty_folders(folder: Path, stop: Path) -> None:
    with suppress(OSError):
        while folder != stop:
            folder.rmdir()
            folder = folder.parent
