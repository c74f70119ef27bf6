"""A *pass* is what the loop iterates over in the place of a training loader. It knows how far it has got.

After a resume, a pass goes on from a stored `LoaderPosition` in one of three ways:

- a loader with a state of its own is given that state;
- a loader with a sampler draws the same order again, and the indices of the batches that are done are left out;
- a stream is read up to the place.

The last two need proof that the loader repeats the stopped pass, which is that it begins with the same batch. Without
that proof, nothing is left out.
"""

import copy
import itertools
import math
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from tqdm.auto import tqdm

from lightning_distplug.adapters.datasets import forget_restored_place
from lightning_distplug.adapters.torchdata import is_torchdatas, only_counts, with_other_worker_seed
from lightning_distplug.compat.loader_workers import (
    has_workers_running,
    other_worker_seed,
    redirect_running_workers,
    sampler_of_running_workers,
)
from lightning_distplug.compat.loaders import (
    drawing_from,
    index_sampler,
    is_indexed,
    is_plain_distributed,
    stop_workers,
    with_inner_datasets,
    wrapped_sampler,
)
from lightning_distplug.data.fingerprint import fingerprint_of
from lightning_distplug.data.random_state import RandomState, States, generators_of
from lightning_distplug.data.shard import samplers_in
from lightning_distplug.training.feeding.positions import Continuation, LoaderPosition, MaySkip
from lightning_distplug.training.feeding.watched_sampler import WatchedSampler
from lightning_distplug.training.feeding.worker_draws import WorkerStates

_TORCHS_RANDOM = RandomSampler, SubsetRandomSampler, WeightedRandomSampler  # which keep no state


class BasePass:
    """A spawned loader worker may get a pickle of the Trainer. That has `None` for a pass and for its iterator."""

    def __iter__(self) -> Iterator[Any]:
        return _Running(self.batches())

    def batches(self) -> Iterator[Any]:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Running(itertools.chain):  # type: ignore[type-arg]
    __reduce__ = BasePass.__reduce__  # type: ignore[assignment]


class LoaderPass(BasePass):
    """A pass over one whole loader. With `follows_workers`, its workers report their random states, for a resume.

    Attributes:
        random: The global generators, and those that the loader, its samplers and its dataset hold.
        has_fixed_order: Whether the order is known to depend on no random state.
        is_held: True while a resume is pending, or if the resumed epoch has used this loader up. Iterating then
            yields no batch.
    """

    def __init__(self, loader: Any, shows_progress: bool, follows_workers: bool = True) -> None:
        self.loader, self._shows_progress = loader, shows_progress
        samplers = list(samplers_in(index_sampler(loader))) if is_indexed(loader) else []
        parts = [loader, *with_inner_datasets(getattr(loader, "__dict__", {}).get("dataset")), *samplers]
        self.random = RandomState(others=generators_of(parts))
        self.has_fixed_order = bool(samplers) and all(map(_draws_nothing, samplers))
        self.is_held = False
        # torchdata's state of a loader with a sampler only counts batches, which we can do on any rank count.
        self._goes_by_state = _is_stateful(loader) and (any(map(_has_own_state, parts)) or not samplers)
        hides_order = any(
            wrapped_sampler(sampler) is not None or type(sampler) in _TORCHS_RANDOM for sampler in samplers
        )
        self._state_lacks_order = is_torchdatas(loader) and hides_order and not any(map(_has_own_state, samplers))
        self._is_torchdatas_stream = is_torchdatas(loader) and not samplers
        self._shows_indices = bool(samplers) and type(loader).__iter__ is DataLoader.__iter__
        # We must know which worker a batch is from, and when persistent ones begin a new pass.
        is_in_turn = self._shows_indices or (bool(samplers) and is_torchdatas(loader) and not _keeps_workers(loader))
        can_follow = is_in_turn and not self._goes_by_state and getattr(loader, "in_order", True)
        self._follows_workers = follows_workers and can_follow
        self._workers: WorkerStates | None = None
        self._dealer = next((part for part in parts if isinstance(part, DistributedSampler)), None)
        self._at = LoaderPosition.at_start([])
        self._batches = 0  # changes in each step, so it is kept apart from `_at`
        self._sampler: WatchedSampler | None = None
        self._opened: Iterator[Any] | None = None  # an iterator that was started before the loop asked for one
        self._resumed_at = 0  # the fit's step
        self._has_started = False
        self._ran_out = False  # in this epoch
        self._must_run_out = False  # at once, to tell Lightning that the resumed loader is in a later cycle
        self._was_given_state = False  # since it was last started
        self._has_peeked = False  # then the loader's own state is a batch ahead of the loop
        self._has_skipped = False  # then the loader's own state lacks the batches that were left out

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def is_idle(self) -> bool:
        """Whether the loader has no running iterator. Asking a `StatefulDataLoader` for its state would start one."""
        return self.is_held or not self._has_started

    def batches(self) -> Iterator[Any]:
        if self.is_held:
            return iter(())
        if self._must_run_out:
            self._must_run_out = False
            self._opened = self._or_next_cycle(self._opened or iter(()))
            return iter(())
        batches, self._opened = self._start() if self._opened is None else self._opened, None
        return self._counted(batches)

    def peek(self) -> list[Any]:
        """Start the loader now, and return its first batch, if it has one. The next iterator starts with that."""
        batches = self._start()
        first = list(itertools.islice(batches, 1))
        self._opened, self._has_peeked = itertools.chain(first, batches) if first else None, True
        return first

    def replace_first(self, batches: list[Any]) -> bool:
        """Put one of `batches` in the place of the one that `peek` returned. Return whether there was one."""
        if batches and self._opened is not None:
            self._opened = itertools.chain(batches, itertools.islice(self._opened, 1, None))
            self._at = self._at._replace(first=_mark_of(batches))
        return bool(batches)

    def end_epoch(self) -> None:
        self._at, self._opened = self._at._replace(ended=True), None
        self.is_held = self._ran_out = self._must_run_out = False

    def position(self, at_start: bool = False, at_end: bool = False) -> LoaderPosition:
        """Return the place.

        Args:
            at_start: Leaves out what was read ahead of an epoch's first step.
            at_end: Says that the epoch will take no more batches.
        """
        at, batches, state = self._at, self._batches, self._at.state
        ended = at.ended or at_end
        if at_start and not ended:
            batches, state = 0, None
        elif self._goes_by_state and not (self.is_idle or self._has_peeked or self._has_skipped):
            state = self._own_state()
        return LoaderPosition(  # this runs in each step, and `_replace` is slow
            batches,
            at.starts,
            self.random.of_others(),
            ended,
            at.cycled,
            at.had_workers,
            None if self._dealer is None else self._dealer.seed,
            at.first,
            state,
            at.first_indices if self._sampler is None else self._sampler.first,
            at.passed_over,
            *self._worker_place(at_start, ended),
        )

    def _worker_place(self, at_start: bool, ended: bool) -> tuple[list[States], int, list[Any]]:
        at, workers = self._at, self._workers
        if workers is None:
            return at.worker_states, at.worker_batches, at.worker_keys
        if ended:
            states, keys = workers.at_end() if _keeps_workers(self.loader) else ([], [])
            return states, 0, keys
        return (workers.at_start, 0, []) if at_start else (workers.at_turn, workers.since_turn, [])

    def _own_state(self) -> Any:
        state = self.loader.state_dict()
        if self._is_torchdatas_stream and only_counts(state):
            return None
        if self._is_torchdatas_stream and self.loader.num_workers:
            return state  # the workers have sent copies
        return copy.deepcopy(state)  # a loader may return a dict that it goes on changing

    # An ordinary pass.

    def _start(self) -> Iterator[Any]:
        loader, was_given_state = self.loader, self._was_given_state
        if was_given_state and forget_restored_place(loader) and _keeps_workers(loader):
            stop_workers(loader)  # they hold copies of the dataset that would start at the restored place again
            self._start_aside(self._resumed_at)
        self._at = LoaderPosition.at_start([self.random.get()], self._ran_out, has_workers_running(loader))
        self._batches, self._has_started = 0, True
        self._ran_out = self._was_given_state = self._has_peeked = self._has_skipped = False
        return self._from_first(self._iterator(), may_be_spent=was_given_state)

    def _iterator(self) -> Iterator[Any]:
        with self._watching() if self._shows_indices else nullcontext(), self._following_workers(None):
            return iter(self.loader)

    def _following_workers(self, states: list[States] | None) -> AbstractContextManager[None]:
        """Workers that start meanwhile go on from `states`. `None` says that they have an unbroken run's seeds."""
        loader = self.loader
        if not (self._follows_workers and loader.num_workers):
            return nullcontext()
        if has_workers_running(loader):
            self._workers = getattr(self._sampler, "workers", None)
            return nullcontext()
        self._workers = WorkerStates(loader, [{}] * loader.num_workers if states is None else states)
        if self._sampler is not None:
            self._sampler.workers = self._workers
        return self._workers.starting_workers(loader)

    @contextmanager
    def _watching(self) -> Iterator[WatchedSampler]:
        kept = sampler_of_running_workers(self.loader)
        self._sampler = kept if isinstance(kept, WatchedSampler) else WatchedSampler(index_sampler(self.loader))
        if self._shows_indices:
            redirect_running_workers(self.loader, self._sampler)
        with drawing_from(self.loader, self._sampler):
            yield self._sampler

    def _from_first(self, batches: Iterator[Any], may_be_spent: bool = False) -> Iterator[Any]:
        starts = [self._at.starts[0], self.random.get()]
        first = list(itertools.islice(batches, 1))
        if not first and may_be_spent:  # the loader has taken up the state of its last pass's end only now
            batches = self._iterator()
        self._at = self._at._replace(starts=starts, first=_mark_of(first) if self._is_known_by_data else None)
        while first:
            yield first.pop()  # keeps no reference to the batch
        yield from batches

    @property
    def _is_known_by_data(self) -> bool:
        """Whether only the first batch's content can show that a later pass is the same."""
        has_seen_indices = self._sampler is not None and self._sampler.is_started
        return not (has_seen_indices or (is_indexed(self.loader) and is_torchdatas(self.loader)))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._batches += 1
            self._has_peeked = False
            self._tell_workers_of_batch()
            yield batch
        self._at, self._ran_out = self._at._replace(ended=True), True

    def _tell_workers_of_batch(self) -> None:
        if self._workers is not None:
            self._workers.take_batch()

    # A resumed pass.

    def restore(self, how: Continuation, is_in_epoch: bool) -> None:
        """Take a checkpoint's position, before the epoch's start hooks. `go_on` must follow after them."""
        at = how.at if self._goes_by_state else how.at._replace(state=None)
        if not self._follows_workers or how.rest is not None or len(at.worker_states) != self.loader.num_workers:
            at = at._replace(worker_states=[], worker_batches=0, worker_keys=[])
        self._at, self._batches, self._resumed_at, self._workers = at, at.batches, how.step, None
        self._opened, self._has_started, self._ran_out, self._has_peeked = None, False, False, False
        self.is_held = at.ended and is_in_epoch
        if self._shows_indices:
            stop_workers(self.loader)  # any that the program has started would repeat the first epoch's draws
        if self._dealer is not None and at.seed is not None:
            self._dealer.seed = at.seed
        if at.ended and at.state is not None:
            self.loader.load_state_dict(copy.deepcopy(at.state))
            self._start_aside(how.step)  # most loaders take up a state when they are next started
            self._was_given_state = True
        elif at.ended and _keeps_workers(self.loader):
            self._start_aside(how.step)
        self._sampler = None
        self.random.set(at.generators)

    def _start_aside(self, step: int) -> None:
        """Start persistent workers with no effect on the random state, since the unbroken run has them already."""
        with self.random.kept(), other_worker_seed(self.loader, step):
            if not self._shows_indices:
                iter(self.loader)
                return
            with self._watching() as sampler, self._following_workers(self._at.worker_states):
                # They load what the stopped run's workers did after their stored states, and nothing else.
                sampler.rest = lambda _: iter(self._at.worker_keys)
                batches = iter(self.loader)
            for _ in batches if self.loader.num_workers else ():
                self._tell_workers_of_batch()

    def go_on(self, how: Continuation, may_skip: MaySkip) -> None:
        """Open the iterator for the rest of the stopped pass. All ranks call this, and each calls `may_skip` once."""
        at = self._at
        if at.ended or not (at.starts or at.batches or how.rest):
            may_skip(None)
            return
        if at.had_workers and at.state is None:
            self._start_aside(how.step)
        with self.random.kept() if at.starts else nullcontext():
            self._at = at._replace(starts=[], state=None)
            self._return_to(at, 0)
            if at.state is not None:
                may_skip(None)
                self._opened = self._from_state(at, how.step)
            elif not at.batches and how.rest is None:
                may_skip(None)
                self._opened = self._from_the_start(at)
            elif is_indexed(self.loader) and at.first is None:
                self._opened = self._skipping(at, how, may_skip)
            else:
                self._opened = self._reading_up(self._iterator(), at, may_skip)
        self._has_started, self._must_run_out = True, at.cycled

    def _or_next_cycle(self, rest: Iterator[Any]) -> Iterator[Any]:
        """Lightning takes `rest` for a new cycle, and would end the epoch if that were empty."""
        first = list(itertools.islice(rest, 1))
        if not first:
            self._ran_out = True
            rest = self._start()
        while first:
            yield first.pop()
        yield from rest

    def _return_to(self, at: LoaderPosition, moment: int) -> None:
        """Set the random state that the stopped pass had at its start (0) or before its first batch (1)."""
        if moment < len(at.starts):
            self.random.set(at.starts[moment])
        self._at = self._at._replace(starts=[*self._at.starts[:moment], self.random.get()])

    def _from_state(self, at: LoaderPosition, step: int) -> Iterator[Any]:
        loader, state = self.loader, copy.deepcopy(at.state)
        # A stream's order may follow from its workers' seeds, so those must stay.
        loader.load_state_dict(with_other_worker_seed(state, step) if is_indexed(loader) else state)
        self._was_given_state = True
        if not self._state_lacks_order:
            self._at = self._at._replace(starts=at.starts or self._at.starts)
            return iter(loader)
        # torchdata starts the sampler more often than in an ordinary pass, and each start may draw another order.
        with self._watching() as sampler:
            sampler.new_orders = 2 if loader.num_workers and not at.had_workers else 1
            batches = iter(loader)
        sampler.new_orders = math.inf
        self._return_to(at, 1)
        sampler.open()
        return batches

    def _from_the_start(self, at: LoaderPosition) -> Iterator[Any]:
        batches = self._from_first(self._iterator())
        if len(at.starts) < 2:
            return batches
        self._return_to(at, 1)  # the first batch had been read ahead
        self._has_peeked = True
        return itertools.chain(list(itertools.islice(batches, 1)), batches)

    def _skipping(self, at: LoaderPosition, how: Continuation, may_skip: MaySkip) -> Iterator[Any]:
        """Leave out indices, so that the batches that are done are not loaded."""
        again = 0  # the batches that are done, and that the workers load again to get to their random states

        def rest(indices: Iterator[Any]) -> Iterator[Any]:
            nonlocal again
            if not may_skip(None if at.first_indices is None else at.first_indices == sampler.first):
                self._count_anew()
            elif how.rest is not None:
                return how.rest(indices)
            else:
                again = at.worker_batches
                deque(itertools.islice(indices, at.batches - again), maxlen=0)
            return indices

        # With the stopped pass's seeds, workers would repeat the draws that they made for its first batches.
        are_fresh = bool(at.worker_states) and not any(at.worker_states)  # then they load all of those again
        seeds = nullcontext() if are_fresh else other_worker_seed(self.loader, how.step)
        with self._watching() as sampler, seeds:
            sampler.rest, self._has_skipped = rest, True
            with self._following_workers(at.worker_states):
                batches = iter(self.loader)
            for _ in itertools.islice(batches, again):
                self._tell_workers_of_batch()
            self._return_to(at, 1)
            if sampler.is_started:
                sampler.open()
            else:  # a loader with its own `__iter__` may turn to its sampler later, or never
                batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        return batches if sampler.is_started else self._reading_up(batches, at, may_skip)

    def _reading_up(self, batches: Iterator[Any], at: LoaderPosition, may_skip: MaySkip) -> Iterator[Any]:
        self._return_to(at, 1)
        first = list(itertools.islice(batches, 1))
        batches, self._at = itertools.chain(first, batches), self._at._replace(first=_mark_of(first))
        if not may_skip(None if at.first is None else at.first == self._at.first):
            self._count_anew()
            return batches
        rank_zero_info(f"The training stream has no state, so its first {at.batches} batches are read again.")
        steps = tqdm(range(at.batches), "Resuming", leave=False, delay=2, disable=not self._shows_progress)
        if sum(1 for _ in zip(steps, batches, strict=False)) == at.batches or at.first is None:
            return batches
        rank_zero_info("The training stream has ended before the checkpoint's place, so it is started anew.")
        self._count_anew()
        return self._iterator()

    def _count_anew(self) -> None:
        self._at, self._batches = self._at._replace(passed_over=self._at.passed_over + self._batches), 0


def _mark_of(batches: list[Any]) -> Hashable:
    """A rank's pieces of a global batch count by the whole batch's checksum, which any rank count gives."""
    return fingerprint_of(getattr(batch, "checksum", batch) for batch in batches)


def _draws_nothing(sampler: Any) -> bool:
    is_batching = isinstance(sampler, BatchSampler) and type(sampler).__module__.startswith(("torch.", "torchdata."))
    return is_batching or type(sampler) is SequentialSampler or is_plain_distributed(sampler)


def _is_stateful(instance: object) -> bool:
    return hasattr(type(instance), "state_dict") and hasattr(type(instance), "load_state_dict")


def _has_own_state(part: object) -> bool:
    return _is_stateful(part) and not is_torchdatas(part)


def _keeps_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))
