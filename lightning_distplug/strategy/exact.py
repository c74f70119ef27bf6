"""Wire exact evaluation into the strategy."""

from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_distplug._lightning.loops import observing
from lightning_distplug._lightning.replacing import replaced
from lightning_distplug._lightning.trainer_state import convert_to_tensors, in_training_batch
from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import gather
from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.evaluation.all_gather import all_gather
from lightning_distplug.evaluation.metrics import exact_metrics
from lightning_distplug.evaluation.run import ExactEvaluation
from lightning_distplug.strategy.optimized import OptimizedStrategy

_REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "mean": torch.sum, "avg": torch.sum}


class ExactStrategy(OptimizedStrategy):
    """Evaluates each sample once. In a step, its collectives run among the ranks that have that step."""

    def __init__(self, *, exact_eval: bool = True, **kwargs: Any) -> None:
        if not isinstance(exact_eval, bool):
            raise TypeError(f"exact_eval={exact_eval!r} is not a bool. Pass True or False.")
        super().__init__(**kwargs)
        self.exact_eval = exact_eval
        self._evaluation: ExactEvaluation | None = None
        self._until_teardown = ExitStack()

    def setup(self, trainer: pl.Trainer) -> None:
        self._until_teardown.close()
        if self.exact_eval:
            enter = self._until_teardown.enter_context
            enter(replaced(self, "_evaluation", enter(observing(trainer, ExactEvaluation))))
            enter(exact_metrics())
            # Lightning's makes a call for each tensor, and lists of per-step results differ in length.
            enter(replaced(pl.LightningModule, "all_gather", _module_all_gather))
        super().setup(trainer)

    def teardown(self) -> None:
        self._until_teardown.close()
        super().teardown()

    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        if self._evaluation is None or self.lightning_module is None:
            return super().validation_step(*args, **kwargs)
        # Not through DDP's forward, whose broadcast a rank without data would miss.
        with self.precision_plugin.val_step_context():
            return self._after_step(self.lightning_module.validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._after_step(super().test_step(*args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._after_step(super().predict_step(*args, **kwargs))

    @untraced
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not self._takes_uneven_data:
            return super().all_gather(tensor, group, sync_grads)
        return all_gather(Channel.open(group), tensor, self.root_device, sync_grads)

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: ReduceOp | str | None = "mean") -> Tensor:
        name = str(getattr(reduce_op, "name", reduce_op)).lower()
        if not (self._among_steps and isinstance(tensor, Tensor) and name in _REDUCTIONS):
            return super().reduce(tensor, group, reduce_op)
        stacked = gather(tensor.unsqueeze(0), group=group)
        reduced = _REDUCTIONS[name](stacked, 0)  # type: ignore[operator]
        return tensor.copy_(reduced / len(stacked) if name in ("mean", "avg") else reduced)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not self._among_steps:
            return super().reduce_boolean_decision(decision, all)
        return (min if all else max)(gather([bool(decision)]))

    @untraced
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._among_steps:
            Channel.open()
        else:
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if not self._among_steps:
            return super().broadcast(obj, src)
        if sent := gather([obj] if self.global_rank == src else []):
            return sent[0]
        raise CollectiveError(
            f"broadcast: rank {src} has no such evaluation step. Broadcast before the steps, or set "
            "`DistPlugStrategy(exact_eval=False)` to pad the data as stock DDP does."
        )

    @property
    def _among_steps(self) -> bool:
        return self._evaluation is not None and self._evaluation.among_steps

    @property
    def _takes_uneven_data(self) -> bool:
        # Training batches are even, and checking their sizes would make the host wait for the GPU.
        module = self.lightning_module
        return self._evaluation is not None and module is not None and not in_training_batch(module.trainer)

    def _after_step(self, output: Any) -> Any:
        if self._evaluation is not None:
            self._evaluation.after_step_method()
        return output


_stock_all_gather = pl.LightningModule.all_gather


def _module_all_gather(module: pl.LightningModule, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
    strategy = module.trainer.strategy
    if not (isinstance(strategy, ExactStrategy) and strategy._takes_uneven_data):
        return _stock_all_gather(module, data, group, sync_grads)
    return strategy.all_gather(convert_to_tensors(data, module.device), group, sync_grads)
