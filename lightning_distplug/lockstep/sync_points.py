"""Keep ranks in step although they run different numbers of steps.

A rank says nothing until it needs the others. Then it posts a note with its position in the run, and waits for a
note from every rank. Those at the earliest position sync and go on. The others are further ahead or out of data: they
post again. So nobody waits for a call that another rank will never make.
"""

import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.participants import among
from lightning_distplug.lockstep.signals import Signals


class Stage:  # plain numbers, which are pickled faster than an enum's
    AT_ONCE = 0  # ahead of whatever the other ranks wait for
    BEFORE_STEPS = 1
    STEPS = 2
    AFTER_STEPS = 3


class Phase:
    STEP = 0
    STEP_VALUES = 1
    BATCH_END = 2
    BATCH_END_VALUES = 3
    LAST = 4


class SyncPosition(NamedTuple):
    stage: int
    loader: int = 0
    exhausted: bool = False  # the rank has run all its steps of this loader
    step: int = 0
    phase: int = Phase.STEP

    @property
    def is_among_steps(self) -> bool:
        return self.stage == Stage.STEPS


AT_ONCE = SyncPosition(Stage.AT_ONCE)


class Note(NamedTuple):
    position: SyncPosition
    topic: str
    content: Any
    steps: int  # that the rank has started in this run
    signals: int
    payload: Any  # data for the call itself, which may save it a round


# Gets the content of the ranks at the earliest position. If it returns a task, all ranks do that and post again.
Listener = Callable[[Mapping[int, Any]], Callable[[], None] | None]


def _raise_first(reasons: Mapping[int, str]) -> None:
    raise CollectiveError(next(iter(reasons.values())))


class SyncPoints:
    """The points at which ranks wait for each other in one run of an evaluation loop."""

    def __init__(self, channel: Channel, signals: Signals) -> None:
        self.channel = channel
        self._signals = signals
        self.position = SyncPosition(Stage.BEFORE_STEPS)
        self.own_steps = 0
        self.notes: list[Note] = []  # each rank's, in the last round
        self.rounds = 0
        # By topic. A listener runs on every rank, present or not, so it may raise or use all ranks.
        self.listeners: dict[str, Listener] = {"failure": _raise_first}
        self.all_together = False  # while a listener runs
        self._others_wait = False

    @property
    def among_steps(self) -> bool:
        return self.position.is_among_steps and not self.all_together

    @property
    def steps(self) -> list[int]:
        """Each rank's step count, as of the last round."""
        return [note.steps for note in self.notes] or [0] * self.channel.size

    def sync(
        self, topic: str, content: Any = None, position: SyncPosition | None = None, payload: Any = None
    ) -> dict[int, Any]:
        """Return the content of each rank that is at the same position."""
        channel, position = self.channel, position or self.position
        while True:
            mine = topic, content, self.own_steps, self._signals.pending, payload
            posted = map(pickle.loads, channel.swap([pickle.dumps((tuple(position), *mine))] * channel.size))
            notes = self.notes = [Note(SyncPosition(*where), *rest) for where, *rest in posted]
            earliest = min(note[:2] for note in notes)
            present = {rank: note.content for rank, note in enumerate(notes) if note[:2] == earliest}
            self._others_wait = False
            self.rounds += 1
            if task := self._act(earliest[1], present):
                task()
            elif channel.me in present:
                self._others_wait = len(present) < len(notes)
                return present

    def _act(self, topic: str, present: Mapping[int, Any]) -> Callable[[], None] | None:
        signals = 0
        for note in self.notes:
            signals |= note.signals
        self.all_together = True
        try:
            with among(None):
                if signals:
                    self._signals.act(signals)
                return self.listeners[topic](present) if topic in self.listeners else None
        finally:
            self.all_together = False

    def wait_for_all(self, topic: str = "wait", content: Any = None) -> dict[int, Any]:
        """Sync with every rank, after all that any of them still does among the present loader's steps or hooks."""
        here = self.position
        if here.is_among_steps:
            last, then = (
                SyncPosition(Stage.STEPS, here.loader, exhausted=True),
                SyncPosition(Stage.STEPS, here.loader + 1),
            )
        else:
            last, then = here._replace(phase=Phase.LAST), here._replace(step=here.step + 1)
        present = self.sync(topic, content, last)
        self.position = then
        return present

    def pass_on(self, error: CollectiveError) -> None:
        """Raise `error` on the ranks that had no part in the call that failed, too."""
        if self._others_wait:
            self.sync("failure", str(error), AT_ONCE)
