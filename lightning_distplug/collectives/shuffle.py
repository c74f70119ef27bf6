"""Shuffle a batch across ranks. Each sample travels once, straight to the rank that gets it."""

import math
import operator
import pickle
import zlib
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
from lightning_distplug.collectives.packing import Bytes, host_bytes, on, pickled, wrap_bytes
from lightning_distplug.collectives.permutation import Permutation, derive_seed, draw_order, seed_chain
from lightning_distplug.collectives.route import Move, Route, move_rows
from lightning_distplug.collectives.shuffle_leaves import Samples

_FEW_SAMPLES = 512  # up to here, copying rows one by one beats a second round trip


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
    sizes, seeds, *_ = zip(*agreed.numbers, strict=True)
    if len(set(sizes)) > 1 or len(set(seeds)) > 1:
        indices = draw_order(seeds[0], sum(sizes))
        with preparing(channel, "shuffle"):
            exchange = _Exchange(channel, "shuffle", samples, indices, sizes)
        agreed = exchange.agree(seeds[0], "new")
    if seed is None:
        chain.last = seeds[0]
    return exchange.finish(agreed), Permutation(torch.from_numpy(indices), sizes, group)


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
        self._most_samples = max(sizes)
        route = Route.of(indices, sizes, channel.me)
        self._route = route.reversed() if inverse else route
        self._parcels = self._pack()

    def agree(self, seed: int, permutation_name: str) -> Agreement:
        facts = self._samples.facts()
        facts["the permutation"] = Fact(permutation_name)
        flags = [flags_of(tensor, torch.is_grad_enabled()) for tensor in self._samples.tensors.values()]
        return agree(self._channel, self._call, facts, [self._samples.count, seed, *flags], self._parcels)

    def finish(self, agreed: Agreement) -> Any:
        samples, channel = self._samples, self._channel
        arrived = list(map(Parcel, agreed.parcels))
        _, _, *by_rank = zip(*agreed.numbers, strict=True)
        flags = {name: reduce(operator.or_, each) for name, each in zip(samples.tensors, by_rank, strict=True)}
        objects: dict[str, list[Any]] = {}
        inputs: dict[str, Tensor] = {}
        results: dict[str, Tensor] = {}
        moves: dict[str, Move] = {}
        for path, leaf in samples.leaves.items():
            route = self._route
            objects[path] = [] if leaf.objects is None else self._unpack_objects(arrived)
            if leaf.ragged:
                route = Route(route.out.spread(leaf.objects or []), route.into.spread(objects[path]))
            for name, tensor in leaf.tensors.items():
                fact = agreed.facts[name]
                inputs[name] = tensor.reshape(0, *fact.row_shape).to(fact.dtype) if tensor.shape == (0,) else tensor
                if not leaf.ragged and self._is_small(inputs[name]):
                    results[name] = self._unpack_rows(inputs[name], arrived)
                if name not in results or flags[name] & NEEDS_GRADIENT:
                    moves[name] = Move(route, channel.device_for(tensor, bool(flags[name] & ON_GPU)))

        if large := [name for name in inputs if name not in results]:
            moved = move_rows(channel, [moves[name] for name in large], [inputs[name] for name in large])
            results.update(zip(large, moved, strict=True))

        if tracked := [name for name in inputs if flags[name] & NEEDS_GRADIENT]:
            back = [Move(moves[name].route.reversed(), moves[name].wire) for name in tracked]
            before, after = ([tensors[name] for name in tracked] for tensors in (inputs, results))
            results.update(zip(tracked, with_gradients(before, after, partial(move_rows, channel, back)), strict=True))

        rebuilt = {
            path: leaf.rebuild(objects[path], [results[name] for name in leaf.tensors])
            for path, leaf in samples.leaves.items()
        }
        return samples.tree.rebuild({**samples.tree.leaves, **rebuilt})

    def _is_small(self, tensor: Tensor) -> bool:
        size = self._most_samples * math.prod(tensor.shape[1:]) * tensor.itemsize
        return 0 < size <= self._channel.inline_limit and self._most_samples <= _FEW_SAMPLES

    def _pack(self) -> list[list[Bytes]]:
        rows_for = self._route.out.by_rank()
        parcels: list[list[Bytes]] = [[] for _ in rows_for]
        for path, leaf in self._samples.leaves.items():
            if leaf.objects is not None:
                for parcel, rows in zip(parcels, rows_for, strict=True):
                    if entries := [leaf.objects[row] for row in rows]:
                        content = pickled(entries, path, refuse_gradients=torch.is_grad_enabled())
                        parcel += [len(content).to_bytes(8, "little"), content]
            elif leaf.count and self._is_small(leaf.tensors[path]):
                content = host_bytes(leaf.tensors[path])
                width = len(content) // leaf.count
                for parcel, rows in zip(parcels, rows_for, strict=True):
                    parcel += [content[row * width : (row + 1) * width] for row in rows]
        return parcels

    def _unpack_objects(self, arrived: list[Parcel]) -> list[Any]:
        entries: list[Any] = [None] * self._samples.count
        for parcel, rows in zip(arrived, self._route.into.by_rank(), strict=True):
            if rows:
                content = parcel.take(int.from_bytes(parcel.take(8), "little"))
                for row, entry in zip(rows, pickle.loads(content), strict=True):
                    entries[row] = entry
        return entries

    def _unpack_rows(self, like: Tensor, arrived: list[Parcel]) -> Tensor:
        if not (count := self._samples.count):
            return torch.empty_like(like)
        width, pieces = like.nbytes // count, [memoryview(b"")] * count
        for parcel, rows in zip(arrived, self._route.into.by_rank(), strict=True):
            content = parcel.take(len(rows) * width)
            for index, row in enumerate(rows):
                pieces[row] = content[index * width : (index + 1) * width]
        return on(wrap_bytes(bytearray().join(pieces), like.dtype, like.shape), like.device)
