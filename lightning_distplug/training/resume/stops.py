"""A fit that ends before its last epoch does.

`max_steps`, `max_time` and `trainer.should_stop` can end a fit in mid-epoch. Lightning then runs the epoch's end hooks,
and for the last two an extra validation. The unbroken run has neither, so a checkpoint that is saved from then on has
the place before them, and the earlier state of the schedulers and early-stopping callbacks that they have moved.

A fit that `EarlyStopping` has ended stays ended, as long as it is run again with the same settings.
"""

import copy
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.compat.namespaces import is_lightning

_NO_SETTINGS = "params", "param_names"
_LIMITS = "max_epochs", "min_epochs", "max_steps", "min_steps"
_CRITERIA = "state_key", "patience", "min_delta", "stopping_threshold", "divergence_threshold", "check_finite"


class GroupSettings:
    """An optimizer's learning rates and other settings, without its parameters and their state."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{name: value for name, value in group.items() if name not in _NO_SETTINGS} for group in groups]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for group, settings in zip(self._optimizer.param_groups, state, strict=False):  # a hook may have added groups
            group.update(settings)


def schedule_states(trainer: pl.Trainer) -> dict[str, Any]:
    """Return a copy of what a validation or an epoch's end moves on, and what decides the rest of the fit."""
    return {key: copy.deepcopy(owner.state_dict()) for key, owner in _schedules(trainer).items()}


def changed_since(trainer: pl.Trainer, states: Mapping[str, Any]) -> dict[str, Any]:
    owners = _schedules(trainer)
    return {
        key: state for key, state in states.items() if key in owners and repr(owners[key].state_dict()) != repr(state)
    }


def load_schedule_states(trainer: pl.Trainer, states: Mapping[str, Any]) -> None:
    for key, owner in _schedules(trainer).items():
        if key in states:
            owner.load_state_dict(copy.deepcopy(states[key]))


def _schedules(trainer: pl.Trainer) -> dict[str, Any]:
    return {
        **{f"optimizer {index}": GroupSettings(optimizer) for index, optimizer in enumerate(trainer.optimizers)},
        **{f"scheduler {index}": config.scheduler for index, config in enumerate(trainer.lr_scheduler_configs)},
        **{callback.state_key: callback for callback in _early_stoppers(trainer)},
    }


def stop_settings(trainer: pl.Trainer) -> str:
    """Describe when the user wants the fit to end. Call this before Lightning restores a checkpoint's `patience`."""
    criteria = [[getattr(callback, name, None) for name in _CRITERIA] for callback in _early_stoppers(trainer)]
    return repr([[getattr(trainer, name) for name in _LIMITS], criteria])


def _early_stoppers(trainer: pl.Trainer) -> list[Any]:
    return [each for each in trainer.callbacks if is_lightning(each, "EarlyStopping")]  # type: ignore[attr-defined]
