"""What Lightning, Accelerate and the transformers Trainer do with a script's loaders, and when."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .script import is_theirs, stack

_REBUILDERS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
# Each method of Lightning's Trainer, and the hook by which it asks for a loader other than the one to train on.
LIGHTNING_HOOKS = {
    "fit": "val_dataloader",
    "validate": "val_dataloader",
    "test": "test_dataloader",
    "predict": "predict_dataloader",
}


def is_rebuilding() -> bool:
    """Whether a trainer is making its own copy of one of the script's loaders."""
    for frame in stack():
        if frame.f_code.co_name != "__init__":
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in _REBUILDERS or frame.f_code.co_name != "wrapper":  # Lightning wraps every constructor
                return package in _REBUILDERS
    return False


def unwrapped(dataset: Any) -> Any:
    return dataset.dataset if type(dataset).__name__ == "IterableDatasetShard" else dataset


@dataclass(frozen=True)
class TrainerSchedule:
    """What a trainer means to do."""

    batches: float  # after which it validates, saves or stops, without asking for another
    epochs: int | None
    validates_midway: bool
    lingers: bool = False  # it counts the batches of an epoch, and so never tells the workers that it is over


def find_trainer() -> Any:
    """Lightning's or transformers', if one is running. From the outside in, as reading a frame's locals keeps them."""
    for frame in reversed(list(stack())):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("lightning", "pytorch_lightning", "transformers"):
            owner = frame.f_locals.get("self")
            if any(base.__name__ == "Trainer" for base in type(owner).__mro__):
                return owner
    return None


def schedule(trainer: Any, batches: int | None) -> TrainerSchedule:
    if hasattr(trainer, "fit_loop"):
        steps = trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps > 0 else math.inf
        every = getattr(trainer, "val_check_batch", None) or math.inf
        epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
        is_midway = trainer.val_check_interval != 1.0 or isinstance(trainer.val_check_interval, int)
        return TrainerSchedule(min(steps, every, trainer.num_training_batches), epochs, is_midway, lingers=True)
    options = trainer.args
    steps = options.max_steps * options.gradient_accumulation_steps if options.max_steps > 0 else math.inf
    epochs = math.ceil(trainer.state.num_train_epochs) if batches else None
    return TrainerSchedule(min(steps, batches or math.inf), epochs, options.eval_strategy == "steps")


def prepare(trainer: Any) -> None:
    """transformers would make its evaluation loaders too late to be measured, and save half of a checkpoint."""
    if hasattr(trainer, "fit_loop"):
        return
    trainer.args.save_strategy = type(trainer.args.save_strategy)("no")
    if (datasets := trainer.eval_dataset) is not None:
        for name in datasets if isinstance(datasets, dict) else [None]:
            trainer.get_eval_dataloader(name)


def ask_for_loader(trainer: Any, method: str) -> None:
    """As that method of Lightning's Trainer would. If the hook fails, its loader is reported as one not come to."""
    with suppress(Exception):
        owners = [each for each in (trainer.datamodule, trainer.lightning_module) if each is not None]
        hooks = (getattr(owner, LIGHTNING_HOOKS[method]) for owner in owners)
        hook = next(each for each in hooks if is_theirs(each.__code__.co_filename))
        if method != "fit":
            hook.__self__.setup(method)
        hook()
