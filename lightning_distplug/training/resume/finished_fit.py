"""A checkpoint that is saved after `validate`, `test` or `predict` still needs the place where the last fit ended."""

from collections.abc import Callable, Sequence
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.component import Component, Groups
from lightning_distplug.training.resume.checkpoint import add_entry
from lightning_distplug.training.resume.resuming import Resuming


class FinishedFit(Component):
    def __init__(self, trainer: pl.Trainer, groups: Groups, resuming: Resuming) -> None:
        super().__init__(trainer, groups)
        self.resuming = resuming

    def save_checkpoint(
        self, proceed: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        if "optimizer_states" in checkpoint:
            add_entry(checkpoint, self.resuming.state_dict(checkpoint, is_fitting=False))
        proceed(checkpoint, *args, **kwargs)


def finished_fit(trainer: pl.Trainer, groups: Groups, previous_run: Sequence[Component]) -> list[Component]:
    """Return the component for a run that is no fit, or none if the Trainer has not fitted."""
    found = (getattr(component, "resuming", None) for component in previous_run if component.trainer is trainer)
    return [FinishedFit(trainer, groups, resuming) for resuming in found if resuming is not None]
