"""A rank whose Trainer has other limits would leave a loop, or enter one, alone. Refuse that at a fit's start."""

import lightning.pytorch as pl

from lightning_distplug.collectives.agreement import require_same
from lightning_distplug.training.decisions import Decisions

_LIMITS = "max_epochs", "min_epochs", "max_steps", "min_steps", "current_epoch", "global_step"
_SETTINGS = *_LIMITS, "accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch"


def require_same_settings(trainer: pl.Trainer, decisions: Decisions) -> None:
    settings = decisions.agree("the start of a fit", {name: getattr(trainer, name, None) for name in _SETTINGS})
    for name in _SETTINGS:
        values = {rank: str(theirs[name]) for rank, theirs in enumerate(settings)}
        require_same(f"The Trainer's {name}", values, "Give every rank the same settings and checkpoint.")
