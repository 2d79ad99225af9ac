"""Stands in for every DataLoader's iterator: surveys the loaders, lets the script take a few steps, and stops it."""

from __future__ import annotations

import functools
import itertools
import math
import multiprocessing
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from . import ahead, child, files, script, shm_files, trainers, worker
from .future import Stack
from .loop import LoopGauge, local_ranks
from .order import length_of, sampler_of
from .survey import Budget, Surveyor, describe

_STEPS, _MOST_STEPS = 12, 160  # it takes more than the first where gradients accumulate
_MOST_UNFED = 32  # backward passes while no loader is being read; a few may be a warm-up
# The other steps all get the largest batch, so that a library's cache of shapes is not taken for a leak.
_OWN_STEPS = (2, 4)
_SURVEY_SHARE = 0.45  # of the time after the first batch
_ENOUGH = "it was stopped after a few steps"
_SLOW_BATCH = 1.0  # seconds; the largest batch then serves for every step


@dataclass(eq=False)
class KnownLoader:
    """One of the script's loaders."""

    loader: Any
    place: int
    made_at: str
    is_copy: bool = False
    surveyor: Surveyor | None = None
    served: int = 0
    is_running: bool = False

    def is_like(self, other: KnownLoader) -> bool:
        """But for its Dataset."""
        traits = [(each.made_at, each.loader.num_workers, length_of(each.loader)) for each in (self, other)]
        return traits[0] == traits[1]


@dataclass
class Session:
    task: dict[str, Any]
    gauge: LoopGauge = field(default_factory=LoopGauge)
    known: list[KnownLoader] = field(default_factory=list)
    made_in: list[Stack] = field(default_factory=list)  # where the script was each time that it made one
    makers: set[str] = field(default_factory=lambda: {"mmaptool.torch.loader"})  # what it may call to get one
    trains_in: Stack = ()
    feeders: set[worker.Worker] = field(default_factory=set)
    first_batch: float | None = None
    deadline: float = math.inf
    expects_training: bool = False
    most_steps: float = _MOST_STEPS
    is_busy: bool = False  # with work of its own, which the hooks let pass
    training_lines: tuple[FrameType, range] | None = None
    raised: BaseException | None = None  # and not yet handled by the script
    protection: files.Protection | None = None
    trainer: Any = None
    unfed: int = 0
    unread_shm: int = 0  # what its files in /dev/shm would grow by, if the Datasets were read to their ends
    pid: int = 0

    @property
    def is_watching(self) -> bool:
        return not (self.is_busy or worker.is_worker)

    def add(self, loader: Any) -> KnownLoader:
        stack = script.their_stack()
        self.made_in.append(stack)
        if not (trainers.is_rebuilding() or trainers.find_trainer()):
            self.makers |= {script.library_call()} - {"", "__init__"}
        made = KnownLoader(loader, len(self.known), str(stack[0]) if stack else "", trainers.is_rebuilding())
        dataset = trainers.unwrapped(loader.dataset)
        for known in self.known:
            is_original = made.is_copy and not known.is_copy
            is_remade = self.trainer and known.surveyor and not made.is_copy and known.is_like(made)  # to evaluate
            if trainers.unwrapped(known.loader.dataset) is dataset and (is_original or is_remade):
                known.loader, known.is_copy = loader, made.is_copy
                return known
        self.known.append(made)
        child.emit(made=made.made_at)
        return made

    def find(self, loader: Any) -> KnownLoader:
        return next((known for known in self.known if known.loader is loader), None) or self.add(loader)

    def begin(self) -> None:
        """The script asks for its first batch, so its start-up is over."""
        self.pid = os.getpid()
        child.checkpoint()
        child.emit(began=local_ranks())
        self.gauge.loop.loose_shm = shm_files.loose_size()
        trainer = self.trainer = trainers.find_trainer()
        is_script = self.task["is_script"]
        self.expects_training = is_script and (bool(trainer or self.gauge.optimizers) or script.has_training_code())
        if trainer:
            self.is_busy = False
            trainers.prepare(trainer)
            self.is_busy = True
        self._protect()
        # This comes before any atexit handler, whenever that was registered.
        threading._register_atexit(self._on_exit)  # type: ignore[attr-defined]

    def _protect(self) -> None:
        if self.task["is_script"] and not (self.protection and self.protection.pid == os.getpid()):
            self.protection = files.Protection(self.task["started"], self.gauge.loop.spared, self._spare)
            self.protection.install(torch)

    def on_backward(self) -> None:
        """Training that asks no loader for its batches would otherwise go on to its end."""
        self.gauge.on_backward()
        if not self.is_watching:
            return
        self._protect()
        self.unfed = 0 if any(known.is_running for known in self.known) else self.unfed + 1
        if self.unfed > _MOST_UNFED:
            self.conclude("it trained while no DataLoader was being read")

    def survey(self, first: KnownLoader | None = None) -> None:
        """Every loader that has not been surveyed, in an even share of the time that is left for it."""
        waiting = sorted((known for known in self.known if not known.surveyor), key=lambda known: known is not first)
        for count, known in zip(range(len(waiting), 0, -1), waiting, strict=True):
            survey = describe(known.loader, known.place, known.made_at, self._start_method())
            survey.start_method = "spawn" if self.task["only_spawn"] else survey.start_method
            child.step(f"reading {survey.dataset}")
            known.surveyor = Surveyor(known.loader, survey, functools.partial(self._budget, count))
            began = time.time()
            try:
                known.surveyor.run(whole=self.task["full"])
            except Exception as error:
                child.emit(survey=asdict(survey))
                self.fail(error)
            child.emit(survey=asdict(survey))
            if (grown := shm_files.loose_size(since=began)) and survey.coverage:
                self.unread_shm += int(grown / survey.coverage) - grown
            elif grown:
                self.gauge.loop.unmeasured.append(f"{survey.dataset} fills /dev/shm with files, and has no known end")
        if waiting:
            child.step("taking training steps")

    def _start_method(self) -> str:
        """The one that the script has set, or else the target's default. Using this machine's default sets it too."""
        chosen = multiprocessing.get_start_method(allow_none=True)
        is_usual = chosen in (None, multiprocessing.get_all_start_methods()[0])
        is_set = self.task["is_script"] and (not is_usual or script.sets_start_method())
        return str(chosen if chosen and is_set else self.task["start_method"])

    def _budget(self, loaders: int) -> Budget:
        now = time.time()
        if self.first_batch is None:
            self.first_batch, self.deadline = now, min(now + self.task["seconds"], self.task["deadline"])
            child.emit(deadline=self.deadline)
        whole = self.deadline - self.first_batch
        left = max(self.first_batch + whole * _SURVEY_SHARE - now, min(whole / 10, (self.deadline - now) / 3))
        return Budget(math.inf if self.task["full"] else now + left / loaders, self.task["growth"] // local_ranks())

    def is_late(self, seconds: float) -> bool:
        """Whether something that takes so long would leave no time to finish."""
        if self.first_batch is None:
            return False
        return time.time() + 1.5 * seconds > self.deadline - min((self.deadline - self.first_batch) / 8, 5)

    def choose(self, known: KnownLoader) -> None:
        """This is the loader that the script trains on."""
        loop, frames, trainer = self.gauge.loop, script.their_frames(), trainers.find_trainer()
        others = [other for other in self.known if other is not known]
        loop.loader, self.training_lines = known.place, script.training_lines(frames, has_trainer=bool(trainer))
        self.trains_in = script.their_stack()
        if trainer and known.surveyor:
            schedule = trainers.schedule(trainer, known.surveyor.survey.batches)
            self.most_steps, loop.epochs = min(schedule.batches - 1, _MOST_STEPS), schedule.epochs
            loop.beside, loop.lingers = [other.place for other in others if schedule.validates_midway], schedule.lingers
        else:
            loop.epochs = script.epochs(frames)
            loop.beside = [other.place for other in others if not script.runs_apart(frames, other.loader)]
        loop.left_open = [other.place for other in others if other.is_running]

    def has_seen_enough(self, known: KnownLoader) -> bool:
        return known.served >= self.most_steps or (self.gauge.loop.steps >= _STEPS and self.gauge.has_settled)

    def follow(self) -> None:
        """Watch the script's frames, to stop it as it leaves the training loop, and to see what it raises."""
        sys.settrace(lambda *_: None)
        for frame in script.their_frames():
            frame.f_trace = self._on_trace

    def _on_trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self.is_watching and self.pid == os.getpid():
            _ = frame.f_locals  # a copy that was once read keeps that step's tensors alive, until it is read again
            if event == "exception" and not issubclass(argument[0], StopIteration | GeneratorExit):
                self.raised = argument[1].with_traceback(argument[2])
            watched, lines = self.training_lines or (None, range(0))
            if frame is watched and (event == "return" or (event == "line" and frame.f_lineno not in lines)):
                self.conclude()
            if event == "line" and sys.exc_info()[1] is None:
                self.raised = None
        return self._on_trace

    def _spare(self, path: str) -> None:
        if self.is_watching:
            self.gauge.loop.spared.append(path)
            self.conclude(f"it was about to change {path}")

    def _on_exit(self) -> None:
        if self.is_watching and self.pid == os.getpid():
            self.conclude("it ended")

    def fail(self, error: BaseException) -> NoReturn:
        self.is_busy = True
        if self.protection and (missed := self.protection.explains(error)):
            self.raised = None
            self.conclude(f"it looked for {missed}, which it had been kept from writing")
        child.emit(error=error.described if isinstance(error, worker.WorkerError) else child.describe(error))
        child.await_end()

    def conclude(self, why: str = "its loop ended") -> NoReturn:
        self.is_busy = True
        sys.settrace(None)
        error = self.raised
        if isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code):
            self.fail(error)
        if self.pid != os.getpid():
            hint = "`mmaptool watch` measures any command, and `mmaptool plan` needs only the data's shape"
            child.emit(misuse=["the script trains before it reads any DataLoader, so it was stopped", hint])
            child.await_end()
        try:
            self.gauge.pause(in_step=True)
            for feeder in self.feeders:
                feeder.close()
            loop = self.gauge.finish()
            self._ask_lightning()
            self.survey()
            loop.loose_shm = max(loop.loose_shm, shm_files.loose_size() + self.unread_shm)
            loop.unmeasured += self._doubts(why)
        except Exception as ours:
            self.fail(ours)
        for stream in (sys.stdout, sys.stderr):
            if stream and not stream.closed:
                stream.flush()
        child.emit(loop=asdict(loop))
        child.await_end()

    def _ask_lightning(self) -> None:
        """For the loaders that it has yet to. What setting them up takes is added to every step."""
        if hasattr(self.trainer, "fit_loop"):
            methods = ahead.lightning_calls_to_come(self.trains_in or script.their_stack(), self.made_in)
            with self.gauge.adding():
                self.is_busy = False
                for method in methods:
                    trainers.ask_for_loader(self.trainer, method)
                self.is_busy = True

    def _doubts(self, why: str) -> Iterator[str]:
        loop = self.gauge.loop
        if self.expects_training and not loop.has_trained:
            yield f"no training step was seen, as {why}; the model's memory is not counted"
        elif self.gauge.optimizers and not loop.updates:
            yield f"the optimizer took no step, as {why}; its state is not counted"
        elif loop.has_trained and not loop.has_settled and why != _ENOUGH:
            yield f"too few steps were seen to tell what the loop keeps of each, as {why}"
        if self.task["is_script"]:
            makers = {*self.makers, *_kinds_of(DataLoader)}
            yield from ahead.loaders_to_come(self.trains_in or script.their_stack(), self.made_in, makers)


def _kinds_of(base: type[Any]) -> Iterator[str]:
    yield base.__name__
    for kind in base.__subclasses__():
        yield from _kinds_of(kind)


class Pass:
    """What the script iterates over. Until it is known to be training, it gets just the batches that it would."""

    def __init__(self, session: Session, loader: Any) -> None:
        self._session, self._loader = session, loader
        self._known: KnownLoader | None = None
        self._feeder: worker.Worker | None = None
        self._keys: Iterator[bytes | None] = iter(())
        self._served = self._work_before = self._work_at_serving = 0
        self._served_at = self._longest_step = 0.0

    def __iter__(self) -> Pass:
        return self

    def __len__(self) -> int:
        return len(sampler_of(self._loader))

    def __next__(self) -> Any:
        session = self._session
        session.is_busy, session.raised, session.unfed = True, None, 0
        try:
            batch = self._next()
        except StopIteration:
            self._close()
            raise
        except Exception as error:
            session.fail(error)
        finally:
            session.is_busy = False
            session.follow()
            session.gauge.resume()
        self._served_at, self._work_at_serving = time.time(), session.gauge.work
        return batch

    def _next(self) -> Any:
        session, gauge = self._session, self._session.gauge
        gauge.pause(in_step=self._served > 0 or gauge.loop.loader is not None)
        known = self._known or self._open()
        if gauge.loop.loader not in (None, known.place) and known.place not in gauge.loop.beside:
            gauge.loop.beside.append(known.place)
        surveyor = known.surveyor
        assert surveyor
        is_training = self._is_training(known)
        if self._served:
            self._longest_step = max(self._longest_step / 2, time.time() - self._served_at)
        if is_training:
            if gauge.loop.loader is None:
                with script.reading():
                    session.choose(known)
            if gauge.loop.loader == known.place:
                running = [each.surveyor.survey for each in session.known if each.surveyor and each.is_running]
                gauge.count_step(surveyor.survey.batch_bytes, sum(len(survey.parts) for survey in running))
            if session.has_seen_enough(known):
                session.conclude(_ENOUGH)
        is_replayed = is_training and (gauge.loop.steps not in _OWN_STEPS or surveyor.pace > _SLOW_BATCH)
        if session.is_late(self._longest_step + surveyor.pace * (not is_replayed)) and known.served:
            session.conclude("the time ran out; allow more with --timeout")
        parcel = None if is_replayed else self._read()
        if parcel is None and (is_training or (self._served and not session.expects_training)):
            # The end of an epoch is where checkpoints are saved.
            parcel = surveyor.largest.copy() if surveyor.largest else session.conclude()
        if parcel is None:
            raise StopIteration
        self._served, known.served = self._served + 1, known.served + 1
        return parcel.unpack(gauge.alive[known.place])

    def _is_training(self, known: KnownLoader) -> bool:
        """A script that trains nothing has its first loop over a loader taken for the training."""
        session = self._session
        if session.gauge.loop.loader == known.place:
            return True
        if session.expects_training or session.gauge.work:
            return known.served > 0 and session.gauge.work > self._work_before
        return self._served > 0 or known.served > 2

    def _open(self) -> KnownLoader:
        session = self._session
        if session.pid != os.getpid():
            session.begin()
        known = self._known = session.find(self._loader)
        session.survey(known)
        known.is_running, surveyor = True, known.surveyor
        assert surveyor
        self._work_before = 0 if known.served and session.gauge.loop.loader is None else session.gauge.work
        if session.gauge.loop.loader is None:
            session.gauge.fork()
        # One worker, told that it is the only one, gives the whole of a stream.
        source = worker.source_of(self._loader, workers=min(self._loader.num_workers, 1))
        self._feeder = worker.Worker(source, surveyor.survey.tried)
        session.feeders.add(self._feeder)
        keys = itertools.chain(surveyor.spent_keys, map(pickle.dumps, sampler_of(self._loader)))
        self._keys = itertools.repeat(None) if surveyor.survey.is_stream else keys
        return known

    def _read(self) -> Any:
        for key in itertools.islice(self._keys, 1):
            assert self._feeder
            self._feeder.ask("deliver", key)
            parcel, self._feeder.parcel = self._feeder.parcel, None
            return parcel
        return None

    def _close(self) -> None:
        if self._known and self._feeder:
            self._known.is_running, self._keys = False, iter(())
            if self._known.surveyor and self._known.place != self._session.gauge.loop.loader:
                self._session.gauge.end_pass(self._known.place, len(self._known.surveyor.survey.parts))
            self._feeder.close()
            self._session.feeders.discard(self._feeder)

    def __del__(self) -> None:
        """The script has broken out of its loop, or an exception has, and what comes next may be a save."""
        session, loop = self._session, self._session.gauge.loop
        if self._known and self._served and session.is_watching and session.pid == os.getpid():
            has_trained = session.gauge.work > self._work_before and loop.loader in (None, self._known.place)
            is_peek = self._served == 1 and session.gauge.work == self._work_at_serving  # next(iter(loader))
            if (
                session.raised
                or (has_trained and not is_peek)
                or (self._served > 1 and loop.loader == self._known.place)
            ):
                session.conclude()
            self._close()


def install(task: dict[str, Any]) -> None:
    """Call it once torch has been imported."""
    session = Session(task)
    missing = [name for name in ("_worker_info", "WorkerInfo") if not hasattr(torch.utils.data._utils.worker, name)]
    if missing or not hasattr(torch.UntypedStorage, "_new_shared"):
        cause = f"torch {torch.__version__} lacks {(missing or ['_new_shared'])[0]}, by which a worker is measured"
        child.emit(misuse=[cause, "upgrade mmaptool; `mmaptool plan` and `mmaptool watch` work with any torch"])
        child.await_end()

    def after(owner: Any, name: str, then: Any) -> None:
        real = getattr(owner, name)

        @functools.wraps(real)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            result = real(*arguments, **options)
            if session.is_watching:
                then(*arguments, **options)
            return result

        setattr(owner, name, wrapper)

    real_iter, real_backward, real_hook = DataLoader.__iter__, torch.autograd.backward, sys.excepthook

    def iterate(loader: Any) -> Any:
        return Pass(session, loader) if session.is_watching else real_iter(loader)

    @functools.wraps(real_backward)
    def backward(*arguments: Any, **options: Any) -> None:
        session.on_backward()
        real_backward(*arguments, **options)

    def on_uncaught(kind: Any, error: BaseException, traceback: Any) -> None:
        real_hook(kind, error, traceback)
        session.fail(error)

    DataLoader.__iter__, torch.autograd.backward, sys.excepthook = iterate, backward, on_uncaught  # type: ignore[method-assign]
    after(DataLoader, "__init__", lambda loader, *_, **__: session.add(loader))
    after(torch.optim.Optimizer, "__init__", lambda optimizer, *_, **__: session.gauge.optimizers.add(optimizer))
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(session.gauge.on_update)
