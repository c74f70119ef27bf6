"""Before each step the ranks learn who has a batch. One that has none borrows a stand-in."""

import pickle
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group
from lightning_distplug.collectives.payload.pickling import pickled


class Offer(NamedTuple):
    """What one rank brings to a step."""

    fetched: bool  # its loader has yielded something, if only `None`
    has_batch: bool
    samples: int  # 0 if its batch is a stand-in already
    is_last: bool


class Lineup(NamedTuple):
    """One step of all ranks."""

    samples: Sequence[int]  # by rank; 0 for one that stands in
    is_last: bool

    @property
    def real_ranks(self) -> list[int]:
        return [rank for rank, count in enumerate(self.samples) if count]

    @property
    def is_even(self) -> bool:
        return len(set(self.samples)) == 1


def line_up(group: Group, offer: Offer, batch: Any) -> tuple[Lineup, Any]:
    """Return the step, and this rank's batch for it. Raise `StopIteration` if all ranks are out of data."""
    offers = [Offer(*each) for each in share(Channel(group), "the start of a training step", tuple(offer))]
    if not any(each.fetched for each in offers):
        raise StopIteration
    lineup = Lineup([each.samples for each in offers], all(each.is_last for each in offers))
    if not lineup.real_ranks:
        return lineup, None
    if borrowers := [rank for rank, each in enumerate(offers) if not each.has_batch]:
        batch = lend(group, batch, lineup.real_ranks, borrowers)
    return lineup, batch


def lend(group: Group, batch: Any, lenders: Sequence[int], borrowers: Collection[int]) -> Any:
    """Return the batch that this rank borrows, or else its own. All ranks call this.

    A batch of the same step has the shapes that the step's collectives expect, and it gives buffers, which DDP takes
    from rank 0, the updates that they would get on the lender.
    """
    channel = Channel(group)
    lender_of = {rank: lenders[turn % len(lenders)] for turn, rank in enumerate(sorted(borrowers))}
    with preparing(channel, "a stand-in batch"):
        content = bytearray(pickled(batch, "the batch")) if channel.me in lender_of.values() else b""
    share(channel, "a stand-in batch", None)
    received = channel.swap([content if lender_of.get(rank) == channel.me else b"" for rank in range(channel.size)])
    return pickle.loads(received[lender_of[channel.me]]) if channel.me in lender_of else batch
