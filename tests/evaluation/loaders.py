"""Loaders of every kind, each made from a sample count and a batch size."""

from functools import partial

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler

from tests.evaluation.scoring import Samples, loader


class Buckets:
    """A batch sampler that Lightning cannot rebuild, with batches of several sizes."""

    def __init__(self, count, size):
        self.batches = [list(range(count))[start::size] for start in range(min(size, count))]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def own_distributed(count, size, batched=False):
    if not dist.is_initialized():
        return loader(count, size)
    sampler = DistributedSampler(Samples(count))
    if batched:
        return DataLoader(Samples(count), batch_sampler=BatchSampler(sampler, size, False))
    return loader(count, size, sampler=sampler)


KINDS = {
    "plain": loader,
    "drop_last": partial(loader, drop_last=True),
    "shuffled": partial(loader, shuffle=True),
    "shuffled, drop_last": partial(loader, shuffle=True, drop_last=True),
    "sampler": lambda count, size: loader(count, size, sampler=list(range(count))[::-2]),
    "weighted": lambda count, size: loader(count, size, sampler=WeightedRandomSampler([1.0] * count, count)),
    "batch_sampler": lambda count, size: DataLoader(Samples(count), batch_sampler=Buckets(count, size)),
    "distributed": own_distributed,
}
