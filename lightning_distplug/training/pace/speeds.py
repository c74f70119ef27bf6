"""For `balance=True`: how fast each rank works, and whether the ranks differ by more than noise."""

from collections import deque
from collections.abc import Sequence

_RECENT_STEPS = 15

Quartiles = tuple[float, float, float]  # of a rank's seconds for a unit of work, over its recent steps


class OwnSpeed:
    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_RECENT_STEPS)

    def add(self, seconds_for_unit: float) -> None:
        self._seconds.append(seconds_for_unit)

    def quartiles(self) -> Quartiles | None:
        """Return `None` until enough steps have been timed."""
        if (count := len(self._seconds)) <= _RECENT_STEPS // 2:
            return None
        ordered = sorted(self._seconds)
        return ordered[count // 4], ordered[count // 2], ordered[-1 - count // 4]


def seconds_to_deal_by(by_rank: Sequence[Quartiles]) -> list[float] | None:
    """Return each rank's median, or `None` unless some rank is clearly slower than another.

    A deal holds for several steps. To follow a passing hitch would only slow down the steps after it.

    >>> seconds_to_deal_by([(1, 2, 4), (3, 4, 5)]), seconds_to_deal_by([(1, 2, 2), (3, 4, 5)])
    (None, [2, 4])
    """
    lower, medians, upper = zip(*by_rank, strict=True)
    return list(medians) if max(lower) > min(upper) else None
