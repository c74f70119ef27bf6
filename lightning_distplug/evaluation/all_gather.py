"""Lightning's `all_gather`, for data whose sizes differ between ranks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import SMALL_BYTES, Channel
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.collectives.group import Group, membership, world_size
from lightning_distplug.collectives.payload.tensor_bytes import as_dense_tensor, host_bytes, wrap_bytes
from lightning_distplug.collectives.payload.tree import Tree
from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.evaluation.uneven_rows import stack_parts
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


def all_gather(channel: Channel, data: Any, device: torch.device, sync_grads: bool, is_stand_in: bool) -> Any:
    """Stack each tensor over the ranks that have it, or return `(1, total, ...)` if first dimensions differ.

    Other leaves stay as they are. A list of per-step results may be shorter on some ranks.

    The rows of a rank that stands in are repeats, so the other ranks do not get them. The stand-in itself gets every
    rank's rows, because its step may look for its own among them.
    """
    with preparing(channel, _CALL):
        tree, tensors = _take_apart(data)
    shapes, stand_ins = zip(*share(channel, _CALL, (_shapes(tensors), is_stand_in)), strict=True)
    return _gather_parts(channel, tree, tensors, shapes, stand_ins, device, sync_grads)


def _gather_parts(
    channel: Channel,
    own: Tree,
    tensors: dict[str, Tensor],
    shapes: Sequence[Shapes],
    stand_ins: Sequence[bool],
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
        gathered[path] = _stacked(channel, rows, [each.get(path) for each in shapes], stand_ins)
    return tree.rebuild({**tree.leaves, **own.leaves, **gathered})


def _stacked(
    channel: Channel, rows: Tensor, shapes: Sequence[tuple[int, ...] | None], stand_ins: Sequence[bool]
) -> Tensor:
    """Stack one tensor's joined `rows`, given its shape on each rank of the channel that has it."""
    held = {place: shape for place, shape in enumerate(shapes) if shape is not None}
    real = {place: shape for place, shape in held.items() if not stand_ins[place]}
    if real and real != held and not stand_ins[channel.me]:
        parts = rows.split([shape[0] if shape else 1 for shape in held.values()])
        rows, held = torch.cat([part for place, part in zip(held, parts, strict=True) if place in real]), real
    by_rank = {channel.ranks[place]: shape for place, shape in held.items()}
    members = membership(channel.group).ranks
    return stack_parts(rows, [by_rank.get(rank) for rank in members], members.index(channel.ranks[channel.me]))


@untraced
def all_gather_in_step(calls: Calls, group: Group, data: Any, device: torch.device, sync_grads: bool) -> Any:
    """`all_gather` in fewer rounds. The sync point's note carries the shapes, and small CPU tensors whole."""
    own, has_rows = None, True
    with suppress(Exception):  # `all_gather` then raises it on every rank
        tree, tensors = _take_apart(data)
        needs_graph = sync_grads and torch.is_grad_enabled()
        dtypes = {path: tensor.dtype for path, tensor in tensors.items()}
        own = _shapes(tensors), dtypes, None if needs_graph else _contents_if_small(tensors), calls.standing_in
        has_rows = any(tensor.ndim for tensor in tensors.values())
    payloads = calls.gather_with(group, own, has_rows)
    channel = Channel(group, list(payloads))
    if None in payloads.values():
        return all_gather(channel, data, device, sync_grads, calls.standing_in)
    shapes, all_dtypes, contents, stand_ins = zip(*map(payloads.get, channel.ranks), strict=True)
    is_plain = channel.size == world_size(group) and not any(stand_ins) and None not in contents
    if not is_plain or shapes.count(shapes[0]) < channel.size or all_dtypes.count(dtypes) < channel.size:
        return _gather_parts(channel, tree, tensors, shapes, stand_ins, device, sync_grads)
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
