"""The private methods of Lightning's strategies that ours replace."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    _DDPStrategy = DDPStrategy
    _ParallelStrategy = ParallelStrategy
else:
    _DDPStrategy = _ParallelStrategy = object  # each of our strategies supplies its own, from either namespace


class StrategyOverrides(_ParallelStrategy):
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        self.on_launcher_made()

    def on_launcher_made(self) -> None:
        """Act once Lightning has made the strategy's launcher, or has found that it needs none."""


class DDPOverrides(_DDPStrategy):
    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        """Build DDP on the stream that the steps run on.

        Lightning builds it on a new side stream, which nothing waits for. DDP's hooks then keep each parameter's
        gradient on that stream, and the broadcast of the weights can overtake an optimizer step that is still queued.
        """
        return DistributedDataParallel(module=model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)


def wrap_launch(launcher: Any, around: Callable[..., Any]) -> None:
    """Have the Trainer call `around(launch, ...)` where it would call `launch(...)` of a launcher that is ours."""
    launcher.launch = partial(around, launcher.launch)


def keep_predictions(trainer: Any) -> None:
    """Have the prediction loop return its list. The public setter refuses that in a spawned or forked rank."""
    trainer.predict_loop._return_predictions = True
