"""Which ranks make a call. All of its group do, unless the calling thread is in a loop where some have no step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lightning_distplug.collectives.group import Group

RollCall = Callable[[Group], Sequence[int]]  # returns the global ranks that make the call that is about to start

ROLL_CALL: ContextVar[RollCall | None] = ContextVar("roll_call", default=None)


@contextmanager
def taking_roll(roll_call: RollCall | None) -> Iterator[None]:
    token = ROLL_CALL.set(roll_call)
    try:
        yield
    finally:
        ROLL_CALL.reset(token)


def unannounced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call into `torch.distributed` for ranks that have agreed on the call, so that it is not taken for the user's."""
    token = ROLL_CALL.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        ROLL_CALL.reset(token)
