"""Read and replace what a DataLoader draws its indices from, in the forms that Lightning leaves it in."""

import copy
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

set_sampler_epoch = _set_sampler_epoch


def is_indexed(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def index_sampler(loader: DataLoader) -> Any:
    """Return what yields an item for each batch: the batch sampler, or the sampler if the loader does not batch."""
    if isinstance(loader.batch_sampler, _IndexBatchSamplerWrapper):
        return loader.batch_sampler._batch_sampler
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_index_sampler(loader: DataLoader, sampler: Any) -> DataLoader:
    if loader.batch_sampler is None:
        return with_attributes(loader, sampler=sampler)
    # Prediction writers get their indices from this wrapper.
    predicts = isinstance(loader.batch_sampler, _IndexBatchSamplerWrapper)
    return with_attributes(loader, batch_sampler=_IndexBatchSamplerWrapper(sampler) if predicts else sampler)


def for_prediction(loader: DataLoader) -> DataLoader:
    """Keep the last batch and record indices, as Lightning does. Its way fails on a positional `batch_size`."""
    batch_sampler: Any = copy.copy(loader.batch_sampler)
    batch_sampler.drop_last = False
    return with_attributes(loader, batch_sampler=_IndexBatchSamplerWrapper(batch_sampler))


def with_attributes(loader: DataLoader, **attributes: Any) -> DataLoader:
    """Return a copy. Unlike Lightning's rebuilding, this asks nothing of a subclass's or batch sampler's signature."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def pads(sampler: object) -> bool:
    """Return whether `sampler` deals out samples in turn and repeats the first ones to fill the last round."""
    return getattr(type(sampler), "__iter__", None) in (DistributedSampler.__iter__, DistributedSamplerWrapper.__iter__)
