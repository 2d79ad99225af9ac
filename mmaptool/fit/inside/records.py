"""These records are what a rehearsed process reports of itself and of its loaders. Sizes are in bytes.

A loader's *place* is its number, in the order in which its process made them. Saved measurements hold the fields of
`Holding`, `Reading`, `LoaderSurvey`, `Held`, `Model`, `GpuModel` and `GpuUse` by name, so those must keep their names.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal


class HoldingKind(str, Enum):
    """A HoldingKind says what becomes of something that a Dataset holds when a worker is started."""

    MAPPED = "mapped"  # an array over a file or a shared segment: free to inherit, copied by pickle
    BUFFER = "buffer"  # an array in private memory: free to inherit, copied by pickle
    TENSOR = "tensor"  # moved to shared memory by pickle
    OBJECTS = "objects"  # copied either way, since a forked worker writes their reference counts
    UNPICKLABLE = "unpicklable"


@dataclass
class Holding:
    """A Holding is what one attribute of a Dataset holds of one kind."""

    attribute: str
    kind: HoldingKind
    type_name: str
    size: float = 0
    count: float = 0
    address: int = 0  # of its first array, which tells when two Datasets hold the same one


@dataclass
class Reading:
    """A Reading is a worker's memory between two batches, once it has read so many different samples."""

    samples: int
    own: int  # the pages that it shares with no other process
    anonymous: int  # those, and the ones that it still shares with its parent
    freed: int  # left out of both: what malloc keeps for reuse
    tables: int
    descriptors: int
    mappings: int
    handed_out: int = 0  # by malloc and Python, which shows growth before it takes any new page


@dataclass
class LoaderSurvey:
    """A LoaderSurvey holds the options of one DataLoader of one rank, and what reading it through one worker showed."""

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
    source: str = ""  # the class of the Dataset that a Subset is taken from
    is_from_start_up: bool = True  # it was made before the first batch of any loader
    keeps_descriptors: bool = True  # as torch does, unless its sharing strategy is file_system
    has_cures: bool = False  # it is mmaptool's own loader, whose workers are cured without `mmaptool run`
    workers_options: list[str] = field(default_factory=list)  # those of the script that may have set the workers
    batch_size_options: list[str] = field(default_factory=list)
    batches: int | None = None  # in this rank's epoch
    is_ordered: bool = False  # the same batches come in every epoch
    order_bytes: int = 0  # what the sampler holds during an epoch

    samples_read: int = 0
    coverage: float | None = None
    sizes: list[int] = field(default_factory=list)  # of full batches from all over the epoch
    stretch: list[int] = field(default_factory=list)  # the sizes of the batches around the largest, in their order
    parts: list[int] = field(default_factory=list)  # the largest batch's tensors, which go through shared memory
    piped: int = 0  # the rest of it, which is pickled
    flaws: dict[str, list[str]] = field(default_factory=dict)  # against pinning: the tensor's name, and a detail

    tried: str | None = None  # how the measured worker was started; None if the script's own process had to read
    obstacle: str | None = None  # why no worker can be started as the target would
    readings: list[Reading] = field(default_factory=list)
    making: int = 0  # what a worker usually takes to make a batch as large as the largest
    busy: int = 0  # that, less the batch's own place in the queue
    spike: int = 0  # what it took beyond that, once in a while
    helpers: int = 0  # the fork server and the resource tracker, where workers are not forked from the script
    shm_files: int = 0  # what reading it left in /dev/shm
    collection: int = 0  # what a full garbage collection, which was yet to come, makes it copy
    fresh: int | None = None  # a spawned worker before it is sent the Dataset, where a forked one stood in
    address_space: int = 0
    writable: int = 0
    grows_again: bool = True  # when it reads samples that it has read before: a leak does, and a cache does not
    grown_attribute: str | None = None
    newest_file: str | None = None
    holdings: list[Holding] = field(default_factory=list)

    @property
    def pickles(self) -> bool:
        """Return whether a worker would be sent the Dataset, rather than inherit it."""
        return self.start_method != "fork"

    @property
    def is_worked_out(self) -> bool:
        """Return whether a worker's copy of the Dataset has to be calculated, since the measured one was sent none."""
        return self.pickles and self.tried in (None, "fork")

    @property
    def has_read_epoch(self) -> bool:
        """Return whether the survey read a whole epoch, but for at most one short batch."""
        return self.samples_read + self.batch_size > (self.epoch_samples or math.inf)

    @property
    def batch_bytes(self) -> int:
        """Return the size of the largest batch."""
        return sum(self.parts) + self.piped

    @property
    def epoch_samples(self) -> int | None:
        """Return the samples in this rank's epoch, or None if it has no known end."""
        if self.batches is None:
            return None
        return min(self.batches * self.batch_size, max(self.length or 0, self.batches))

    def held(self, *kinds: HoldingKind) -> int:
        """Return the bytes that the Dataset holds of these kinds."""
        return int(sum(holding.size for holding in self.holdings if holding.kind in kinds))


@dataclass
class Round:
    """A Round marks the end of one step of a loop."""

    site: str  # the same for every run of that loop
    line: str  # the user's own, such as train.py:12
    serial: int  # of this run; a loop inside another has a greater one
    first_stretch: int
    ran: int
    skipped: int
    left: int | None = None  # None where the loop has no known length
    is_boundary: bool = True  # False in the middle of a cycle of gradient accumulation
    is_hurried: bool = False  # the loop will not run whole, and a pass now serves its largest batch


@dataclass
class Skip:
    """A Skip records steps of a loop that did not run."""

    site: str
    line: str
    steps: int
    seconds: float  # that they would have taken
    trains: bool
    buffers: list[tuple[float, float]]  # for each that the loop fills: the bytes a step, and the steps until it is full
    # For what it does now and then, if that keeps memory: the bytes, every how many steps, and how often it was seen.
    leaks: list[tuple[float, float, float]] = field(default_factory=list)


@dataclass
class OpenPass:
    """An OpenPass is a pass over a loader that is under way, or whose workers are still alive."""

    place: int
    number: int  # among the passes over that loader
    position: int  # with the batches that were skipped
    waiting: int | None  # batches that it has yet to serve; None if it has no known end


@dataclass
class Held:
    """A Held is what is alive of one loader's batches, in the script or in workers that were forked from it."""

    place: int
    tensors: float
    size: float
    batches: float


Work = Literal["none", "forward", "evaluate", "train", "save"]  # `forward` records a graph, and `evaluate` does not


@dataclass
class Stretch:
    """A Stretch is the script's own process from one step of any loop to the next. Its memory leaves out batches."""

    work: Work
    loader: int | None  # the place of the one whose pass it is reading
    began: float
    peak: int
    rest: int  # at its end
    forward: int = 0  # what it had taken when a backward pass began
    spike: int = 0  # the greatest rise while no model was running, near the end of a loop
    handed_out: int = 0  # by malloc, and by Python for its small objects
    elsewhere: int = 0  # the rest of what it has, except what malloc keeps
    shared: int = 0
    writable: int = 0
    address_space: int = 0
    descriptors: int = 0
    mappings: int = 0
    passes: list[OpenPass] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    round: Round | None = None


@dataclass
class Model:
    """A Model holds what is known of the training as a whole."""

    optimizers: int = 0
    updates: int = 0
    parameters: int = 0  # their bytes
    gpu_rest: int = 0
    gpu_allocated: int = 0  # the peak of its tensors
    gpu_peak: int = 0  # of all that torch had reserved
    gpu_outside: int = 0  # in use on the device outside torch's allocator: its context, and other people's processes


@dataclass
class GpuModel:
    """A GpuModel is the GPU that a stand-in passes for."""

    name: str
    memory: int  # that a process can use, with its context
    capability: tuple[int, int]  # its generation, as CUDA numbers them
    context: int


WEIGHTS, GRADIENTS, OPTIMIZER_STATE = "weights", "gradients", "optimizer_state"
ACTIVATIONS, WORKSPACES, OTHER_TENSORS = "activations", "workspaces", "other"
COMPILER = "torch.compile"  # Of all that a stand-in cannot follow, only this may save memory.
GPU_PARTS = (WEIGHTS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, WORKSPACES, OTHER_TENSORS)


@dataclass
class GpuUse:
    """A GpuUse is what one rank took of a stand-in GPU, beside its context."""

    allocated: int  # The peaks, as torch counts them.
    reserved: int
    needed: int  # the least memory that the allocator can run the job in
    parts: dict[str, int]  # by GPU_PARTS, when the most was needed
    peaks: list[
        tuple[int, int]
    ]  # the fixed bytes and the activations, at each moment that some batch size makes the peak
    by_work: dict[str, int]  # the most that tensors took in each kind of stretch
    bounded: list[str]  # what was taken at the most that it can be
    unfollowed: list[str]  # what could not be told
