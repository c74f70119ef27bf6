"""Gather nested data of uneven sizes."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import NEEDS_GRADIENT, ON_GPU, Fact, Parcel, agree, flags_of, preparing
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather.destination import Destination, Dst, parse_destination
from lightning_distplug.collectives.gather.leaves import Layout, Queue, Rounds, TensorLeaf, make_leaf
from lightning_distplug.collectives.gradients import with_gradients
from lightning_distplug.collectives.group import Group, name_ranks
from lightning_distplug.collectives.payload.tensor_bytes import Bytes
from lightning_distplug.collectives.payload.tree import Tree
from lightning_distplug.collectives.tracing import untraced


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
    channel = Channel.open(group)
    return gather_over(channel, data, concat=concat, dim=dim, dst=dst, sync_grads=sync_grads, with_offset=with_offset)


def gather_over(
    channel: Channel,
    data: Any,
    *,
    concat: bool = True,
    dim: int = 0,
    dst: Dst = None,
    sync_grads: bool = False,
    with_offset: bool = False,
    call: str = "gather",
    root: str | None = "data",
) -> Any:
    """`gather` on an open channel. Errors speak of `call`, and name leaves as `Tree` does."""
    with preparing(channel, call):
        destination = parse_destination(dst)
        receivers = _receivers(channel, destination, sync_grads)
        differentiable = bool(sync_grads) and torch.is_grad_enabled()
        tree, dim = Tree(data, root), operator.index(dim)
        facts = _option_facts(destination.rank, differentiable, bool(with_offset)).copy()
        for path, kind in tree.kinds.items():
            facts[path] = Fact(kind)
        leaves, parcel = {}, []
        numbers: list[int] = []
        for path in sorted(tree.leaves):  # dict order may differ between ranks
            leaf = leaves[path] = make_leaf(path, tree.leaves[path], dim, differentiable)
            if channel.peers or differentiable:
                parcel.append(leaf.pack(channel))
            facts[path] = leaf.fact
            numbers += leaf.size, flags_of(leaf.part, differentiable) if isinstance(leaf, TensorLeaf) else 0
        if with_offset:
            numbers.append(_row_count({path: leaf.rows for path, leaf in leaves.items()}))
    parcels: list[Sequence[Bytes]] = [()] * channel.size
    parcels[receivers.start : receivers.stop] = [parcel] * len(receivers)
    agreed = agree(channel, call, facts, numbers, parcels)

    receiving = channel.me in receivers
    arrived, columns = list(map(Parcel, agreed.parcels)), iter(agreed.numbers)
    rounds: Rounds = defaultdict(lambda: ([], []))
    tracked = []
    for path, leaf in leaves.items():
        sizes, flags = next(columns), reduce(operator.or_, next(columns))
        if not isinstance(leaf, TensorLeaf):
            leaf.take(channel, sizes, arrived)
            continue
        leaf.settle(agreed.facts[path], sizes, channel.device_for(leaf.part, bool(flags & ON_GPU)), bool(concat))
        if receiving:
            leaf.queue_receive(channel, arrived, rounds)
        leaf.queue_send(channel, receivers, rounds)
        if flags & NEEDS_GRADIENT:
            tracked.append(leaf)
    for sends, receives in rounds.values():
        channel.transfer(sends, receives)
    offset = sum(agreed.numbers[-1][: channel.me]) if with_offset else None
    if not receiving:
        return (None, offset) if with_offset else None

    if tracked:
        send_back = partial(_sum_on_owners, channel, [(leaf.layout, leaf.part.device) for leaf in tracked])
        attached = with_gradients([leaf.part for leaf in tracked], [leaf.gathered for leaf in tracked], send_back)
        for leaf, gathered in zip(tracked, attached, strict=True):
            leaf.gathered = gathered
    if concat:
        result = tree.rebuild({path: leaf.joined(destination.device) for path, leaf in leaves.items()})
    else:
        pieces = {path: leaf.by_rank(destination.device) for path, leaf in leaves.items()}
        result = [tree.rebuild({path: pieces[path][place] for path in leaves}) for place in range(channel.size)]
    return (result, offset) if with_offset else result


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


def _sum_on_owners(
    channel: Channel, layouts: Sequence[tuple[Layout, torch.device]], gradients: Sequence[Tensor]
) -> list[Tensor]:
    sends: Queue = []
    receives: Queue = []
    stacks = []
    for (layout, _), gradient in zip(layouts, gradients, strict=True):
        pieces = layout.pieces(gradient)
        stack = gradient.new_empty((channel.size, *pieces[channel.me].shape))
        sends.extend(enumerate(pieces))
        receives.extend(enumerate(stack))
        stacks.append(stack)
    channel.transfer(sends, receives)
    return [stack.sum(0).to(device) for stack, (_, device) in zip(stacks, layouts, strict=True)]
