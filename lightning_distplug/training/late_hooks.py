"""Whether code that can log, or stop the fit, runs between `training_step` and the step's end."""

import re

import lightning.pytorch as pl

_HOOKS = (
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
    "lr_scheduler_step",
    "on_train_batch_end",
    "on_save_checkpoint",
)
# The modules whose versions of those hooks do neither.
_QUIET = re.compile(
    r"lightning_distplug\.(callbacks|optimizations)\."
    r"|(lightning\.pytorch|pytorch_lightning)\.(core\.|callbacks\.(callback|model_checkpoint|progress\.\w+)$)"
)


def has_late_hooks(trainer: pl.Trainer) -> bool:
    owners = trainer.lightning_module, *trainer.callbacks  # type: ignore[attr-defined]
    hooks = (getattr(owner, name) for owner in owners for name in _HOOKS if hasattr(owner, name))
    return not all(_QUIET.match(getattr(hook, "__module__", None) or "") for hook in hooks)
