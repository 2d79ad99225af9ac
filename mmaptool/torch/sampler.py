"""The sampler, which knows which epoch is next, this rank's share of it, and how far the loop has come."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed
from torch.utils.data import DistributedSampler

from mmaptool.errors import InputError, UsageError
from mmaptool.reading import Indices
from mmaptool.reading.order import Schedule
from mmaptool.torch.provenance import EpochRows

_STATE_VERSION = 1
_SAVED = ("seed", "epoch", "start", "batch_size", "world_size", "first")


class EpochSampler(DistributedSampler[Indices | EpochRows]):
    """An EpochSampler yields this rank's batches of row numbers. Each pass is the next epoch.

    Lightning takes any `DistributedSampler` to have divided the rows, and leaves its loader as it is.
    """

    def __init__(self, schedule: Schedule, group: tuple[int, int] | None, *, tells_epoch: bool) -> None:
        """`group` is the rank and the number of ranks, if the user gave them. With `tells_epoch`, each batch of row
        numbers carries the seed and the epoch to the transform.
        """
        self._next = schedule
        self.group = group
        self._tells_epoch = tells_epoch
        self.received: tuple[Schedule, int] | None = None  # an unfinished pass, and the batches that the loop has had
        self._loaded: Schedule | None = None  # a restored state, until a pass takes it up
        self._epochs_before = 0  # added to the epochs of a resumed run that counts from 0 again

    def set_epoch(self, epoch: int, *, start: int = 0) -> None:
        """Make the next pass this epoch, from its batch number `start`.

        Frameworks call this before every pass, some counting from 0 again in a resumed run. So after a state is
        loaded, a call for its epoch or an earlier one keeps the loaded place, and later calls count on from there.
        """
        if self._loaded is not None and not start and epoch <= self._loaded.epoch:
            self._epochs_before = self._loaded.epoch - epoch
            return
        self._loaded = self.received = None
        self._next = self.upcoming().at(epoch + self._epochs_before, start)

    def upcoming(self) -> Schedule:
        """Return the schedule of the next pass over the loader: which batches this rank gets, and in what order.

        After a checkpoint is loaded, that is the rest of its epoch. The ranks are looked up only now, since a loader
        may be made before the process group.
        """
        rank, world_size = self._next.rank, self._next.world_size
        if self.group is not None:
            rank, world_size = self.group
        elif torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        if self._loaded is not None:
            return self._loaded.continued_by(self._next.batch_size, rank, world_size)
        if (rank, world_size) != (self._next.rank, self._next.world_size):
            self._next = dataclasses.replace(self._next, rank=rank, world_size=world_size)
        return self._next

    def begin(self) -> Schedule:
        """Return this rank's batches for the pass that starts now, and advance the epoch, to reshuffle the next."""
        schedule = self.upcoming()
        self._loaded = None
        self._next = schedule.at(schedule.epoch + 1)
        return schedule

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch, even if only part of one is left."""
        schedule = self.upcoming()
        if schedule.first:
            schedule = schedule.at(schedule.epoch)
        return schedule.steps

    def __iter__(self) -> Iterator[Indices | EpochRows]:
        # A generator, because a DataLoader with workers calls this twice for a pass, and uses only the second.
        schedule = self.begin()
        yield from (_with_epoch(rows, schedule) for rows in schedule) if self._tells_epoch else schedule

    def save(self) -> dict[str, Any]:
        """Return the place of the next batch that the loop has not received, as JSON values for a checkpoint."""
        schedule, batches = self.received or (self.upcoming(), 0)
        place = {name: getattr(schedule, name) for name in _SAVED}
        place |= {"start": schedule.start + batches, "began_with": list(schedule.began_with or ())}
        return {"version": _STATE_VERSION, **schedule.describe(), **place}

    def load(self, state: Mapping[str, Any]) -> None:
        """Resume from a checkpoint: make the next pass continue from the place that `save` returned.

        Raise if that was of other data or another order, since rows would then be repeated or missed.
        """
        expected = self._next.describe()
        weights = expected.pop("weights", None)
        if not isinstance(state, Mapping) or not {"version", "began_with", *expected, *_SAVED} <= set(state):
            raise UsageError("this is not the state of an mmaptool loader", "give what its state_dict() returned")
        if state["version"] != _STATE_VERSION:
            raise UsageError(f"the state is of version {state['version']}, not {_STATE_VERSION}", "upgrade mmaptool")
        if state["data"] != expected["data"]:
            raise InputError(
                "the state was saved by a loader of other data",
                "give the loader the same dataset and views, or start a new epoch with set_epoch()",
            )
        if state.get("weights") != weights:
            raise UsageError(
                f"the state was saved {'with other' if 'weights' in state else 'without'} weights",
                "give the loader the same weights as before, or start a new epoch with set_epoch()",
            )
        for name, value in expected.items():
            if state[name] != value:
                raise UsageError(
                    f"the state was saved with another {name}: {state[name]!r}, not {value!r}", "use the same"
                )
        place = {name: state[name] for name in _SAVED}
        self._loaded = dataclasses.replace(self._next, rank=0, began_with=tuple(state["began_with"]) or None, **place)
        self._next = dataclasses.replace(self._next, seed=self._loaded.seed)
        self.received, self._epochs_before = None, 0


class EveryRanksBatches:
    """EveryRanksBatches yields each step's batches for all the ranks in turn, for Accelerate to deal out again.

    It has no `batch_size`, so that the short batches of the last step are not filled up with repeated rows.
    """

    batch_size = None

    def __init__(self, sampler: EpochSampler) -> None:
        self._sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._sampler) * self._sampler.upcoming().world_size

    def __iter__(self) -> Iterator[list[int]]:
        """Yield each step's batch for every rank in turn. Accelerate deals them out, so each rank gets its own back."""
        own = self._sampler.begin()
        ranks = [
            iter(own) if rank == own.rank else dataclasses.replace(own, rank=rank).without_hints()
            for rank in range(own.world_size)
        ]
        for step in zip(*ranks, strict=True):
            yield from (_with_epoch(batch, own) for batch in step)


def _with_epoch(rows: Indices, schedule: Schedule) -> EpochRows:
    """Return a batch's row numbers as a list that also has the schedule's seed and epoch."""
    listed = EpochRows(rows.tolist())
    listed.epoch_seed = f"{schedule.seed} {schedule.epoch}"
    return listed
