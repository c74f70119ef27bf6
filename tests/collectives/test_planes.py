"""What goes over which plane, and what it costs there."""

import contextlib
import os
import socket
import time
import warnings
from datetime import timedelta
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.collectives.group import backend_device
from lightning_distplug.collectives.transport import host_group
from tests.collectives.host_data import move_host_data
from tests.hardware import Costs, only
from tests.ranks import run_ranks
from tests.same import assert_same

NOTHING = Costs(host_syncs=0, allocated_bytes=0, calls=[])


def called(costs):
    return [call.op for call in costs.calls]


@only("sim")
@pytest.mark.parametrize("backend", ["simccl", "cpu:gloo,sim:simccl"])
def test_host_data_never_touches_the_device_from_the_first_call_on(hardware, backend):
    def check():
        pair = dist.new_group([0, 2])
        with hardware.costs() as costs:
            move_host_data()
            if dist.get_rank() != 1:
                move_host_data(pair)
        assert costs == NOTHING
        later = dist.new_group([0, 1, 2])  # the user's groups still match up
        dist.all_reduce(total := torch.ones(1, device=hardware.device), group=later)
        assert total.item() == 3
        assert backend_device(prefer=hardware.device) == hardware.device
        assert dp.get_dist_device().type == backend[:3]

    hardware.run(3, check, backend=backend)


@only("sim")
@pytest.mark.parametrize("backend", ["simccl", "cpu:gloo,sim:simccl"])
def test_device_tensors_take_the_backends_collectives_and_the_host_never_waits(hardware, backend):
    def check():
        rank, device = dist.get_rank(), hardware.device
        for count in (4, 2 * rank):
            rows = torch.full((count, 8), 1.0 + rank, device=device, requires_grad=True)
            with hardware.costs() as costs:
                result = dp.gather(rows)
            assert (called(costs), costs.host_syncs) == (["all_gather"], 0)
            assert (costs.calls[0].bytes_in, costs.allocated_bytes) == (rows.nbytes, result.nbytes)

            ids = torch.full((count,), rank, device=device)
            batch = {"a": rows, "b": 2 * rows, "ids": ids, "cpu": torch.ones(count), "names": ["x"] * count}
            with hardware.costs() as costs:
                result = dp.gather(batch, sync_grads=True)
                (result["a"] * result["b"]).sum().backward()
            assert (called(costs), costs.host_syncs) == (["all_gather", "all_gather", "reduce_scatter"], 0)
            assert rows.grad.tolist() == (12 * rows).tolist()

            with hardware.costs() as costs:
                shuffled, permutation = dp.shuffle({**batch, "b": 2 * rows})
                dp.unshuffle(shuffled["a"] + shuffled["b"], permutation).sum().backward()
            assert (called(costs), costs.host_syncs) == (["all_to_all"] * 4, 0)
            assert costs.calls[0].bytes_in == 2 * rows.nbytes + ids.nbytes
            assert rows.grad.tolist() == (12 * rows + 3).tolist()

        with hardware.costs() as costs:
            result = dp.gather(ids, dst="rank:0/cpu")
        assert (costs.calls, costs.allocated_bytes) == ([], 0)
        assert_same(result, None if rank else torch.tensor([1, 1, 2, 2, 2, 2]))

    hardware.run(3, check, backend=backend)


@only("sim", "cuda")
def test_a_tensor_may_be_on_the_device_on_some_ranks_only(hardware):
    def check():
        rank = dist.get_rank()
        device = hardware.device if rank else torch.device("cpu")
        whole = torch.arange(12.0).view(6, 2)
        mine = whole.chunk(3)[rank].to(device).requires_grad_()
        batch = {"a": mine, "b": whole.chunk(3)[rank].int(), "c": [str(rank)] * 2}
        result = dp.gather(batch, sync_grads=True)
        assert_same(result, {"a": whole.to(device), "b": whole.int(), "c": list("001122")})
        shuffled, permutation = dp.shuffle(batch, seed=0)
        order = permutation.indices.chunk(3)[rank]
        names = [str(each // 2) for each in order.tolist()]
        assert_same(shuffled, {"a": whole[order].to(device), "b": whole[order].int(), "c": names})
        (result["a"].sum() + shuffled["a"].square().sum()).backward()
        assert mine.grad.tolist() == (3 + 2 * mine).tolist()

    hardware.run(3, check)


def test_several_tensors_of_one_dtype_along_a_later_dim_with_gradients(hardware):
    def check():
        torch.manual_seed(0)
        rank, device = dist.get_rank(), hardware.device
        for sizes, dtype in [([2, 2, 2], torch.float32), ([3, 0, 1], torch.complex64), ([0, 0, 0], torch.float64)]:
            wholes = [torch.rand(2, sum(sizes), 3, dtype=dtype), torch.rand(5, sum(sizes), dtype=dtype)]
            mine = tuple(whole.split(sizes, 1)[rank].to(device).requires_grad_() for whole in wholes)
            results = dp.gather(mine, dim=1, concat=rank > 0, sync_grads=True)
            results = results if rank else [torch.cat(pieces, 1) for pieces in zip(*results, strict=True)]
            assert_same([result.cpu() for result in results], wholes)
            torch.autograd.backward(results, [((rank + 1) * whole).to(device) for whole in wholes])
            for part in mine:
                torch.testing.assert_close(part.grad.cpu(), 6 * part.detach().cpu())
        with torch.inference_mode():
            assert dp.unshuffle(*dp.shuffle(dp.gather(torch.tensor(rank, device=device)))).tolist() == [0, 1, 2]

    hardware.run(3, check)


@only("sim")
def test_some_of_a_groups_ranks_use_the_host_plane_even_in_its_first_call(hardware):
    def check():
        rank, subgroup = dist.get_rank(), dist.new_group([1, 2, 3])
        dp.gather(None)  # as evaluation starts
        with hardware.costs() as costs:
            for group in (None, subgroup) if rank % 2 else ():
                for width in (1, 30_000):
                    rows = torch.full((rank, width), float(rank), device=hardware.device, requires_grad=True)
                    result = gather_over(Channel(group, [1, 3]), rows, sync_grads=True)
                    result.sum().backward()
                    assert (result.device, result[:, -1].tolist()) == (hardware.device, [1, 3, 3, 3])
                    assert rows.grad.unique().tolist() == [2]
        assert costs.calls == []
        assert dp.gather([rank]) == [0, 1, 2, 3]

    hardware.run(4, check)


@only("cpu", "sim")
def test_without_a_host_group_all_ranks_fall_back_and_one_warns(hardware):
    def check():
        host_group.CONNECT_SECONDS = 1
        if dist.get_rank() == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        with warnings.catch_warnings(record=True) as caught, hardware.costs() as costs:
            warnings.simplefilter("always")
            move_host_data()
            if dist.get_rank():
                assert gather_over(Channel(None, [1, 2]), [dist.get_rank()]) == [1, 2]
        assert not hardware.simulated or "all_to_all" in called(costs)
        return [str(each.message) for each in caught]

    (warning,), *others = hardware.run(3, check)
    assert "Set GLOO_SOCKET_IFNAME" in warning
    assert "first error was on rank 1" in warning
    assert others == [[], []]


@pytest.mark.slow
@only("sim")
def test_the_host_group_waits_as_long_as_its_group_and_no_longer(hardware):
    def check():
        rank = dist.get_rank()
        host_group.CONNECT_SECONDS = 2
        with hardware.costs() as costs:
            time.sleep(3 * rank)  # later than the deadline for connecting
            assert dp.gather([rank]) == [0, 1]
            time.sleep(3 * rank)
            Channel().transfer([(1 - rank, torch.ones(1))], [(1 - rank, torch.empty(1))])
        assert costs == NOTHING
        dist.barrier()
        hasty = dist.new_group(timeout=timedelta(seconds=3))
        assert dp.gather([rank], group=hasty) == [0, 1]
        if rank == 0:
            with pytest.raises(RuntimeError, match="3000ms"):
                dp.gather([rank], group=hasty)

    hardware.run(2, check)


@pytest.mark.parametrize("left_by", [[0], [1], [1, 2], [0, 1], [0, 1, 2]])
def test_ranks_meet_in_a_store_that_holds_the_keys_of_a_job_that_died(left_by):
    """As after a restart under torchrun, whose agent keeps the store."""

    def meet():
        rank, store = dist.get_rank(), dist.FileStore("outlives", 3)
        if rank in left_by:
            with contextlib.suppress(dist.DistError):
                host_group._meet(store, rank, 3, timedelta(seconds=0.3))
        dist.barrier()
        time.sleep(0.1 * (rank == 0))
        return host_group._meet(store, rank, 3, timedelta(seconds=20))

    assert run_ranks(3, meet) == [1 + (0 in left_by)] * 3


def test_no_port_is_opened_but_gloos():
    def check():
        with mock.patch.object(socket, "socket", side_effect=AssertionError("a socket of our own")):
            move_host_data()

    run_ranks(2, check)


class Encoder(pl.LightningModule):
    def __init__(self, hardware):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.hardware, self.syncs = hardware, {"train": [], "validation": []}

    def training_step(self, batch):
        return self.encoder(batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.encoder(batch).square().mean(), sync_dist=True)

    def on_train_batch_end(self, *_):
        self.syncs["train"].append(self.hardware.totals().host_syncs)

    def on_validation_batch_end(self, *_):
        self.syncs["validation"].append(self.hardware.totals().host_syncs)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@only("sim")
def test_steps_make_no_more_host_syncs_than_under_stock_ddp(hardware):
    def syncs_in_a_step(strategy, callbacks):
        model, data = Encoder(hardware), DataLoader(torch.rand(48, 4), 4)
        hardware.trainer(strategy, callbacks=callbacks, max_epochs=1, num_sanity_val_steps=0).fit(model, data, data)
        return {stage: max(np.diff(totals)[1:]) for stage, totals in model.syncs.items()}

    def check():
        stock, ours = syncs_in_a_step("ddp", []), syncs_in_a_step("distplug", [dp.BatchShuffle("encoder")])
        assert all(ours[stage] <= stock[stage] for stage in stock), (ours, stock)

    hardware.run(2, check)
