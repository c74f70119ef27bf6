"""A permutation of the global batch, and where its seeds come from."""

import hashlib
import weakref
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives.group import ALONE, Group


@dataclass(frozen=True, eq=False)
class Permutation:
    """What a `shuffle` did. Pass it to `unshuffle`, or to `shuffle` to move a second input in the same way.

    Attributes:
        indices: Row `i` of the shuffled global batch is sample `indices[i]`. On the CPU, and equal on all ranks.
        sizes: Each rank's sample count.
        group: The process group that it is for.
    """

    indices: Tensor
    sizes: tuple[int, ...]
    group: Group = field(default=None, repr=False)


def draw_order(seed: int, count: int) -> np.ndarray:
    """Sort by random keys. Unlike a library's generator, a hash gives a resumed run the same ones after any upgrade."""
    keys = hashlib.shake_128(seed.to_bytes(8, "little")).digest(8 * count)
    return np.frombuffer(keys, "<u8").argsort()


def derive_seed(*parts: object) -> int:
    """Return 63 bits that depend on all `parts` and are the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


class SeedChain:
    """A group's seeds. Each follows from the last one used, so ranks know the next without asking."""

    def __init__(self) -> None:
        self._origin: int | None = None
        self.last = 0

    def propose(self) -> int:
        if self._origin != (origin := torch.initial_seed()):
            self._origin = self.last = origin
        return derive_seed(self.last)


_CHAINS: "weakref.WeakKeyDictionary[dist.ProcessGroup, SeedChain]" = weakref.WeakKeyDictionary()
_CHAIN_WITHOUT_GROUP = SeedChain()


def seed_chain(group: Group) -> SeedChain:
    if (key := group or dist.group.WORLD) is None or key is ALONE:
        return _CHAIN_WITHOUT_GROUP
    return _CHAINS.get(key) or _CHAINS.setdefault(key, SeedChain())
