"""Lightning's `all_gather`, for data whose sizes differ between ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.collectives.payload.tree import Tree

_CALL = "all_gather"


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Tensor)


def all_gather(channel: Channel, data: Any, device: torch.device, sync_grads: bool) -> Any:
    """Stack each tensor over the ranks that have it, or return `(1, total, ...)` if first dimensions differ.

    Other leaves stay as they are. A list of per-step results may be shorter on some ranks.
    """
    with preparing(channel, _CALL):
        own = tree = Tree(data, "data", _is_tensor)
        tensors = {path: leaf for path, leaf in own.leaves.items() if _is_tensor(leaf)}
    shapes: list[Mapping[str, tuple[int, ...]]] = share(
        channel, _CALL, {path: tuple(tensor.shape) for path, tensor in tensors.items()}
    )
    fullest = max(range(channel.size), key=lambda place: len(shapes[place]))
    if any(each.keys() < shapes[fullest].keys() for each in shapes):
        skeleton = own.rebuild(dict.fromkeys(own.leaves)) if channel.me == fullest else None
        skeleton = share(channel, _CALL, skeleton)[fullest]
        if tensors.keys() < shapes[fullest].keys():
            tree = Tree(skeleton, "data", _is_tensor)
            tensors = {path: tensors.get(path, torch.empty(0, device=device)) for path in shapes[fullest]}
    gathered = gather_over(channel, tensors, sync_grads=sync_grads, call=_CALL, root=None)
    for path, rows in gathered.items():
        held = [each[path] for each in shapes if path in each]
        gathered[path] = rows.view(len(held), *held[0]) if len(set(held)) == 1 else rows.unsqueeze(0)
    return tree.rebuild({**tree.leaves, **own.leaves, **gathered})
