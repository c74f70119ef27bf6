"""What the techniques that take `modules` share."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.optimizations.optimization import Optimization
from lightning_distplug.submodules.selection import read_selectors


def freeze_selectors(owner: Optimization) -> None:
    """Check `owner.modules`, and make it a tuple so that a list from yaml compares equal."""
    given: Any = vars(owner)["modules"]
    if given is None:
        return
    if not (selectors := read_selectors(given)):
        raise ValueError(
            f"{type(owner).__name__}: modules is {given!r}. Pass names such as 'encoder.layers.*' or module classes, "
            "or leave it out to have them chosen."
        )
    object.__setattr__(owner, "modules", selectors)


class WarnIfIdle(Callback):
    """Says so if the first batch went round every module that was changed."""

    def __init__(self, technique: str, forwards: Iterable[Any]) -> None:
        self.technique = technique
        self.forwards = list(forwards)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self.forwards and not any(each.ran for each in self.forwards):
            rank_zero_warn(
                f"{self.technique} did nothing in the first batch: training_step called none of the modules it "
                "chose. Name those that are called with its `modules` option."
            )
        self.forwards = []
