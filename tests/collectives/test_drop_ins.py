import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from tests.monai_peer import monai_helpers
from tests.ranks import run_ranks
from tests.same import assert_same


def agrees_with_monai():
    monai = monai_helpers()
    rank = dist.get_rank() if dist.is_initialized() else 0
    for data in (torch.rand(rank + 1, 2), torch.arange(rank), torch.ones(0, 3), torch.rand(2, 3, 4).half()):
        for concat in (True, False):
            assert_same(dp.evenly_divisible_all_gather(data, concat), monai.evenly_divisible_all_gather(data, concat))
    scalar = torch.tensor(rank)
    assert_same(dp.evenly_divisible_all_gather(scalar, False), monai.evenly_divisible_all_gather(scalar, False))
    names = [f"é{rank}-{each}" for each in range(rank + 1)]
    assert dp.string_list_all_gather(names, delimiter="|") == monai.string_list_all_gather(names, delimiter="|")
    assert dp.get_dist_device() == monai.get_dist_device()
    with pytest.raises(ValueError, match="must be a tensor"):
        dp.evenly_divisible_all_gather([1])


@pytest.mark.parametrize(("world_size", "backend"), [(1, None), (1, "gloo"), (3, "gloo")])
def test_results_equal_monai(world_size, backend):
    run_ranks(world_size, agrees_with_monai, backend=backend)


def test_what_monai_gets_wrong():
    shares = [["a\tb", "", "\0", "\udc80"], [], [""]]

    def check():
        rank = dist.get_rank()
        assert dp.string_list_all_gather(shares[rank]) == ["a\tb", "", "\0", "\udc80", ""]
        assert dp.string_list_all_gather([]) == []
        assert_same(dp.evenly_divisible_all_gather(torch.tensor(rank)), torch.arange(3))
        with pytest.raises(dp.CollectiveError, match="int32"):
            dp.evenly_divisible_all_gather(torch.ones(2, dtype=torch.int32 if rank else torch.float32))

    run_ranks(3, check)
