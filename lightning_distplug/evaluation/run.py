"""One exact run of an evaluation loop: which part acts at which point of it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_distplug.adapters.monai import exact_monai_metrics
from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.participants import among
from lightning_distplug.compat.loops import ObservedEvaluationLoop, ObservedLoop, ObservedPredictionLoop
from lightning_distplug.compat.metrics import fingerprinted_metrics, forget_results, row_types, type_empty_states
from lightning_distplug.compat.object_gathers import ObjectGathers
from lightning_distplug.compat.sharded import live_units, reshard, watching_gathers
from lightning_distplug.compat.trainer_state import run_store, shards_data, strategy_timeout
from lightning_distplug.component import Groups
from lightning_distplug.data.fingerprint import Fingerprint
from lightning_distplug.data.random_state import RandomState
from lightning_distplug.data.streams import samples_in
from lightning_distplug.evaluation.assignment import AssignedLoader, Assignment
from lightning_distplug.evaluation.buffers import rank_zero_buffers, sync_as_ddp_would, sync_statistics
from lightning_distplug.evaluation.data_checks import DataChecks
from lightning_distplug.evaluation.last_batches import SeenCalls
from lightning_distplug.evaluation.logged_values import EvaluationValues
from lightning_distplug.evaluation.merged_rows import make_all_plain
from lightning_distplug.evaluation.own_state import warning_of_changes
from lightning_distplug.evaluation.passes import EvaluationPass
from lightning_distplug.evaluation.predictions import Predictions
from lightning_distplug.evaluation.random_state import realign
from lightning_distplug.evaluation.same_samples import SameSamples
from lightning_distplug.evaluation.zipped_lists import LOST_ROWS, ZippedLists
from lightning_distplug.lockstep.calls import Calls
from lightning_distplug.lockstep.heartbeat import Heartbeat
from lightning_distplug.lockstep.layers import Layers
from lightning_distplug.lockstep.lending import lend, spare
from lightning_distplug.lockstep.peers import Peers
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.lockstep.stand_in import StandIns
from lightning_distplug.lockstep.sync_points import Phase, Stage, SyncPoints, SyncPosition
from lightning_distplug.warn_once import WarnOnce


class EvaluationOptions(NamedTuple):
    eval_batches: str
    exact_predict: bool
    shard_streams: bool


class ExactEvaluation:
    """Observes a loop, from the strategy's setup to its teardown.

    Attributes:
        passes: What the loop iterates over, for each loader.
    """

    same_samples: SameSamples
    _calls: Calls
    _stand_ins: StandIns
    _zipped_lists: ZippedLists
    _random_before: list[dict[str, int]]

    def __init__(self, groups: Groups, signals: Signals, options: EvaluationOptions, loop: ObservedLoop) -> None:
        self._loop, self._signals, self._until_teardown = loop, signals, ExitStack()
        channel = self._channel = Channel(groups.control)
        self._groups, self._data = groups, Channel(groups.data)
        self._peers = Peers(groups.peers, loop.trainer.strategy.root_device)
        self._layers: Layers | None = None
        self._warn = WarnOnce()
        self.checks = DataChecks(channel, self._warn)
        numbers_batches = options.exact_predict and isinstance(loop, ObservedPredictionLoop)
        if numbers_batches and options.eval_batches == "global":
            raise ValueError("exact_predict=True needs one device's batches. Leave out eval_batches='global'.")
        layout = "whole" if numbers_batches else options.eval_batches
        self._assignment = Assignment(loop, channel, self._data, self.checks, layout, options.shard_streams)
        self._assignment.splits_batches = not numbers_batches
        self._until_teardown.callback(self._assignment.release)
        self._predictions = Predictions(loop, groups, self._assignment) if numbers_batches else None
        self._points = SyncPoints(channel, signals)
        self._values: EvaluationValues | None = None
        self._heartbeat: Heartbeat | None = None
        self._store = run_store(loop.trainer, "evaluation") if channel.peers else None
        self._random = RandomState(loop.trainer.strategy.root_device)
        self._runs = 0
        self._shown_total: float = 0
        self._until_run_ends = ExitStack()
        self._steps_before_loader = self._points.steps
        self._batch: Any = None  # the running step's, to lend to a rank that stands in
        self.passes: list[EvaluationPass] = []

    def close(self) -> None:
        self._until_teardown.close()

    @property
    def among_steps(self) -> bool:
        return self._points.among_steps

    def can_stand_in(self, position: SyncPosition) -> bool:
        # In predict, a stand-in runs none of the user's batch hooks, so it would not reach a call that they make.
        is_reached = position.phase == Phase.STEP or not self._loop.trainer.predicting
        return is_reached and not self._loop.steps_fetch_for_themselves

    def prepare_loader(self, loader: Any, as_on_one_device: Callable[[Any], Any]) -> Any:
        return self._assignment.prepare_loader(loader, as_on_one_device)

    def on_loaders_prepared(self, loaders: list[Any]) -> list[Any]:
        self.passes = []
        return self._assignment.on_loaders_prepared(loaders)

    def before_iterating(self, loaders: list[Any]) -> list[EvaluationPass]:
        assignment, loop = self._assignment, self._loop
        self.passes = self.passes or [  # kept for their persistent workers
            EvaluationPass(assignment, index, loader, self._before_loader, self._before_end)
            for index, loader in enumerate(loaders)
        ]
        for each in self.passes:
            each.follow_changes()  # before the batches are planned
        assignment.start_run()
        for each, part in zip(self.passes, assignment.parts, strict=True):
            is_dealt = self._peers.exist and part.shard is not None
            each.fingerprint = Fingerprint() if part.may_have_copies and not is_dealt else None
        self.same_samples = self._new_same_samples(
            list(zip(assignment.parts, self.passes, strict=True)), loop.is_sequential
        )
        return self.passes

    def _new_same_samples(
        self, loaders: list[tuple[AssignedLoader, EvaluationPass]], is_sequential: bool
    ) -> SameSamples:
        return SameSamples(self._loop.trainer, loaders, is_sequential, self._groups.place, self._warn)

    @contextmanager
    def running(self) -> Iterator[None]:
        loop, points = self._loop, SyncPoints(self._channel, self._signals)
        self._points, self._stand_ins, self._runs = points, StandIns(loop.trainer), self._runs + 1
        self.same_samples = self._new_same_samples([], is_sequential=True)
        self._calls = Calls(points, self, self._until_run_ends, self._groups)
        self._zipped_lists = ZippedLists()
        self._peers.align_random_state()
        if self._groups.is_sharded and self._channel.peers:
            self._layers = Layers(points)
        elif self._store is not None:
            store = dist.PrefixStore(str(self._runs), self._store)
            timeout = strategy_timeout(loop.trainer).total_seconds()
            self._heartbeat = Heartbeat(points, self._calls, self._signals, store, timeout)
        with (
            self._until_run_ends as stack,
            self._signals.deferred(),
            exact_monai_metrics(),
            fingerprinted_metrics(lambda metric: self.same_samples.key_of_metric(metric)),
            among(self._calls if self._channel.peers else None),
            watching_gathers(None if self._layers is None else self._layers.before_gather),
        ):
            if isinstance(loop, ObservedEvaluationLoop):
                self._values = EvaluationValues(loop, points, self._warn, lambda: self.same_samples)
                stack.callback(setattr, loop.results, "before_read", None)
            try:
                yield
            except CollectiveError as error:
                points.pass_on(error)
                raise
            else:
                lost_rows = points.wait_for_all(content=self._zipped_lists.lost_rows)
                self._reshard()
                if any(lost_rows.values()):
                    raise CollectiveError(LOST_ROWS)
                self._warn_of_gathered_objects()
            finally:
                points.position, self._batch = SyncPosition(Stage.AFTER_STEPS), None
                make_all_plain()

    @property
    def _lacks_stocks_padding(self) -> bool:
        is_uneven = any(part.shard is not None and not part.is_even for part in self._assignment.parts)
        return is_uneven and not self._loop.trainer.predicting

    def _warn_of_gathered_objects(self) -> None:
        """`ZippedLists` cannot follow arrays, tensors or copies of the lists."""
        if self._calls.hooks_gathered_objects and self._lacks_stocks_padding:
            self._warn(
                "A hook has gathered objects with torch.distributed. Exact evaluation does not pad the data, so the "
                "ranks' lists of results may differ in length, and interleaving them with `zip` would lose the last "
                "rows. `lightning_distplug.gather` joins such lists, and `GatherOutputs` gives the dataset's order."
            )

    def before_start_hooks(self) -> None:
        trainer: Any = self._loop.trainer
        self._watch_calls_if_uneven()
        if isinstance(model := trainer.strategy.model, DistributedDataParallel):
            # With both options off, the user has said that each rank has its own data and its own statistics of it.
            if model.broadcast_buffers or shards_data(trainer):
                self._until_run_ends.enter_context(rank_zero_buffers(self._channel, model, trainer.callbacks))
        elif self._groups.is_sharded:
            with among(None):
                sync_statistics(self._data, model)

    def before_steps(self) -> None:
        # A start hook's collectives come first.
        self._random_before = list(self._points.wait_for_all(content=self._random.checksums()).values())
        self._assignment.plan_ahead()
        if isinstance(model := self._loop.trainer.strategy.model, DistributedDataParallel):
            sync_as_ddp_would(self._channel, model)
        self._points.position, self._points.own_steps = SyncPosition(Stage.STEPS), 0
        self._steps_before_loader = [0] * self._channel.size
        self._calls.start_steps()

    def before_step(self, batch: Any, loader: int) -> None:
        points, part = self._points, self._assignment.parts[loader]
        self._watch_calls_if_uneven()
        self._close_loaders_before(loader)
        if self._heartbeat is not None:
            self._heartbeat.between_steps()
        step = points.own_steps - self._steps_before_loader[self._channel.me]
        points.position = SyncPosition(Stage.STEPS, loader, step=step + 1)
        points.own_steps += 1
        self._batch = spare(batch) if self._calls.sees_raw_calls or self._layers else None
        self._meet_for_step()
        self._show_step(loader, step + 1)
        if self._values is not None:
            self.same_samples.start_loader(loader)
            planned = () if part.shard is None or not part.shard.yields_lists else part.shard.planned()
            samples = len(planned[step]) if step < len(planned) else samples_in(batch, part.loader)
            self._values.before_step(loader, samples, is_own_share=not part.is_even_under_stock)
        if self._predictions is not None:
            self._predictions.add_step(loader, step)

    def _show_step(self, loader: int, step: int) -> None:
        """Keep the progress bar's total right. It reads that at the first step, and the count may grow later."""
        if not self._loop.is_sequential:  # combined loaders have a count each, and none is the number of steps
            return
        counts = self._loop.batch_counts
        shard = self._assignment.parts[loader].shard
        steps = step if shard is None else max(step, len(shard.planned()))
        if steps > counts[loader]:
            self._until_run_ends.callback(counts.__setitem__, loader, counts[loader])
            counts[loader] = steps
        shown, self._shown_total = self._shown_total, counts[loader]
        if step > 1 and shown != counts[loader] and (bar := self._loop.trainer.progress_bar_callback) is not None:
            bar.reset_dataloader_idx_tracker()

    def _meet_for_step(self) -> None:
        if self._layers is not None:
            self._calls.meet_for_step()
            self._layers.start_step()

    def _reshard(self) -> None:
        """FSDP keeps its root whole after a forward pass. A hook that swaps weights must find the shards."""
        if self._groups.is_sharded:
            reshard(live_units())

    def batch_number(self, loader: int, step: int) -> int:
        return step if self._predictions is None else self._predictions.number(loader, step)

    def batch_indices(self, loader: Any) -> Any:
        shard = next((each.shard for each in self._assignment.parts if each.loader is loader), None)
        return shard if shard is not None and shard.whole.batch_sampler is not None else None

    def after_step_method(self) -> None:
        """Merge per-step values before the batch-end hooks can read them."""
        if self._values is not None:
            self._values.sync_step_values()
        self._points.position = self._points.position._replace(phase=Phase.BATCH_END)

    def stand_in(self, position: SyncPosition, lender: int, ranks: list[int]) -> None:
        points, trainer = self._points, self._loop.trainer
        batch = lend(self._channel, self._batch, [lender], ranks)
        if self._channel.me not in ranks:
            return
        waiting_at = points.position
        points.position, self._calls.standing_in = position._replace(phase=Phase.STEP), True
        try:
            self._meet_for_step()
            if not trainer.predicting:  # where a stand-in runs no hook of the progress bar
                self._show_step(position.loader, position.step)
            with self._stand_ins.step(), warning_of_changes(trainer):
                self._loop.run_stand_in(batch, position.step - 1, position.loader)
        except IndexError as error:
            raise IndexError(
                f"{error}\nThis rank had no batch for the step, and ran it on a repeated one so that it could take "
                "part in a collective. `lightning_distplug.gather` leaves such rows out. To find a rank's own rows in "
                "its result, pass `with_offset=True` instead of computing `rank * len(rows)`."
            ) from error
        finally:
            points.position, self._calls.standing_in = waiting_at, False

    def after_steps(self) -> None:
        self._close_loaders_before(len(self._assignment.parts) if self._loop.is_sequential else 1)
        self._points.position, self._batch = SyncPosition(Stage.AFTER_STEPS), None
        module = self._loop.trainer.lightning_module
        self._reshard()
        forget_results(module, everywhere=True)
        fingerprints = [None if each.fingerprint is None else each.fingerprint.value for each in self.passes]
        reports: Mapping[int, Any] = self._points.wait_for_all(content=(row_types(module), fingerprints))
        type_empty_states(module, [types for types, _ in reports.values()])
        self.checks.compare_loaded([each for _, each in reports.values()])
        if self._calls.sees_raw_calls:
            realign(self._random, self._channel, self._random_before)
        if self._predictions is not None:
            self._predictions.join([each for _, each in reports.values()])
        if self._lacks_stocks_padding:
            self._calls.object_gathers = ObjectGathers(self._zipped_lists.marked)

    def epoch_end_hooks(self) -> AbstractContextManager[None]:
        assert self._values is not None
        return self._values.epoch_end_hooks(self._calls)

    def _watch_calls_if_uneven(self) -> None:
        if self._channel.peers and not all(part.is_even for part in self._assignment.parts):
            self._calls.watch_raw_calls()

    def _before_loader(self, index: int) -> None:
        if self._assignment.plans_lazily and self._points.among_steps:
            self._close_loaders_before(index)

    def _before_end(self, index: int) -> None:
        self._points.sync("the last step", position=self._points.position._replace(phase=Phase.LAST))
        self._note_calls(index)

    def _note_calls(self, index: int) -> None:
        part = self._assignment.parts[index]
        part.seen_calls = SeenCalls(
            gather=part.seen_calls.gather or index in self._calls.loaders_that_gather,
            need_every_rank=part.seen_calls.need_every_rank or index in self._calls.loaders_that_need_every_rank,
        )

    def _close_loaders_before(self, end: int) -> None:
        loop, points = self._loop, self._points
        for index in range(points.position.loader, end):
            before = self._steps_before_loader
            self._watch_calls_if_uneven()
            if self._heartbeat is not None:
                self._heartbeat.before_waiting()
            if self._values is None:
                points.wait_for_all()
            else:
                self._values.close_loader(index, self._calls)
            self._note_calls(index)
            after = self._steps_before_loader = points.steps
            steps = [stop - start for start, stop in zip(before, after, strict=True)]
            if isinstance(loop, ObservedEvaluationLoop) and (any(steps) or index == 0):
                loop.close_loader(index, max(steps) - steps[self._channel.me])
