"""Give a rank that has no batch another rank's, to stand in on."""

import copy
import pickle
from collections import UserDict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_distplug.collectives.agreement import agree, preparing
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.collectives.payload.tensor_bytes import Bytes, from_buffer

_CALL = "a stand-in batch"
_LEAVES = (Tensor, np.ndarray, str, bytes, int, float, type(None))


def lend(channel: Channel, batch: Any, lenders: Sequence[int], borrowers: Collection[int]) -> Any:
    """Return the batch that this rank borrows, or else its own. All ranks call this.

    A batch of the same step has the shapes that the step's collectives expect. It also gives buffers, which DDP takes
    from rank 0, the updates that they would get on the lender.
    """
    borrowed = lend_pickled(channel, batch, lenders, borrowers)
    return batch if borrowed is None else pickle.loads(borrowed)


def lend_pickled(channel: Channel, batch: Any, lenders: Sequence[int], borrowers: Collection[int]) -> Bytes | None:
    """Return the pickle of the batch that this rank borrows, if it borrows one. All ranks call this.

    The lenders take the borrowers in turn. A lender holds one pickle of its batch, however many ranks it goes to.
    """
    lender_of = {rank: lenders[turn % len(lenders)] for turn, rank in enumerate(sorted(borrowers))}
    own_borrowers = [rank for rank, lender in lender_of.items() if lender == channel.me]
    with preparing(channel, _CALL):
        content = pickled(batch, "the batch") if own_borrowers else b""
    (sizes,) = agree(channel, _CALL, {}, [len(content)], [()] * channel.size).numbers
    outgoing = from_buffer(content) if own_borrowers else None
    sends = [] if outgoing is None else [(rank, outgoing) for rank in own_borrowers]
    if (lender := lender_of.get(channel.me)) is None:
        channel.transfer(sends, [])
        return None
    borrowed = bytearray(sizes[lender])
    channel.transfer(sends, [(lender, from_buffer(borrowed))])
    return borrowed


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
