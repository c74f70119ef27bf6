"""Shuffle a batch across ranks. Each sample travels once, straight to the rank that gets it."""

import operator
import zlib
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import (
    NEEDS_GRADIENT,
    ON_GPU,
    Agreement,
    Fact,
    Parcel,
    agree,
    flags_of,
    preparing,
)
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gradients import with_gradients
from lightning_distplug.collectives.group import Group
from lightning_distplug.collectives.payload.tensor_bytes import Bytes, row_bytes
from lightning_distplug.collectives.permutation import Permutation, derive_seed, draw_order, seed_chain
from lightning_distplug.collectives.shuffle.inline import (
    pack_objects,
    pack_rows,
    take_pickles,
    unpack_objects,
    unpack_rows,
)
from lightning_distplug.collectives.shuffle.route import Move, Route, move_rows
from lightning_distplug.collectives.shuffle.samples import Samples
from lightning_distplug.collectives.tracing import untraced


@untraced
def shuffle(
    batch: Any, permutation: Permutation | None = None, *, group: Group = None, seed: int | None = None
) -> tuple[Any, Permutation]:
    """Shuffle the samples of all ranks. Each rank keeps its sample count. Differentiable.

    Args:
        batch: As a DataLoader collates it: a tensor, or dicts, lists, tuples and dataclasses of tensors and of
            per-sample lists. Jagged nested tensors and `Voxels` are leaves too. Single values stay where they are.
        permutation: One from an earlier call, to move a second input in the same way.
        group: The process group; that of `permutation`, or the default one, if `None`.
        seed: Fixes the permutation; the first rank's counts. Without it, each call draws a new one from a
            sequence that starts at `torch.initial_seed()`. The global RNG is never used.

    Returns:
        This rank's part of the shuffled batch, and the permutation that `unshuffle` needs.

    Raises:
        CollectiveError: On every rank, if the ranks disagree or one has data that cannot be sent.

    Examples:
        >>> shuffled, permutation = shuffle(torch.arange(4) * 10)
        >>> torch.equal(shuffled, permutation.indices * 10)
        True
        >>> unshuffle(shuffled, permutation)
        tensor([ 0, 10, 20, 30])
    """
    if permutation is not None:
        return _apply(batch, permutation, group, seed, inverse=False), permutation
    channel = Channel.open(group)
    chain = seed_chain(group)
    # Bet that all ranks have our sample count and seed: small data can then ride with the header.
    with preparing(channel, "shuffle"):
        samples = Samples(batch, "batch")
        proposal = chain.propose() if seed is None else derive_seed(operator.index(seed))
        indices = draw_order(proposal, samples.count * channel.size)
        exchange = _Exchange(channel, "shuffle", samples, indices, (samples.count,) * channel.size)
    agreed = exchange.agree(proposal, "new")
    sizes, seeds = agreed.numbers[:2]
    if len(set(sizes)) > 1 or len(set(seeds)) > 1:
        indices = draw_order(seeds[0], sum(sizes))
        with preparing(channel, "shuffle"):
            exchange = _Exchange(channel, "shuffle", samples, indices, sizes)
        agreed = exchange.agree(seeds[0], "new")
    if seed is None:
        chain.last = seeds[0]
    return exchange.finish(agreed), Permutation(torch.from_numpy(indices), sizes, group)


@untraced
def unshuffle(outputs: Any, permutation: Permutation) -> Any:
    """Send each row of `outputs` back to the rank and place that its sample came from. Differentiable.

    Args:
        outputs: Anything that `shuffle` takes, with an entry for each shuffled sample.
        permutation: What `shuffle` returned.
    """
    return _apply(outputs, permutation, None, None, inverse=True)


def _apply(data: Any, permutation: Permutation, group: Group, seed: int | None, inverse: bool) -> Any:
    call, root = ("unshuffle", "outputs") if inverse else ("shuffle", "batch")
    channel = Channel.open(group or getattr(permutation, "group", None))
    with preparing(channel, call):
        if not isinstance(permutation, Permutation):
            raise TypeError(f"`permutation` is a {type(permutation).__name__}. Pass the one that `shuffle` returned.")
        if seed is not None:
            raise ValueError("both `permutation` and `seed` are given. Leave one out.")
        samples = Samples(data, root)
        sizes, indices = tuple(permutation.sizes), permutation.indices.numpy()
        if len(sizes) != channel.size or sizes[channel.me] != samples.count:
            raise ValueError(
                f"{root} has {samples.count} samples, but the permutation is for ranks with {list(sizes)}. "
                "Use it on the group that drew it, with one entry for each sample."
            )
        if not np.array_equal(np.sort(indices), np.arange(sum(sizes))):
            raise ValueError(f"`permutation.indices` must hold each number below {sum(sizes)} once.")
        exchange = _Exchange(channel, call, samples, indices, sizes, inverse)
    return exchange.finish(exchange.agree(0, f"number {zlib.crc32(np.append(indices, sizes).data):08x}"))


class _Exchange:
    """One application of a permutation. Objects and small tensors ride with the header; the rest follows it."""

    def __init__(
        self,
        channel: Channel,
        call: str,
        samples: Samples,
        indices: np.ndarray,
        sizes: tuple[int, ...],
        inverse: bool = False,
    ) -> None:
        self._channel, self._call, self._samples = channel, call, samples
        self._widest_small_row = channel.inline_limit // (max(sizes) or 1)
        route = Route.of(indices, sizes, channel.me)
        self._route = route.reversed() if inverse else route
        self._parcels: list[list[Bytes]] = [[] for _ in sizes]
        for path, leaf in samples.leaves.items():
            if leaf.objects is not None:
                pack_objects(leaf.objects, path, self._route.out, self._parcels)
            elif leaf.count and 0 < leaf.tensors[path].nbytes <= leaf.count * self._widest_small_row:
                pack_rows(leaf.tensors[path], self._route.out, self._parcels)

    def agree(self, seed: int, permutation_name: str) -> Agreement:
        facts, numbers = self._samples.facts(), [self._samples.count, seed]
        facts["the permutation"] = Fact(permutation_name)
        for tensor in self._samples.tensors.values():
            numbers.append(flags_of(tensor, torch.is_grad_enabled()))
        return agree(self._channel, self._call, facts, numbers, self._parcels)

    def finish(self, agreed: Agreement) -> Any:
        samples, channel = self._samples, self._channel
        arrived, columns = list(map(Parcel, agreed.parcels)), iter(agreed.numbers[2:])
        pickles: dict[str, list[memoryview]] = {}
        results: dict[str, Tensor] = {}
        large: dict[str, Move] = {}
        tracked: dict[str, Move] = {}
        for path, leaf in samples.leaves.items():
            route = self._route
            if leaf.objects is not None:
                pickles[path] = take_pickles(arrived, route.into)
                if leaf.ragged:
                    route = Route(
                        route.out.spread(leaf.objects), route.into.spread(unpack_objects(pickles[path], route.into))
                    )
            for name, tensor in leaf.tensors.items():
                fact, flags = agreed.facts[name], reduce(operator.or_, next(columns))
                if tensor.shape == (0,):
                    tensor = tensor.reshape(fact.shape_with(0)).to(fact.dtype)
                is_small = not leaf.ragged and 0 < row_bytes(tensor) <= self._widest_small_row
                if is_small:
                    results[name] = unpack_rows(tensor, arrived, route.into)
                if not is_small or flags & NEEDS_GRADIENT:
                    move = Move(tensor, route, channel.device_for(tensor, bool(flags & ON_GPU)))
                    if not is_small:
                        large[name] = move
                    if flags & NEEDS_GRADIENT:
                        tracked[name] = move
        if large:
            results.update(zip(large, move_rows(channel, list(large.values())), strict=True))
        if tracked:
            moves = list(tracked.values())
            send_back = partial(_send_back, channel, [(move.route.reversed(), move.wire) for move in moves])
            attached = with_gradients([move.rows for move in moves], [results[name] for name in tracked], send_back)
            results.update(zip(tracked, attached, strict=True))

        rebuilt = samples.tree.leaves.copy()
        for path, leaf in samples.leaves.items():
            # Only now, so that an object that fails to load here leaves no other rank waiting in the transfer.
            objects = unpack_objects(pickles[path], self._route.into) if path in pickles else []
            rebuilt[path] = leaf.rebuild(objects, list(map(results.__getitem__, leaf.tensors)))
        return samples.tree.rebuild(rebuilt)


def _send_back(
    channel: Channel, ways: Sequence[tuple[Route, torch.device]], gradients: Sequence[Tensor]
) -> list[Tensor]:
    return move_rows(channel, [Move(gradient, *way) for gradient, way in zip(gradients, ways, strict=True)])
