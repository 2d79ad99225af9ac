"""The little that a rehearsal has to know of Lightning, Accelerate and the transformers Trainer."""

from __future__ import annotations

from typing import Any

from . import frames

_REBUILDERS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
# Attributes that say at which step or epoch a trainer validates, saves or stops. They need not be round numbers.
SCHEDULES = ("val_check_batch", "eval_steps", "save_steps", "max_steps", "max_epochs")


def is_rebuilding() -> bool:
    """Whether a trainer is making its own copy of one of the script's loaders."""
    for frame in frames.stack():
        if frame.f_code.co_name != "__init__":
            package = frames.package_of(frame)
            if package not in _REBUILDERS or frame.f_code.co_name != "wrapper":  # Lightning wraps every constructor
                return package in _REBUILDERS
    return False


def is_in_transformers() -> bool:
    return any(frames.package_of(frame) == "transformers" for frame in frames.stack())


def unwrapped(dataset: Any) -> Any:
    return dataset.dataset if type(dataset).__name__ == "IterableDatasetShard" else dataset
