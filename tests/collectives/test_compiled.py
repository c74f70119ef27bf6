import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from tests.ranks import run_ranks


@pytest.mark.slow
def test_a_compiled_function_gives_the_eager_values_and_gradients():
    def step(rows):
        shuffled, permutation = dp.shuffle(2 * rows, seed=3)
        keys = dp.unshuffle(shuffled.cumsum(0), permutation)
        gathered = dp.gather({"keys": keys, "names": ["a"]}, sync_grads=True)["keys"]
        (gathered.sin().sum() + dp.evenly_divisible_all_gather(rows).sum()).backward()
        return gathered.detach(), rows.grad

    def check():
        compiled = torch.compile(step, backend="eager")
        for count in (4, 7, 40_000):
            rows = torch.rand(count + dist.get_rank(), 3)
            torch.testing.assert_close(compiled(rows.clone().requires_grad_()), step(rows.clone().requires_grad_()))

    run_ranks(2, check)
