"""Tensor-parallel peers compute parts of one forward pass, so they need one batch and one random state."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group, name_ranks
from lightning_distplug.data.fingerprint import fingerprint_of
from lightning_distplug.data.random_state import RandomState
from lightning_distplug.data.whole_tensors import tensors_of
from lightning_distplug.lockstep.rare_checks import is_power_of_ten

_CALL = "tensor parallelism"


class Peers:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._channel, self._random = Channel(group), RandomState(device)
        self.exist = bool(self._channel.peers)
        self._batches: Counter[str] = Counter()
        self._noted: list[Hashable] = []

    def align_random_state(self) -> None:
        """Take the first peer's. Code that runs on rank 0 alone, such as a logger's, may have drawn numbers."""
        channel = self._channel
        if self.exist and len({repr(each) for each in share(channel, _CALL, self._random.checksums())}) > 1:
            self._random.set(share(channel, _CALL, None if channel.me else self._random.get())[0])

    def note_batch(self, batch: Any, stage: str) -> None:
        """The batches 1, 10, 100 and so on of each stage are compared, at the step that follows."""
        if self.exist:
            self._batches[stage] += 1
            self._noted = []
            if is_power_of_ten(self._batches[stage]):
                self._noted = [fingerprint_of(filter(torch.is_tensor, tensors_of(batch).leaves.values()))]

    def require_same_batch(self) -> None:
        noted, self._noted = self._noted, []
        if noted and len(set(share(self._channel, _CALL, noted[0]))) > 1:
            raise CollectiveError(
                f"The tensor-parallel peers, {name_ranks(self._channel.ranks)}, have loaded different batches. Share "
                "the data out by `self.device_mesh['data_parallel']` and not by the global rank, and give a loader's "
                "own generator one seed on all ranks."
            )
