"""One line at the start of a fit, which shows that the strategy is at work and what it does to the batches."""

from collections.abc import Callable, Sequence
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info

from lightning_distplug.collectives.group import world_size
from lightning_distplug.compat.loaders import index_sampler, is_indexed, pads
from lightning_distplug.compat.training_loops import training_loaders
from lightning_distplug.component import Component, Groups
from lightning_distplug.data.shard import original_of, samplers_in
from lightning_distplug.training.component import Training


class Summary(Component):
    def __init__(self, trainer: pl.Trainer, groups: Groups, others: Sequence[Component]) -> None:
        super().__init__(trainer, groups)
        # There is none under `uneven_train=False`.
        self._training = next((each for each in others if isinstance(each, Training)), None)

    def on_train_start(self, proceed: Callable[[], None]) -> None:
        if self.trainer.is_global_zero:
            rank_zero_info(f"distplug: {self._ranks()}; {self._batch()}; {self._micro_batches()}; {self._padding()}.")
        proceed()

    @property
    def _is_cut(self) -> bool:
        return self._training is not None and self._training.cuts_global_batches

    def _ranks(self) -> str:
        ranks = world_size(self.group)
        return f"{ranks} rank{'s' * (ranks > 1)}{', sharded model' * self.groups.is_sharded}"

    def _batch(self) -> str:
        ranks = world_size(self.groups.data)
        sizes = [_batch_size(original_of(each) if self._is_cut else each) for each in training_loaders(self.trainer)]
        if None in sizes:
            text = "each batch of the loader is " + ("a global batch" if self._is_cut else "one rank's")
        elif self._is_cut or ranks == 1:
            text = f"global batch {' + '.join(map(str, sizes))}"
        else:
            size = sum(filter(None, sizes))
            text = f"global batch {size * ranks} ({size} on each rank)"
        accumulated = self.trainer.accumulate_grad_batches
        return text if accumulated == 1 else f"{text}, {accumulated} to an optimizer step"

    def _micro_batches(self) -> str:
        options = None if self._training is None else self._training.options
        if options is None or options.micro_batch_size is None:
            return "no micro-batches"
        return f"micro-batches of at most {options.micro_batch_size}{', balanced by speed' * options.balance}"

    def _padding(self) -> str:
        loaders = [] if self._is_cut else filter(is_indexed, training_loaders(self.trainer))
        samplers = [sampler for each in loaders for sampler in samplers_in(index_sampler(each)) if pads(sampler)]
        repeats = sum(max(0, each.total_size - len(each.dataset)) for each in samplers)
        if not repeats:
            return "training does not pad"
        return (
            f"training pads each epoch with {repeats} repeated sample{'s' * (repeats > 1)}, as stock DDP does "
            '(strategy="distplug_exact" does not)'
        )


def _batch_size(loader: Any) -> int | None:
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None
