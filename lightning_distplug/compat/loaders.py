"""Read and replace what a DataLoader draws its indices from, in the forms that Lightning leaves it in."""

import copy
import os
from collections.abc import Iterator, Sized
from contextlib import AbstractContextManager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.utilities.combined_loader import _shutdown_workers_and_reset_iterator
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler
from torch.utils.data._utils.pin_memory import pin_memory

from lightning_distplug.compat.namespaces import from_lightning, is_lightning
from lightning_distplug.compat.patches import Patch

set_sampler_epoch = _set_sampler_epoch
pinned = pin_memory
stop_workers = _shutdown_workers_and_reset_iterator

_RESUMED = Patch(
    "a training loader's sampler; with workers, its `collate_fn`, `worker_init_fn` and `generator`",
    "the start of a pass",
    "Batches are skipped without loading, and the workers go on with their random draws.",
)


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


def drawing_from(loader: DataLoader, sampler: Any) -> AbstractContextManager[None]:
    """Have the iterators that `loader` itself starts meanwhile draw from `sampler`."""
    return _RESUMED.entries(vars(loader), **{"sampler" if loader.batch_sampler is None else "batch_sampler": sampler})


def with_own_generator(loader: DataLoader) -> AbstractContextManager[None]:
    return _RESUMED.entries(vars(loader), generator=torch.Generator())


def with_worker_functions(loader: DataLoader, **functions: Any) -> AbstractContextManager[None]:
    return _RESUMED.entries(vars(loader), **functions)


def with_inner_datasets(dataset: Any) -> Iterator[Any]:
    """Yield `dataset`, and those inside it, as in a `Subset`."""
    for _ in range(4):
        if dataset is not None:
            yield dataset
            dataset = getattr(dataset, "__dict__", {}).get("dataset")


def _records_indices(loader: DataLoader) -> bool:
    return is_lightning(loader.batch_sampler, "_IndexBatchSamplerWrapper")


def for_prediction(trainer: pl.Trainer, loader: DataLoader) -> DataLoader:
    """Keep the last batch and record indices, as Lightning does. Its way fails on a positional `batch_size`."""
    batch_sampler: Any = copy.copy(loader.batch_sampler)
    batch_sampler.drop_last = False
    wrapper = from_lightning(trainer, "overrides.distributed._IndexBatchSamplerWrapper")
    return with_attributes(loader, batch_sampler=wrapper(batch_sampler))


def as_rebuilt_for_prediction(loader: DataLoader) -> DataLoader:
    """Lightning passes a batch sampler to the constructor, which leaves the other attributes at their defaults."""
    if loader.batch_sampler is None:
        return loader
    return with_attributes(loader, sampler=SequentialSampler(loader.dataset), batch_size=None, drop_last=False)  # type: ignore[arg-type]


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


def drawn_order(sampler: DistributedSampler) -> Iterator[Any]:
    """Return the order of its running pass. Lightning's wrapper would draw a new one from the sampler inside."""
    places = DistributedSampler.__iter__(sampler)
    return places if wrapped_sampler(sampler) is None else map(sampler.dataset.__getitem__, places)


def is_plain_distributed(sampler: object) -> bool:
    return getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__


def stock_sampler(trainer: Any, loader: DataLoader, sampler: Any, takes_each_once: bool) -> DistributedSampler | None:
    """Return what Lightning puts in the place of an evaluation loader's `sampler`, for one rank, if it can."""
    if not isinstance(sampler, Sized):
        return None
    shuffle = from_lightning(trainer, "utilities.data._is_dataloader_shuffled")(loader) and not trainer.overfit_batches
    options: Any = {"num_replicas": 1, "rank": 0, "seed": int(os.getenv("PL_GLOBAL_SEED", "0"))}
    if trainer.predicting and len(sampler):
        wrapper = from_lightning(trainer, "overrides.distributed.UnrepeatedDistributedSamplerWrapper")
        return wrapper(sampler, shuffle=shuffle, **options)
    if takes_each_once:
        return DistributedSampler(loader.dataset, shuffle=shuffle, **options)
    wrapper = from_lightning(trainer, "trainer.connectors.data_connector.DistributedSamplerWrapper")
    return wrapper(sampler, shuffle=False, **options)


def rebuilt_with(trainer: pl.Trainer, loader: DataLoader, sampler: Any) -> DataLoader | None:
    """Return `loader` with a batch sampler of its own class built anew around `sampler`, if Lightning can do that."""
    plain = with_attributes(loader, batch_sampler=index_sampler(loader))
    resolve = from_lightning(trainer, "utilities.data._dataloader_init_kwargs_resolve_sampler")
    try:
        return with_index_sampler(loader, resolve(plain, sampler)["batch_sampler"])
    except Exception:  # it calls the user's `__init__` with arguments that this need not take
        return None


def pads(sampler: object) -> bool:
    """Return whether `sampler` deals out samples in turn and repeats the first ones to fill the last round."""
    order = getattr(type(sampler), "__iter__", None)
    return is_plain_distributed(sampler) or getattr(order, "__qualname__", "") == "DistributedSamplerWrapper.__iter__"
