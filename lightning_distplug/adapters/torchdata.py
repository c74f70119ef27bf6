"""torchdata's `StatefulDataLoader`, whose restored position counts one device's batches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.compat.loaders import with_attributes

_NO_POSITION = {"next_iter_state": None, "_initial_iter_for_state_dict": False}


def without_position(loader: DataLoader) -> dict[str, Any]:
    """Return the attributes with which a copy of `loader` starts at the beginning."""
    return _NO_POSITION if hasattr(loader, "next_iter_state") else {}


def is_torchdatas(instance: object) -> bool:
    """Return whether its `state_dict` is torchdata's own, which only counts and keeps a generator's state."""
    return getattr(getattr(type(instance), "state_dict", None), "__module__", "").startswith("torchdata.")


def only_counts(state: Any) -> bool:
    """Return whether a stream under torchdata's loader has put nothing into `state`.

    torchdata would read up to its place, and then count those batches twice in the next state.
    """
    return not any(each is not None for each in _values_of(state, ("dataset_state", "dataset_iter_state")))


def _values_of(state: Any, keys: tuple[str, ...]) -> Iterator[Any]:
    for key, value in state.items() if isinstance(state, dict) else ():
        yield from [value] if key in keys else _values_of(value, keys)


def with_other_worker_seed(state: Any, salt: int) -> Any:
    """torchdata seeds its workers as at the pass's start, so they would repeat the draws of its first batches."""
    main = state.get("_snapshot", {}).get("_main_snapshot", {}) if isinstance(state, dict) else {}
    if "_base_seed" in main:
        main["_base_seed"] = derive_seed(main["_base_seed"], salt) >> 1  # a worker adds its number
    return state


def has_position(loader: DataLoader) -> bool:
    return any(vars(loader).get(name) for name in _NO_POSITION)


def take_remaining_batches(restored: DataLoader, whole: DataLoader) -> Iterator[Any] | None:
    """Return the indices that `whole` has left from the position of `restored`, if it has one, and use that up."""
    state = getattr(restored, "next_iter_state", None)
    if vars(restored).get("_initial_iter_for_state_dict"):  # `state_dict()` has moved it into an iterator
        state = restored.state_dict()  # type: ignore[attr-defined]
    if state is None:
        return None
    vars(restored).update(_NO_POSITION, _iterator=None)
    plain = {"worker_init_fn": None, "pin_memory": False, "persistent_workers": False, "collate_fn": _unchanged}
    with torch.random.fork_rng(devices=[]):  # the loader that loads them draws its seed too
        return iter(with_attributes(whole, dataset=_Indices(), **plain, **{**_NO_POSITION, "next_iter_state": state}))


class _Indices:
    def __getitem__(self, index: Any) -> Any:
        return index


def _unchanged(indices: Any) -> Any:
    return indices
