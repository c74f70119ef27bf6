"""What the loop iterates over in the place of a training loader. It knows how far it has got, and can go on there."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.utils.data import DistributedSampler
from tqdm.auto import tqdm

from lightning_distplug.adapters.datasets import forget_restored_place
from lightning_distplug.adapters.torchdata import is_torchdatas, only_counts
from lightning_distplug.compat.loaders import drawing_from, index_sampler, is_indexed, stop_workers
from lightning_distplug.data.fingerprint import fingerprint_of
from lightning_distplug.data.random_state import GENERATORS, RandomState, States
from lightning_distplug.data.shard import samplers_in

Rest = Callable[[Iterator[Any]], Iterator[Any]]  # from all that an index sampler yields to what is left of it


class LoaderPosition(NamedTuple):
    """One rank's place in one loader."""

    batches: int  # that it has yielded since it was last started
    starts: list[States]  # the random states then, and at its first batch. They fix its order.
    generators: States  # of its own, now
    ended: bool
    cycled: bool  # it was started again in this epoch, beside a longer loader
    had_workers: bool  # persistent ones, from an earlier pass
    seed: int | None  # of its DistributedSampler, which Lightning takes from the launch's seed
    first: Hashable  # a fingerprint of a stream's first batch
    state: Any  # the loader's own, if it goes by that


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
    """
    Attributes:
        is_held: Then it yields nothing, and leaves the loader alone.
    """

    def __init__(self, loader: Any, shows_progress: bool) -> None:
        self.loader, self._shows_progress = loader, shows_progress
        parts = [loader, *_datasets_in(loader), *(samplers_in(index_sampler(loader)) if is_indexed(loader) else ())]
        found = (each for part in parts for each in getattr(part, "__dict__", {}).values())
        self.random = RandomState(others=list({id(each): each for each in found if type(each) in GENERATORS}.values()))
        has_own_state = any(_is_stateful(each) and not is_torchdatas(each) for each in parts)
        self.goes_by_state = _is_stateful(loader) and (has_own_state or not is_indexed(loader))
        self._dealer = next((each for each in parts if isinstance(each, DistributedSampler)), None)
        self.is_held = False
        self._at = LoaderPosition(0, [], {}, False, False, False, None, None, None)
        self._batches = 0
        self._opened: Iterator[Any] | None = None
        self._resumes: tuple[LoaderPosition, Rest | None] | None = None
        self._ran_out = self._was_restored = self._state_is_off = False
        self._is_as_stored = False  # asking the loader for its state would start it, which draws a seed

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def is_idle(self) -> bool:
        """Whether the loader has no running iterator. Asking a `StatefulDataLoader` for its state would start one."""
        return self.is_held or self._is_as_stored

    def batches(self) -> Iterator[Any]:
        if self.is_held:
            return iter(())
        if self._resumes is None:
            batches, self._opened = self._opened or self._start(), None
        elif self._resumes[0].cycled and not self._ran_out:  # Lightning learns of it as it did in the first run
            batches = iter(())
        else:
            at, rest = self._resumes
            batches, self._resumes, self._ran_out = self._rest(at, rest), None, False
            if at.batches and at.batches == sized_len(self.loader):  # nobody will ask, but its workers must start
                with self.random.kept():
                    batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        return self._counted(batches)

    def peek(self) -> list[Any]:
        """Start the loader now, and return its first batch, if it has one. The next iterator starts with that."""
        batches = self._start()
        first = list(itertools.islice(batches, 1))
        self._opened = itertools.chain(first, batches) if first else None
        self._state_is_off = True
        return first

    def replace_first(self, batches: list[Any]) -> bool:
        """Put one of `batches` in the place of the one that `peek` returned. Return whether there was one."""
        if batches and self._opened is not None:
            self._opened = itertools.chain(batches, itertools.islice(self._opened, 1, None))
            self._at = self._at._replace(first=self._mark_of(batches))
        return bool(batches)

    def position(self, at_start: bool = False) -> LoaderPosition:
        """`at_start` leaves out what was read ahead of an epoch's first step."""
        seed = None if self._dealer is None else self._dealer.seed
        at = self._at._replace(batches=self._batches, generators=self.random.of_others(), seed=seed)
        if at_start and not at.ended:
            return at._replace(batches=0, state=None)
        if not self.goes_by_state or self._state_is_off or self._is_as_stored or self.is_held:
            return at
        state = self.loader.state_dict()
        is_plain = is_torchdatas(self.loader) and not is_indexed(self.loader) and only_counts(state)
        return at._replace(state=None if is_plain else copy.deepcopy(state))

    def end_epoch(self) -> None:
        self._at, self._opened, self._ran_out, self.is_held = self._at._replace(ended=True), None, False, False

    def resume(self, at: LoaderPosition, in_epoch: bool, rest: Rest | None = None) -> None:
        """Have the next iterator go on from `at`, or yield the `rest` of the index sampler's batches."""
        self._at, self._batches, self._opened, self._ran_out = at, at.batches, None, False
        self.is_held, self._was_restored, self._is_as_stored = at.ended and in_epoch, False, True
        if self._dealer is not None and at.seed is not None:
            self._dealer.seed = at.seed
        if not at.ended:
            self._resumes = at, rest
        elif at.state is not None:
            self.loader.load_state_dict(copy.deepcopy(at.state))
            self._start_aside()  # most loaders take up a state when they are next started
            self._was_restored = True
        elif _keeps_workers(self.loader):
            self._start_aside()
        self.random.set(at.generators)

    def _start_aside(self) -> None:
        with self.random.kept():
            iter(self.loader)

    def _start(self) -> Iterator[Any]:
        loader, was_restored, self._was_restored = self.loader, self._was_restored, False
        if was_restored and forget_restored_place(loader) and _keeps_workers(loader):
            stop_workers(loader)
            self._start_aside()
        had_workers = _keeps_workers(loader) and vars(loader).get("_iterator") is not None
        self._at = LoaderPosition(0, [self.random.get()], {}, False, self._ran_out, had_workers, None, None, None)
        self._batches, self._ran_out, self._state_is_off, self._is_as_stored = 0, False, False, False
        return self._from_first(iter(loader), was_restored)

    def _from_first(self, batches: Iterator[Any], may_be_spent: bool) -> Iterator[Any]:
        starts = [*self._at.starts, self.random.get()]  # a sampler draws its order when its first batch is asked for
        first = list(itertools.islice(batches, 1))
        if not first and may_be_spent:  # it has taken up the state of its last pass's end only now
            batches = iter(self.loader)
        self._at = self._at._replace(starts=starts, first=None if is_indexed(self.loader) else self._mark_of(first))
        while first:
            yield first.pop()
        yield from batches

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._batches += 1
            self._state_is_off &= self._batches > 1
            yield batch
        self._at, self._ran_out = self._at._replace(ended=self._resumes is None), True

    def _rest(self, at: LoaderPosition, rest: Rest | None) -> Iterator[Any]:
        loader, live, self._is_as_stored = self.loader, self.random.get(), False
        if at.had_workers and at.state is None:
            self._start_aside()
        self.random.set(at.starts[0])
        if at.state is not None:
            loader.load_state_dict(copy.deepcopy(at.state))
            batches, self._was_restored = iter(loader), True
        elif rest is None and not at.batches:
            batches, self._at = self._from_first(iter(loader), False), at._replace(starts=at.starts[:1])
            if len(at.starts) > 1:  # its first batch had been read ahead
                self.random.set(at.starts[1])
                batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        elif is_indexed(loader):
            self._state_is_off = True  # it would count from here
            yield from self._skipping(at, rest or partial(_after, at.batches), live)
            return
        else:
            batches = iter(loader)
            self.random.set(at.starts[-1])
            self._read_up(batches, at)
        self.random.set(live)
        yield from batches

    def _skipping(self, at: LoaderPosition, rest: Rest, live: States) -> Iterator[Any]:
        sampler = _Skipping(index_sampler(self.loader), rest, lambda: self.random.set(live))
        with drawing_from(self.loader, sampler):
            batches = iter(self.loader)
            self.random.set(live if sampler.has_skipped else at.starts[-1])
            first = list(itertools.islice(batches, 1))
        if not sampler.has_skipped:  # the loader does not draw from its sampler
            self._read_up(itertools.chain(first, batches), at)
            self.random.set(live)
            first = []
        sampler.rest = None  # persistent workers keep it
        return itertools.chain(first, batches)

    def _read_up(self, batches: Iterator[Any], at: LoaderPosition) -> None:
        rank_zero_info(f"The training stream has no state, so its first {at.batches} batches are read again.")
        steps = tqdm(range(at.batches), "Resuming", leave=False, delay=2, disable=not self._shows_progress)
        for number, batch in zip(steps, batches, strict=False):
            if number == 0 and at.first not in (None, self._mark_of([batch])):
                rank_zero_warn(
                    "The training stream starts otherwise than in the checkpoint's run, so this epoch may repeat some "
                    "samples and miss others. Have its order follow from a seed and `trainer.current_epoch`, or give "
                    "it `state_dict` and `load_state_dict` under a `StatefulDataLoader`."
                )

    @staticmethod
    def _mark_of(batches: list[Any]) -> Hashable:
        return fingerprint_of(getattr(each, "checksum", each) for each in batches)


class _Skipping:
    """An index sampler that leaves out an epoch's first batches, and then calls `after_skipping`."""

    def __init__(self, source: Any, rest: Rest, after_skipping: Callable[[], None]) -> None:
        self._source, self._after_skipping = source, after_skipping
        self.rest: Rest | None = rest
        self.has_skipped = False

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._source)
        return batches if self.rest is None else self._skipped(batches, self.rest)

    def _skipped(self, every: Iterator[Any], rest: Rest) -> Iterator[Any]:
        batches = rest(every)
        self.has_skipped = True
        self._after_skipping()
        yield from batches


def _after(count: int, batches: Iterator[Any]) -> Iterator[Any]:
    deque(itertools.islice(batches, count), maxlen=0)
    return batches


def _datasets_in(loader: Any) -> Iterator[Any]:
    dataset = loader
    for _ in range(4):
        if (dataset := getattr(dataset, "__dict__", {}).get("dataset")) is not None:
            yield dataset


def _is_stateful(instance: object) -> bool:
    return hasattr(type(instance), "state_dict") and hasattr(type(instance), "load_state_dict")


def _keeps_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))
