"""litdata, whose streams drop samples by default once there are several ranks."""

import copy
from typing import Any


def require_every_sample(loader: Any) -> None:
    """Raise if `loader` would lose samples on this rank.

    litdata turns `drop_last` on by itself, and keeps no record of that. It may as well be the user's choice, so we ask.
    """
    dataset = getattr(loader, "dataset", loader)
    if not any(cls.__module__.startswith("litdata.") for cls in type(dataset).__mro__):
        return
    workers, batch_size = getattr(loader, "num_workers", 0) or 1, getattr(loader, "batch_size", None) or 1
    for stream in vars(dataset).get("_datasets", [dataset]):  # of a combined or a parallel dataset
        if not getattr(stream, "drop_last", False):
            continue
        kept, whole = (_with_drop_last(stream, drops).get_len(workers, batch_size) for drops in (True, False))
        if kept != whole:
            raise ValueError(
                "a litdata dataset has `drop_last=True`, which is its default on several ranks, so the evaluation "
                "would lose samples. Pass `drop_last=False` to the `StreamingDataset`: the ranks' shares may then be "
                "uneven, which is safe here. If you mean to drop them, set `DistPlugStrategy(exact_eval=False)`."
            )


def _with_drop_last(stream: Any, drop_last: bool) -> Any:
    twin = copy.copy(stream)
    twin.drop_last, twin.shuffler = drop_last, None  # the shuffler is made on first use, with a copy of that option
    return twin
