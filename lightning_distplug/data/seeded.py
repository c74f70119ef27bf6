"""Load each sample under a random state of its own, whichever rank or worker does it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.data.random_state import RandomState

_RANDOM = RandomState()


class SeededKeys(NamedTuple):
    """The samples of one micro-batch. A sample's random state follows from `seed` and its position."""

    keys: Sequence[Any]
    positions: Sequence[int]  # of the samples in the global batch
    seed: int  # of the global batch


class SeededDataset:
    """Wraps the user's dataset, and takes `SeededKeys` in the place of a micro-batch's keys."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getitems__(self, batch: SeededKeys) -> Any:
        load_many, samples = getattr(self._dataset, "__getitems__", None), list[Any]()
        for key, position in zip(batch.keys, batch.positions, strict=True):
            _RANDOM.seed(derive_seed(batch.seed, "sample", position))
            loaded = load_many([key]) if load_many else [self._dataset[key]]
            if load_many and not (isinstance(loaded, list) and len(loaded) == 1):  # the dataset collates by itself
                _seed_for_batch(batch)
                return load_many(batch.keys)
            samples += loaded
        _seed_for_batch(batch)  # for `collate_fn`
        return samples

    def __getitem__(self, batch: SeededKeys) -> Any:
        """With a `BatchSampler` as the loader's sampler, the dataset makes the batch."""
        _seed_for_batch(batch)
        return self._dataset[batch.keys]

    def __len__(self) -> int:
        return len(self._dataset)

    # A `worker_init_fn` reaches the dataset through `get_worker_info()`.
    def __getattr__(self, name: str) -> Any:
        if name == "_dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _seed_for_batch(batch: SeededKeys) -> None:
    _RANDOM.seed(derive_seed(batch.seed, "batch", batch.positions[0]))
