"""What is measured of a script. Sizes are in bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any


class Kind(str, Enum):
    MAPPED = "mapped"  # an array over a file or a shared segment: free to inherit, copied by pickle
    BUFFER = "buffer"  # an array in private memory: the same
    TENSOR = "tensor"  # moved to shared memory by pickle
    OBJECTS = "objects"  # copied either way, since a forked worker writes their reference counts
    UNPICKLABLE = "unpicklable"


@dataclass
class Holding:
    """What one attribute of a Dataset holds of one kind."""

    attribute: str
    kind: Kind
    type_name: str
    size: float = 0
    count: float = 0


@dataclass
class Reading:
    """A worker between two batches, once it has read so many different samples."""

    samples: int
    own: int  # the pages that it shares with no other process
    anonymous: int  # those, and the ones that it still shares with its parent
    freed: int  # left out of both: what malloc keeps for reuse
    tables: int
    descriptors: int
    mappings: int


@dataclass
class LoaderSurvey:
    """One DataLoader of one rank."""

    place: int  # in the order that the script made them
    dataset: str
    made_at: str
    workers: int
    batch_size: int
    prefetch: int
    start_method: str
    persistent: bool
    pin_memory: bool
    is_stream: bool
    length: int | None = None  # of the Dataset
    batches: int | None = None  # in this rank's epoch
    is_ordered: bool = False  # the same batches come in every epoch
    order_bytes: int = 0  # what the sampler holds during an epoch

    samples_read: int = 0
    coverage: float | None = None
    sizes: list[int] = field(default_factory=list)  # of full batches from all over the epoch
    stretch: list[int] = field(default_factory=list)  # of the batches around the largest, in their order
    parts: list[int] = field(default_factory=list)  # the largest batch's tensors, which go through shared memory
    piped: int = 0  # the rest of it, which is pickled
    flaws: dict[str, list[str]] = field(default_factory=dict)  # against pinning: the tensor's name, and a detail

    tried: str | None = None  # how the measured worker was started; None if the script's own process had to read
    obstacle: str | None = None  # why no worker can be started as the target would
    readings: list[Reading] = field(default_factory=list)
    making: int = 0  # what a worker usually takes to make a batch as large as the largest
    busy: int = 0  # the part of that which is private
    spike: int = 0  # what it took beyond that, once in a while
    heap_sample: int = 0  # what a usual sample takes of malloc's heap
    frays: bool = False  # torch allocates it, under a glibc that cannot reuse the hole of an aligned block
    heap_share: float = 0  # of a batch, that collate_fn makes in that heap
    collection: int = 0  # what a full garbage collection, which was yet to come, makes it copy
    fresh: int | None = None  # a spawned worker before it is sent the Dataset, where a forked one stood in
    address_space: int = 0
    writable: int = 0
    grows_again: bool = True  # when it reads samples that it has read before: a leak does, and a cache does not
    grown_attribute: str | None = None
    newest_file: str | None = None
    holdings: list[Holding] = field(default_factory=list)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> LoaderSurvey:
        readings = [Reading(**reading) for reading in fields["readings"]]
        holdings = [Holding(**holding | {"kind": Kind(holding["kind"])}) for holding in fields["holdings"]]
        return replace(cls(**fields), readings=readings, holdings=holdings)

    @property
    def pickles(self) -> bool:
        """Whether a worker would be sent the Dataset, rather than inherit it."""
        return self.start_method != "fork"

    @property
    def is_worked_out(self) -> bool:
        """Whether it would be, and the worker that was measured was not."""
        return self.pickles and self.tried in (None, "fork")

    @property
    def has_read_epoch(self) -> bool:
        return self.samples_read + self.batch_size > (self.epoch_samples or math.inf)

    @property
    def batch_bytes(self) -> int:
        return sum(self.parts) + self.piped

    @property
    def epoch_samples(self) -> int | None:
        if self.batches is None:
            return None
        return min(self.batches * self.batch_size, max(self.length or 0, self.batches))

    def held(self, *kinds: Kind) -> int:
        return int(sum(holding.size for holding in self.holdings if holding.kind in kinds))


@dataclass
class Kept:
    """The tensors that the script keeps of one loader's batches: of each step of its training, or else in all."""

    place: int
    tensors: float
    size: float
    is_per_step: bool


@dataclass
class Loop:
    """The training process of one rank, without its batches."""

    loader: int | None = None  # the place of the one that it trains on
    beside: list[int] = field(default_factory=list)  # those that may run in the middle of that one's epoch
    left_open: list[int] = field(default_factory=list)  # those that wait, part read, while it trains
    lingers: bool = False  # the training loader's workers are still there when validation follows an epoch
    epochs: int | None = None  # as far as the script shows it
    steps: int = 0
    updates: int = 0  # by an optimizer
    has_trained: bool = False
    unmeasured: list[str] = field(default_factory=list)  # why the figures may be too low
    spared: list[str] = field(default_factory=list)  # files that it was kept from writing

    rest: int = 0  # between two steps
    peak: int = 0  # during one
    aside: int = 0  # the most outside the loop, after the first batch
    forward: int = 0  # what a step has taken when its backward pass begins
    parameters: int = 0
    stale: int = 0  # pages that it rewrote after a fork, whose old copies the workers keep
    stale_later: int = 0  # the same for the workers of a later epoch, forked when the optimizer has its state
    released: int = 0  # of the heap, after its start-up; one small block in the way, and malloc would have kept it
    loose_shm: int = 0  # its files in /dev/shm that it does not hold open
    address_space: int = 0
    writable: int = 0
    descriptors: int = 0
    mappings: int = 0

    held: int = 1  # batches that it still has when it asks for the next
    kept: list[Kept] = field(default_factory=list)
    growth: float = 0  # of its own memory, for each step
    has_settled: bool = False  # it took enough steps for that to show

    gpu_rest: int = 0
    gpu_peak: int = 0
    gpu_context: int = 0  # what the process has on the device outside torch's allocator, if that could be read

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Loop:
        return replace(cls(**fields), kept=[Kept(**each) for each in fields["kept"]])
