"""Keep ranks in step although they run different numbers of steps.

A rank says nothing until it needs the others. Then it posts a note with its position in the run, and waits for a
note from every rank. Those at the earliest position hold their meeting and go on. The others are further ahead or out
of data: they post again. So nobody waits for a call that another rank will never make.
"""

import math
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.channel import Channel


class Position(NamedTuple):
    loader: float
    step: float = 0
    phase: float = 0


AT_ONCE = Position(-math.inf)
BEFORE_STEPS = Position(-1)
AFTER_STEPS = Position(math.inf)


class _Note(NamedTuple):
    position: Position
    topic: str
    content: Any
    steps: int


def _raise_first(reasons: Mapping[int, str]) -> None:
    raise CollectiveError(next(iter(reasons.values())))


class Meetings:
    """The meetings of one run of an evaluation loop."""

    def __init__(self) -> None:
        self._channel = Channel()
        self.position = BEFORE_STEPS
        self.own_steps = 0
        self.steps = [0] * self._channel.size  # each rank's, as of the last meeting
        # By topic. A listener runs on every rank, present or not, so it may raise or use all ranks.
        self.listeners: dict[str, Callable[[Mapping[int, Any]], None]] = {"failure": _raise_first}
        self.in_session = False
        self._others_wait = False

    @property
    def among_steps(self) -> bool:
        return 0 <= self.position.loader < math.inf

    def meet(self, topic: str, content: Any = None, position: Position | None = None) -> dict[int, Any]:
        """Return the content of each rank that is at the same position."""
        while True:
            mine = pickle.dumps(_Note(position or self.position, topic, content, self.own_steps))
            notes = [pickle.loads(note) for note in self._channel.swap([mine] * self._channel.size)]
            self.steps = [note.steps for note in notes]
            earliest = min(note[:2] for note in notes)
            present = {rank: note.content for rank, note in enumerate(notes) if note[:2] == earliest}
            self._others_wait = False
            if listener := self.listeners.get(earliest[1]):
                self.in_session = True
                try:
                    listener(present)
                finally:
                    self.in_session = False
            if self._channel.me in present:
                self._others_wait = len(present) < len(notes)
                return present

    def wait_for_all(self, topic: str = "wait", content: Any = None) -> dict[int, Any]:
        """Meet every rank, after all that any of them still does among the present loader's steps or hooks."""
        here = self.position
        last = Position(here.loader, math.inf) if self.among_steps else here._replace(phase=math.inf)
        present = self.meet(topic, content, last)
        self.position = Position(here.loader + 1) if self.among_steps else here._replace(step=here.step + 1)
        return present

    def pass_on(self, error: CollectiveError) -> None:
        """Raise `error` on the ranks that had no part in the call that failed, too."""
        if self._others_wait:
            self.meet("failure", str(error), AT_ONCE)
