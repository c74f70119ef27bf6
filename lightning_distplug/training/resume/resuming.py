"""What the loop knows of resuming. This class is `exact_resume=False`: it keeps track of nothing while a fit runs."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_info

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.hook_calls import HookTracker
from lightning_distplug.compat.training_loops import validation_is_unfinished
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.gradients.automatic import AutomaticRunner
from lightning_distplug.training.logged_values import LoggedValues
from lightning_distplug.training.resume import lightnings


class Resuming:
    """Lightning's own resume, with `exact_train`'s order and with a validation that was cut short run again.

    The methods after `why_not_save_alone` are the points of `training/loop.py`, in their order.

    Attributes:
        hooks: Is told of each call of the hooks in which checkpoints are saved.
    """

    hooks: HookTracker | None = None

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
        self._seed = share(channel, "the seed", _chosen_seed())[0]
        self._failed_in_validation = False

    def state_dict(self, checkpoint: dict[str, Any], is_fitting: bool) -> dict[str, Any]:
        """Return training's entry for `checkpoint`, and take out of that what the entry replaces.

        All ranks call this while a fit runs. After a failure any rank may call it alone, and it sends nothing.
        """
        state: dict[str, Any] = {}
        if (exact := self._loaders.exact) is not None and self._loaders.is_cut:
            state.update(order=dict(vars(exact.order)), seed=self._seed)
            lightnings.drop_loader_states(checkpoint)
        if self._failed_in_validation or validation_is_unfinished(self._trainer):
            state["validating"] = True
        return state

    def load_state_dict(self, state: dict[str, Any], checkpoint: dict[str, Any], is_fitting: bool) -> None:
        """Take training's entry of `checkpoint`, before Lightning restores the rest."""
        if "order" in state:
            self._load_seed_and_order(state)
        lightnings.choose_loader_states(checkpoint, state.get("loaders"), self._trainer)
        lightnings.rerun_unfinished_validation(checkpoint, state.get("validating", False))

    def _load_seed_and_order(self, state: dict[str, Any]) -> bool:
        """Return whether the checkpoint's randomness goes on. It does unless this launch was given another seed."""
        stored_seed, order = state.get("seed", self._seed), dict(state.get("order", {}))
        if goes_on := self._seed in (None, stored_seed):
            self._seed = stored_seed
        else:
            rank_zero_info(
                f"This run has the seed {self._seed}, and the checkpoint's run had {stored_seed}. So the new seed "
                "decides the order of the data and all that is random. Keep the seed to go on as that run would have."
            )
            order = {name: value for name, value in order.items() if name not in ("seed", "sampler_seeds")}
        if (exact := self._loaders.exact) is not None and order:
            vars(exact.order).update(order)
            exact.restored = True
        return goes_on

    def why_not_save_alone(self) -> str | None:
        """Return why this rank's place is not enough to resume from, if it is not. Talks to no other rank."""
        return None

    @property
    def goes_on_in_epoch(self) -> bool:
        """Whether the epoch that is starting is one that a checkpoint stopped in."""
        return False

    @property
    def must_end_epoch(self) -> bool:
        """Whether Lightning is to enter that epoch although the fit has had its last step."""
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

    def before_backward(self) -> None: ...

    def before_validation(self) -> None: ...

    def after_validation(self) -> None: ...

    def after_step(self) -> None: ...

    def after_steps(self) -> None: ...

    def module_epoch_end(self) -> AbstractContextManager[None]:
        return nullcontext()

    def after_epoch(self) -> None: ...

    def before_sigterm(self) -> None:
        """The fit may be about to end with an exception, after which the ranks cannot ask each other."""

    def after_run(self) -> None:
        """The run has ended, perhaps with an exception. Lightning is about to forget what it was doing."""
        self._failed_in_validation = validation_is_unfinished(self._trainer)


def _chosen_seed() -> int | None:
    """Return the seed that the user has set. Without one, torch takes 64 bits from the system, which is no choice."""
    seed = os.environ.get("PL_GLOBAL_SEED", "").strip()
    if seed.isdecimal():
        return int(seed)
    return torch.initial_seed() if torch.initial_seed() < 2**32 else None
