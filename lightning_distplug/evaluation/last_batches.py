"""Cut the last batches of a loader whose samples do not divide by the number of ranks.

Without stock DDP's padding, the batches of the last step differ in size. A step that gathers may count on equal sizes,
as a contrastive loss does that finds its labels with `rank * len(z)`. Any other step is best served by stock's batches.
Only running a step shows which kind it is, so a rank may get two ends for the loader, and the ranks choose one later.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_distplug.data import plan
from lightning_distplug.data.plan import Batches


class OtherEnd(NamedTuple):
    """Other batches for the end of a loader, in case its first steps show that the module needs them."""

    first_step: int  # every rank has a batch for each earlier step
    batches: Batches
    needs_a_gather: bool  # if false, any call for which a rank would stand in is reason enough


class SeenCalls(NamedTuple):
    """What a loader's steps have been seen to do, in this run or an earlier one."""

    gather: bool = False  # they move rows between the ranks
    need_every_rank: bool = False  # they make a call for which a rank without a batch would stand in

    def call_for(self, end: OtherEnd) -> bool:
        return self.gather or (self.need_every_rank and not end.needs_a_gather)


def cut_last_batches(
    shares: list[Batches], seen: SeenCalls, can_choose_later: bool, padded_batch_size: int | None
) -> tuple[list[Batches], Sequence[OtherEnd | None]]:
    """Return each rank's batches and its other end.

    Args:
        shares: Each rank's batches under stock DDP, less the padding.
        can_choose_later: Whether the loop draws a batch only when the step before it has ended.
        padded_batch_size: The loader's batch size, or `None` if its batches are to stay as they are unless a step
            gathers. That is so in predict, where stock DDP does not pad, and for a batch sampler of the user's own.
    """
    last, no_other_ends = len(shares[0]) - 1, [None] * len(shares)
    if not plan.has_unequal_last_step(shares):
        return shares, no_other_ends

    def ending_with(ends: list[Batches]) -> list[Batches]:
        return [[*share[:last], *end] for share, end in zip(shares, ends, strict=True)]

    if seen.gather:
        return ending_with(plan.end_for_stand_ins(shares, last)), no_other_ends
    if can_choose_later and last > 1 and padded_batch_size and any(len(share[-1]) == 1 for share in shares):
        # Under stock DDP that batch has two samples, so `squeeze()` keeps its first dimension.
        return list(map(plan.without_last_single, shares)), _other_ends(shares, last - 1, needs_a_gather=True)
    if can_choose_later and last > 0:
        return shares, _other_ends(shares, last, needs_a_gather=True)
    if padded_batch_size is None:
        return shares, no_other_ends
    # No earlier step can tell, so the next one must suit any module.
    if can_choose_later and all(shares) and (size := len(shares[-1][0]) - 2) >= 2:
        shares = [[batch[:size], batch[size:]] for (batch,) in shares]
        return shares, _other_ends(shares, 1, needs_a_gather=True)
    if seen.need_every_rank:
        return ending_with(plan.end_for_stand_ins(shares, last)), no_other_ends
    shares = ending_with(plan.equal_end(shares, padded_batch_size))
    if can_choose_later and all(shares) and len(shares[0]) > 1:
        return shares, _other_ends(shares, 1, needs_a_gather=False)
    return shares, no_other_ends


def _other_ends(shares: list[Batches], first_step: int, needs_a_gather: bool) -> list[OtherEnd]:
    return [OtherEnd(first_step, end, needs_a_gather) for end in plan.end_for_stand_ins(shares, first_step)]
