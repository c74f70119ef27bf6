"""Questions to Lightning's fit loops that only their private state answers."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.types import _Stateful
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from lightning_distplug.compat.loaders import index_sampler, is_indexed, pads
from lightning_distplug.compat.loops import LOOPS
from lightning_distplug.compat.namespaces import is_lightning
from lightning_distplug.compat.results import LocalResults, local_results


@contextmanager
def local_training_results(trainer: pl.Trainer) -> Iterator[LocalResults]:
    loop = trainer.fit_loop.epoch_loop
    with LOOPS.set(loop, "_results", results := local_results(loop._results)):
        yield results


def logger_step(trainer: pl.Trainer) -> int | None:
    """Return the step at which the loggers get the running batch's values, if they do."""
    is_held_back = is_accumulating(trainer) and trainer.lightning_module.automatic_optimization
    takes_them = not is_held_back and (trainer._logger_connector.should_update_logs or trainer.fast_dev_run)  # type: ignore[attr-defined]
    return trainer.fit_loop.epoch_loop._batches_that_stepped if takes_them else None


def has_exact_length(trainer: pl.Trainer) -> bool:
    """Return whether the training loaders' lengths can be trusted. Those of streams and bucketing samplers cannot."""

    def is_plain(loader: Any) -> bool:
        if not is_indexed(loader) or isinstance(loader, _Stateful):
            return False
        source = index_sampler(loader)
        sampler = source.sampler if type(source) is BatchSampler else source
        return type(sampler) in (SequentialSampler, RandomSampler) or pads(sampler)

    combined = trainer.fit_loop._combined_loader
    return combined is not None and all(map(is_plain, combined.flattened))


def training_loaders(trainer: pl.Trainer) -> list[Any]:
    """Return them as a flat list, whatever structure the user gave them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def validation_time_is_up(trainer: Any) -> bool:
    interval = getattr(trainer, "_val_check_time_interval", None)
    return interval is not None and time.monotonic() - getattr(trainer, "_last_val_time", math.inf) >= interval


def is_accumulating(trainer: pl.Trainer) -> bool:
    """Return whether the current batch ends with gradients that no optimizer step has used."""
    return trainer.fit_loop._should_accumulate()


def epoch_is_over(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._is_training_done


def validation_is_unfinished(trainer: pl.Trainer) -> bool:
    """Return whether a fit is among the batches of a validation."""
    return trainer.validating and trainer._logger_connector._first_loop_iter is not None


def has_read_ahead(fetcher: Any) -> bool:
    return bool(fetcher.batches)


def step_fetches_for_itself(fetcher: Any) -> bool:
    """Return whether `training_step` takes `dataloader_iter`."""
    return is_lightning(fetcher, "_DataLoaderIterDataFetcher")


def forget_loader_states(trainer: pl.Trainer) -> None:
    """Drop the positions that a checkpoint has brought, before the loaders get them."""
    trainer.fit_loop._combined_loader_states_to_load = []
