"""A hook that runs after the step's round may set `trainer.should_stop`. If all ranks do, no further step may run.

The next round would tell them one step too late. So the ranks send another message, which only those that wish to stop
wait for. A wish of only some ranks still acts one step later, since the others have gone on by then.
"""

import lightning.pytorch as pl

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.namespaces import is_lightning
from lightning_distplug.lockstep.rounds import Round

_LATE_HOOKS = "on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"
_KNOWN_PACKAGES = "lightning.", "pytorch_lightning.", "lightning_distplug."


class LateStops:
    """It sends nothing in a fit whose late hooks are all known not to stop it, as a progress bar's are."""

    def __init__(self, trainer: pl.Trainer, channel: Channel) -> None:
        self._trainer, self._channel = trainer, channel
        owners = [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]
        self._is_possible = not channel.peers or any(map(_may_stop_late, owners))
        self._unread: Round | None = None

    def all_wish_to_stop(self) -> bool:
        """All ranks call this after a step's last hook."""
        if not self._is_possible:
            return False
        self.finish()
        wish = bool(self._trainer.should_stop)
        self._unread = Round(self._channel, "the last hook of a training step", wish)
        return wish and all(self._unread.notes())

    def finish(self) -> None:
        if self._unread is not None:
            unread, self._unread = self._unread, None
            unread.notes()


def _may_stop_late(owner: object) -> bool:
    if is_lightning(owner, "Timer") or is_lightning(owner, "_LRCallback"):
        return True
    packages = (getattr(getattr(owner, hook), "__module__", None) or "" for hook in _LATE_HOOKS)
    return not all(package.startswith(_KNOWN_PACKAGES) for package in packages)
