"""Read and replace what a DataLoader draws its indices from, in the forms that Lightning leaves it in."""

import copy
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import _set_sampler_epoch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_distplug.compat.namespaces import from_lightning, is_lightning

set_sampler_epoch = _set_sampler_epoch


def is_indexed(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def index_sampler(loader: DataLoader) -> Any:
    """Return what yields an item for each batch: the batch sampler, or the sampler if the loader does not batch."""
    if _records_indices(loader):
        return loader.batch_sampler._batch_sampler  # type: ignore[union-attr]
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_index_sampler(loader: DataLoader, sampler: Any) -> DataLoader:
    if loader.batch_sampler is None:
        return with_attributes(loader, sampler=sampler)
    # Prediction writers get their indices from this wrapper.
    wrapper: Any = type(loader.batch_sampler)
    return with_attributes(loader, batch_sampler=wrapper(sampler) if _records_indices(loader) else sampler)


def _records_indices(loader: DataLoader) -> bool:
    return is_lightning(loader.batch_sampler, "_IndexBatchSamplerWrapper")


def for_prediction(trainer: pl.Trainer, loader: DataLoader) -> DataLoader:
    """Keep the last batch and record indices, as Lightning does. Its way fails on a positional `batch_size`."""
    batch_sampler: Any = copy.copy(loader.batch_sampler)
    batch_sampler.drop_last = False
    wrapper = from_lightning(trainer, "overrides.distributed._IndexBatchSamplerWrapper")
    return with_attributes(loader, batch_sampler=wrapper(batch_sampler))


def with_attributes(loader: DataLoader, **attributes: Any) -> DataLoader:
    """Return a copy. Unlike Lightning's rebuilding, this asks nothing of a subclass's or batch sampler's signature."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def wrapped_sampler(sampler: Any) -> Any:
    """Return the sampler inside Lightning's distributed wrapper, or `None` if `sampler` is no such wrapper."""
    is_wrapper = is_lightning(sampler, "DistributedSamplerWrapper") or is_lightning(
        sampler, "UnrepeatedDistributedSamplerWrapper"
    )
    return sampler.dataset._sampler if is_wrapper else None


def pads(sampler: object) -> bool:
    """Return whether `sampler` deals out samples in turn and repeats the first ones to fill the last round."""
    order = getattr(type(sampler), "__iter__", None)
    return (
        order is DistributedSampler.__iter__
        or getattr(order, "__qualname__", "") == "DistributedSamplerWrapper.__iter__"
    )
