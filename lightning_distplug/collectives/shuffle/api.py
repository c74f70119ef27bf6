"""`shuffle` and `unshuffle`: settle on a permutation, and apply it."""

import operator
import zlib
from typing import Any

import numpy as np
import torch

from lightning_distplug.collectives.agreement import preparing
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group
from lightning_distplug.collectives.permutation import Permutation, derive_seed, draw_order, seed_chain
from lightning_distplug.collectives.shuffle.permuting import Shuffling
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
    channel = Channel.open(group, "shuffle")
    chain = seed_chain(group)
    # Bet that all ranks have our sample count and seed: small data can then ride with the header.
    with preparing(channel, "shuffle"):
        samples = Samples(batch, "batch")
        proposal = chain.propose() if seed is None else derive_seed(operator.index(seed))
        indices = draw_order(proposal, samples.count * channel.size)
        exchange = Shuffling(channel, "shuffle", samples, indices, (samples.count,) * channel.size)
    agreed = exchange.agree(proposal, "new")
    sizes, seeds = agreed.numbers[:2]
    if len(set(sizes)) > 1 or len(set(seeds)) > 1:
        indices = draw_order(seeds[0], sum(sizes))
        with preparing(channel, "shuffle"):
            exchange = Shuffling(channel, "shuffle", samples, indices, sizes)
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
    channel = Channel.open(group or getattr(permutation, "group", None), "shuffle")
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
        if not _holds_each_once(indices, sum(sizes)):
            raise ValueError(f"`permutation.indices` must hold each number below {sum(sizes)} once.")
        exchange = Shuffling(channel, call, samples, indices, sizes, inverse)
    return exchange.finish(
        exchange.agree(0, f"number {zlib.crc32(np.append(indices, sizes).astype(np.uint32).data):08x}")
    )


def _holds_each_once(indices: np.ndarray, count: int) -> bool:
    if indices.shape != (count,) or (count and not 0 <= indices.min() <= indices.max() < count):
        return False
    seen = np.zeros(count, bool)
    seen[indices] = True
    return bool(seen.all())
