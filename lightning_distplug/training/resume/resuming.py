"""What the loop knows of resuming. This class is `exact_resume=False`: it keeps track of nothing while a fit runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.training_loops import validation_is_unfinished
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.gradients.automatic import AutomaticRunner
from lightning_distplug.training.logged_values import LoggedValues
from lightning_distplug.training.resume import checkpoint as checkpoints


class Resuming:
    """Lightning's own resume, with `exact_train`'s order and with a validation that was cut short run again.

    The methods after `load_state_dict` are the points of `training/loop.py`, in their order.

    Attributes:
        has_had_no_step: Whether the running epoch was resumed, and has had no step since.
    """

    has_had_no_step = False

    def __init__(
        self,
        trainer: pl.Trainer,
        channel: Channel,
        data: Channel,
        loaders: Loaders,
        values: LoggedValues,
        runner: AutomaticRunner,
    ) -> None:
        self._trainer, self._channel, self._data = trainer, channel, data
        self._loaders, self._values, self._runner = loaders, values, runner
        self._failed_in_validation = False

    def state_dict(self, checkpoint: dict[str, Any], is_fitting: bool) -> dict[str, Any]:
        """Return training's entry for `checkpoint`, and take out of that what the entry replaces."""
        state: dict[str, Any] = {}
        if (exact := self._loaders.exact) is not None and self._loaders.is_cut:
            state["order"] = dict(vars(exact.order))
            checkpoints.drop_loader_states(checkpoint)
        if self._failed_in_validation or validation_is_unfinished(self._trainer):
            state["validating"] = True
        return state

    def load_state_dict(self, state: dict[str, Any], checkpoint: dict[str, Any], is_fitting: bool) -> None:
        """Take training's entry of `checkpoint`, before Lightning restores the rest."""
        self._load_order(state)
        checkpoints.choose_loader_states(checkpoint, self._trainer)
        checkpoints.rerun_unfinished_validation(checkpoint)

    def _load_order(self, state: dict[str, Any]) -> None:
        if (exact := self._loaders.exact) is not None and "order" in state:
            vars(exact.order).update(state["order"])
            exact.restored = True

    def why_not_save_alone(self) -> str | None:
        """Return why this rank's place is not enough to resume from, if it is not. Talks to no other rank."""
        if self._channel.peers and any(each.goes_by_state for each in self._loaders.plain):
            return "each rank's training loader has a state of its own"
        return None

    @property
    def goes_on_in_epoch(self) -> bool:
        """Whether the epoch that is starting is one that a checkpoint stopped in."""
        return False

    def fit(self) -> AbstractContextManager[None]:
        return nullcontext()

    def setting_up_loaders(self) -> AbstractContextManager[None]:
        return nullcontext()

    def before_epoch(self) -> None: ...

    def epoch_start_hooks(self) -> AbstractContextManager[None]:
        return nullcontext()

    def before_loaders(self) -> None:
        if (exact := self._loaders.exact) is not None and exact.deals:
            exact.follow_lightnings_resume()

    @contextmanager
    def starting_loaders(self) -> Iterator[bool]:
        """Yield whether the loaders have been moved to another place, and need new iterators."""
        yield False

    def unfinished_step(self) -> tuple[bool, bool]:
        """Return whether the checkpoint's step has yet to be ended, and whether it may still validate."""
        return False, False

    def before_step(self, reads_ahead: bool) -> None: ...

    def after_fetch(self) -> None: ...

    def before_backward(self) -> None: ...

    def before_validation(self) -> None: ...

    def in_validation(self) -> None: ...

    def after_validation(self) -> None: ...

    def after_step(self) -> None: ...

    def after_steps(self) -> None: ...

    def module_epoch_end(self) -> AbstractContextManager[None]:
        return nullcontext()

    def after_epoch(self) -> None: ...

    def before_signals(self) -> None: ...

    def before_sigterm(self) -> None:
        self.before_signals()

    def after_run(self) -> None:
        """The run has ended, perhaps with an exception. Lightning is about to forget what it was doing."""
        self._failed_in_validation = validation_is_unfinished(self._trainer)
