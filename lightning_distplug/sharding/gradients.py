"""The gradients of a model whose parameters lie on several meshes, or on none."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.sharded import Unit, ignored_by_ddp, is_dtensor, local, parameters_of, whole


def replicated_parameters(module: nn.Module, units: Iterable[Unit], data: Channel) -> dict[str, Tensor]:
    """Return those of which every rank of `data` has a copy, and whose gradients nothing else averages."""
    managed, ignored = parameters_of(units), ignored_by_ddp(module)

    def spans_data(parameter: Any) -> bool:
        ranks = parameter.device_mesh.mesh.flatten().tolist() if is_dtensor(parameter) else ()
        return len(set(ranks) & set(data.ranks)) > 1

    named = module.named_parameters()
    return {name: each for name, each in named if not (each in managed or name in ignored or spans_data(each))}


def average_gradients(parameters: Mapping[str, Tensor], data: Channel) -> None:
    """As for FSDP, all ranks must have gradients for the same ones. Averaging an average changes nothing."""
    by_type = defaultdict(list)
    for name, each in parameters.items() if data.peers else ():
        if each.grad is not None and each.grad.is_sparse:
            raise ValueError(f"{name!r} has a sparse gradient, which a sharded model cannot use. Pass sparse=False.")
        if each.grad is not None:
            by_type[each.grad.dtype].append(local(each.grad))
    for gradients in by_type.values():
        flat = torch.cat([each.flatten() for each in gradients]) / data.size
        dist.all_reduce(flat, group=data.group)
        for each, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            each.copy_(mean.view(each.shape))


def lie_on_several_meshes(parameters: Iterable[Tensor]) -> bool:
    return len(_by_mesh(parameters)) > 1


def _by_mesh(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for each in tensors:
        groups[getattr(each, "device_mesh", None)].append(each)
    return list(groups.values())


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]


@torch.no_grad()
def clip_by_norm(optimizer: Optimizer, most: float) -> None:
    """torch's own refuses gradients on different meshes."""
    if gradients := _gradients(optimizer):
        norms = [whole(nn.utils.get_total_norm(each)).float() for each in _by_mesh(gradients)]
        factor = (most / (torch.stack([each.to(norms[0].device) for each in norms]).norm() + 1e-6)).clamp(max=1)
        for each in map(local, gradients):
            each.mul_(factor.to(each.device))


@torch.no_grad()
def clip_by_value(optimizer: Optimizer, most: float) -> None:
    for each in map(local, _gradients(optimizer)):
        each.clamp_(-most, most)


def step_one_by_one(optimizer: Optimizer) -> None:
    """On a GPU, torch would update a group's parameters in one call, which cannot mix meshes."""
    for group in optimizer.param_groups:
        if lie_on_several_meshes(group["params"]) and group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = False
