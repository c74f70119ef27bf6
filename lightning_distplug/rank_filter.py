"""A logging filter that asks for the rank when a record arrives. Needs torch alone."""

import logging
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_SCHEDULER_RANK = "SLURM_PROCID", "JSM_NAMESPACE_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"
_NODE_RANK = "NODE_RANK", "GROUP_RANK", "SLURM_NODEID"
_NODE_SIZE = "LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"

_HAS_GROUPS = dist.is_available()
# The last group seen and this process's rank. The reference is weak so that a destroyed group can close its sockets.
_known: tuple[Callable[[], object], int] = (lambda: None, 0)


def _is_rank_zero(rank: int) -> bool:
    return rank == 0


class RankFilter(logging.Filter):
    """Let records through on some ranks only, by default on rank 0. A drop-in for MONAI's `RankFilter`.

    The rank is found when a record arrives, so the filter can be made before the process group. It is the group's,
    or else the first of these:

    1. `RANK`.
    2. `LOCAL_RANK`, plus the node's number (`NODE_RANK`, `GROUP_RANK` or `SLURM_NODEID`) times its size
        (`LOCAL_WORLD_SIZE` or `SLURM_NTASKS_PER_NODE`). Without the size, a later node's ranks may read too low, but
        never 0.
    3. `SLURM_PROCID`, `JSM_NAMESPACE_RANK`, `OMPI_COMM_WORLD_RANK`, `PMIX_RANK`, `PMI_RANK`.
    4. 0, unless a node's number says that this is a later node.

    Add it to a handler: a filter on a logger does not see the records of that logger's children. It is also a
    `filter` for a loguru sink, and a structlog processor.

    >>> RankFilter(rank=1).filter(logging.makeLogRecord({}))
    False

    Args:
        rank: The rank to take this process for, instead of finding it.
        filter_fn: Given the rank, tells whether records pass.
    """

    def __init__(self, rank: int | None = None, filter_fn: Callable[[int], bool] = _is_rank_zero) -> None:
        super().__init__()
        if isinstance(rank, str) and rank.strip().isdecimal():  # as from os.environ or a quoted config value
            rank = int(rank)
        if rank is not None and (isinstance(rank, bool) or not hasattr(rank, "__index__")):
            raise TypeError(f"RankFilter: rank={rank!r} is not a number. Pass this process's rank, or leave it out.")
        if not callable(filter_fn):
            raise TypeError(
                f"RankFilter: filter_fn={filter_fn!r} is not a function. In a dictConfig, write 'ext://module.function'."
            )
        self._rank = rank
        self.filter_fn = filter_fn

    @property
    def rank(self) -> int:
        """The rank that `filter_fn` would be given now."""
        return _current_rank() if self._rank is None else self._rank

    @rank.setter
    def rank(self, rank: int | None) -> None:
        self._rank = rank

    def filter(self, record: logging.LogRecord | None = None) -> bool:
        return self.filter_fn(_current_rank() if self._rank is None else self._rank)

    def __call__(self, record: Any, method: str | None = None, event: Any = None) -> Any:
        """Loguru passes its record and wants a bool. Structlog passes a logger, and wants the event back."""
        if method is None:
            return self.filter()
        if self.filter():
            return event
        from structlog import DropEvent

        raise DropEvent


def _current_rank() -> int:
    global _known
    group = dist.GroupMember.WORLD if _HAS_GROUPS else None
    if group is not None:
        seen, rank = _known
        if seen() is not group:
            # Not dist.get_rank(): a library may have made a subgroup the default.
            rank = dist.get_process_group_ranks(group)[group.rank()]
            _known = weakref.ref(group), rank
        return rank
    if (launched := _first_number("RANK")) is not None:
        return launched
    if (local := _first_number("LOCAL_RANK")) is not None:
        return _rank_on_this_node(local)
    scheduled = _first_number(*_SCHEDULER_RANK)
    return _rank_on_this_node(0) if scheduled is None else scheduled


def _rank_on_this_node(local_rank: int) -> int:
    node = _first_number(*_NODE_RANK)
    if not node:
        return local_rank
    # Lightning's own launcher does not tell the size of a node. The smallest possible one still keeps this from 0.
    return node * (_first_number(*_NODE_SIZE) or local_rank + 1) + local_rank


def _first_number(*names: str) -> int | None:
    for name in names:
        if (text := os.environ.get(name, "")).strip().isdigit():
            return int(text)
    return None
