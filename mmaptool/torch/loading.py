"""The DataLoader behind `mmaptool.torch.loader`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from mmaptool.errors import UsageError
from mmaptool.torch.devices import MovedAhead
from mmaptool.torch.sampler import EpochSampler, EveryRanksBatches


class DeviceLoader(DataLoader[Any]):
    """A DeviceLoader moves its batches to `device`. It is used as it is when the user gives a sampler.

    It has no `state_dict`, which Lightning would take as a promise that it can resume.
    """

    device: torch.device | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return super().__iter__() if self.device is None else MovedAhead(super().__iter__(), self.device)


class ResumableLoader(DeviceLoader):
    """A ResumableLoader can save and restore its place in an epoch.

    It counts the batches that the loop has received, since its workers have read further.
    """

    _prepared_by_accelerate = False

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place in the epoch, as JSON for a checkpoint, from which `load_state_dict` resumes.

        It is the next batch that the loop has not received. All ranks give the same.
        """
        if self._prepared_by_accelerate:
            raise UsageError(
                "accelerator.prepare made a new DataLoader of this one, whose batches cannot be counted from here",
                "leave the loader out of prepare() and give it device=accelerator.device: it divides the rows itself",
            )
        return self._epochs.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved one. The workers, the ranks and the batch size may differ."""
        self._epochs.load(state)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch."""
        self._epochs.set_epoch(epoch)

    @property
    def _epochs(self) -> EpochSampler:
        assert isinstance(self.sampler, EpochSampler)
        return self.sampler

    @property
    def batch_sampler(self) -> Any:
        """Return this rank's batch sampler, except to Accelerate's `prepare`, which gets every rank's batches.

        Accelerate divides whatever it finds here among the ranks, and would leave each a share of its share. Everyone
        else who builds a loader around it, as `skip_first_batches` does, needs this rank's batches as they are. Only
        the caller tells the two cases apart.
        """
        own, asker = vars(self)["batch_sampler"], sys._getframe(1)
        if (asker.f_globals.get("__name__"), asker.f_code.co_name) == ("accelerate.data_loader", "prepare_data_loader"):
            if own.group is not None:
                raise UsageError(
                    "accelerator.prepare would divide the rows by its own ranks, and not by rank and world_size",
                    "leave the loader out of prepare() and give it device=accelerator.device",
                )
            self._prepared_by_accelerate = True
            return EveryRanksBatches(own)
        return own

    @batch_sampler.setter
    def batch_sampler(self, sampler: Any) -> None:
        vars(self)["batch_sampler"] = sampler

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not isinstance(self.sampler, EpochSampler):  # Lightning builds a copy around its own sampler, to predict
            return super().__iter__()
        return _CountedPass(super().__iter__, self.sampler)


class _CountedPass(Iterator[Any]):
    """A _CountedPass is one pass over a loader, which tells the sampler how many batches the loop has received.

    It starts only at its first batch, since a resumed Lightning run makes the iterator before it sets the epoch.
    """

    def __init__(self, start: Callable[[], Iterator[Any]], sampler: EpochSampler) -> None:
        """Prepare one pass over the loader. `start` makes the real iterator, and is put off until the first batch."""
        self._start = start
        self._sampler = sampler
        self._batches: Iterator[Any] | None = None
        self._count = 0
        sampler.received = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        """Return the next batch, and count it for checkpoints. The sampler cannot, since workers read ahead."""
        if self._batches is None:
            self._schedule = self._sampler.upcoming()
            self._sampler.received = self._schedule, 0
            self._batches = self._start()
        try:
            batch = next(self._batches)
        except StopIteration:
            self._sampler.received = None
            raise
        self._count += 1
        self._sampler.received = self._schedule, self._count
        return batch


@dataclasses.dataclass(frozen=True)
class CollateAndTransform:
    """This is the loader's `collate_fn` when there is a transform, since that runs in the worker on a whole batch."""

    collate: Callable[[Any], Any] | None
    transform: Callable[[Any], Any]

    def __call__(self, batch: Any) -> Any:
        transformed = self.transform(batch if self.collate is None else self.collate(batch))
        if transformed is None:
            raise UsageError("transform returned None", "return the batch, even if it was changed in place")
        return transformed


def already_collated(batch: Any) -> Any:
    """Return the batch unchanged. This is the `collate_fn` for batches that are read whole."""
    return batch
