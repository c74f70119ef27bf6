import collections
import dataclasses
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from lightning_distplug.collectives.transport import allocation
from tests.ranks import run_ranks
from tests.same import assert_same

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn),
]


@dataclasses.dataclass(frozen=True)
class Record:
    values: object
    names: object
    missing: object = None


def nested(ids):
    ids = list(ids)
    values = torch.tensor(ids, dtype=torch.int64)
    return {
        "record": Record(values[:, None].expand(-1, 3).float(), [f"n\t{each}\0" for each in ids]),
        "pair": Pair(values.numpy()[::-1].copy()[::-1], (values > 2, [{"id": torch.tensor([each])} for each in ids])),
        7: np.array(["x" * each for each in ids], dtype=str),
    }


def test_nested_data_with_an_empty_rank_and_another_dict_order(on_ranks):
    shares = [range(3), range(0), range(3, 8)]

    def check():
        mine = nested(shares[dist.get_rank()])
        mine = dict(reversed(mine.items())) if dist.get_rank() == 2 else mine
        result = dp.gather(mine)
        assert_same(result, nested(range(8)))
        assert list(result) == list(mine)
        assert_same(dp.gather(mine, concat=False), [nested(share) for share in shares])

    on_ranks(3, check)


@pytest.mark.parametrize("world_size", [2, 4])
def test_any_tensor_equals_cat(on_ranks, world_size):
    def check():
        for seed in range(60):
            draw = random.Random(seed)
            torch.manual_seed(seed)
            shape = [draw.choice([0, 1, 2, 5, 5]) for _ in range(draw.randint(1, 3))]
            dim = draw.randrange(-len(shape), len(shape))
            dtype, parts = DTYPES[seed % len(DTYPES)], []
            for _ in range(world_size):
                shape[dim] = draw.choice([0, 1, 3, 9000])
                part = (torch.rand(*reversed(shape), 2) * 9).to(dtype)[..., 0].permute(*reversed(range(len(shape))))
                parts.append(part.conj())
            result = dp.gather(parts[dist.get_rank()], dim=dim)
            assert_same(result, torch.cat(parts, dim))
            assert result.is_contiguous()

    on_ranks(world_size, check)


@pytest.mark.parametrize("shape", [(700, 0, 3), (2, 0, 1100), (1, 2200, 0), (0, 45, 50)])
def test_large_strided_tensors_along_any_dim_with_gradients(shape):
    """The dimension of 0 is joined. The results pass 4 MiB, so later dimensions travel in rounds."""
    dim, sizes = shape.index(0), [3, 0, 601, 97]

    def check():
        torch.manual_seed(0)
        rank = dist.get_rank()
        whole, weights = torch.rand(2, *(size or sum(sizes) for size in shape))
        parts = whole.split(sizes, dim)
        for mine in (parts[rank].clone(), parts[rank].mT.contiguous().mT):
            assert torch.equal(dp.gather(mine, dim=dim), whole)
            on_one = dp.gather(mine, dim=dim, dst=3)
            assert torch.equal(on_one, whole) if rank == 3 else on_one is None
            result = dp.gather(mine.requires_grad_(), dim=dim, concat=rank < 2, sync_grads=True)
            pieces = result.split(sizes, dim) if rank < 2 else result
            assert all(map(torch.equal, pieces, parts))
            assert rank < 2 or all(piece.is_contiguous() for piece in pieces)
            (torch.cat(pieces, dim) * weights * (rank + 1)).sum().backward()
            torch.testing.assert_close(mine.grad, 10 * weights.split(sizes, dim)[rank])

    run_ranks(4, check)


def test_a_result_on_huge_pages_is_an_ordinary_tensor():
    def check():
        parts = [torch.arange(rank, rank + (1 << 20) + 7.0) for rank in range(2)]
        with torch.inference_mode():
            assert torch.equal(dp.gather(parts[dist.get_rank()]), torch.cat(parts))
        result = dp.gather(parts[dist.get_rank()]).requires_grad_()
        result.sum().backward()
        assert result.grad.min() == 1

    run_ranks(2, check)


def test_memory_is_reused_only_when_nothing_refers_to_it():
    allocation.freed.clear()
    first = dp.gather(torch.zeros(2 << 20))
    address, kept = first.data_ptr(), first[5:].numpy()
    del first
    second = dp.gather(torch.ones(2 << 20))
    assert second.data_ptr() != address
    assert not kept.any()
    del kept
    assert dp.gather(torch.ones(2 << 20)).data_ptr() == address


def test_scalars_are_stacked_and_a_bare_empty_tensor_goes_with_anything(on_ranks):
    def check():
        rank = dist.get_rank()
        data = {"tensor": torch.tensor(rank), "numpy": np.float32(rank), "number": rank, "text": "ab", "none": None}
        stacked = {"tensor": torch.arange(3), "numpy": np.arange(3, dtype=np.float32), "number": [0, 1, 2]}
        assert_same(dp.gather(data), {**stacked, "text": ["ab"] * 3, "none": None})
        assert_same(dp.gather(torch.tensor(rank), concat=False), list(torch.arange(3)))
        rows = torch.ones(2, 4, dtype=torch.int32)
        assert_same(dp.gather(rows if rank else torch.tensor([])), torch.cat([rows, rows]))
        assert_same(dp.gather(rows if rank else torch.tensor([]), dim=1), torch.cat([rows, rows], 1))
        assert_same(dp.gather(torch.tensor(rank) if rank else torch.tensor([])), torch.tensor([1, 2]))
        assert_same(dp.gather(["x" * 50_000] * rank), ["x" * 50_000] * 3)

    on_ranks(3, check)


def test_one_rank_and_no_group_give_the_same_form_as_many():
    def check():
        assert_same(dp.gather(nested(range(4))), nested(range(4)))
        assert_same(dp.gather(nested(range(4)), concat=False, dst=0), [nested(range(4))])
        assert_same(dp.gather((torch.tensor(2.0), 3)), (torch.tensor([2.0]), [3]))

    check()
    run_ranks(1, check)


def test_dst_and_subgroups(on_ranks):
    def check():
        rank = dist.get_rank()
        for rows in (2, 30_000):
            data = {"x": torch.full((rows,), rank), "name": [str(rank)]}
            everything = {"x": torch.arange(4).repeat_interleave(rows), "name": list("0123")}
            for dst in (2, "rank:2/cpu", " Rank:2 ", dp.RemoteDevice("rank:2/cpu")):
                assert_same(dp.gather(data, dst=dst), everything if rank == 2 else None)
            assert_same(dp.gather(data, dst="cpu"), everything)
        odd = dist.new_group([1, 3])
        if rank % 2:
            odd_rows = torch.tensor([1, 3]).repeat_interleave(30_000)
            assert_same(dp.gather(data["x"], group=odd), odd_rows)
            assert_same(dp.gather(data["x"], group=odd, dst=3), odd_rows if rank == 3 else None)
        else:
            with pytest.raises(ValueError, match=f"Rank {rank} is not in `group`"):
                dp.gather(data, group=odd)

    on_ranks(4, check)


def test_gradients_are_summed_on_their_owner(on_ranks):
    sizes = [2, 0, 5]

    def loss(rank, rows, columns):
        return ((rank + 1) * rows.sin() @ columns.square()).logsumexp(1).sum()

    def check():
        torch.manual_seed(0)
        whole = torch.randn(7, 3, requires_grad=True)
        sum(loss(rank, whole, 2 * whole.T) for rank in range(3)).backward()
        rank = dist.get_rank()
        mine = whole.detach().split(sizes)[rank].requires_grad_(rank != 1)
        rows = dp.gather({"rows": mine if rank != 1 else torch.tensor([]), "id": torch.tensor(1)}, sync_grads=True)
        loss(rank, rows["rows"], dp.gather(2 * mine.T, dim=1, sync_grads=True)).backward()
        if rank != 1:
            torch.testing.assert_close(mine.grad, whole.grad.split(sizes)[rank])
        assert not dp.gather(mine).requires_grad

    on_ranks(3, check)


def test_the_offset_is_where_this_ranks_rows_start(on_ranks):
    shares = [range(3), range(0), range(3, 8)]

    def check():
        rank = dist.get_rank()
        mine, start = shares[rank], [0, 3, 3][rank]
        result, offset = dp.gather({"rows": nested(mine), "loss": torch.tensor(0.5), "epoch": 1}, with_offset=True)
        assert_same((result["rows"], offset), (nested(range(8)), start))
        assert dp.gather(torch.ones(2, len(mine)), dim=1, with_offset=True)[1] == start
        assert dp.gather(list(mine), dst=0, with_offset=True) == (None if rank else list(range(8)), start)
        assert dp.gather(list(mine), concat=False, with_offset=True) == (list(map(list, shares)), start)
        assert dp.gather(10 * rank, with_offset=True) == ([0, 10, 20], rank)
        with pytest.raises(
            dp.CollectiveError, match=r"on rank 2, with_offset.*data\[0\] has 1 rows and data\[1\] has 2"
        ):
            dp.gather((torch.ones(1), ["a"] * (1 + rank // 2)), with_offset=True)
        with pytest.raises(dp.CollectiveError, match="with_offset is False on rank 0 but True on ranks 1-2"):
            dp.gather([1], with_offset=rank > 0)

    on_ranks(3, check)
    assert dp.gather([1, 2], with_offset=True) == ([1, 2], 0)


def bad_inputs():
    """Rank 0's and 1's arguments, rank 2's, and the message."""
    rows = torch.zeros(2, 3)
    return [
        ({"a": rows}, {"a": rows.int()}, r'data\["a"\] is float32 on ranks 0-1 but int32 on rank 2. Cast'),
        (rows, rows.T, r"data is of shape \(\*, 3\) on ranks 0-1 but of shape \(\*, 2\) on rank 2"),
        (rows[0], rows[0, 0], r"of shape \(\) on rank 2"),
        ({"a": rows}, {"b": rows}, r'data\["a"\] is a tensor on ranks 0-1 but missing on rank 2'),
        ((rows,), [rows], "data is a tuple on ranks 0-1 but a list on rank 2"),
        ({"a": rows}, None, "data is a dict on ranks 0-1 but a single object on rank 2"),
        (rows, rows.numpy(), "a tensor on ranks 0-1 but an array on rank 2"),
        (Pair(1, [2]), Pair(1, [threading.Lock()]), r"on rank 2, data\.right cannot be pickled"),
        (rows, rows.to_sparse(), "on rank 2, data is a sparse"),
        (torch.zeros(50_000, 2), torch.zeros(50_000, 3), r"\(\*, 3\) on rank 2"),
    ]


def test_bad_input_is_the_same_error_everywhere_and_the_group_survives(on_ranks):
    def check():
        odd_one, messages = dist.get_rank() == 2, []

        def refused(pattern, call, *args, **kwargs):
            with pytest.raises(dp.CollectiveError, match=pattern) as caught:
                call(*args, **kwargs)
            messages.append(str(caught.value))
            assert dp.gather([dist.get_rank()]) == [0, 1, 2]

        for usual, other, pattern in bad_inputs():
            refused(pattern, dp.gather, other if odd_one else usual)
        rows = torch.zeros(2, 2, requires_grad=True)
        refused("dst is 0 on ranks 0-1 but 1 on rank 2", dp.gather, rows, dst=int(odd_one))
        refused(r"\(2, \*\) on rank 2", dp.gather, rows, dim=int(odd_one))
        refused("sync_grads is False on ranks 0-1 but True", dp.gather, rows, sync_grads=odd_one)
        refused("dim=2 is out of range", dp.gather, rows, dim=2)
        refused("dst is rank 3, but the call is on ranks 0-2", dp.gather, rows, dst=3)
        refused("'cdua' names no rank or device", dp.gather, rows, dst="cdua")
        refused("Leave out `dst`", dp.gather, rows, dst=0, sync_grads=True)
        refused("needs a gradient", dp.gather, [rows], sync_grads=True)
        refused("gather on ranks 0-1 but shuffle on rank 2", dp.shuffle if odd_one else dp.gather, rows)
        return messages

    first, *others = on_ranks(3, check)
    assert others == [first, first]
