"""The random draws of a DataLoader's workers, which a resumed pass must go on with.

The training process cannot ask a worker anything, and by then the worker would be some batches ahead. But it exchanges
pickles with the worker: keys go out, and batches come back. Both classes below pickle as a call that does our part on
arrival and returns the plain keys or batch, so that neither the dataset nor the loop sees them.
"""

import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_distplug.compat.loaders import with_inner_datasets, with_worker_functions
from lightning_distplug.data.random_state import RandomState, States, generators_of

_SEED_BYTES = 8  # with which the state of torch's CPU generator begins

_LISTENING: "WeakValueDictionary[int, WorkerStates]" = WeakValueDictionary()
_NUMBERS = itertools.count()  # an `id` could be given out again while old workers still report


class KeysWithSeed(list[Any]):
    """A batch's keys. The worker that gets them seeds its generators first, so no state of its own matters."""

    def __init__(self, keys: Sequence[Any], seed: int) -> None:
        super().__init__(keys)
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self._seed, list(self))


def _seed_worker(seed: int, keys: list[Any]) -> list[Any]:
    RandomState().seed(seed)
    return keys


class WorkerStates:
    """Follows the random states of one set of workers, which must draw what they draw under stock DDP.

    The workers get a pass's batches in turn, and a *turn* is complete when each has had one more. New workers begin
    with the first worker again. So a pass can go on only from a complete turn, and loads the batches after it again.

    Attributes:
        at_start: Each worker's states when the pass began. A worker that had yet to load anything has `{}`. The list
            is empty if the states are not known.
        at_turn: The same, after the last complete turn.
        since_turn: How many batches the loop has taken since then.
    """

    def __init__(self, loader: DataLoader, states: list[States]) -> None:
        workers = loader.num_workers
        self.at_start = self.at_turn = states
        self.since_turn = 0
        self._taken: list[States] = list(states) or [{}] * workers  # with the last batch that the loop has of each
        most_ahead = workers * (loader.prefetch_factor or 0) + 2
        self._ahead = [deque[States](maxlen=most_ahead) for _ in range(workers)]
        self._keys = deque[Any](maxlen=most_ahead + workers)  # of the batches that were sent since `at_turn`
        self._number = next(_NUMBERS)
        _LISTENING[self._number] = self

    @contextmanager
    def starting_workers(self, loader: DataLoader) -> Iterator[None]:
        """The workers that start meanwhile take up `at_start`, and report to this object."""
        reporter = _Reporter(self._number, loader, self.at_start)
        with with_worker_functions(loader, worker_init_fn=reporter.start, collate_fn=reporter.collate):
            yield

    def sent(self, keys: Any) -> None:
        self._keys.append(keys)

    def arrived(self, worker: int, states: States) -> None:
        self._ahead[worker].append(states)

    def start_pass(self) -> None:
        """Call this when persistent workers have finished all earlier work, and have none of the new pass yet."""
        for worker, ahead in enumerate(self._ahead):
            if ahead:  # the last pass was cut short, and these batches were dropped
                self._taken[worker] = ahead[-1]
                ahead.clear()
        if any(self._taken):
            self.at_start = self.at_turn = self._now()
        self.since_turn = 0
        self._keys.clear()

    def take_batch(self) -> None:
        worker = self.since_turn
        if ahead := self._ahead[worker]:
            self._taken[worker] = ahead.popleft()
        self.since_turn = (worker + 1) % len(self._ahead)
        if not self.since_turn:
            self.at_turn = self._now()
            for _ in range(min(len(self._ahead), len(self._keys))):
                self._keys.popleft()

    def at_end(self) -> tuple[list[States], list[Any]]:
        """Return the states for the next pass, and the indices of the batches that must be loaded first to get them.

        The workers load ahead, also where a limit cuts the pass short, and those batches may not have come in yet.
        """
        keys = [_as_numbers(each) for each in self._keys]
        has_dropped = len(keys) > self.since_turn
        return (self.at_turn, keys) if has_dropped and None not in keys else (self._now(), [])

    def _now(self) -> list[States]:
        """Return each worker's states after the batches that the loop has taken."""
        return list(self._taken) if any(self._taken) else []


def _as_numbers(keys: Any) -> int | list[int] | None:
    """Return a batch's indices in a form that a checkpoint can hold, if they are whole numbers."""
    if isinstance(keys, Integral):
        return int(keys)
    return list(map(int, keys)) if isinstance(keys, list) and all(isinstance(key, Integral) for key in keys) else None


class _Reporter:
    """Runs in each worker, around the loader's own `worker_init_fn` and `collate_fn`."""

    def __init__(self, listener: int, loader: DataLoader, states: list[States]) -> None:
        self._listener, self._states, self._parent = listener, states, os.getpid()
        self._start, self._collate = loader.worker_init_fn, loader.collate_fn
        self._worker: tuple[int, RandomState] | None = None

    def start(self, worker: int) -> None:
        if self._start is not None:
            self._start(worker)
        if os.getpid() == self._parent:  # a thread has no random state of its own, and pickles nothing
            return
        random = RandomState(others=generators_of(with_inner_datasets(get_worker_info().dataset)))  # type: ignore[union-attr]
        if self._states and (states := self._states[worker]):
            random.set({**states, "cpu": _with_present_seed(states["cpu"])})
        self._worker = worker, random

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._worker is None:
            return batch
        worker, random = self._worker
        # As tensors, the states would each take a file of shared memory.
        states = {name: state.numpy() if torch.is_tensor(state) else state for name, state in random.get().items()}
        return _BatchWithStates(self._listener, worker, states, batch)


def _with_present_seed(state: torch.Tensor) -> torch.Tensor:
    """A generator that we cannot see may be seeded from `torch.initial_seed()`, and must not repeat its draws."""
    return torch.cat([torch.get_rng_state()[:_SEED_BYTES], state[_SEED_BYTES:]])


class _BatchWithStates:
    def __init__(self, *message: Any) -> None:
        self._message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._message


def _receive(listener: int, worker: int, states: States, batch: Any) -> Any:
    if (listening := _LISTENING.get(listener)) is not None:
        states = {
            name: torch.from_numpy(each) if isinstance(each, np.ndarray) else each for name, each in states.items()
        }
        listening.arrived(worker, states)
    return batch
