"""A DataLoader's workers: whether they outlive a pass, and what they are seeded from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.compat.loaders import with_own_generator


def has_workers_running(loader: Any) -> bool:
    """Return whether the loader's next iterator is one that it has kept, with its persistent workers."""
    return bool(getattr(loader, "persistent_workers", False)) and vars(loader).get("_iterator") is not None


def sampler_of_running_workers(loader: Any) -> Any:
    """A kept iterator goes on drawing from the index sampler that it was made with."""
    return getattr(loader._iterator, "_index_sampler", None) if has_workers_running(loader) else None


def redirect_running_workers(loader: Any, sampler: Any) -> None:
    """Have a kept iterator draw from `sampler`, which must yield what its own does."""
    if has_workers_running(loader):
        loader._iterator._index_sampler = sampler


@contextmanager
def other_worker_seed(loader: Any, salt: int) -> Iterator[None]:
    """Give the workers that start meanwhile other seeds. The loader's generator moves on as it otherwise would."""
    if not isinstance(loader, DataLoader) or not loader.num_workers or has_workers_running(loader):
        yield
        return
    usual_seed = torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item()
    with with_own_generator(loader):
        loader.generator.manual_seed(derive_seed(usual_seed, salt))  # type: ignore[union-attr]
        yield
