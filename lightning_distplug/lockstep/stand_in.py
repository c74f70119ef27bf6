"""A stand-in step: a rank with no batch runs the step on another one, only so that every collective finds it."""

import copy
import pickle
from collections import UserDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakSet

import lightning.pytorch as pl
import numpy as np
from torch import Tensor, nn

from lightning_distplug.collectives.agreement import preparing, send_each
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.compat.muted_metrics import live_metrics, muted
from lightning_distplug.compat.results import unlogged

_STANDING_IN: "WeakSet[pl.Trainer]" = WeakSet()
_CALL = "a stand-in batch"
_LEAVES = (Tensor, np.ndarray, str, bytes, int, float, type(None))


def is_stand_in(trainer: pl.Trainer) -> bool:
    """Return whether the running step is a stand-in, whose batch is a repeat and counts for nothing.

    Ask it to keep such a batch out of state of your own, such as a queue of keys. Make every collective as usual.
    """
    return trainer in _STANDING_IN


class StandIns:
    """The stand-in steps of one epoch or one evaluation."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer

    @cached_property
    def _metrics(self) -> list[nn.Module]:
        return live_metrics()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Its logged values and metric updates do not happen, and the output callbacks pass it over."""
        trainer = self._trainer
        if is_stand_in(trainer):
            yield
            return
        _STANDING_IN.add(trainer)
        try:
            with unlogged(trainer), muted([*self._metrics, *trainer.lightning_module.modules()]):
                yield
        finally:
            _STANDING_IN.discard(trainer)


def lend(channel: Channel, batch: Any, lenders: Sequence[int], borrowers: Collection[int]) -> Any:
    """Return the batch that this rank borrows, or else its own. All ranks call this.

    A batch of the same step has the shapes that the step's collectives expect, and it gives buffers, which DDP takes
    from rank 0, the updates that they would get on the lender.
    """
    lender_of = {rank: lenders[turn % len(lenders)] for turn, rank in enumerate(sorted(borrowers))}
    with preparing(channel, _CALL):
        content = pickled(batch, "the batch") if channel.me in lender_of.values() else b""
    messages = [content if lender_of.get(rank) == channel.me else b"" for rank in range(channel.size)]
    received = send_each(channel, _CALL, messages)
    return pickle.loads(received[lender_of[channel.me]]) if channel.me in lender_of else batch


def spare(batch: Any) -> Any:
    """Return a batch with the same tensors, which stays whole when a step pops or replaces the entries of `batch`."""
    if isinstance(batch, _LEAVES):
        return batch
    if type(batch) in (list, tuple):
        return type(batch)(map(spare, batch))
    try:
        twin = copy.copy(batch)
        if isinstance(twin, dict | UserDict):
            twin.update({key: spare(value) for key, value in twin.items() if not isinstance(value, _LEAVES)})
    except Exception:  # a batch may be any object, and one that cannot be copied or changed serves as it is
        return batch
    return twin
