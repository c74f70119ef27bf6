"""Which ranks make a call. All of its group do, unless the calling thread is in a loop where some have no step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from lightning_distplug.collectives.group import Group

Kind = Literal["gather", "shuffle", "reduce", "barrier", "metric"]
Participants = Callable[[Group, Kind], Sequence[int]]  # returns the global ranks that make the call about to start

PARTICIPANTS: ContextVar[Participants | None] = ContextVar("participants", default=None)


@contextmanager
def among(participants: Participants | None) -> Iterator[None]:
    token = PARTICIPANTS.set(participants)
    try:
        yield
    finally:
        PARTICIPANTS.reset(token)


def rows_count() -> bool:
    """Return whether this rank's rows belong in a gather. Those of a stand-in step in training do not."""
    return getattr(PARTICIPANTS.get(), "rows_count", True)


def unannounced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call into `torch.distributed` for ranks that have agreed on the call, so that it is not taken for the user's."""
    token = PARTICIPANTS.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        PARTICIPANTS.reset(token)
