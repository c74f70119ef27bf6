"""The hooks in which checkpoints are saved: whom the running one has reached, and how it goes on after a resume.

Lightning calls a hook on one callback after another. A checkpoint that the first callback saves lacks what the second
does, such as noting a new best score. So the checkpoint names those that were left, and the resume calls them.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.compat.hook_calls import BATCH_END, EPOCH_END, VALIDATION_END
from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.training.resume.scores import Scores

MODULE = "the module"

# What Python, torch, numpy, pandas and scikit-learn raise when a hook reads what its steps should have collected.
_ERRORS_OF_NO_DATA = AttributeError, LookupError, UnboundLocalError, ZeroDivisionError
_WORDS_OF_NO_DATA = re.compile(
    r"empty|at least one|\b(0|no) (samples?|objects|elements)|zero-size|numel\(\) == 0|NoneType|got 0\b", re.IGNORECASE
)
_GOES_ON = (
    "The fit goes on without the rest of the hook. To have its result, log in the step, use torchmetrics, or keep the "
    "list with `on_save_checkpoint`."
)
_STOPS = "If that is the cause, `DistPlugStrategy(exact_resume=False)` resumes without calling the hook."


def _callbacks_by_key(trainer: pl.Trainer) -> dict[str, Any]:
    """Name the callbacks so that the same command gives the same names. One that saves elsewhere is another."""
    seen, found = Counter[str](), {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        key = callback.state_key
        if isinstance(callback, from_lightning(trainer, "callbacks.ModelCheckpoint")):
            key += f" in {callback.dirpath}"
        seen[key] += 1
        found[f"{key} #{seen[key]}"] = callback
    return found


class Hooks:
    """
    Attributes:
        name: The last of the three hooks that was called, until the loop moves on.
        monitor_classes: Of the callbacks that Lightning calls last, since they read what others have logged.
        has_stopped_early: Whether an `EarlyStopping` has asked the Trainer to stop.
        was_cut_short: Whether an error in the running hook has been excused.
    """

    def __init__(self, trainer: pl.Trainer, scores: Scores) -> None:
        self._trainer, self._scores = trainer, scores
        self._early_stopping = from_lightning(trainer, "callbacks.EarlyStopping")
        self.monitor_classes: tuple[type, ...] = self._early_stopping, from_lightning(trainer, "callbacks.Checkpoint")
        self.has_stopped_early = self.was_cut_short = False
        self.name: str | None = None
        self._reached: list[Any] = []
        self._reached_earlier: list[Any] | None = None  # before the checkpoint; `None` outside a resumed hook

    def move_on(self) -> None:
        self.name, self._reached_earlier, self.was_cut_short = None, None, False

    def in_turn(self, name: str, owners: Iterable[Any]) -> Iterator[Any]:
        """Yield each callback, or the module, whose hook `name` is to be called now."""
        if name != self.name:
            self.name, self._reached, self._reached_earlier = name, [], None
        for owner in owners:
            self._reached.append(owner)
            if self._reached_earlier is not None and not self._is_due_after_resume(owner):
                continue
            if name == BATCH_END or not isinstance(owner, self._early_stopping):
                yield owner
                if self._reached_earlier is not None:
                    self._scores.after_hook_without_steps()
                continue
            before = self._trainer.should_stop, owner.stopped_epoch
            yield owner
            self.has_stopped_early |= before != (self._trainer.should_stop, owner.stopped_epoch)

    def excuses(self, error: BaseException) -> bool:
        """Take note that the last owner's hook has raised. Return whether the fit goes on."""
        is_resumed = self._reached_earlier is not None and self.is_in_users_hook
        is_excused = is_resumed and _lacks_data(error)
        if is_resumed:
            rank_zero_warn(
                f"`{type(self._reached[-1]).__name__}.{self.name}` raised {type(error).__name__}: {error}. The "
                "checkpoint was saved just ahead of this hook, so no step has run since the resume, and a list that "
                f"the steps fill is empty. {_GOES_ON if is_excused else _STOPS}"
            )
        if is_excused:
            self.was_cut_short = True
            self._scores.after_failed_hook()
        else:
            self._reached = self._reached[:-1]  # a checkpoint that is saved for this error has the hook run again
        return is_excused

    @property
    def is_in_users_hook(self) -> bool:
        """Whether the module or an ordinary callback has the turn. The rest of its hook is lost to a resume."""
        return self.name is not None and bool(self._reached) and not isinstance(self._reached[-1], self.monitor_classes)

    def left(self) -> list[str]:
        """Return the keys of those whom the running hook has yet to reach, and whom a resume can call."""
        if self.name is None:
            return []
        reached = set(map(id, self._reached))
        return [key for key, owner in self._owners().items() if id(owner) not in reached and self._can_call(key, owner)]

    def _can_call(self, key: str, owner: Any) -> bool:
        if self.name == BATCH_END:  # the batch and the step's output are gone, and only this method needs neither
            return getattr(type(owner), BATCH_END) is from_lightning(
                self._trainer, f"callbacks.ModelCheckpoint.{BATCH_END}"
            )
        if self.name == VALIDATION_END:  # other callbacks, such as progress bars, end what they began in the validation
            return key == MODULE or isinstance(owner, self.monitor_classes)
        return self.name == EPOCH_END

    def go_on(self, name: str, left: Sequence[str] | None = None) -> None:
        """Have the next calls of `name` reach only those `left`, or everyone, with no step behind them."""
        self._reached_earlier = [owner for key, owner in self._owners().items() if left is not None and key not in left]
        self.name, self._reached = name, list(self._reached_earlier)

    def _is_due_after_resume(self, owner: Any) -> bool:
        if any(owner is other for other in self._reached_earlier or ()):
            return False
        monitor = getattr(owner, "monitor", None) if isinstance(owner, self.monitor_classes) else None
        return self.name != EPOCH_END or not isinstance(monitor, str) or self._scores.has_value(monitor)

    def _owners(self) -> dict[str, Any]:
        return {**_callbacks_by_key(self._trainer), MODULE: self._trainer.lightning_module}


def _lacks_data(error: BaseException) -> bool:
    if isinstance(error, AssertionError | RuntimeError | TypeError | ValueError):
        return not isinstance(error, CollectiveError | OSError) and bool(_WORDS_OF_NO_DATA.search(str(error)))
    return isinstance(error, _ERRORS_OF_NO_DATA)
