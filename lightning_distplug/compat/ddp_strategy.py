"""The private methods of Lightning's `DDPStrategy` that our strategy replaces."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_distplug.compat.namespaces import extended, is_lightning

if TYPE_CHECKING:
    _DDPStrategy = DDPStrategy
else:
    _DDPStrategy = object  # each namespace's `DistPlugStrategy` supplies its own


class DDPOverrides(_DDPStrategy):
    spawn_launcher_mixin: type  # stands before Lightning's launcher of spawned and forked ranks

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        """Build DDP on the stream that the steps run on.

        Lightning builds it on a new side stream, which nothing waits for. DDP's hooks then keep each parameter's
        gradient on that stream, and the broadcast of the weights can overtake an optimizer step that is still queued.
        """
        return DistributedDataParallel(module=model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if is_lightning(self._launcher, "_MultiProcessingLauncher"):
            launcher_class = extended(type(self._launcher), self.spawn_launcher_mixin)
            self._launcher = launcher_class(self, start_method=self._start_method)


def keep_predictions(trainer: Any) -> None:
    """Have the prediction loop return its list. The public setter refuses that in a spawned or forked rank."""
    trainer.predict_loop._return_predictions = True
