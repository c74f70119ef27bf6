"""Lists that a hook gathers with torch's own calls give the right rows or a clear error, though nothing is padded."""

import copy
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import gather_object

from lightning_distplug.compat.patches import patched
from tests.evaluation.scoring import warnings_given
from tests.ranks import run_ranks
from tests.stock.test_gathers_on_uneven_data import own_rows, result_of


def on_all_ranks(own):
    dist.all_gather_object(parts := [None] * dist.get_world_size(), own)
    return parts


def on_rank_zero(own):
    parts = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    gather_object(obj=own, object_gather_list=parts)
    return parts or []


def in_a_dict(own):
    return [part["rows"] for part in on_all_ranks({"rows": own, "rank": dist.get_rank()})]


def in_a_tuple(own):
    return [rows for rows, _ in on_all_ranks((own, "labels"))]


def zipped(parts):
    return [row for rows in zip(*parts, strict=False) for row in rows]


def rows_of(gather, read, count, strategy="distplug"):
    return result_of(
        own_rows, lambda module, kept: read(gather([int(row) for rows in kept for row in rows])), count, strategy
    )


@pytest.mark.parametrize(("ranks", "count"), [(2, 11), (3, 10), (3, 2)])
def test_a_zip_that_loses_rows_is_an_error_on_every_rank(ranks, count):
    def check():
        for gather in on_all_ranks, on_rank_zero, in_a_dict, in_a_tuple:
            stock, even = rows_of(gather, zipped, count, "ddp"), rows_of(gather, zipped, 12)
            assert dist.get_rank() or (stock[:count], even) == (list(range(count)), list(range(12)))
            for read in zipped, lambda parts: zipped(parts[::-1]):
                with pytest.raises(Exception, match=r"`zip`.*zip_longest.*GatherOutputs.*exact_eval=False"):
                    rows_of(gather, read, count)

    run_ranks(ranks, check)


def after_a_look(parts):
    first = next(iter(parts[0]))
    return [first, *itertools.chain(parts[0][1:], *parts[1:])]


def with_an_inner_loop(parts):
    """`zip` never finishes the longest list's iterator here either, but it has taken every row."""
    return [row for part in parts for _, row in zip(range(len(part)), part, strict=False) if sum(parts[-1])]


WHOLE_READS = [
    lambda parts: [row for part in parts for row in part],
    lambda parts: sum(parts, []),  # noqa: RUF017
    lambda parts: np.concatenate(parts).tolist(),
    lambda parts: torch.cat([torch.tensor(part) for part in parts]).tolist(),
    lambda parts: [row for rows in itertools.zip_longest(*parts) for row in rows if row is not None],
    lambda parts: [row for part in parts for row, _ in zip(part, part, strict=True)],
    lambda parts: {row for part in parts for row in part for other in parts for _ in other},
    lambda parts: itertools.chain(*json.loads(json.dumps(parts))),
    after_a_look,
    with_an_inner_loop,
]


@pytest.mark.parametrize(("ranks", "count"), [(2, 11), (3, 10)])
def test_code_that_reads_the_lists_whole_gets_each_row_once(ranks, count):
    def check():
        for read in WHOLE_READS:
            assert sorted(rows_of(on_all_ranks, read, count)) == list(range(count))
            assert set(rows_of(on_all_ranks, read, count, "ddp")) == set(range(count))

    run_ranks(ranks, check)


def test_lists_are_plain_if_they_are_equally_long_or_copied():
    def types(parts):
        return {type(part) for part in parts}

    def check():
        assert rows_of(lambda own: on_all_ranks(own[:2]), types, 11) == {list}
        for copied in copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts)):
            assert types(rows_of(on_all_ranks, copied, 11)) == {list}
        assert types(on_all_ranks([0] * dist.get_rank())) == {list}
        assert not patched()

    run_ranks(2, check)


def test_other_objects_and_plain_bytes_arrive_as_under_stock():
    def exchange(module, kept):
        rank = dist.get_rank()
        dist.all_gather(
            received := [torch.empty(2, dtype=torch.uint8) for _ in range(2)], torch.tensor([rank, 7]).byte()
        )
        dist.broadcast_object_list(sent := [[rank] * 3, "text"], src=1)
        objects = [None, (), {}, "x" * 100 * rank, {rank: [rank]}, (rank,) * rank, [rank] if rank else None]
        return torch.cat(received).tolist(), sent, [on_all_ranks(each) for each in objects]

    for ours, stock in run_ranks(2, lambda: [result_of(own_rows, exchange, 11, each) for each in ("distplug", "ddp")]):
        assert ours == stock


def test_arrays_that_we_cannot_follow_get_a_warning_if_the_data_does_not_divide():
    def is_told(count):
        with warnings_given() as warned:
            rows_of(lambda own: on_all_ranks(np.array(own)), zipped, count)
        return ["`zip`" in each and "GatherOutputs" in each for each in warned]

    assert run_ranks(2, lambda: (is_told(11), is_told(12)))[0] == ([True], [])
