"""Lightning's `all_gather`, for data whose sizes differ between ranks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import SMALL_BYTES, Channel
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.collectives.group import Group
from lightning_distplug.collectives.payload.tensor_bytes import as_dense_tensor, host_bytes, wrap_bytes
from lightning_distplug.collectives.payload.tree import Tree
from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.lockstep.calls import Calls

_CALL = "all_gather"

Shapes = Mapping[str, tuple[int, ...]]  # by path


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Tensor)


def _shapes(tensors: Mapping[str, Tensor]) -> Shapes:
    return {path: tuple(tensor.shape) for path, tensor in tensors.items()}


def _take_apart(data: Any) -> tuple[Tree, dict[str, Tensor]]:
    tree = Tree(data, "data", _is_tensor)
    return tree, {path: leaf for path, leaf in tree.leaves.items() if _is_tensor(leaf)}


def all_gather(channel: Channel, data: Any, device: torch.device, sync_grads: bool) -> Any:
    """Stack each tensor over the ranks that have it, or return `(1, total, ...)` if first dimensions differ.

    Other leaves stay as they are. A list of per-step results may be shorter on some ranks.
    """
    with preparing(channel, _CALL):
        tree, tensors = _take_apart(data)
    return _gather_parts(channel, tree, tensors, share(channel, _CALL, _shapes(tensors)), device, sync_grads)


def _gather_parts(
    channel: Channel,
    own: Tree,
    tensors: dict[str, Tensor],
    shapes: Sequence[Shapes],
    device: torch.device,
    sync_grads: bool,
) -> Any:
    tree = own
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


@untraced
def all_gather_in_step(calls: Calls, group: Group, data: Any, device: torch.device, sync_grads: bool) -> Any:
    """`all_gather` in fewer rounds. The sync point's note carries the shapes, and small CPU tensors whole."""
    own = None
    with suppress(Exception):  # `all_gather` then raises it on every rank
        tree, tensors = _take_apart(data)
        needs_graph = sync_grads and torch.is_grad_enabled()
        dtypes = {path: tensor.dtype for path, tensor in tensors.items()}
        own = _shapes(tensors), dtypes, None if needs_graph else _contents_if_small(tensors)
    payloads = calls.gather_with(group, own)
    channel = Channel(group, list(payloads))
    if None in payloads.values():
        return all_gather(channel, data, device, sync_grads)
    shapes, all_dtypes, contents = zip(*map(payloads.get, channel.ranks), strict=True)
    if None in contents or shapes.count(shapes[0]) < channel.size or all_dtypes.count(dtypes) < channel.size:
        return _gather_parts(channel, tree, tensors, shapes, device, sync_grads)
    stacked = {
        path: wrap_bytes(bytearray().join(each[path] for each in contents), dtypes[path], (channel.size, *shape))
        for path, shape in shapes[0].items()
    }
    return tree.rebuild({**tree.leaves, **stacked})


def _contents_if_small(tensors: Mapping[str, Tensor]) -> dict[str, bytes] | None:
    sizes = [tensor.nbytes if tensor.is_cpu else 0 for tensor in tensors.values()]
    if not all(sizes) or sum(sizes) > SMALL_BYTES:
        return None
    return {path: bytes(host_bytes(as_dense_tensor(tensor, path))) for path, tensor in tensors.items()}
