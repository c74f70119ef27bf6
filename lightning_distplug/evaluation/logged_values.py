"""Merge logged values at an evaluation's sync points."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager

from lightning_distplug.collectives.copies import without_copies
from lightning_distplug.collectives.group import CPU
from lightning_distplug.compat.loops import ObservedEvaluationLoop
from lightning_distplug.compat.results import publish
from lightning_distplug.evaluation.same_samples import SameSamples
from lightning_distplug.lockstep.calls import Calls
from lightning_distplug.lockstep.sync_points import AT_ONCE, SyncPoints
from lightning_distplug.metrics.epoch_values import EpochValues
from lightning_distplug.metrics.step_values import Announced, StepValues
from lightning_distplug.warn_once import WarnOnce

_EPOCH_VALUES = "epoch values"
_LOADER_END = "the end of a loader"
_STEP_VALUES = "step values"


class EvaluationValues:
    def __init__(
        self,
        loop: ObservedEvaluationLoop,
        points: SyncPoints,
        warn: WarnOnce,
        same_samples: Callable[[], SameSamples],
    ) -> None:
        self._loop, self._points, self._same_samples = loop, points, same_samples
        self._epoch = EpochValues(
            loop.trainer,
            loop.results,
            points.channel,
            warn,
            key_of_copies=lambda loader: same_samples().key_of_loader(loader),
            key_of_batches=lambda loader: same_samples().key_of_batches(loader),
        )
        self._on_read: Callable[[], None] = lambda: None
        self._step = self._take_step_values()
        points.listeners[_LOADER_END] = self._end_loader
        points.listeners[_EPOCH_VALUES] = lambda present: self._epoch.merge(list(present.values()))
        points.listeners[_STEP_VALUES] = self._merge_step_values
        loop.results.before_read = self._before_read

    def before_step(self, loader: int, samples: int, is_own_share: bool) -> None:
        self._epoch.tally.add_step(loader, samples, is_own_share)
        self._loop.results.start_step()

    def _unmerged_keys(self) -> list[str]:
        return self._loop.results.unmerged_epoch_keys()

    def close_loader(self, index: int, calls: Calls) -> None:
        """Wait for all ranks' steps of a loader, and merge what they logged."""
        tally = self._epoch.tally
        tally.exchanged_data = calls.steps_exchanged_data
        self._loop.select_loader(index)
        # As on one device, a sanity check computes nothing for each loader.
        keys = [] if self._loop.trainer.sanity_checking else self._unmerged_keys()
        self._points.wait_for_all(_LOADER_END, (keys, self._same_samples().batches_of(index)))
        tally.gathered_unevenly = calls.gathered_unevenly

    def _end_loader(self, present: Mapping[int, tuple[list[str], Hashable]]) -> None:
        keys, batches = zip(*present.values(), strict=True)

        def logged() -> dict[str, float]:
            return {key: entry.value for key, entry in self._loop.results.epoch_entries(self._unmerged_keys()).items()}

        self._same_samples().end_loader(self._points.position.loader, batches, logged, self._points.channel)
        self._epoch.merge(keys)

    @contextmanager
    def epoch_end_hooks(self, calls: Calls) -> Iterator[None]:
        """Run the hooks, and then merge what they have logged."""
        calls_before, calls_at_reads = calls.count, list[int]()
        self._on_read = lambda: calls_at_reads.append(calls.count)
        yield
        # The last read is Lightning's own, after the hooks.
        if len(calls_at_reads) > 1 and calls_at_reads[-1] != calls_before:
            self._epoch.warn_of_reducing_again()
        self._points.wait_for_all(_EPOCH_VALUES, self._unmerged_keys())

    def sync_step_values(self) -> None:
        if self._loop.results.unmerged_step_values:
            here, self._step = self._points.position, self._take_step_values()
            content = (
                self._loop.logger_step(here.loader),
                self._same_samples().key_of_loader(here.loader),
                self._step.announced,
            )
            self._points.sync(_STEP_VALUES, content, here._replace(phase=here.phase + 1))

    def _take_step_values(self) -> StepValues:
        """They meet on the host, since only some ranks may have the step."""
        return StepValues(self._loop.results.take_step_values(), self._loop.results, CPU)

    def _before_read(self, on_step: bool) -> None:
        if self._points.all_together:
            return
        self._on_read()
        if on_step:
            self.sync_step_values()
        elif self._loop.results.stock_would_sync():  # otherwise the others may be in a collective that we do not see
            self._points.sync(_EPOCH_VALUES, self._unmerged_keys(), AT_ONCE)

    def _merge_step_values(self, present: Mapping[int, tuple[int, Hashable, Announced]]) -> None:
        channel, trainer = self._points.channel, self._loop.trainer
        fingerprints = {rank: fingerprint for rank, (_, fingerprint, _) in present.items()}
        counted = without_copies(fingerprints, lambda first, second: present[first][2] == present[second][2])
        others = self._step.merge(channel, {rank: present[rank][2] for rank in counted}, channel.me in present)
        if channel.me == 0 and not trainer.sanity_checking:  # the rank whose logger writes
            publish(trainer, others, present[counted[0]][0])
