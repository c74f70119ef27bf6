"""Time this rank's steps, and tell the other ranks in the step's round, which costs no extra message."""

import socket
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.backward_end import at_end_of_backward
from lightning_distplug.training.pace.slow_ranks import SlowRankJudge, describe, steady_times
from lightning_distplug.training.pace.speeds import OwnSpeed, Quartiles, seconds_to_deal_by
from lightning_distplug.training.pace.stopwatch import COMPUTING, WAITING, Stopwatch, Times
from lightning_distplug.training.step import Step

# The search for a slow rank times only every fifth step, which keeps it cheap. Starting at this step leaves out the
# warm-up, and the steps in which rank 0 logs or saves at a round interval.
_JUDGED_STEPS = range(7, 2**62, 5)
_TIMED_IN_STRETCH = 10

Balance = Callable[[list[float] | None], None]


class Pace:
    """A `Rider` of the fit's rounds. The time from a round's start to its end counts as waiting.

    Args:
        device: Where this rank computes.
        channel: All ranks that keep step.
        balance: With `balance=True`, what takes each rank's seconds for a unit of work. Every step is timed then.
    """

    def __init__(self, device: torch.device, channel: Channel, balance: Balance | None) -> None:
        self._channel, self._balance = channel, balance
        self.stopwatch = Stopwatch(device)
        self._steps = 0
        self._is_in_round = False
        self._judge: SlowRankJudge | None = None  # `None` on one rank, and once a rank has been named
        if channel.peers:
            self._judge = SlowRankJudge(_TIMED_IN_STRETCH * _JUDGED_STEPS.step, loading_alone_counts=balance is None)
        self._stretch: list[Times] = []
        self._stretches: dict[int, Times] = {}  # by rank; a device may finish a stretch some steps after another does
        self._speed = OwnSpeed()

    def start_step(self) -> None:
        if self._balance is not None or (self._judge is not None and self._steps in _JUDGED_STEPS):
            self.stopwatch.start()

    def backward(self, loss: Tensor, run_backward: Callable[[], Any]) -> Any:
        """Run the backward pass from `loss`, whose end is a wait for the other ranks' gradients."""
        stopwatch = self.stopwatch
        if not (stopwatch.is_running and loss.requires_grad):
            return run_backward()
        stopwatch.switch(COMPUTING)
        with at_end_of_backward(loss, lambda: stopwatch.switch(WAITING)):
            result = run_backward()
        stopwatch.switch(WAITING if self._is_in_round else COMPUTING)
        return result

    def end_step(self, step: Step) -> None:
        if self.stopwatch.is_running:
            work = 1.0 if step.pieces is None else step.pieces.cut.work
            self.stopwatch.stop(self._steps, 0.0 if step.is_stand_in else work)
        self._steps += 1
        for number, times in self.stopwatch.read():
            if self._judge is not None and number in _JUDGED_STEPS:
                self._stretch.append(times)
            if self._balance is not None and times.work:
                self._speed.add(times.own / times.work)

    def note(self) -> tuple[tuple[float, ...] | None, Quartiles | None] | None:
        """Return the times of a stretch that has just ended, and this rank's seconds for a unit of work."""
        self._is_in_round = True
        self.stopwatch.switch(WAITING)
        stretch, speed = None, None if self._balance is None else self._speed.quartiles()
        if len(self._stretch) >= _TIMED_IN_STRETCH:
            stretch = tuple(steady_times(self._stretch[:_TIMED_IN_STRETCH]))
            del self._stretch[:_TIMED_IN_STRETCH]
        return None if stretch is None and speed is None else (stretch, speed)

    def hear(self, notes: Sequence[Any]) -> None:
        if any(notes):
            stretches, speeds = zip(*(note or (None, None) for note in notes), strict=True)
            self._stretches.update({rank: Times(*each) for rank, each in enumerate(stretches) if each is not None})
            if len(self._stretches) == len(notes):
                self._name_slow_rank([self._stretches.pop(rank) for rank in range(len(notes))])
            if self._balance is not None and all(speeds):
                self._balance(seconds_to_deal_by(speeds))
        self._is_in_round = False
        self.stopwatch.switch(COMPUTING)

    def _name_slow_rank(self, by_rank: Sequence[Times]) -> None:
        """All ranks have heard the same times, so all come to the same verdict."""
        if self._judge is not None and (lag := self._judge.judge(by_rank)) is not None:
            self._judge = None
            rank_zero_warn(describe(lag, share(self._channel, "a slow rank's host", socket.gethostname())[lag.rank]))
