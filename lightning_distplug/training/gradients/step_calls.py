"""The collectives that the user's code starts in a training step."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_distplug.collectives.agreement import require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.collectives.group import Group, membership
from lightning_distplug.collectives.participants import Kind, rows_count
from lightning_distplug.compat.raw_calls import tensors_in

_ALL_REDUCE = re.compile(r"_?all_?reduce")
_ALL_GATHER = re.compile(r"_?all_?gather")


class StepCalls:
    """Counts one step's collectives, ours and torch's, and says who takes part in ours.

    Args:
        present: The ranks among which a shuffle moves rows, or `None` for all. Any other keeps its own.
        rows_count: Whether `gather` returns this rank's rows.
        sizes_differ: Whether we gave the ranks parts of different sizes, which torch's `all_gather` does not take.
        torchs: Returns a number that rises with each of the user's calls of `torch.distributed`.
        before_call: Called ahead of each of ours.
    """

    def __init__(
        self,
        present: Sequence[int] | None,
        rows_count: bool,
        sizes_differ: bool,
        torchs: Callable[[], int],
        before_call: Callable[[], None],
    ) -> None:
        self._torchs, self._before_call = torchs, before_call
        self._present, self.rows_count, self._sizes_differ = present, rows_count, sizes_differ
        self._ours, self._torchs_before = 0, torchs()
        self._final: int | None = None

    @property
    def count(self) -> int:
        return self._ours + self._torchs() - self._torchs_before if self._final is None else self._final

    def close(self) -> None:
        self._final = self.count

    def __call__(self, group: Group, kind: Kind) -> Sequence[int]:
        self._before_call()
        self._ours += 1
        if self._present is None or kind != "shuffle":
            return membership(group).ranks
        return self._present if dist.get_rank() in self._present else [dist.get_rank()]

    def before_raw_call(self, group: dist.ProcessGroup, name: str, args: tuple[Any, ...]) -> None:
        if self._sizes_differ and _ALL_REDUCE.match(name):
            rank_zero_warn(
                "exact_train has given the ranks unequal parts of a batch, and the step calls torch.distributed's "
                "all_reduce. Its result counts a rank that stands in, and dividing it by `world_size` weighs all "
                "ranks alike. Take the sum or mean of `lightning_distplug.gather(rows)` in its place."
            )
        if self._sizes_differ and _ALL_GATHER.match(name) and len(args) > 1:
            outputs, own = list(tensors_in(args[0])), list(tensors_in(args[1]))
            channel = Channel(group)
            # A list of outputs with different sizes is the caller's own provision for uneven data.
            if len({each.shape for each in outputs}) == 1:
                shapes = share(channel, name, ", ".join(f"of shape {tuple(each.shape)}" for each in own))
                require_same(
                    "The input of torch.distributed's all_gather",
                    dict(zip(channel.ranks, shapes, strict=True)),
                    "exact_train gives ranks uneven parts of a batch. Use `lightning_distplug.gather`.",
                )


def uneven_all_gather(tensor: Tensor, group: Group, sync_grads: bool, with_stand_ins: bool) -> Tensor:
    """Stack over the ranks, or return `(1, total, ...)` if first dimensions differ, as in evaluation."""
    options: Any = {"concat": False, "sync_grads": sync_grads, "keep_subclasses": True}
    parts = gather_over(Channel.open(group), tensor, **options, counts=with_stand_ins or rows_count())
    return torch.stack(parts) if len({part.shape for part in parts}) == 1 else torch.cat(parts).unsqueeze(0)
