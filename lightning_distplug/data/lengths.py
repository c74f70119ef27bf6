"""Loaders that know their samples' lengths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_distplug.compat.loaders import is_indexed, with_attributes
from lightning_distplug.data.index_batches import IndexBatches
from lightning_distplug.data.plan import Batches, by_cost

_LENGTHS = "_distplug_lengths"


def with_lengths(loader: DataLoader, lengths: Sequence[float] | np.ndarray | Tensor) -> DataLoader:
    """Return a copy of `loader` with each sample's length known, so that batches are cut and shared out by cost.

    Training with `micro_batch_size` sorts each global batch by length before it cuts it. Validation, test and
    prediction make their batches from samples of like lengths. Either way the ranks get equal work.

    Args:
        loader: A DataLoader with a `batch_size` or a `batch_sampler`, over a dataset with indices.
        lengths: A number for each entry of `loader.dataset`, such as its tokens or characters.

    Examples:
        >>> texts = ["a", "long text", "mid"]
        >>> list(with_lengths(DataLoader(texts, 2), [len(text) for text in texts]))
        [['a', 'long text'], ['mid']]
    """
    if not is_indexed(loader) or loader.batch_sampler is None:
        raise TypeError(
            "with_lengths needs a DataLoader that batches a dataset with indices. A stream, or a loader with "
            "`batch_size=None`, makes its own batches: leave `with_lengths` out."
        )
    # A Hugging Face column is read whole by a slice, and row by row otherwise.
    given = lengths.detach().cpu() if isinstance(lengths, Tensor) else lengths[:] if _slices(lengths) else lengths
    try:
        numbers = np.asarray(given)
    except ValueError:
        numbers = np.empty((), object)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iuf":
        raise TypeError("with_lengths: `lengths` must be a sequence with one number for each sample.")
    if len(numbers) != (samples := sized_len(loader.dataset)):
        raise ValueError(f"with_lengths: there are {len(numbers)} lengths for {samples} samples. Give one for each.")
    if len(bad := np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))):
        raise ValueError(f"with_lengths: the length of sample {bad[0]} is {numbers[bad[0]]}. Give numbers from 0.")
    narrow = numbers.astype(np.float32)  # half the memory, and exact for whole numbers up to 16 million
    return with_attributes(loader, **{_LENGTHS: narrow if (narrow == numbers).all() else numbers.astype(np.float64)})


def lengths_of(loader: Any) -> np.ndarray | None:
    return vars(loader).get(_LENGTHS) if is_indexed(loader) else None


def by_length(batches: Batches, lengths: np.ndarray, ranks: int, batch_size: int) -> list[Batches]:
    """Batch samples of like lengths, and give the ranks equal work. The longest come first, and fail early if at all.

    >>> shares = by_length([[0, 1], [2, 3], [4]], np.array([1, 9, 2, 8, 3]), 2, 2)
    >>> [[list(batch) for batch in share] for share in shares]
    [[[1, 3]], [[4, 2], [0]]]
    >>> [len(share) for share in by_length([], np.ones(5), 2, 2)]
    [0, 0]
    """
    given = (batches if isinstance(batches, IndexBatches) else IndexBatches(batches)).indices
    order = given[np.argsort(-lengths[given], kind="stable")]
    starts = np.arange(0, len(order), batch_size)
    costs = np.minimum(batch_size, len(order) - starts) * lengths[order[starts]].astype(np.float64)
    return [
        IndexBatches(order[place * batch_size : (place + 1) * batch_size] for place in places)
        for places in by_cost(costs.tolist(), ranks)
    ]


def _slices(lengths: Any) -> bool:
    return isinstance(lengths, Sequence) and not isinstance(lengths, list | tuple)
