"""The random generators that a run draws from."""

import ctypes
import pickle
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_distplug.collectives.group import CPU
from lightning_distplug.collectives.permutation import derive_seed

States = dict[str, Any]  # by the generator's name

_GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
_MT19937_BYTES = 625 * 4  # its 624 words, and its position among them
_HAS_SPARE_NORMAL = 3  # a place in the tuple that `np.random.get_state` returns


class RandomState:
    """The global generators of Python, numpy and torch, that of `device`, and `others`."""

    def __init__(self, device: torch.device = CPU, others: Sequence[Any] = ()) -> None:
        self._device, self._others = device, others
        self._access: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
            "python": (random.getstate, random.setstate),
            "numpy": (np.random.get_state, np.random.set_state),
            "cpu": (torch.get_rng_state, torch.set_rng_state),
        }
        if device.type != "cpu":
            module = torch.get_device_module(device)
            access = partial(module.get_rng_state, device), partial(module.set_rng_state, device=device)
            self._access[device.type] = access
        self._own = {f"{type(each).__name__} {place}": _access_to(each) for place, each in enumerate(others)}
        self._access.update(self._own)

    def get(self) -> States:
        return {name: get() for name, (get, _) in self._access.items()}

    def of_others(self) -> States:
        return {name: get() for name, (get, _) in self._own.items()}

    def set(self, states: Mapping[str, Any]) -> None:
        """Generators that `states` does not name stay as they are."""
        for name in states.keys() & self._access.keys():
            self._access[name][1](states[name])

    def seed(self, seed: int) -> None:
        """`others` must be torch's."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for place, generator in enumerate([torch.default_generator, *self._others]):
            generator.manual_seed(derive_seed(seed, place))
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed_all(derive_seed(seed, "device"))

    def checksums(self) -> dict[str, int]:
        return {
            name: zlib.crc32(each.numpy().data if torch.is_tensor(each) else pickle.dumps(each))
            for name, each in self.get().items()
        }

    @contextmanager
    def kept(self) -> Iterator[None]:
        before = self.get()
        try:
            yield
        finally:
            self.set(before)


class FrequentRandomState(RandomState):
    """For reading in every training step. numpy's state takes longest to read, and most steps leave it as it is."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._access["numpy"] = self._numpy_state, np.random.set_state
        self._last_bytes = b""
        self._last_state: Any = None

    def _numpy_state(self) -> Any:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(bits) is not np.random.MT19937:
            return np.random.get_state()
        present = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        # numpy draws normal numbers in pairs. Using up the second of a pair changes the state, but not these bytes.
        if present != self._last_bytes or self._last_state[_HAS_SPARE_NORMAL]:
            self._last_bytes, self._last_state = present, np.random.get_state()
        return self._last_state


class PrivateState:
    """Random states that only the code inside `in_use` draws from. They start as those of `random` are now."""

    def __init__(self, random: RandomState) -> None:
        self._random, self.states = random, random.get()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._random.kept():
            self._random.set(self.states)
            yield
            self.states = self._random.get()


def generators_of(holders: Iterable[Any]) -> list[Any]:
    """Return the generators that are attributes of `holders`, each once."""
    held = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return list({id(value): value for value in held if type(value) in _GENERATORS}.values())


def without_arrays(states: Any) -> Any:
    """Return `states` in a form that `torch.load(weights_only=True)` takes, and that the generators take too."""
    if isinstance(states, dict):
        return {name: without_arrays(each) for name, each in states.items()}
    if isinstance(states, tuple) and len(states) > 1 and isinstance(states[1], np.ndarray):
        return states[0], states[1].tolist(), *states[2:]
    return states.tolist() if isinstance(states, np.ndarray) else states


def _access_to(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(generator, np.random.Generator):
        return partial(getattr, generator.bit_generator, "state"), partial(setattr, generator.bit_generator, "state")
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state
