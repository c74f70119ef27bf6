"""`gather`: describe the leaves, agree, move each on its plane, and rebuild the structure."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import (
    HAS_METADATA,
    NEEDS_GRADIENT,
    ON_DEVICE,
    Agreement,
    Fact,
    agree,
    flags_of,
    preparing,
)
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import on_device
from lightning_distplug.collectives.gather.destination import Destination, Dst, parse_destination
from lightning_distplug.collectives.gather.leaves import ObjectLeaf, TensorLeaf, make_leaf
from lightning_distplug.collectives.gather.on_host import HostGather, sum_on_owners
from lightning_distplug.collectives.gather.subclassed import GatheredMetadata
from lightning_distplug.collectives.gradients import with_gradients
from lightning_distplug.collectives.group import CPU, Group, name_ranks
from lightning_distplug.collectives.participants import rows_count
from lightning_distplug.collectives.payload.subclasses import metadata_of, with_metadata
from lightning_distplug.collectives.payload.tensor_bytes import Bytes
from lightning_distplug.collectives.payload.tree import Tree
from lightning_distplug.collectives.tracing import untraced

_LEFT_OUT = -1  # in the place of a rank's row count


@untraced
def gather(
    data: Any,
    *,
    concat: bool = True,
    dim: int = 0,
    dst: Dst = None,
    group: Group = None,
    sync_grads: bool = False,
    with_offset: bool = False,
) -> Any:
    """Gather `data` from all ranks, in rank order. Sizes may differ, and a rank may have no rows.

    Dicts, tuples, namedtuples and dataclasses are structure. Tensors and numpy arrays are joined along `dim`, and
    0-dim ones are stacked. Lists are rows, and are joined. Any other value becomes a list with an entry for each
    rank, but `None` on all ranks stays `None`. Objects are pickled, so ranks must trust each other.
    The rows of a stand-in step in training are left out, and that rank's offset is 0.

    Args:
        data: This rank's part.
        concat: `False` returns a list of each rank's `data`.
        dim: The dimension that is joined, and whose size may differ.
        dst: A global rank, a device, or both as in `"rank:0/cpu"`. With a rank, the other ranks get `None`.
            Without a device, tensors come back where they were.
        group: The process group; the default one if `None`.
        sync_grads: Keep the result in the autograd graph, and sum each row's gradients on the rank that owns it.
            Every rank must then run the backward pass.
        with_offset: Return `(result, offset)`, where `offset` counts the rows of the ranks before this one. The
            tensors, arrays and lists in `data` must then be equally long; scalars beside them do not count.

    Raises:
        CollectiveError: On every rank, if the ranks disagree or one has data that cannot be sent.

    Examples:
        >>> gather({"loss": torch.tensor(0.5), "name": ["a", "b"]})
        {'loss': tensor([0.5000]), 'name': ['a', 'b']}
    """
    options: dict[str, Any] = {
        "concat": concat,
        "dim": dim,
        "dst": dst,
        "sync_grads": sync_grads,
        "with_offset": with_offset,
    }
    return gather_over(Channel.open(group), data, **options, keep_subclasses=True, counts=rows_count())


def gather_over(
    channel: Channel,
    data: Any,
    *,
    concat: bool = True,
    dim: int = 0,
    dst: Dst = None,
    sync_grads: bool = False,
    with_offset: bool = False,
    keep_subclasses: bool = False,
    counts: bool = True,
    call: str = "gather",
    root: str | None = "data",
) -> Any:
    """`gather` on an open channel. Errors speak of `call`, and name leaves as `Tree` does.

    Without `keep_subclasses`, a tensor or array comes back plain, whatever its class was. Unless this rank's data
    `counts`, it is left out of every rank's result, and its offset is 0.
    """
    with preparing(channel, call):
        destination = parse_destination(dst)
        receivers = _receivers(channel, destination, sync_grads)
        differentiable = bool(sync_grads) and torch.is_grad_enabled()
        tree, dim = Tree(data, root), operator.index(dim)
        tree.require_rebuildable()
        facts = _option_facts(destination.rank, differentiable, bool(with_offset)).copy()
        for path, kind in tree.kinds.items():
            facts[path] = Fact(kind)
        # A result for one rank's host has to leave the devices anyway, and need not be held on each of them first.
        for_one_host = destination.rank is not None and destination.device == CPU
        leaves, payload = {}, []
        numbers: list[int] = []
        for path in sorted(tree.leaves):  # dict order may differ between ranks
            leaf = leaves[path] = make_leaf(path, tree.leaves[path], dim, differentiable)
            flags = 0
            if isinstance(leaf, TensorLeaf):
                flags = flags_of(leaf.part, differentiable, not for_one_host and channel.stays_on_device(leaf.part))
                payload.append(leaf.pack(0 if flags & ON_DEVICE else channel.inline_limit))
            else:
                if channel.peers or differentiable:
                    payload.append(leaf.pack())
                if channel.me in receivers:
                    leaf.keep_own(destination.device)
            if keep_subclasses and metadata_of(tree.leaves[path]):
                flags |= HAS_METADATA
            facts[path] = leaf.fact
            numbers += leaf.size, flags
        rows = _row_count({path: leaf.rows for path, leaf in leaves.items()}) if with_offset else 0
        numbers.append(rows if counts else _LEFT_OUT)
    payloads: list[Sequence[Bytes]] = [()] * channel.size
    payloads[receivers.start : receivers.stop] = [payload] * len(receivers)
    agreed = agree(channel, call, facts, numbers, payloads)
    subclassed = _move(channel, agreed, leaves, receivers, bool(concat))
    kept: Sequence[int] = range(channel.size)
    if _LEFT_OUT in agreed.numbers[-1]:
        kept = [place for place in kept if agreed.numbers[-1][place] != _LEFT_OUT] or kept
    joined = {}
    if subclassed:
        own = {
            path: (metadata_of(tree.leaves[path]), leaves[path].rows if channel.me in kept else 0)
            for path in subclassed
        }
        metadata = GatheredMetadata(channel, call, own)
        joined = metadata.joined({path: leaves[path].axis == 0 for path in subclassed}) if concat else {}

    offset = sum(max(0, theirs) for theirs in agreed.numbers[-1][: channel.me]) if with_offset and counts else 0
    if channel.me not in receivers:
        result = None
    elif concat:
        wholes = {path: leaf.joined(destination.device, kept) for path, leaf in leaves.items()}
        wholes.update((path, with_metadata(wholes[path], each)) for path, each in joined.items())
        result = tree.rebuild(wholes)
    else:
        pieces = {path: leaf.by_rank(destination.device) for path, leaf in leaves.items()}
        if subclassed:
            metadata.restore_pieces(pieces)
        result = [tree.rebuild({path: pieces[path][place] for path in leaves}) for place in kept]
    return (result, offset) if with_offset else result


def _move(
    channel: Channel, agreed: Agreement, leaves: dict[str, TensorLeaf | ObjectLeaf], receivers: range, concat: bool
) -> list[str]:
    """Give each leaf the other ranks' parts. Return the paths that hold a subclass on some rank."""
    readers, columns = agreed.readers(), iter(agreed.numbers)
    host = HostGather(channel, receivers, readers)
    device_leaves: list[TensorLeaf] = []
    tracked_on_device: list[TensorLeaf] = []
    tracked_on_host: list[TensorLeaf] = []
    subclassed = []
    for path, leaf in leaves.items():
        sizes, flags_by_rank = next(columns), next(columns)
        flags = reduce(operator.or_, set(flags_by_rank))
        if flags & HAS_METADATA:
            subclassed.append(path)
        if isinstance(leaf, ObjectLeaf):
            leaf.take(readers, sizes, channel.me)
            continue
        leaf.settle(agreed.facts[path], sizes, concat)
        if flags & NEEDS_GRADIENT:
            (tracked_on_device if flags & ON_DEVICE else tracked_on_host).append(leaf)
        if not flags & ON_DEVICE:
            leaf.gathered = host.add(leaf.layout, leaf.part)
            continue
        device_leaves.append(leaf)
        for reader, theirs, count in zip(readers, flags_by_rank, leaf.layout.byte_counts, strict=True):
            if not theirs & ON_DEVICE and count <= channel.inline_limit:
                reader.take(count)  # that rank could not know that its part would go again
    if device_leaves:
        parts = [leaf.part for leaf in device_leaves]
        plane = channel.device_plane(parts)
        wholes = on_device.all_gather(plane, [leaf.layout for leaf in device_leaves], parts)
        for leaf, whole in zip(device_leaves, wholes, strict=True):
            leaf.gathered = whole
        _attach(tracked_on_device, on_device.reduce_scatter, plane)
    host.finish()
    _attach(tracked_on_host, sum_on_owners, channel)
    return subclassed


def _attach(leaves: Sequence[TensorLeaf], sum_gradients: Callable[..., list[Tensor]], over: object) -> None:
    if leaves:
        send_back = partial(sum_gradients, over, [leaf.layout for leaf in leaves])
        attached = with_gradients([leaf.part for leaf in leaves], [leaf.gathered for leaf in leaves], send_back)
        for leaf, gathered in zip(leaves, attached, strict=True):
            leaf.gathered = gathered


def _row_count(rows_by_path: dict[str, int | None]) -> int:
    """Return the length that all leaves with rows share. Where there are only scalars, each rank adds one row."""
    paths = {rows: path for path, rows in reversed(rows_by_path.items()) if rows is not None}
    if len(paths) > 1:
        (rows, path), (other_rows, other_path), *_ = sorted(paths.items(), key=operator.itemgetter(1))
        raise ValueError(
            f"with_offset=True needs one row count, but {path} has {rows} rows and {other_path} has {other_rows}. "
            "Gather them in separate calls."
        )
    return next(iter(paths), 1)


@cache
def _option_facts(rank: int | None, sync_grads: bool, with_offset: bool) -> dict[str, Fact]:
    return {"dst": Fact(str(rank)), "sync_grads": Fact(str(sync_grads)), "with_offset": Fact(str(with_offset))}


def _receivers(channel: Channel, destination: Destination, sync_grads: bool) -> range:
    if destination.rank is None:
        return range(channel.size)
    if destination.rank not in channel.ranks:
        raise ValueError(f"dst is rank {destination.rank}, but the call is on {name_ranks(channel.ranks)}. Name one.")
    if sync_grads:
        raise ValueError("sync_grads=True needs a result on every rank to start its backward pass. Leave out `dst`.")
    place = channel.ranks.index(destination.rank)
    return range(place, place + 1)
