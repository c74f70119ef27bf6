"""One exact run of an evaluation loop: which part acts at which point of it."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_distplug.adapters.monai import exact_monai_metrics
from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.attendance import taking_roll
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group
from lightning_distplug.compat.loaders import is_indexed
from lightning_distplug.compat.loops import ObservedEvaluationLoop, ObservedLoop, ObservedPredictionLoop
from lightning_distplug.compat.metrics import forget_results, row_types, type_empty_states
from lightning_distplug.compat.trainer_state import run_store, strategy_timeout
from lightning_distplug.evaluation.assignment import Assignment
from lightning_distplug.evaluation.buffers import rank_zero_buffers, sync_as_ddp_would
from lightning_distplug.evaluation.data_checks import DataChecks
from lightning_distplug.evaluation.layout_choice import LayoutChoice, user_state
from lightning_distplug.evaluation.logged_values import EPOCH_VALUES, LoggedValues
from lightning_distplug.evaluation.predictions import Predictions
from lightning_distplug.evaluation.warn_once import WarnOnce
from lightning_distplug.lockstep.calls import Calls
from lightning_distplug.lockstep.heartbeat import Heartbeat
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.lockstep.stand_in import standing_in
from lightning_distplug.lockstep.sync_points import Phase, Position, Stage, SyncPoints
from lightning_distplug.sharding.streams import sample_count


class Options(NamedTuple):
    eval_batches: str
    exact_predict: bool
    shard_streams: bool


class ExactEvaluation:
    """Observes a loop, from the strategy's setup to its teardown."""

    _calls: Calls

    def __init__(self, group: Group, signals: Signals, options: Options, loop: ObservedLoop) -> None:
        self._loop, self._group, self._signals = loop, group, signals
        self._channel, self._warn = Channel(group), WarnOnce()
        self._checks = DataChecks(self._channel, self._warn)
        self._assignment = Assignment(loop, self._channel, self._checks, options.shard_streams)
        self._choice = LayoutChoice(options.eval_batches, loop, self._warn)
        self._predictions: Predictions | None = None
        if options.exact_predict and isinstance(loop, ObservedPredictionLoop):
            if options.eval_batches == "global":
                raise ValueError("exact_predict=True needs one device's batches. Leave out eval_batches='global'.")
            self._predictions = Predictions(loop, self._channel, self._assignment)
        self._points = SyncPoints(group, signals)
        self._values: LoggedValues | None = None
        self._heartbeat: Heartbeat | None = None
        self._store = run_store(loop.trainer, "evaluation") if self._channel.peers else None
        self._runs = 0
        self._until_run_ends = ExitStack()
        self._steps_before_loader = self._points.steps
        self._batch: Any = None  # the running step's, to lend to a rank that stands in

    @property
    def among_steps(self) -> bool:
        return self._points.among_steps

    def prepare_loader(self, loader: Any, as_on_one_device: Callable[[Any], Any]) -> Any:
        return self._assignment.prepare_loader(loader, as_on_one_device)

    def on_loaders_prepared(self) -> None:
        self._assignment.on_loaders_prepared()

    def before_iterating(self, again: bool) -> None:
        if not again:
            self._assignment.draw()
        self._assignment.assign(self._choice.layout, splits_batches=self._predictions is None)

    @contextmanager
    def running(self) -> Iterator[None]:
        points = self._points = SyncPoints(self._group, self._signals)
        self._calls = Calls(points, self)
        self._runs += 1
        if self._store is not None:
            store = dist.PrefixStore(str(self._runs), self._store)
            timeout = strategy_timeout(self._loop.trainer).total_seconds()
            self._heartbeat = Heartbeat(points, self._signals, store, timeout)
        with ExitStack() as stack:
            for context in (self._until_run_ends, self._signals.deferred(), exact_monai_metrics()):
                stack.enter_context(context)  # type: ignore[arg-type]
            stack.enter_context(self._calls.intercepted() if self._channel.peers else taking_roll(None))
            if isinstance(self._loop, ObservedEvaluationLoop):
                self._values = LoggedValues(self._loop, points, self._calls, self._warn)
                self._loop.results.before_read = self._values.before_read
                stack.callback(setattr, self._loop.results, "before_read", None)
            try:
                yield
            except CollectiveError as error:
                points.pass_on(error)
                raise
            else:
                points.wait_for_all()
            finally:
                points.position, self._batch = Position(Stage.AFTER_STEPS), None
                self._choice.after_first_step()

    def before_start_hooks(self) -> None:
        trainer: Any = self._loop.trainer
        if isinstance(model := trainer.strategy.model, DistributedDataParallel):
            self._until_run_ends.enter_context(rank_zero_buffers(self._channel, model, trainer.callbacks))

    def before_steps(self, again: bool) -> None:
        if not again:
            self._points.wait_for_all()  # a start hook's collectives come first
            if isinstance(model := self._loop.trainer.strategy.model, DistributedDataParallel):
                sync_as_ddp_would(self._channel, model)
            loaders = self._assignment.shards[:1] if self._loop.is_sequential else self._assignment.shards
            self._choice.before_steps(bool(self._channel.peers) and all(each is not None for each in loaders))
        elif self._values is not None:
            self._values.samples.clear()
            self._values.steps.clear()
        if self._values is not None:
            self._values.has_odd_batches = self._assignment.has_odd_batches
        self._points.position, self._points.own_steps = Position(Stage.STEPS), 0
        self._steps_before_loader = [0] * self._channel.size

    def before_step(self, batch: Any, loader: int) -> None:
        points = self._points
        if points.own_steps:
            self._choice.after_first_step()
        self._close_loaders_before(loader)
        if self._heartbeat is not None:
            self._heartbeat.between_steps()
        step = points.own_steps - self._steps_before_loader[self._channel.me]
        points.position = Position(Stage.STEPS, loader, step=step + 1)
        points.own_steps += 1
        self._batch = copy.copy(batch) if isinstance(batch, (dict, list, UserDict)) else batch  # steps pop entries
        self._checks.see_batch(self._assignment.loaders[loader], step, batch)
        samples = self._sample_count(batch, loader, step)
        if self._values is not None and self._loop.results is not None:
            self._values.samples[loader] += samples
            self._values.steps[loader] += 1
            self._loop.results.forget_step_values()
        if self._predictions is not None:
            self._predictions.add_step(loader, step)

    def batch_number(self, loader: int, step: int) -> int:
        return step if self._predictions is None else self._predictions.number(loader, step)

    def after_step_method(self) -> None:
        """Merge per-step values before the batch-end hooks can read them."""
        if self._values is not None:
            self._values.sync_step_values()
        self._points.position = self._points.position._replace(phase=Phase.BATCH_END)

    def on_talk(self) -> None:
        if any(each is not None for each in self._assignment.shards):
            self._choice.on_talk(self._points.notes)

    def stand_in(self, position: Position, lender: int, ranks: list[int]) -> None:
        points, me = self._points, self._channel.me
        batch = share(self._channel, "a stand-in step", self._batch if me == lender else None)[lender]
        if me not in ranks:
            return
        waiting_at, before = points.position, user_state(self._loop)
        points.position, self._calls.standing_in = position._replace(phase=Phase.STEP), True
        try:
            with standing_in(self._loop.trainer):
                self._loop.run_stand_in(batch, position.step - 1, position.loader)
        finally:
            points.position, self._calls.standing_in = waiting_at, False
        before.restore()

    def after_steps(self) -> None:
        self._close_loaders_before(len(self._assignment.shards) if self._loop.is_sequential else 1)
        self._points.position, self._batch = Position(Stage.AFTER_STEPS), None
        module = self._loop.trainer.lightning_module
        forget_results(module, everywhere=True)
        type_empty_states(module, self._points.wait_for_all(content=row_types(module)).values())
        if self._predictions is not None:
            self._predictions.join()

    def epoch_end_hooks(self) -> AbstractContextManager[Any]:
        return self._values.means if self._values is not None and self._channel.peers else nullcontext()

    def after_epoch_end_hooks(self) -> None:
        self._points.wait_for_all()

    def _close_loaders_before(self, end: int) -> None:
        loop, points = self._loop, self._points
        for index in range(points.position.loader, end):
            before = self._steps_before_loader
            if self._heartbeat is not None:
                self._heartbeat.before_waiting()
            if isinstance(loop, ObservedEvaluationLoop):
                loop.select_loader(index)
                # As on one device, a sanity check computes nothing for each loader.
                keys = [] if loop.trainer.sanity_checking else loop.results.unmerged_epoch_keys()
                points.wait_for_all(EPOCH_VALUES, keys)
            else:
                points.wait_for_all()
            after = self._steps_before_loader = points.steps
            steps = [stop - start for start, stop in zip(before, after, strict=True)]
            if not is_indexed(self._assignment.loaders[index]) and self._channel.peers:
                starts = share(self._channel, "exact evaluation", self._checks.take_first_batches())
                self._checks.compare_streams(index, self._assignment.loaders[index], dict(enumerate(starts)))
            if isinstance(loop, ObservedEvaluationLoop) and (any(steps) or index == 0):
                loop.close_loader(index, max(steps) - steps[self._channel.me])

    def _sample_count(self, batch: Any, loader: int, step: int) -> int:
        shard = self._assignment.shards[loader]
        if shard is not None and not shard.was_iterated:
            raise ValueError(
                f"{type(shard.loader).__name__} does not draw from its `batch_sampler` when it is iterated, so every "
                "rank would see all data. Use a plain DataLoader, or `DistPlugStrategy(exact_eval=False)`."
            )
        if shard is not None and shard.yields_lists and shard.batches and step < len(shard.batches):
            return len(shard.batches[step])
        return sample_count(batch) or 1
