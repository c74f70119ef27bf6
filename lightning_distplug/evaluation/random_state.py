"""Ranks that were seeded alike stay alike under stock DDP, where all run as many steps of one size."""

import pickle
import random
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
            (torch.get_rng_state, torch.set_rng_state),
        ]
        if device.type != "cpu":
            module = torch.get_device_module(device)
            self._generators.append(
                (partial(module.get_rng_state, device), partial(module.set_rng_state, device=device))
            )

    def checksums(self) -> list[int]:
        states = [get() for get, _ in self._generators]
        return [zlib.crc32(each.numpy().data if torch.is_tensor(each) else pickle.dumps(each)) for each in states]

    def realign(self, channel: Channel, before: Sequence[Sequence[int]]) -> None:
        """Give all ranks rank 0's state of each generator in which they agreed `before`."""
        alike = [pair for pair, *sums in zip(self._generators, *before, strict=True) if len(set(sums)) == 1]
        states = share(channel, "the random state", None if channel.me else [get() for get, _ in alike])[0]
        for (_, put), state in zip(alike, states, strict=True):
            put(state)
