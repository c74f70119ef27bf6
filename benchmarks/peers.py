"""The methods that we are measured against, each giving the result that ours gives."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def gather_everything(rows: Tensor) -> Tensor:
    parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, rows)
    return torch.cat(parts)


class GatherLayer(torch.autograd.Function):
    """The differentiable gather of many contrastive code bases: each rank sums all gradients, and keeps its own."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return gather_everything(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        dist.all_reduce(total := gradient.clone())
        return total.chunk(dist.get_world_size())[dist.get_rank()]


def moco_shuffle(batch: Tensor) -> tuple[Tensor, Tensor]:
    """MoCo's method: every rank gathers the global batch, and picks its rows by rank 0's permutation."""
    whole = gather_everything(batch)
    order = torch.randperm(len(whole)).to(batch.device)
    dist.broadcast(order, 0)
    return whole[order.chunk(dist.get_world_size())[dist.get_rank()]], order


def moco_unshuffle(keys: Tensor, order: Tensor) -> Tensor:
    return gather_everything(keys)[order.argsort().chunk(dist.get_world_size())[dist.get_rank()]]


def gather_objects(data: Any) -> Any:
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, data)
    if isinstance(data, list):
        return list(itertools.chain.from_iterable(parts))
    return {key: torch.cat([part[key].to(data[key].device) for part in parts]) for key in data}


def bare_gather(rows: Tensor, pieces: Sequence[Tensor]) -> None:
    """Sizes known, result allocated, no checks. On gloo, these sends are faster than `all_gather`."""
    me = dist.get_rank()
    peers = [peer for peer in range(len(pieces)) if peer != me]
    operations = [dist.P2POp(dist.irecv, pieces[peer], peer) for peer in peers]
    operations += [dist.P2POp(dist.isend, rows, peer) for peer in peers]
    pieces[me].copy_(rows)
    for work in dist.batch_isend_irecv(operations) if peers else ():
        work.wait()
