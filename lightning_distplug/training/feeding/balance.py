"""Where `balance=True` cannot work. `training/pace/` times the ranks for it, and `data/cuts.py` shares out the work."""

import lightning.pytorch as pl

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.training.options import TrainingOptions

# These act on each rank's own gradient, so the model would depend on which rank has which micro-batches.
_NEED_FIXED_SHARES = "localsgd", "dgc"


def refuse_balance(trainer: pl.Trainer, options: TrainingOptions, is_dealt: bool) -> None:
    """Raise if this fit cannot move micro-batches between ranks. `is_dealt` is false for a stream."""
    applied = getattr(getattr(trainer.strategy, "plan", None), "applied", ())
    if options.micro_batch_modules:
        reason = (
            "with `micro_batch_modules`, the ranks wait for each other inside the step, which hides how fast each is"
        )
    elif conflicts := [name for name in _NEED_FIXED_SHARES if name in applied]:
        reason = f"with {conflicts[0]}, the model depends on which rank has which samples"
    elif not is_dealt:
        reason = "each rank's loader cuts a stream's batches by itself. Only a dataset with indices can be dealt anew"
    else:
        return
    raise CollectiveError(f"balance=True cannot move micro-batches between the ranks: {reason}. Leave out `balance`.")
