"""Prove that one rank evaluates samples that another trains on, as after a split that has no seed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lightning.fabric.utilities.data import sized_len

from lightning_distplug.collectives.agreement import CollectiveError, preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.data.digests import spread
from lightning_distplug.data.stored_samples import content_digest, row_keys, sources_of

_CALL = "the search for evaluation samples among the training samples"
_PROBES = 4096  # the most of rank 0's evaluation samples that are looked for, of each kind of key
_ROWS = 4096  # about how many rows are read on each side, because that costs time

# How many samples must be found, by the kind of key. Two rows may be equal by chance, but two indices may not.
_ENOUGH = {"index": 1, "row": 3}

Keys = dict[str, np.ndarray]  # by kind, a number for each sample


def require_no_leak(channel: Channel, evaluation: Mapping[int, Any], training: Sequence[Any]) -> None:
    """Raise on every rank if a sample that rank 0 holds out is in another rank's training data.

    A sample that rank 0 trains on as well shows nothing: the user then evaluates on training data on purpose, or the
    key does not tell samples apart. Keys of that kind are then set aside.

    Args:
        channel: All ranks, which call this together.
        evaluation: The datasets of the evaluation loaders that differ between the ranks, by the loader's index.
        training: The datasets of the training loaders.
    """
    with preparing(channel, _CALL):
        namer = _Namer()
        trained = namer.keys(training)
        held_out = {index: namer.keys([dataset]) for index, dataset in evaluation.items() if channel.me == 0}
        own = {
            (index, kind): keys[spread(len(keys), _PROBES)]
            for index, by_kind in held_out.items()
            for kind, keys in by_kind.items()
            if not np.isin(keys, trained[kind]).any()
        }
    probes = share(channel, _CALL, own)[0]
    leaking = [
        index for (index, kind), keys in probes.items() if len(np.intersect1d(keys, trained[kind])) >= _ENOUGH[kind]
    ]
    for rank, loaders in zip(channel.ranks, share(channel, _CALL, leaking), strict=True):
        if loaders:
            raise CollectiveError(
                f"Rank {rank} trains on samples that rank {channel.ranks[0]} holds out in evaluation loader "
                f"{loaders[0]}, so the scores would be too good. Each rank has split the data in its own way, as "
                "happens without a seed. Call `seed_everything` before the split, or give the split a seed: "
                "`generator=torch.Generator().manual_seed(0)` for `random_split`, `random_state=0` for pandas and "
                "scikit-learn, or `seed=0` for Hugging Face datasets."
            )


class _Namer:
    """Gives a sample the same keys on every rank, in whichever subset it is."""

    def __init__(self) -> None:
        self._opaque: dict[int, int] = {}  # numbers the datasets that store nothing that we can read, by their `id`

    def keys(self, datasets: Sequence[Any]) -> Keys:
        by_index, by_row = [np.empty(0, np.uint64)], []
        sources = [source for dataset in datasets for source in sources_of(dataset)]
        for source in sources:
            name = content_digest(source.dataset) or self._opaque.setdefault(id(source.dataset), len(self._opaque))
            first = np.uint64(derive_seed(sized_len(source.dataset), name))
            by_index.append(first + source.indices.astype(np.uint64))
            by_row += [int(key, 16) for key in row_keys(source, math.ceil(_ROWS / len(sources)))]
        return {"index": np.concatenate(by_index), "row": np.array(by_row, np.uint64)}
