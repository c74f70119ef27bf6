"""Validation repeats all through a fit, and its warnings must not."""

from lightning.pytorch.utilities import rank_zero_warn


class WarnOnce:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            rank_zero_warn(message)
