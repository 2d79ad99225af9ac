"""The state of an output in a bucket. It lies there too, so that any machine can carry on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from mmaptool.conversion.lease import Lease
from mmaptool.conversion.state import JOB_NAME, State
from mmaptool.errors import RemoteError
from mmaptool.files import fs, urls
from mmaptool.store.manifest import SHARD_NAME


class RemoteState(State):
    """A move is a copy within the bucket, which replaces its target whole."""

    def __init__(self, folder: str, root: str, lease: Lease) -> None:
        super().__init__(folder, root if fs.is_url(root) else urls.MOUNT + root)
        self._lease = lease

    def place(self, path: str) -> str:
        return path if fs.is_url(path) else urls.MOUNT + path

    def commit(self, moves: Sequence[tuple[str, str]], removals: Sequence[str]) -> None:
        self._lease.confirm()
        super().commit(moves, removals)

    def _carry_out(self, moves: Sequence[tuple[str, str]], removals: Sequence[str]) -> None:
        fs.list_ahead(self.folder)
        # Work is dropped only once its commit is complete, or by a writer that has taken over from a paused one.
        if not (fs.is_file(moves[-1][0]) and all(fs.is_file(source) or fs.is_file(target) for source, target in moves)):
            return
        *others, last = [move for move in moves if fs.is_file(move[0])]
        for are_shards, run in itertools.groupby(others, lambda move: bool(SHARD_NAME.fullmatch(fs.name(move[1])))):
            if are_shards:
                list(fs.ask_each(lambda move: fs.promote(*move), list(run), self.root))
                self._lease.confirm()
            else:
                list(itertools.starmap(fs.promote, run))
        fs.promote(*last, keep=True)
        if removals:
            self._lease.confirm()
            list(fs.ask_each(fs.remove, removals, self.root))

    def discard(self, work: str) -> None:
        """A bucket renames no folder, so a mark that outlasts it says that its receipts no longer count."""
        self._lease.confirm()
        mark = self._mark_of(work)
        fs.write(mark, b"")
        fs.remove(fs.join(work, JOB_NAME))
        fs.remove_tree(work)
        fs.remove(mark)

    def _is_half_discarded(self, work: str) -> bool:
        return fs.is_file(self._mark_of(work))

    def _mark_of(self, work: str) -> str:
        return fs.join(self.folder, f"discarding-{fs.parts(work)[len(fs.parts(self.folder))]}")

    def _keep_or_discard(self, work: str, error: BaseException, resumable: bool) -> None:
        if not isinstance(error, RemoteError):  # or every request of the clean-up would be retried in vain
            with suppress(RemoteError):
                fs.refresh(work)
                super()._keep_or_discard(work, error, resumable)


@contextmanager
def hold_remote_state(path: str, root: str, output: str) -> Iterator[State]:
    lease = Lease(path, output)
    state, is_reachable = RemoteState(path, root, lease), True
    try:
        fs.refresh(state.root)
        if not fs.is_file(state.lock):
            fs.write(state.lock, b"")  # it locks nothing here, but marks the folder as a dataset's
        yield state
    except RemoteError:
        is_reachable = False
        raise
    finally:
        lease.release()
        if is_reachable:
            with suppress(RemoteError):
                if list(fs.sizes_under(path)) == [fs.name(state.lock)]:
                    fs.remove_tree(path)
