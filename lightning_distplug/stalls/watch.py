"""The thread that looks at its rank now and then, and decides when to ask the others and when to report."""

import math
import threading
import time
from collections.abc import Callable

from lightning_distplug.stalls.inquiry import PATIENCE, STORE_ERRORS, Answer, StoreClient, StoreClosing
from lightning_distplug.stalls.places import Place
from lightning_distplug.stalls.progress import Progress
from lightning_distplug.stalls.report import job_report, own_report, show

_LONGEST_JOIN = 5.0  # seconds; only a frozen store or disk holds a thread that long


class _Inquiry:
    """One question to the other ranks. It is asked in a thread of its own, because the store may never reply."""

    def __init__(self, asked: float) -> None:
        self.asked = asked
        self.answers: dict[int, Answer] | None = None
        self.error: Exception | None = None
        self.done = self.overdue = False

    def run(self, exchange: StoreClient | None, last_question: str) -> None:
        try:
            self.answers = {} if exchange is None else exchange.ask(last_question)
        except STORE_ERRORS as error:
            self.error = error.with_traceback(None)
        self.done = True


class Watch:
    """A rank that has been idle for half of `stall_after` asks the others, again and again, unless one of them does.

    So a rank is called frozen only after it has missed several questions. `exchange` is `None` for a lone rank.
    """

    def __init__(
        self, progress: Progress, exchange: StoreClient | None, stall_after: float, stop: threading.Event
    ) -> None:
        self._progress, self._exchange, self._stall_after, self._stop = progress, exchange, stall_after, stop
        self._rank = 0 if exchange is None else exchange.rank
        self._tick = min(1.0, max(0.01, stall_after / 16))
        self._period = max(stall_after / 4, 2 * self._tick)  # between questions
        self._store_limit = max(self._period, 2 * PATIENCE)
        self._threads: list[threading.Thread] = []
        self._inquiry: _Inquiry | None = None
        self._failed = False
        # Times are on a clock that all but stands while this process is suspended.
        self._now = self._moved = self._job_moved = self._next_question = 0.0
        self._last_asked_by_other = -math.inf
        self._report_after = stall_after
        self._reported: tuple[str, float] | None = None  # who stalled, and since when

    def start(self) -> None:
        self._spawn("watch", self._run)

    def close(self, failed: bool) -> None:
        self._failed = failed
        self._stop.set()
        end = time.monotonic() + _LONGEST_JOIN
        self._threads[0].join(_LONGEST_JOIN)  # it starts the others
        for thread in self._threads:
            thread.join(max(0.0, end - time.monotonic()))

    def _spawn(self, name: str, work: Callable[..., None], *args: object) -> None:
        thread = threading.Thread(target=work, args=args, name=f"distplug-stalls-{name}", daemon=True)
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.start()

    def _run(self) -> None:
        last, listening = time.monotonic(), False
        try:
            while not self._stop.wait(self._tick):
                before, last = last, time.monotonic()
                self._now += min(last - before, self._period)
                # Nobody asks sooner, so a short run makes no connection.
                if self._exchange is not None and not listening and self._now >= self._period:
                    self._spawn("listener", self._exchange.listen, self._answer)
                    listening = True
                self._look()
            if not self._failed:
                self._job_moved = self._now
                self._note_progress()
        finally:
            if self._exchange is not None:
                self._exchange.leave()

    def _answer(self) -> tuple[Place, float]:
        self._last_asked_by_other = self._now
        return self._progress.place(), self._now - self._moved

    def _look(self) -> None:
        if self._progress.has_moved():
            self._moved = self._job_moved = self._now
            self._note_progress()
        if (inquiry := self._inquiry) is None:
            # Read this first. Otherwise two ranks could both ask, and then each wait for the other to go on asking.
            last_question = "" if self._exchange is None else self._exchange.last_question
            turn = max(self._next_question, self._last_asked_by_other + self._period + self._store_limit)
            if self._now >= max(turn, self._moved + self._stall_after / 2):
                self._inquiry = _Inquiry(self._now)
                self._spawn("inquiry", self._inquiry.run, self._exchange, last_question)
        elif inquiry.done:
            self._inquiry = None
            if not inquiry.overdue:
                self._conclude(inquiry)
        elif self._now - inquiry.asked > self._store_limit:
            inquiry.overdue = True
            self._report_alone(store_closing=False)

    def _conclude(self, inquiry: _Inquiry) -> None:
        if inquiry.error is not None:
            self._report_alone(isinstance(inquiry.error, StoreClosing))
            self._next_question = self._job_moved + self._report_after
            return
        if inquiry.answers is None:
            self._last_asked_by_other = self._now
            return
        idle = min((answer.idle for answer in inquiry.answers.values() if answer.place), default=math.inf)
        self._job_moved = max(self._job_moved, inquiry.asked - idle)
        if idle < self._stall_after:
            self._note_progress()
        elif (seconds := inquiry.asked - self._job_moved) >= self._report_after:
            own = Answer(place=self._progress.place())
            self._report("The job", job_report(seconds, {**inquiry.answers, self._rank: own}))
        self._next_question = min(inquiry.asked + self._period, self._job_moved + self._report_after)

    def _report_alone(self, store_closing: bool) -> None:
        if (seconds := self._now - self._job_moved) >= self._report_after:
            self._report(f"Rank {self._rank}", own_report(seconds, self._rank, self._progress.place(), store_closing))

    def _report(self, who: str, text: str) -> None:
        self._reported = who, self._job_moved
        while self._report_after <= self._now - self._job_moved:
            self._report_after *= 2
        show(text)

    def _note_progress(self) -> None:
        self._report_after = self._stall_after
        self._next_question = min(self._next_question, self._now + self._period)
        if self._reported is not None:
            (who, since), self._reported = self._reported, None
            show(f"{who} is moving again, after {self._job_moved - since:.0f} s.")
