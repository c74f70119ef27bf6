"""A resumed epoch's start hooks run again, for what a checkpoint does not hold. What it holds keeps its value."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_distplug.compat.namespaces import from_lightning, is_lightning


@contextmanager
def stored_state_kept(trainer: pl.Trainer) -> Iterator[None]:
    """The checkpoint has the effects of these hooks already, such as a scheduler's step or a decayed buffer."""
    is_overridden, module = from_lightning(trainer, "utilities.model_helpers.is_overridden"), trainer.lightning_module
    callbacks = [
        each
        for each in trainer.callbacks  # type: ignore[attr-defined]
        if is_overridden("on_train_epoch_start", each) and not is_lightning(each, "ProgressBar")
    ]
    if not callbacks and not is_overridden("on_train_epoch_start", module):
        yield
        return
    owners = [*callbacks, trainer.datamodule, *(each.scheduler for each in trainer.lr_scheduler_configs)]  # type: ignore[attr-defined]
    states = [(each, copy.deepcopy(each.state_dict())) for each in owners if each is not None]
    weights = apply_to_collection(module.state_dict(), Tensor, lambda each: each.to("cpu", copy=True))
    optimizers = [(list(map(_settings, each.param_groups)), dict(each.state)) for each in trainer.optimizers]
    yield
    # A hook may have added layers or parameter groups.
    module.load_state_dict(weights, strict=False)
    for optimizer, (groups, state) in zip(trainer.optimizers, optimizers, strict=False):
        for group, before in zip(optimizer.param_groups, groups, strict=False):
            group.update(before)
        optimizer.state.update(state)
    for owner, stored in states:
        if stored:
            owner.load_state_dict(stored)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({name: value for name, value in group.items() if name != "params"})
