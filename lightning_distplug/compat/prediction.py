"""What Lightning's prediction loop keeps in memory for the whole run."""

from typing import Any

import lightning.pytorch as pl

from lightning_distplug.compat.namespaces import is_lightning


def keeps_predictions(trainer: pl.Trainer) -> bool:
    return trainer.predict_loop.return_predictions


def seen_index_keeper(trainer: pl.Trainer, loader: Any) -> Any:
    """Return the object whose `seen_batch_indices` grows with each batch of `loader`, if no callback reads it."""
    sampler = getattr(loader, "batch_sampler", None)
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    is_read = any(is_lightning(each, "BasePredictionWriter") for each in callbacks)
    return sampler if is_lightning(sampler, "_IndexBatchSamplerWrapper") and not is_read else None


def forget_seen_indices(keeper: Any) -> None:
    getattr(keeper, "seen_batch_indices", []).clear()  # it has none unless the loop iterates it
