"""The values of one step. The ranks tell each other their keys on the host; values on a device meet there."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.tensor_bytes import upload
from lightning_distplug.collectives.transport.device_plane import DevicePlane
from lightning_distplug.compat.results import LocalResults, StepKey, StepValue, floats
from lightning_distplug.metrics.reduction import by_key, reduced

# For each key: how it was logged, and its value and weight if they go by the host. Plain tuples are pickled fastest.
Announced = dict[str, tuple[tuple[Any, ...], tuple[float, float] | None]]


class StepValues:
    """
    Args:
        own: What this rank has logged since the last merge.
        device: Where the values meet. Unless it is the CPU, all of the channel's ranks must merge together.
        samples: This rank's weight in a mean that was logged without `batch_size`. With `None`, ranks count alike.
    """

    def __init__(
        self, own: dict[str, StepValue], results: LocalResults, device: torch.device, samples: int | None = None
    ) -> None:
        self._own, self._results, self._device = own, results, device
        self._weights = {
            key: 1 if samples is None or how.reduction != "mean" else samples if batch_size is None else batch_size
            for key, (how, _, batch_size) in self._own.items()
        }
        self.announced: Announced = {key: (tuple(each.how), None) for key, each in self._own.items()}
        if device.type == "cpu":
            for key, value in zip(self._own, floats([each.value for each in self._own.values()]), strict=True):
                self.announced[key] = self.announced[key][0], (value, float(self._weights[key]))

    def withhold(self) -> None:
        """Keep this rank's own values from being shown in the place of the merged ones, which come later."""
        for key in self._own:
            self._results.set_step_value(key, None)

    def merge(
        self, channel: Channel, announced: Mapping[int, Announced], in_place: bool = True
    ) -> dict[StepKey, Tensor]:
        """Put the merged values `in_place` of this rank's own, and return the others."""
        if not any(announced.values()):
            return {}
        ways = {rank: {key: StepKey(*how) for key, (how, _) in theirs.items()} for rank, theirs in announced.items()}
        keys = by_key(ways, channel.me)
        table = None if self._device.type == "cpu" else self._on_device(channel, list(keys))
        others = {}
        for column, (key, parts) in enumerate(keys.items()):
            if not parts:
                continue
            how = next(iter(parts.values()))
            rows: Any
            if table is None:
                rows = [announced[rank][key][1] for rank in parts]
            elif len(parts) == len(table):
                rows = table[:, column]
            else:
                rows = table[:, column].index_select(0, upload(np.array(list(parts), np.int64), self._device))
            value = reduced(rows, how.reduction)
            value = value.to(torch.float64 if how.double else torch.float32)
            if in_place and key in self._own:
                self._results.set_step_value(key, value)
            else:
                others[how] = value
        return others

    def _on_device(self, channel: Channel, keys: list[str]) -> Tensor:
        """Return a value and a weight for each rank and key."""

        def scalar(number: Any) -> Tensor:
            if isinstance(number, Tensor):
                return number.detach().reshape(()).to(self._device, torch.float64, non_blocking=True)
            return torch.full((), number, dtype=torch.float64, device=self._device)

        pairs = [(self._own[key].value, self._weights[key]) if key in self._own else (0, 0) for key in keys]
        row = torch.stack([scalar(number) for pair in pairs for number in pair])
        if channel.peers:
            row = DevicePlane(channel.group, self._device).all_gather(row, [len(row)] * channel.size)  # type: ignore[arg-type]
        return row.view(channel.size, -1, 2)
