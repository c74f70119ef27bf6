"""Repairs to Lightning's own resume, which serves `exact_resume=False` and a checkpoint that has no place in it."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn

_LOADERS = "combined_loader"  # Lightning's key for the loaders' states
_VALIDATION = "epoch_loop.val_loop.batch_progress"


def _fit_loop(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.get("loops", {}).get("fit_loop", {})


def _own_loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    return _fit_loop(checkpoint).get("state_dict", {}).get(_LOADERS, [])


def drop_loader_states(checkpoint: dict[str, Any]) -> None:
    _fit_loop(checkpoint).get("state_dict", {}).pop(_LOADERS, None)


def choose_loader_states(checkpoint: dict[str, Any], by_rank: list[Any] | None, trainer: pl.Trainer) -> None:
    """Put this rank's own loader states where Lightning looks for them. Only 0.2 stored states `by_rank`."""
    loop = _fit_loop(checkpoint)
    if by_rank is None and not _own_loader_states(checkpoint):
        return
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    goes_on = epochs["started"] > epochs["processed"] or trainer.max_steps != -1
    mid_epoch = goes_on and batches["current"]["ready"] > 0 and not batches["is_last_batch"]
    if by_rank is None:
        if mid_epoch and trainer.world_size > 1:
            rank_zero_warn(
                "The checkpoint has only rank 0's position in the training data, and every rank resumes from it. If "
                "their positions differed, this epoch repeats some samples and misses others."
            )
    elif len(by_rank) == trainer.world_size:
        loop["state_dict"][_LOADERS] = by_rank[trainer.global_rank]
    elif mid_epoch:
        raise ValueError(
            f"The checkpoint has the loaders' positions of {len(by_rank)} ranks in mid-epoch, which say nothing about "
            f"{trainer.world_size}. Resume on {len(by_rank)}, or from a checkpoint of an epoch's end."
        )
    else:
        drop_loader_states(checkpoint)


def rerun_unfinished_validation(checkpoint: dict[str, Any], was_validating: bool) -> None:
    """Have Lightning validate again from the start. It would score only as many batches as were left, or none."""
    progress = _fit_loop(checkpoint).get(_VALIDATION)
    if progress is None:
        return
    if was_validating or progress["total"]["ready"] > progress["total"]["completed"]:
        # These are the counts of a first step that is under way.
        progress["total"] = {"ready": 1, "started": 1, "processed": 0, "completed": 0}
        progress["current"], progress["is_last_batch"] = dict.fromkeys(progress["total"], 0), False
