"""A rank's place in a training loader, as a checkpoint stores it, and how a resumed pass goes on from it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from lightning_distplug.data.random_state import States
from lightning_distplug.training.feeding.watched_sampler import Rest


class LoaderPosition(NamedTuple):
    """One rank's place in one loader. Checkpoints store these fields by name."""

    batches: int  # that the loader has yielded since it was last started
    starts: list[States]  # the random states at that start, and just before its first batch; they fix the order
    generators: States  # the present states of the loader's own generators
    ended: bool
    cycled: bool  # whether the loader was started again in this epoch, beside a longer one
    had_workers: bool  # whether persistent workers were left from an earlier pass
    seed: int | None  # of the loader's DistributedSampler, which Lightning takes from the launch's seed
    first: Hashable  # a fingerprint of the first batch, if the loader's indices cannot be seen
    state: Any  # the loader's own, if it goes by that
    first_indices: Hashable  # a fingerprint of the first batch's indices, if they can be seen
    passed_over: int  # batches of this epoch before a resume at which the loader was started anew
    worker_states: list[States]  # the random states of the loader's workers, or none if they are not known
    worker_batches: int  # how many of `batches` came after those states
    worker_keys: list[Any]  # in an ended pass, the indices of each batch that persistent workers got after those states

    @classmethod
    def at_start(cls, starts: list[States], cycled: bool = False, had_workers: bool = False) -> "LoaderPosition":
        return cls(0, starts, {}, False, cycled, had_workers, None, None, None, None, 0, [], 0, [])


class Continuation(NamedTuple):
    """How one loader goes on after a resume."""

    at: LoaderPosition  # without `starts` if the launch's own random state is to decide the order
    step: int  # of the whole fit, from which loader workers get new seeds
    rest: Rest | None = None  # which indices are left, if the batches are no longer those that `at` has counted


# Given whether this rank's loader began with the stored batch, or `None` if it cannot tell, this says whether to skip.
MaySkip = Callable[[bool | None], bool]
