"""Under tensor parallelism, several ranks return the outputs of one batch. The first of them counts."""

from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.compat.loaders import is_indexed
from lightning_distplug.compat.sharded import mesh_groups
from lightning_distplug.data.shard import sampler_of
from lightning_distplug.data.whole_tensors import made_whole, tensors_of


class PeerOutputs:
    """One loader's.

    Attributes:
        first: The rank whose outputs stand for this one's.
    """

    def __init__(self, trainer: pl.Trainer, loader: Any) -> None:
        replicas = getattr(sampler_of(loader), "num_replicas", None) if is_indexed(loader) else None
        has_own_samples = replicas == trainer.world_size
        self._is_parallel = hasattr(type(trainer.strategy), "device_mesh")
        self._channel = Channel(mesh_groups(trainer)[1])
        self.exist = bool(self._channel.peers) and not has_own_samples
        self.first = self._channel.ranks[0] if self.exist else trainer.global_rank
        self.is_copy = self.first != trainer.global_rank
        self._has_compared = not self.exist

    def whole(self, output: Any, caller: str) -> Any:
        """All peers call this for each step."""
        output = made_whole(output) if self._is_parallel else output
        if not self._has_compared:
            self._has_compared = True
            self._require_alike(output, caller)
        return output

    def _require_alike(self, output: Any, caller: str) -> None:
        own = {path: _summary(each) for path, each in tensors_of(output).leaves.items() if isinstance(each, Tensor)}
        first, *others = share(self._channel, caller, own)
        for path, (shape, norm) in first.items():
            theirs = [each.get(path, (None, 0.0)) for each in others]
            if not all(each[0] == shape and np.isclose(each[1], norm, 1e-3, equal_nan=True) for each in theirs):
                raise CollectiveError(
                    f"{caller}: {path} differs between the tensor-parallel peers, {name_ranks(self._channel.ranks)}. "
                    "If it is a shard, return the `DTensor` (`use_local_output=False`). If not, give the peers the "
                    "same batches and seed."
                )


def _summary(tensor: Tensor) -> tuple[tuple[int, ...], float]:
    dense = tensor.detach().to_dense()
    return tuple(tensor.shape), torch.linalg.vector_norm(dense if dense.is_complex() else dense.float()).item()
