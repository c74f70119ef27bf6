"""Move host data of every kind, and check what arrives."""

import numpy as np
import torch
import torch.distributed as dist

import lightning_distplug as dp
from tests.same import assert_same


def host_data(ranks):
    return {
        "small": torch.tensor(ranks, dtype=torch.int16),
        "large": torch.tensor(ranks)[:, None].repeat(1, 100_000),
        "array": np.array(ranks),
        "text": [str(rank) * 50_000 for rank in ranks],
    }


def move_host_data(group=None):
    ranks, rank = dist.get_process_group_ranks(group or dist.group.WORLD), dist.get_rank()
    assert_same(dp.gather(host_data([rank]), group=group), host_data(ranks))
    shuffled, permutation = dp.shuffle(host_data([rank] * 2), group=group)
    order = permutation.indices.view(-1, 2)[ranks.index(rank)] // 2
    assert_same(shuffled, host_data([ranks[place] for place in order]))
    rows = torch.ones(2, requires_grad=True)
    dp.gather(rows, sync_grads=True, group=group).sum().backward()
    assert rows.grad.tolist() == [len(ranks)] * 2
