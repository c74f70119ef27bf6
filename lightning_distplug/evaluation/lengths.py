"""When an evaluation loader is batched by the lengths that `with_lengths` has given it."""

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.compat.loops import ObservedLoop
from lightning_distplug.compat.namespaces import is_ours
from lightning_distplug.data.lengths import lengths_of
from lightning_distplug.data.shard import Shard


def usable_lengths(
    loader: object, shard: Shard | None, loop: ObservedLoop, layout: str, exact_predict: bool
) -> np.ndarray | None:
    """Warn if the loader has lengths that cannot be used."""
    if (lengths := lengths_of(loader)) is None:
        return None
    if shard is None or shard.is_own_share:
        reason = "each rank has its own share of the data"
    elif shard.batch_size is None:
        reason = "its `batch_sampler` makes the batches"
    elif not loop.is_sequential:
        reason = "sorting would part the samples of combined loaders"
    elif layout != "auto" and not exact_predict:
        reason = f"`eval_batches={layout!r}` fixes the batches"
    else:
        if not exact_predict:
            _require_a_way_back(loop)
        return lengths
    rank_zero_warn(f"with_lengths has no effect on an evaluation loader: {reason}.")
    return None


def _require_a_way_back(loop: ObservedLoop) -> None:
    """On one device, people count on `trainer.predict` to return the dataset's order."""
    callbacks = loop.trainer.callbacks  # type: ignore[attr-defined]
    sorts = any(is_ours(each, "GatherOutputs", "WriteOutputs") for each in callbacks)
    if getattr(loop, "return_predictions", False) and loop.trainer.world_size == 1 and not sorts:
        raise ValueError(
            "with_lengths: `trainer.predict` would return the samples in the order of their lengths. For the dataset's "
            "order, set `DistPlugStrategy(exact_predict=True)`, or add `GatherOutputs` or `WriteOutputs`."
        )
