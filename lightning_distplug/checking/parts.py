"""The small part of the data that every run sees, in the same global batches."""

import copy
import itertools
import json
import math
import random
from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, SequentialSampler

from lightning_distplug.checking.job import Run, Settings
from lightning_distplug.checking.unions import Unions
from lightning_distplug.compat.checking import changed
from lightning_distplug.compat.loaders import is_plain_distributed
from lightning_distplug.compat.namespaces import from_lightning, is_lightning
from lightning_distplug.compat.trainer_state import shards_data
from lightning_distplug.data.lengths import lengths_of, with_lengths
from lightning_distplug.data.plan import even_runs
from lightning_distplug.data.random_state import RandomState
from lightning_distplug.data.seeded import SeededDataset, SeededKeys
from lightning_distplug.data.shard import shard_loader, takes_each_once

# For one loader: the samples' "keys", the global batch's "size", the size of the dataset that they are "of", the
# "ranks" that share them, and the samples that training's "padding" repeats.
Plan = dict[str, Any]


class ChosenSamples(Dataset):
    """Some samples of a dataset. Each is augmented in the same way, whoever loads it."""

    def __init__(self, whole: Any, keys: Sequence[int]) -> None:
        self._whole, self._keys = whole, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Any:
        return self._whole[self._keys[index]]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        keys = [self._keys[index] for index in indices]
        with RandomState().kept():
            return SeededDataset(self._whole).__getitems__(SeededKeys(keys, keys, 0))

    def __getattr__(self, name: str) -> Any:
        if name == "_whole" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._whole, name)


class Parts:
    """The run on many devices chooses the samples, because a module may size its batches by the rank count.

    Attributes:
        plans: By stage, one for each loader. It is `None` for a loader that is left as it is.
    """

    def __init__(self, trainer: pl.Trainer, settings: Settings, run: Run, is_exact: bool, unions: Unions) -> None:
        self._trainer, self._settings, self._run, self._is_exact = trainer, settings, run, is_exact
        self._unions = unions
        self.plans: dict[str, list[Plan | None]] = {}

    def of(self, stage: str, loaders: Any) -> Any:
        """Return what takes the place of a loader, a collection of them or a `CombinedLoader`."""
        is_combined = is_lightning(loaders, "CombinedLoader")
        combine = copy.copy if is_combined else from_lightning(self._trainer, "utilities.CombinedLoader")
        combined = combine(loaders)
        given, file = combined.flattened, self._run.lead / f"{stage}.json"
        if not self._run.leads and file.exists():
            plans = json.loads(file.read_text())
        else:
            plans = [self._plan(stage, each) for each in given]
            plans = [None] * len(plans) if stage == "fit" and None in plans else plans
            if self._run.leads and self._trainer.is_global_zero:
                file.write_text(json.dumps(plans))
        self.plans[stage] = plans
        if stage == "fit" and None in plans:
            return self._unions.watch(loaders)
        combined.flattened = [
            each if plan is None else self._cut(stage, each, plan) for each, plan in zip(given, plans, strict=True)
        ]
        return combined if is_combined else combined.iterables

    def _plan(self, stage: str, loader: Any) -> Plan | None:
        shard = shard_loader(loader, lambda whole: whole, shards_data(self._trainer))
        if self._settings.samples is None or shard is None or shard.is_own_share or not loader.batch_size:
            return None
        ranks, size, sampler = self._share()["num_replicas"], loader.batch_size, shard.inner_sampler
        if stage != "fit":
            wanted = max(self._settings.samples, size * (ranks + 1) if loader.drop_last else 0)
        elif self._is_exact and not shards_data(self._trainer):
            return None
        elif self._is_exact or getattr(loader.sampler, "num_replicas", ranks) == ranks:
            size *= 1 if self._is_exact else ranks
            wanted = size * self._settings.steps * self._trainer.accumulate_grad_batches
        else:
            return None
        if takes_each_once(sampler, loader.dataset):  # the first samples may all be of one class
            keys = random.Random(0).sample(range(len(sampler)), min(wanted, len(sampler)))
            keys = keys if stage == "fit" else sorted(keys)
        else:
            with (state := RandomState()).kept():
                state.seed(0)
                keys = list(itertools.islice(sampler, wanted))
        count, padding = len(keys), 0
        is_as_stock = stage == "fit" and not self._is_exact
        if stage == "fit" and loader.drop_last:
            count -= count % size
        elif is_as_stock and getattr(loader.sampler, "drop_last", False):
            count -= count % ranks
        else:
            # A count that the ranks divide would hide what happens on uneven data. But BatchNorm cannot train on a
            # last batch of one sample.
            if count % ranks == 0 and count > 1 and (stage != "fit" or is_as_stock or size > 2):
                count -= 1
            padding = -count % ranks if is_as_stock else 0
        if not count or not all(hasattr(key, "__index__") for key in keys):
            return None
        keys = list(map(int, keys[:count]))
        return {"keys": keys, "size": size, "of": len(loader.dataset), "ranks": ranks, "padding": padding}

    def _cut(self, stage: str, loader: DataLoader, plan: Plan) -> DataLoader:
        keys, share = plan["keys"], self._share()
        size: Any = plan["size"] if stage == "fit" else loader.batch_size
        lead_ranks, ranks = plan["ranks"], share["num_replicas"]
        if stage == "fit" and not self._is_exact and self._run.ranks == 1:
            # One device gets the ranks' batches: with their padding, and in the order that a gather gives.
            keys = list(itertools.islice(itertools.cycle(keys), len(keys) + plan["padding"]))
            steps = [keys[start : start + size] for start in range(0, len(keys), size)]
            keys = [key for step in steps for rank in range(lead_ranks) for key in step[rank::lead_ranks]]
        part, batches = ChosenSamples(loader.dataset, keys), None
        sampler: Any = SequentialSampler(part)
        if stage != "fit" and is_plain_distributed(own := loader.sampler):
            sampler = DistributedSampler(part, own.num_replicas, own.rank, False, drop_last=own.drop_last)  # type: ignore[attr-defined]
        elif stage == "fit" and (self._run.is_stock or not self._is_exact):
            sampler = DistributedSampler(part, **share, shuffle=False)
            if size % ranks:  # stock DDP is to have the parts that `exact_train` cuts
                places = [range(len(keys))[start : start + size] for start in range(0, len(keys), size)]
                batches = [list(even_runs(step, ranks)[share["rank"]] or step[:1]) for step in places]
            size = math.ceil(size / ranks)
        batch_sampler = batches or BatchSampler(sampler, size, loader.drop_last)
        cut = changed(
            loader, dataset=part, sampler=sampler, batch_sampler=batch_sampler, batch_size=size, generator=None
        )
        return cut if (lengths := lengths_of(loader)) is None else with_lengths(cut, lengths[keys])

    def _share(self) -> dict[str, Any]:
        """Tensor-parallel peers have the same samples."""
        return dict(self._trainer.distributed_sampler_kwargs or {})
