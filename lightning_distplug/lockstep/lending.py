"""Give a rank that has no batch another rank's, to stand in on."""

import copy
import pickle
from collections import UserDict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_distplug.collectives.agreement import preparing, send_each
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.pickling import pickled

_CALL = "a stand-in batch"
_LEAVES = (Tensor, np.ndarray, str, bytes, int, float, type(None))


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
