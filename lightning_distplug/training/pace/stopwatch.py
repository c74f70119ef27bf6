"""Split the time of a step into loading, computing, and waiting for other ranks."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

LOADING, COMPUTING, WAITING = range(3)


class Times(NamedTuple):
    """One rank's seconds in a step. They are Python's own floats, which take little room in a round."""

    loading: float
    computing: float  # all else that the rank does by itself, hooks and the optimizer included
    step: float  # both of these, and the waiting
    work: float  # how much the rank had to do, in a unit that all ranks share; 0 in a stand-in step

    @property
    def own(self) -> float:
        return self.loading + self.computing


class _HostEvent:
    """What a device's event is on the CPU, which does its work at once."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end.seconds - self.seconds)


class Stopwatch:
    """Times the steps between `start` and `stop`. In any other step, `switch` does nothing.

    The host runs ahead of a device, and waits for it at any point, such as a progress bar's `.item()`. So the host's
    clock would blame the wrong part or the wrong rank. We put events into the device's queue, and read them in a later
    step, once the device has passed them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._switches: list[tuple[int, Any]] = []  # of the running step: what starts, and the event at its start
        self._unread: deque[tuple[int, float, list[tuple[int, Any]]]] = deque()
        self.is_running = False

    def start(self) -> None:
        self._switches, self.is_running = [], True
        self.switch(COMPUTING)

    def switch(self, activity: int) -> None:
        """Count the time from now on as `activity`."""
        if self.is_running:
            is_host = self._device.type == "cpu"
            event = _HostEvent() if is_host else torch.get_device_module(self._device).Event(enable_timing=True)
            event.record()
            self._switches.append((activity, event))

    def stop(self, number: int, work: float) -> None:
        self.switch(WAITING)
        self._unread.append((number, work, self._switches))
        self.is_running = False

    def read(self) -> Iterator[tuple[int, Times]]:
        """Yield the number and the times of each stopped step that the device has finished, once. This never waits."""
        while self._unread and all(event.query() for _, event in reversed(self._unread[0][-1])):
            number, work, switches = self._unread.popleft()
            seconds = [0.0, 0.0, 0.0]
            for (activity, start), (_, end) in itertools.pairwise(switches):
                seconds[activity] += start.elapsed_time(end) / 1000
            yield number, Times(seconds[LOADING], seconds[COMPUTING], sum(seconds), work)
