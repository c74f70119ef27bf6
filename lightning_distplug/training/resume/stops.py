"""A fit that ends before its last epoch does.

`max_steps`, `max_time` and `trainer.should_stop` can end a fit in mid-epoch. Lightning then runs the epoch's end hooks,
and for the last two an extra validation. The unbroken run has neither, so a checkpoint that is saved from then on has
the place before them, and the earlier state of the schedulers and early-stopping callbacks that they have moved.
What they do to the module's own tensors stays, and the resume warns of it.

A fit that `EarlyStopping` has ended stays ended, as long as it is run again with the same settings.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.compat.namespaces import is_lightning
from lightning_distplug.data.digests import tensor_digests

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


class Stop(NamedTuple):
    """How things stood before Lightning began to end the fit."""

    schedules: dict[str, Any]  # a copy of what a validation or an epoch's end moves on
    digests: dict[str, str | None]  # of the module's tensors; not of sharded ones, since a rank may save alone

    @classmethod
    def now(cls, trainer: pl.Trainer) -> "Stop":
        schedules = {key: copy.deepcopy(owner.state_dict()) for key, owner in _schedules(trainer).items()}
        return cls(schedules, tensor_digests(trainer.lightning_module))

    def changed_schedules(self, trainer: pl.Trainer) -> dict[str, Any]:
        """Return the earlier state of those that have moved since."""
        owners = _schedules(trainer)
        earlier = {key: state for key, state in self.schedules.items() if key in owners}
        return {key: state for key, state in earlier.items() if repr(owners[key].state_dict()) != repr(state)}

    def changed_tensors(self, trainer: pl.Trainer) -> list[str]:
        digests = tensor_digests(trainer.lightning_module)
        return [name for name, now in digests.items() if self.digests.get(name, now) != now]


def warn_of_changed_tensors(names: list[str]) -> None:
    if names:
        rank_zero_warn(
            f"The checkpoint's fit was stopped in mid-epoch, and {len(names)} of the module's tensors changed after "
            f"its last step, such as {names[0]!r}. Lightning runs the epoch's end hooks at such a stop, and they will "
            "run again when this epoch ends, so the result differs from an unbroken run's. To avoid that, resume from "
            "a checkpoint that was saved at a step, or have the hook act only if `trainer.is_last_batch`."
        )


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
