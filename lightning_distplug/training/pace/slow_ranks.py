"""Judge from the ranks' times whether one of them keeps the others waiting, step after step."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from lightning_distplug.training.pace.stopwatch import Times

_LEAST_SHARE = 0.3  # of a step, for which the others must wait
_LEAST_LAG = 0.01  # seconds in each step; rank 0's progress bar and loggers alone may take a few milliseconds
_LEAST_TOTAL = 3.0  # seconds that the others must have lost to one rank without a break; less may be a busy machine


class Lag(NamedTuple):
    """How far one rank is behind the typical other rank in each step."""

    rank: int
    seconds: float
    is_loading: bool  # whether most of those seconds go to loading
    times: Times  # that rank's


def steady_times(steps: Sequence[Times]) -> Times:
    """Sum up one rank's times in several steps, so that a warm-up or a single slow step leaves no trace."""
    halves = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    # A loader's workers deliver in bursts, so only a mean shows what loading costs.
    return Times(
        loading=min(statistics.fmean(each.loading for each in half) for half in halves),
        computing=sorted(each.computing for each in steps)[len(steps) // 4],
        step=min(statistics.fmean(each.step for each in half) for half in halves),
        work=statistics.median(each.work for each in steps),
    )


def lag_of_slowest(by_rank: Sequence[Times], loading_alone_counts: bool = True) -> Lag | None:
    """Return the lag of the rank that the others wait for, if they do so for a large part of a step.

    If a step has collectives in it, the others wait in those, and seem to compute for as long as the slow rank takes.
    So with `loading_alone_counts`, a rank also lags if only its loading takes longer.
    """
    working = {rank: times for rank, times in enumerate(by_rank) if times.work}
    if len(working) < 2:
        return None

    def behind(rank: int, part: str) -> float:
        # A rank that was given more work than another is not slow for needing more time.
        own = working[rank]
        others = (each for other, each in working.items() if other != rank)
        typical = statistics.median_low(getattr(each, part) * max(1, own.work / each.work) for each in others)
        return getattr(own, part) - typical

    for part in ("own", "loading") if loading_alone_counts else ("own",):
        rank = max(working, key=lambda rank: getattr(working[rank], part))
        seconds = behind(rank, part)
        if seconds >= max(_LEAST_LAG, _LEAST_SHARE * working[rank].step):
            return Lag(rank, seconds, behind(rank, "loading") > seconds / 2, working[rank])
    return None


class SlowRankJudge:
    """Takes all ranks' times for one stretch of steps after another."""

    def __init__(self, steps_in_stretch: int, loading_alone_counts: bool) -> None:
        self._steps_in_stretch, self._loading_alone_counts = steps_in_stretch, loading_alone_counts
        self._suspect: int | None = None
        self._seconds_lost = 0.0

    def judge(self, by_rank: Sequence[Times]) -> Lag | None:
        """Return a lag that has lasted long enough to be reported."""
        lag = lag_of_slowest(by_rank, self._loading_alone_counts)
        if lag is None or lag.rank != self._suspect:
            self._suspect, self._seconds_lost = None if lag is None else lag.rank, 0.0
        if lag is not None:
            self._seconds_lost += lag.seconds * self._steps_in_stretch
        return lag if self._seconds_lost >= _LEAST_TOTAL else None


def describe(lag: Lag, host: str) -> str:
    own = lag.times.own
    cause, advice = (
        ("loading data", "Check that host's storage and CPUs, or give the loader more workers.")
        if lag.is_loading
        else ("computing", "Check whether its device is shared or throttled, and what your code does on that rank.")
    )
    return (
        f"Rank {lag.rank} on host {host} is slow: the other ranks wait for it for about {1000 * lag.seconds:.0f} ms in "
        f"each step. It takes {own / max(own - lag.seconds, 1e-6):.1f} times as long as they do, and the extra time "
        f"goes to {cause}. {advice} If the hardware differs, `DistPlugStrategy(exact_train=True, "
        "micro_batch_size=..., balance=True)` gives the faster ranks more of the work."
    )
