"""After a failure, tell whether this rank still holds the weights and optimizer state of a whole step."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from torch import Tensor, nn

from lightning_distplug.compat.restarting import change_mark, collectives_have_succeeded, running_hook

_MOST_COPIED_BYTES = 64 << 20
_HOOKS_BEFORE_UPDATE = "on_before_optimizer_step", "configure_gradient_clipping"


class WholeStep:
    """A step that fails is run again after the restart, so the checkpoint must have none of its effects.

    A forward pass changes buffers, such as BatchNorm's statistics, so those are copied as each step starts. Parameters
    and very large buffers are only watched: if the failed step has changed one, there is no whole state to save.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._started_at: tuple[int, int] | None = None  # the epoch and the step of the copies and the marks
        self._copies: dict[str, Tensor] = {}
        self._marks: list[tuple[int, int]] = []
        self._is_updating = False
        self._failed_in: str | None = None
        module = trainer.lightning_module
        self._watched: dict[str, tuple[nn.Module, str]] = {}  # the owner and the attribute, by key in the state dict
        self._copied: dict[str, tuple[nn.Module, str]] = {}
        stored, room = module.state_dict().keys(), _MOST_COPIED_BYTES
        tensors = [*module.named_parameters(), *module.named_buffers(remove_duplicate=False)]
        for key, tensor in sorted(tensors, key=lambda each: each[1].numel()):
            if key in stored:
                path, _, name = key.rpartition(".")
                room -= 0 if isinstance(tensor, nn.Parameter) else tensor.numel() * tensor.element_size()
                is_copied = not isinstance(tensor, nn.Parameter) and room >= 0
                (self._copied if is_copied else self._watched)[key] = module.get_submodule(path), name

    def before_batch(self) -> None:
        if not self._is_in_step:  # batches whose gradients are accumulated are run again together
            self._started_at = self._trainer.current_epoch, self._trainer.global_step
            self._copies = {key: each.detach().clone() for key, each in _tensors(self._copied).items()}
            self._marks = self._present_marks()

    def followed_by_update(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap an optimizer's closure, which has the forward and backward passes. The weights change after it."""

        def run() -> Any:
            loss = closure()
            self._is_updating = True
            return loss

        return run

    def after_batch(self) -> None:
        self._is_updating = False

    def note_failure(self) -> None:
        """Call this before any `on_exception` hook."""
        self._failed_in = running_hook(self._trainer)

    def why_torn(self) -> str | None:
        trainer, device = self._trainer, self._trainer.strategy.root_device
        has_not_begun = self._is_in_step and self._failed_in in _HOOKS_BEFORE_UPDATE
        # An earlier callback's `on_train_batch_end` keeps ours from being called.
        if self._is_updating and not has_not_begun and self._failed_in != "on_train_batch_end":
            return "the failure came in the middle of an update of the weights"
        if self._is_in_step and self._marks != self._present_marks():
            return "the failed step had already changed weights, as the update of a momentum encoder does"
        # On the CPU, a failed all-reduce raises before the optimizer runs. A device runs what the host has queued.
        if device.type != "cpu" and trainer.world_size > 1 and not collectives_have_succeeded(device):
            return "the device may have applied the gradients of an all-reduce that did not finish"
        return None

    def buffers_before_step(self) -> dict[str, Tensor]:
        return self._copies if self._is_in_step else {}

    @property
    def _is_in_step(self) -> bool:
        return self._started_at == (self._trainer.current_epoch, self._trainer.global_step)

    def _present_marks(self) -> list[tuple[int, int]]:
        return [change_mark(each) for each in _tensors(self._watched).values()]


def _tensors(places: dict[str, tuple[nn.Module, str]]) -> dict[str, Tensor]:
    """A module may replace a tensor, or drop it."""
    values = {key: getattr(owner, name, None) for key, (owner, name) in places.items()}
    return {key: each for key, each in values.items() if isinstance(each, Tensor)}
