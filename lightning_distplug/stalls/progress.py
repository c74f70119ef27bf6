"""Whether a rank moves. It is only looked at from another thread, so its steps do nothing for this."""

import threading
from collections.abc import Hashable
from itertools import pairwise

import lightning.pytorch as pl

from lightning_distplug.compat.run_progress import BatchCount, current_step, step_counts
from lightning_distplug.compat.stacks import LIGHTNING, Stack, stack_of
from lightning_distplug.stalls.places import Place, is_own, place_of

_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle")
_STAGES = {"train": "training", "sanity_check": "sanity check", "validate": "validation", "predict": "prediction"}


class Progress:
    """A step, a batch from a DataLoader, and a hook or line that was not seen since then, all count as progress.

    A loop that polls or retries soon runs out of new lines. Make this in the thread that runs the Trainer.
    """

    def __init__(self, trainer: pl.Trainer, loaders: BatchCount) -> None:
        self._trainer = trainer
        self._loaders = loaders
        self._thread = threading.get_ident()
        self._on_device = trainer.strategy.root_device.type != "cpu"
        self._counts: tuple[int, ...] = ()
        self._seen: set[int] = set()

    def has_moved(self) -> bool:
        """Return whether there was progress since the last call."""
        counts = (*step_counts(self._trainer), self._loaders.batches)
        if counts != self._counts:
            self._counts = counts
            self._seen.clear()
            return True
        stack, known = stack_of(self._thread), len(self._seen)
        self._seen.add(hash(_landmarks(stack)))
        return len(self._seen) > known or any(frame.is_in(*_DEBUGGERS) for frame in stack.frames)

    def place(self) -> Place:
        stack = stack_of(self._thread)
        return place_of(stack, self._when(stack), self._on_device)

    def _when(self, stack: Stack) -> str:
        trainer = self._trainer
        function, stage = (getattr(each, "value", "") for each in (trainer.state.fn, trainer.state.stage))
        if not stack.in_loop:
            return f"trainer.{function}, outside its loop"
        completed, in_step = current_step(trainer)
        parts = [f"epoch {trainer.current_epoch}"] if function == "fit" else []
        if in_step or any(frame.fetches for frame in stack.frames):
            parts.append(f"{_STAGES.get(stage, stage)} step {completed}")
        elif stage != "train":
            parts.append(_STAGES.get(stage, stage))
        return ", ".join(parts)


def _landmarks(stack: Stack) -> Hashable:
    """Leave out the insides of libraries, where even a loop that gets nowhere would keep finding new lines."""
    if any(frame.compiles for frame in stack.frames):
        return tuple(stack.frames)
    frames = [frame for caller, frame in pairwise(stack.frames) if caller.is_in(*LIGHTNING) or is_own(frame)]
    return stack.callback, *frames
