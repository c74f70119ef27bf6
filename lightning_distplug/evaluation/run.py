"""One exact run of an evaluation loop: which part acts at which point of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.payload.tree import open_container
from lightning_distplug.compat.loops import ObservedEvaluationLoop, ObservedLoop
from lightning_distplug.compat.metrics import forget_results, row_types, type_empty_states
from lightning_distplug.evaluation.assignment import Dealer
from lightning_distplug.evaluation.buffers import rank_zero_buffers
from lightning_distplug.evaluation.logged_values import EPOCH_VALUES, LoggedValues
from lightning_distplug.lockstep.calls import Calls
from lightning_distplug.lockstep.sync_points import AFTER_STEPS, Meetings, Position


class ExactEvaluation:
    """Observes a loop, from the strategy's setup to its teardown."""

    def __init__(self, loop: ObservedLoop) -> None:
        self._loop = loop
        self._dealer = Dealer(loop)
        self._meetings = Meetings()
        self._values: LoggedValues | None = None
        self._during_steps = ExitStack()
        self._steps_before_loader = self._meetings.steps

    @property
    def among_steps(self) -> bool:
        return self._meetings.among_steps

    def prepare_loader(self, loader: Any, as_on_one_device: Callable[[Any], Any]) -> Any:
        return self._dealer.prepare_loader(loader, as_on_one_device)

    def on_loaders_prepared(self) -> None:
        self._dealer.on_loaders_prepared()

    def before_iterating(self) -> None:
        self._dealer.deal()

    @contextmanager
    def running(self) -> Iterator[None]:
        meetings = self._meetings = Meetings()
        calls = Calls(meetings)
        with ExitStack() as stack:
            stack.enter_context(self._during_steps)
            stack.enter_context(calls.intercepted())
            if isinstance(self._loop, ObservedEvaluationLoop):
                self._values = LoggedValues(self._loop, meetings, calls)
                self._loop.results.before_read = self._values.before_read
                stack.callback(setattr, self._loop.results, "before_read", None)
            try:
                yield
            except CollectiveError as error:
                meetings.pass_on(error)
                raise
            else:
                meetings.wait_for_all()
            finally:
                meetings.position = AFTER_STEPS

    def before_steps(self) -> None:
        # After the start hooks, where weight averaging swaps other buffers in.
        if isinstance(model := self._loop.trainer.strategy.model, DistributedDataParallel):
            self._during_steps.enter_context(rank_zero_buffers(model))
        self._meetings.position = Position(0)
        self._steps_before_loader = [0] * len(self._meetings.steps)

    def before_step(self, batch: Any, loader_index: int) -> None:
        self._close_loaders_before(loader_index)
        meetings = self._meetings
        step = meetings.own_steps - self._steps_before_loader[self._loop.trainer.global_rank]
        meetings.position = Position(loader_index, step + 1)
        meetings.own_steps += 1
        samples = self._sample_count(batch, loader_index, step)
        if self._values is not None and self._loop.results is not None:
            self._values.samples += samples
            self._loop.results.forget_step_values()

    def after_step_method(self) -> None:
        """Merge per-step values before the batch-end hooks can read them."""
        if self._values is not None:
            self._values.sync_step_values()
        self._meetings.position = self._meetings.position._replace(phase=1)

    def after_steps(self) -> None:
        self._close_loaders_before(len(self._dealer.shards) if self._loop.is_sequential else 1)
        self._during_steps.close()
        self._meetings.position = AFTER_STEPS
        module = self._loop.trainer.lightning_module
        forget_results(module)
        type_empty_states(module, self._meetings.wait_for_all(content=row_types(module)).values())

    def after_epoch_end_hooks(self) -> None:
        self._meetings.wait_for_all()

    def _close_loaders_before(self, end: int) -> None:
        loop, meetings = self._loop, self._meetings
        for index in range(int(meetings.position.loader), end):
            before = self._steps_before_loader
            if isinstance(loop, ObservedEvaluationLoop):
                loop.select_loader(index)
                # As on one device, a sanity check computes nothing for each loader.
                keys = [] if loop.trainer.sanity_checking else loop.results.unmerged_epoch_keys()
                meetings.wait_for_all(EPOCH_VALUES, keys)
            else:
                meetings.wait_for_all()
            after = self._steps_before_loader = meetings.steps
            steps = [stop - start for start, stop in zip(before, after, strict=True)]
            if isinstance(loop, ObservedEvaluationLoop) and (any(steps) or index == 0):
                loop.close_loader(index, max(steps) - steps[loop.trainer.global_rank])

    def _sample_count(self, batch: Any, loader_index: int, step: int) -> int:
        shard = self._dealer.shards[loader_index]
        if shard is not None and not shard.was_iterated:
            raise ValueError(
                f"{type(shard.loader).__name__} does not draw from its `batch_sampler` when it is iterated, so every "
                "rank would see all data. Use a plain DataLoader, or `DistPlugStrategy(exact_eval=False)`."
            )
        if shard is not None and shard.yields_lists and shard.batches and step < len(shard.batches):
            return len(shard.batches[step])
        return _first_dimension(batch) or 1


def _first_dimension(batch: Any) -> int | None:
    """Guess a batch's size as Lightning does, but without consuming iterators or warning."""
    if shape := getattr(batch, "shape", None):
        return shape[0]
    if isinstance(batch, (list, tuple)) and batch and isinstance(batch[0], str):
        return len(batch)
    _, children = open_container(batch) or ("", [])
    return next(filter(None, (_first_dimension(child) for _, child in children)), None)
