"""How a bad `devices=` is reported."""

import contextlib
import reprlib
from collections.abc import Iterator

from lightning.pytorch.utilities.exceptions import MisconfigurationException

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200
_SHORT.maxlist = _SHORT.maxtuple = 16


class DeviceError(MisconfigurationException, ValueError):
    """A bad value, which code written for Lightning's own refusals catches too."""


def quote(value: object) -> str:
    """Return `repr(value)`, with the middle of a very long one left out."""
    return _SHORT.repr(value)


@contextlib.contextmanager
def about(option: str, value: object) -> Iterator[None]:
    """Start each refusal from inside with the option and what was typed for it."""
    try:
        yield
    except DeviceError as error:
        raise DeviceError(f"{option}={quote(value)}: {error}") from None
