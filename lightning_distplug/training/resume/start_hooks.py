"""A resumed epoch's start hooks run again, for what a checkpoint does not hold. What it holds keeps its value."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import lightning.pytorch as pl
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_distplug.compat.namespaces import from_lightning, is_lightning
from lightning_distplug.training.resume.stops import GroupSettings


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
    owners += map(GroupSettings, trainer.optimizers)
    states = [(each, copy.deepcopy(each.state_dict())) for each in owners if each is not None]
    weights = apply_to_collection(module.state_dict(), Tensor, lambda each: each.to("cpu", copy=True))
    optimizer_states = [dict(optimizer.state) for optimizer in trainer.optimizers]
    yield
    # A hook may have added layers or parameter groups.
    module.load_state_dict(weights, strict=False)
    for optimizer, state in zip(trainer.optimizers, optimizer_states, strict=False):
        optimizer.state.update(state)
    for owner, stored in states:
        if stored:
            owner.load_state_dict(stored)
