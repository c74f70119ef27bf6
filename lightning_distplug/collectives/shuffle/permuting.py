"""One application of a permutation: agree, move, and tie what arrives into the autograd graph."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import NEEDS_GRADIENT, ON_DEVICE, Agreement, Fact, agree, flags_of, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gradients import with_gradients
from lightning_distplug.collectives.metadata import shuffled_metadata
from lightning_distplug.collectives.payload.copies import moved
from lightning_distplug.collectives.payload.subclasses import Metadata, with_metadata
from lightning_distplug.collectives.payload.tensor_bytes import row_bytes
from lightning_distplug.collectives.shuffle import inline
from lightning_distplug.collectives.shuffle.moving import move_on_device, move_on_host
from lightning_distplug.collectives.shuffle.route import Route
from lightning_distplug.collectives.shuffle.samples import Samples

_Move = Callable[[Sequence[Route], Sequence[Tensor]], list[Tensor]]


class Shuffling:
    """Objects and small CPU tensors ride with the header; the rest follows it."""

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
        self._indices, self._sizes, self._inverse = indices, sizes, inverse
        # Among many ranks, most get no row of ours, and each would get a slot as long as the fullest.
        self._widest_inline_row = channel.inline_limit // (max(sizes) or 1) if channel.has_few_ranks else 0
        route = Route.of(indices, sizes, channel.me)
        self._route = route.reversed() if inverse else route
        self._payloads: inline.Payloads = defaultdict(list)
        for path, leaf in samples.leaves.items():
            if leaf.objects is not None:
                inline.pack_objects(leaf.objects, path, self._route.out, self._payloads)
            elif leaf.count and self._is_small(tensor := leaf.tensors[path]) and not channel.stays_on_device(tensor):
                inline.pack_rows(tensor, self._route.out, self._payloads)

    def agree(self, seed: int, permutation_name: str) -> Agreement:
        channel, facts = self._channel, self._samples.facts()
        numbers = [self._samples.count, seed, len(self._samples.metadata)]
        facts["the permutation"] = Fact(permutation_name)
        for tensor in self._samples.tensors.values():
            numbers.append(flags_of(tensor, torch.is_grad_enabled(), channel.stays_on_device(tensor)))
        payloads: list[Sequence[Any]] = [()] * channel.size
        for place, payload in self._payloads.items():
            payloads[place] = payload
        return agree(channel, self._call, facts, numbers, payloads)

    def finish(self, agreed: Agreement) -> Any:
        samples, channel, into = self._samples, self._channel, self._route.into
        has_payloads = self._widest_inline_row or any(leaf.objects is not None for leaf in samples.leaves.values())
        readers, columns = agreed.readers() if has_payloads else [], iter(agreed.numbers[3:])
        pickles: dict[str, list[memoryview]] = {}
        self._results: dict[str, Tensor] = {}
        self._sources: dict[str, tuple[Route, Tensor]] = {}
        self._tracked: set[str] = set()
        on_host: list[str] = []
        on_device: list[str] = []
        for path, leaf in samples.leaves.items():
            route = self._route
            if leaf.objects is not None:
                pickles[path] = inline.take_pickles(readers, into)
                if leaf.ragged:
                    lengths = inline.unpack_objects(pickles[path], into)
                    route = Route(route.out.spread(leaf.objects), into.spread(lengths))
            for name, tensor in leaf.tensors.items():
                fact, flags_by_rank = agreed.facts[name], next(columns)
                flags = reduce(operator.or_, set(flags_by_rank))
                if tensor.shape == (0,):
                    tensor = tensor.reshape(fact.shape_with(0)).to(fact.dtype)
                self._sources[name] = route, tensor
                (on_device if flags & ON_DEVICE else on_host).append(name)
                if flags & NEEDS_GRADIENT:
                    self._tracked.add(name)
                if leaf.objects is not None or not self._is_small(tensor):
                    continue
                if not flags & ON_DEVICE:
                    self._results[name] = inline.unpack_rows(tensor, readers, into)
                    continue
                for place, start, stop in into.runs():
                    if not flags_by_rank[place] & ON_DEVICE:  # it could not know that these rows would go again
                        readers[place].take((stop - start) * row_bytes(tensor))
        if on_device:
            tensors = (self._sources[name][1] for name in on_device)
            plane = channel.device_plane(tensors)
            self._move(on_device, partial(move_on_device, plane))
        self._move(on_host, partial(move_on_host, channel))
        metadata = self._shuffled_metadata() if any(agreed.numbers[2]) else {}

        rebuilt = samples.tree.leaves.copy()
        for path, leaf in samples.leaves.items():
            # Only now, so that an object that fails to load here leaves no other rank waiting in the transfer.
            objects = inline.unpack_objects(pickles[path], into) if path in pickles else []
            rebuilt[path] = leaf.rebuild(objects, [self._results[name] for name in leaf.tensors])
            rebuilt[path] = with_metadata(rebuilt[path], metadata.get(path))
        return samples.tree.rebuild(rebuilt)

    def _shuffled_metadata(self) -> dict[str, Metadata | None]:
        """Return the class and attributes for each leaf that is a subclass on some rank, in a round of its own."""
        channel, sizes = self._channel, self._sizes
        everyone = share(channel, self._call, self._samples.metadata)
        everyone[channel.me] = moved(everyone[channel.me], None)
        order, first = self._indices.argsort() if self._inverse else self._indices, sum(sizes[: channel.me])
        rows = order[first : first + sizes[channel.me]].tolist()
        filled = [place for place, size in enumerate(sizes) if size] or [channel.me]
        return {
            path: shuffled_metadata(
                f"{self._call}: {path}",
                {channel.ranks[place]: everyone[place].get(path) for place in filled},
                [sizes[place] for place in filled],
                rows,
            )
            for path in sorted(set().union(*everyone))
        }

    def _is_small(self, tensor: Tensor) -> bool:
        return 0 < row_bytes(tensor) <= self._widest_inline_row

    def _move(self, names: list[str], move: _Move) -> None:
        if waiting := [name for name in names if name not in self._results]:
            routes, tensors = zip(*map(self._sources.__getitem__, waiting), strict=True)
            self._results.update(zip(waiting, move(routes, tensors), strict=True))
        if tracked := [name for name in names if name in self._tracked]:
            routes, tensors = zip(*map(self._sources.__getitem__, tracked), strict=True)
            send_back = partial(move, [route.reversed() for route in routes])
            attached = with_gradients(tensors, [self._results[name] for name in tracked], send_back)
            self._results.update(zip(tracked, attached, strict=True))
