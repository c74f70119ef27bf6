"""A sharded model at the strategy's methods."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.sharded import (
    SHARDED,
    Unit,
    holding,
    is_dtensor,
    layer_sync,
    reporting_gathers,
    reshard,
    seed_workers_by,
    units_in,
    watching_gathers,
    without_inference_mode,
)
from lightning_distplug.component import Component, Groups
from lightning_distplug.data.digests import DIGESTED_STEPS, digest
from lightning_distplug.data.in_turn import HAS_PEERS
from lightning_distplug.data.whole_tensors import made_whole
from lightning_distplug.lockstep.peers import Peers
from lightning_distplug.sharding import gradients
from lightning_distplug.sharding.automatic import (
    Rest,
    accept_whole_weights,
    marks_of_gathered,
    rest_of,
    shard_automatically,
)
from lightning_distplug.sharding.precision import is_bf16_mixed, use_bfloat16
from lightning_distplug.sharding.refusals import refuse_trainer_options

Proceed = Callable[..., Any]


class Sharding(Component):
    """
    Args:
        prepare: Called once the module is sharded, before its optimizers are made.

    Attributes:
        replicated: The parameters that FSDP does not manage.
    """

    def __init__(self, trainer: pl.Trainer, groups: Groups, prepare: Callable[[], None]) -> None:
        super().__init__(trainer, groups)
        self._prepare, self._data = prepare, Channel(groups.data)
        self._peers = Peers(groups.peers, trainer.strategy.root_device)
        self._rest: Rest | None = None
        self._units: list[Unit] = []
        self._marks: dict[str, str | None] = {}
        self._marked_at = -1
        self._sharded_names: set[str] = set()
        self.replicated: dict[str, Tensor] = {}

    def start(self, run: ExitStack) -> None:
        self._run = run
        run.enter_context(reporting_gathers())
        run.enter_context(without_inference_mode(self.trainer))
        run.enter_context(holding(HAS_PEERS, self._peers.exist))
        self._peers.align_random_state()

    def setup(self, proceed: Proceed, trainer: pl.Trainer) -> None:
        module, plugin = trainer.lightning_module, trainer.precision_plugin
        refuse_trainer_options(trainer)
        was_sharded_by_us = rest_of(module) is not None
        self._shard(module)
        self._rest = rest = rest_of(module)
        self._units = units_in(self._rest or module)
        self._prepare()
        with ExitStack() as stack:
            if self._rest is not None:  # Lightning insists on the hook
                stack.enter_context(SHARDED.set(module, "configure_model", lambda: None))
            proceed(trainer)
        if self._rest is not None:
            self._rest.to(trainer.strategy.root_device)  # FSDP then takes note of what Lightning has converted
            self._rest(lambda: None)  # the first unit to run becomes FSDP's root
        reshard(self._units)
        if rest is not None and not was_sharded_by_us:
            accept_whole_weights(module)
        if rest is not None and is_bf16_mixed(plugin):
            use_bfloat16(rest.bfloat16_blocks, plugin, lambda: rest.is_running, self._run)
        self._peers.align_random_state()
        self._sharded_names = {name for name, each in module.named_parameters() if is_dtensor(each)}
        self.replicated = gradients.replicated_parameters(module, self._units, self._data)
        if gradients.lie_on_several_meshes(module.parameters()):
            self._run.enter_context(SHARDED.set(plugin, "clip_grad_by_norm", gradients.clip_by_norm))
            self._run.enter_context(SHARDED.set(plugin, "clip_grad_by_value", gradients.clip_by_value))
        if trainer.state.fn == "fit":
            self._require_equal_copies()

    def _shard(self, module: pl.LightningModule) -> None:
        strategy: Any = self.trainer.strategy
        is_sharded = bool(rest_of(module) or units_in(module)) or any(map(is_dtensor, module.parameters()))
        if self._peers.exist and not is_sharded:
            if not from_lightning(module, "utilities.model_helpers.is_overridden")("configure_model", module):
                raise ValueError(
                    "Tensor parallelism needs a plan for the layers. Call `parallelize_module` in the module's "
                    '`configure_model`, or set strategy="distplug_fsdp" to have it sharded for you.'
                )
        elif not is_sharded:
            if layer_sync(strategy) is not None:
                layer_sync(strategy).apply(module)
            mesh, plugin = strategy.device_mesh["data_parallel"], strategy.precision_plugin
            shard_automatically(module, mesh, self._data, strategy.root_device, is_bf16_mixed(plugin))
        elif layer_sync(strategy) is not None and rest_of(module) is None:
            raise ValueError(
                "sync_batchnorm=True comes too late for a module that shards itself. Call "
                "`nn.SyncBatchNorm.convert_sync_batchnorm` in `configure_model`, before the sharding."
            )

    def _require_equal_copies(self) -> None:
        own = {name: digest(each.data) for name, each in self.replicated.items() if not is_dtensor(each)}
        first, *others = share(Channel(self.group), "sharding", own)
        for name, mark in first.items():
            if ranks := [rank for rank, theirs in enumerate(others, 1) if theirs.get(name, mark) != mark]:
                raise CollectiveError(
                    f"The parameter {name!r} is not sharded, and on {name_ranks(ranks)} it differs from rank 0's. Call "
                    "`seed_everything` with one seed before the module is built. If it is to differ, list it in the "
                    "module's `_ddp_params_and_buffers_to_ignore`."
                )

    def process_dataloader(self, proceed: Proceed, loader: Any) -> Any:
        loader = proceed(loader)
        if self._peers.exist:  # Lightning would seed the workers by the global rank
            seed_workers_by(loader, self._data.me)
        return loader

    def batch_to_device(self, proceed: Proceed, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._peers.note_batch(batch, str(self.trainer.state.stage))
        return proceed(batch, *args, **kwargs)

    def _step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        self._peers.require_same_batch()
        step = partial(proceed, *args, **kwargs)
        return step() if self._rest is None else self._rest(step)

    def validation_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        if self._rest is not None:
            with watching_gathers(None):  # every rank does this, so it does not show that the step calls the model
                self._rest(lambda: None)
        return self._step(proceed, *args, **kwargs)

    test_step = validation_step

    def predict_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        return made_whole(self.validation_step(proceed, *args, **kwargs))

    def training_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        module, step = self.trainer.lightning_module, self.trainer.global_step
        if not module.automatic_optimization:  # such a step may freeze parameters, and step the optimizer, at any point
            self._peers.require_same_batch()
            return proceed(*args, **kwargs)

        def watched() -> Any:
            if self._rest is not None and step in DIGESTED_STEPS and step != self._marked_at:
                self._marks, self._marked_at = marks_of_gathered(module, self._sharded_names), step
            return proceed(*args, **kwargs)

        return self._step(watched)

    def backward(self, proceed: Proceed, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._marks:
            self._require_unchanged()
        if self._rest is not None and not self.trainer.lightning_module.automatic_optimization:
            self._rest(lambda: loss)  # FSDP's hook on it ends the backward pass
        result = proceed(loss, *args, **kwargs)
        gradients.average_gradients(self.replicated, self._data)
        return result

    def _require_unchanged(self) -> None:
        before, now, self._marks = self._marks, marks_of_gathered(self.trainer.lightning_module, self._marks), {}
        if changed := [name for name, mark in before.items() if now.get(name, mark) != mark]:
            raise RuntimeError(
                f"{changed[0]!r} was changed between the start of training_step and the backward pass. It is a "
                "gathered copy then, so the change would be lost. Make it in `on_train_batch_end`."
            )

    def optimizer_step(self, proceed: Proceed, optimizer: Any, closure: Proceed, *args: Any, **kwargs: Any) -> Any:
        def then_reshard() -> Any:
            loss, self._marks = closure(), {}
            reshard(self._units)  # without a backward pass, a unit would stay whole and miss the update
            return loss

        gradients.step_one_by_one(optimizer)
        return proceed(optimizer, then_reshard, *args, **kwargs)

    @contextmanager
    def block_backward_sync(self, proceed: Proceed) -> Iterator[None]:
        """This is around a step that only accumulates."""
        with proceed():
            yield
        if self._rest is not None:
            self._rest.reshard()  # type: ignore[operator]

    def teardown(self, proceed: Proceed) -> None:
        if not self.trainer.interrupted:
            reshard(self._units)
        proceed()

    def lightning_module_state_dict(self, proceed: Proceed) -> Any:
        reshard(self._units)
        return proceed()
