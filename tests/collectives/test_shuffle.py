import contextlib
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import default_collate

import lightning_distplug as dp
from tests.ranks import run_ranks
from tests.same import assert_same


def share(ids, sizes):
    start = sum(sizes[: dist.get_rank()])
    return [int(each) for each in ids][start : start + sizes[dist.get_rank()]]


def points(sample):
    return torch.arange(sample % 4 * 2.0).view(-1, 2) + 100 * sample


def batch_of(ids):
    """Every kind of leaf, each a function of the sample's number alone."""
    number = torch.tensor(ids, dtype=torch.int64)
    lengths = torch.tensor([len(points(each)) for each in ids], dtype=torch.int64)
    values = torch.cat([torch.empty(0, 2), *map(points, ids)])
    owner = torch.arange(len(ids)).repeat_interleave(lengths)
    return {
        "views": [number.to(torch.uint16), number.bfloat16()[:, None].expand(-1, 3)],
        "medium": number.float()[:, None].repeat(1, 9000),
        "wide": number.double()[:, None, None].expand(-1, 2, 9000),
        "names": ([f"name {each}" for each in ids], tuple(map(str, ids)), number.numpy()),
        "meta": [{"id": each} for each in ids],
        "jagged": torch.nested.nested_tensor_from_jagged(values, torch.cat([torch.tensor([0]), lengths.cumsum(0)])),
        "voxels": dp.Voxels(torch.cat([values.int(), owner[:, None].int()], 1), values, len(ids), batch_column=2),
        "options": {"temperature": torch.tensor(0.5), "size": (3, 3), "mask": None, "mode": "train"},
    }


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_equals_gathering_and_indexing(on_ranks, world_size):
    def check():
        for seed in range(8):
            draw = random.Random(seed)
            sizes = [draw.choice([0, 1, 2, 5]) for _ in range(world_size)] if seed else [4] * world_size
            mine = share(range(sum(sizes)), sizes)
            shuffled, permutation = dp.shuffle(batch_of(mine))
            assert sorted(permutation.indices.tolist()) == list(range(sum(sizes)))
            expected = share(permutation.indices, sizes)
            assert_same(shuffled, batch_of(expected))
            assert_same(dp.unshuffle(shuffled, permutation), batch_of(mine))
            assert dp.shuffle(mine, permutation) == (expected, permutation)

    on_ranks(world_size, check)


def test_without_a_group():
    batch = default_collate([(torch.tensor([each, each]), f"s{each}", {"y": each}) for each in range(9)])
    shuffled, permutation = dp.shuffle(batch, seed=0)
    order = permutation.indices.tolist()
    assert order != sorted(order)
    assert_same(shuffled, default_collate([(torch.tensor([each, each]), f"s{each}", {"y": each}) for each in order]))


def test_layouts_are_understood():
    images = torch.rand(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    narrowed = torch.nested.narrow(
        torch.rand(4, 5, 2), 1, torch.tensor([0, 1, 0, 2]), torch.tensor([1, 2, 3, 1]), torch.jagged
    )
    interleaved = dp.Voxels(torch.tensor([[3, 30], [0, 1], [3, 31], [1, 10]]), torch.tensor([30, 1, 31, 10]), 4)
    order = [3, 2, 0, 1]
    batch = (images, narrowed, interleaved, np.array(list("abcd")))
    (new_images, jagged, voxels, text), _ = dp.shuffle(batch, dp.Permutation(torch.tensor(order), (4,)))
    assert torch.equal(new_images, images[order])
    assert new_images.is_contiguous(memory_format=torch.channels_last)
    assert_same(list(jagged.unbind()), [narrowed.unbind()[each] for each in order])
    assert_same(voxels, dp.Voxels(torch.tensor([[0, 30], [0, 31], [2, 1], [3, 10]]), torch.tensor([30, 31, 1, 10]), 4))
    assert text.tolist() == list("dcab")


@pytest.mark.parametrize("width", [3, 40_000])
def test_gradients_equal_one_process(on_ranks, width):
    sizes = [4, 0, 3]

    def check():
        torch.manual_seed(0)
        whole, weights, scales = torch.randn(7, width, requires_grad=True), torch.randn(7, 1), torch.randn(7, 1)
        rows = share(range(7), sizes)
        mine = whole.detach()[rows].requires_grad_()
        voxels = dp.Voxels(
            torch.arange(len(rows)).repeat_interleave(2)[:, None], mine.repeat_interleave(2, 0), len(rows)
        )
        jagged = torch.nested.nested_tensor_from_jagged(mine, torch.arange(len(rows) + 1))
        (x, sparse, nested), permutation = dp.shuffle((mine if rows else torch.tensor([]), voxels, jagged))
        keys = (x.sin() + sparse.features[::2].square() + nested.values()) * weights[rows]
        (dp.unshuffle(keys, permutation) * scales[rows]).sum().backward()

        moved = whole[permutation.indices]
        (((moved.sin() + moved.square() + moved) * weights)[permutation.indices.argsort()] * scales).sum().backward()
        torch.testing.assert_close(mine.grad, whole.grad[rows])

    on_ranks(3, check)


def test_permutations_are_new_repeatable_and_leave_the_global_rng_alone():
    def draw(seed):
        torch.manual_seed(seed + 100 * dist.get_rank())
        state = torch.get_rng_state()
        orders = [dp.shuffle(torch.ones(16))[1].indices.tolist() for _ in range(3)]
        assert torch.equal(torch.get_rng_state(), state)
        assert torch.equal(*(dp.shuffle(torch.ones(16), seed=5)[1].indices for _ in range(2)))
        return orders

    first, again, other = (run_ranks(2, draw, seed) for seed in (0, 0, 1))
    assert first[0] == first[1] == again[0]
    assert len({tuple(order) for order in first[0] + other[0]}) == 6


def test_subgroups():
    def check():
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        parity, place = dist.get_rank() % 2, dist.get_rank() // 2
        whole = torch.arange(8.0)[:, None].repeat(1, 40_000) + 10 * parity
        shuffled, permutation = dp.shuffle(whole.chunk(2)[place], group=groups[parity])
        assert torch.equal(shuffled, whole[permutation.indices].chunk(2)[place])
        assert torch.equal(dp.unshuffle(shuffled, permutation), whole.chunk(2)[place])

    run_ranks(4, check)


def test_bad_input_is_the_same_error_everywhere_and_the_group_survives(on_ranks):
    def check():
        rank, messages = dist.get_rank(), []
        rows = torch.zeros(3, 2)
        first, second = (dp.shuffle(rows, seed=seed)[1] for seed in (0, 1))
        voxels = dp.Voxels(torch.tensor([[0], [2]]), torch.ones(2), 3)
        for call, usual, other, pattern in [
            (dp.shuffle, [{"x": rows}], [{"x": rows.int()}], r'batch\["x"\] is float32 on rank 0 but int32 on rank 1'),
            (dp.shuffle, [rows], [rows.T], r"\(\*, 2\) on rank 0 but of shape \(\*, 3\)"),
            (dp.shuffle, [[rows, rows]], [[rows]], r"batch\[1\] is a tensor on rank 0 but missing"),
            (dp.shuffle, [(rows, list("abc"))], [(rows, list("ab"))], r"rank 1, batch\[0\] has 3 samples but batch\[1"),
            (dp.shuffle, [[1]], [[threading.Lock()]], "on rank 1, batch cannot be pickled"),
            (dp.shuffle, [rows], [3], "on rank 1, batch holds no samples"),
            (dp.shuffle, [voxels], [dp.Voxels(voxels.coords, voxels.features, 2)], "below batch_size=2"),
            (dp.shuffle, [voxels], [dp.Voxels(voxels.coords, torch.ones(3), 3)], "a row for each point"),
            (dp.shuffle, [rows, first], [rows], "the permutation is number .* but new on rank 1"),
            (dp.unshuffle, [rows, first], [rows, second], "the permutation is number"),
            (dp.unshuffle, [rows, first], [rows[:2], first], r"on rank 1, outputs has 2 samples.*\[3, 3\]"),
            (dp.unshuffle, [rows, first], [rows, first.indices], "Pass the one that `shuffle` returned"),
            (dp.unshuffle, [rows, first], [rows, dp.Permutation(first.indices * 0, (3, 3))], "each number below 6"),
        ]:
            with pytest.raises(dp.CollectiveError, match=pattern) as caught:
                call(*(other if rank else usual))
            messages.append(str(caught.value))
            assert dp.unshuffle(*dp.shuffle([rank])) == [rank]
        return messages

    first, second = on_ranks(2, check)
    assert first == second


class LoadsOnRankZero:
    def __init__(self):
        self.state = 1

    def __setstate__(self, state):
        if dist.get_rank():
            raise ImportError("not installed here")


def test_an_object_that_fails_to_load_leaves_no_rank_waiting():
    def check():
        batch = {"a": [LoadsOnRankZero()] * 8, "b": torch.ones(8, 40_000)}
        with pytest.raises(ImportError) if dist.get_rank() else contextlib.nullcontext():
            dp.shuffle(batch)
        return dp.gather([dist.get_rank()])

    assert run_ranks(2, check, deadline=30) == [[0, 1]] * 2


def test_many_small_samples(on_ranks):
    def check():
        whole = torch.arange(6000, dtype=torch.int16)
        shuffled, permutation = dp.shuffle(whole.chunk(3)[dist.get_rank()])
        assert torch.equal(shuffled, whole[permutation.indices].chunk(3)[dist.get_rank()])

    on_ranks(3, check)
