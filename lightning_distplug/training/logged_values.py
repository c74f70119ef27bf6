"""Merge a training epoch's values. Checkpoints, early stopping and plateau schedulers go by rank 0's."""

from collections.abc import Callable, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.results import LocalResults
from lightning_distplug.compat.resuming import monitored_values
from lightning_distplug.component import Groups
from lightning_distplug.metrics.epoch_values import EpochValues, Tally
from lightning_distplug.metrics.reduction import reduced
from lightning_distplug.warn_once import WarnOnce


class LoggedValues:
    def __init__(self, trainer: pl.Trainer, groups: Groups, results: LocalResults) -> None:
        self._trainer, self._channel, self._results = trainer, Channel(groups.control), results
        self._epoch = EpochValues(trainer, results, self._channel, WarnOnce(), lambda loader: groups.place)
        self._counts = self._channel.me in groups.first_peers
        self._merging = self._at_epoch_end = False
        results.before_read = self._before_read

    @property
    def tally(self) -> Tally:
        return self._epoch.tally

    def start_epoch(self) -> None:
        self._epoch.tally, self._epoch.earlier = Tally(), {}

    def so_far(self) -> dict[str, Any]:
        """Return this rank's part in the epoch's values from steps, for a checkpoint."""
        own: dict[str, Any] = {
            key: [entry.name, entry.reduction, [(entry.value, entry.weight)]]
            for key, entry in self._results.entries_from_steps().items()
            if self._counts
        }
        for key, (name, reduction, rows) in self._epoch.earlier.items() if self._channel.me == 0 else ():
            own.setdefault(key, [name, reduction, []])[2] += rows
        return own

    def go_on_from(self, by_rank: Sequence[dict[str, Any]]) -> None:
        for each in by_rank:
            for key, (name, reduction, rows) in each.items():
                self._epoch.earlier.setdefault(key, (name, reduction, []))[2].extend(rows)

    def end_steps(self, exchanged_data: bool) -> None:
        self.tally.exchanged_data, self._at_epoch_end = exchanged_data, True
        for key, (name, reduction, rows) in self._epoch.earlier.items():  # a resumed epoch may have had no step
            value = reduced(rows, reduction).to(self._trainer.strategy.root_device, torch.float32)
            monitored_values(self._trainer).update(dict.fromkeys([name, key.partition(".")[2]], value))
        self.merge()

    def end_epoch(self) -> None:
        self._at_epoch_end = False
        self.merge()  # serves a rank that has logged more in the last callbacks

    def merge(self) -> None:
        """All ranks call this. Until all have, it also serves those that read their values earlier."""
        while not self._merge_once(waits=True):
            pass

    def monitored(self, read: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Return each key's value on rank 0, or on the first rank that has the key."""
        if self._at_epoch_end:
            self.merge()
        values = dict(read())
        plain = {name: value for name, value in values.items() if isinstance(value, Tensor | int | float)}
        for theirs in reversed(share(Channel.open(self._channel.group, "reduce"), "a monitored value", plain)):
            values.update(theirs)
        return values

    def _before_read(self, on_step: bool) -> None:
        if not on_step and not self._merging and self._results.stock_would_sync():
            self._merge_once(waits=False)

    def _merge_once(self, waits: bool) -> bool:
        """Return whether all ranks wait."""
        own = waits, self._results.unmerged_epoch_keys()
        all_wait, keys = zip(*share(self._channel, "the merging of logged epoch values", own), strict=True)
        self._merging = True
        try:
            self._epoch.merge(keys)
        finally:
            self._merging = False
        return all(all_wait)
