"""All ranks start their collectives in one order, whichever parameters each has used."""

import time
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.compat import ddp_order
from tests.hardware import only

ROWS = torch.rand(2, 3, 4, generator=torch.Generator().manual_seed(0))
A_BUCKET_EACH = {"find_unused_parameters": True, "bucket_cap_mb": 1e-6}


class Branches(pl.LightningModule):
    """Rank 0 leaves out a layer before the ranks' rows are mixed, or one after. No rank uses `spare`."""

    def __init__(self, left_out, mix=None):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.before, self.spare, self.after = (nn.Linear(4, 4) for _ in range(4))
        self.left_out, self.mix = left_out, mix

    def layer(self, name, rows, rank):
        return rows if (name, rank) == (self.left_out, 0) else getattr(self, name)(rows)

    def forward(self, rows):
        mixed = self.mix(self, self.layer("before", self.body(rows), dist.get_rank()))
        return self.layer("after", mixed, dist.get_rank()).square().sum()

    def in_one_process(self, order):
        whole = torch.cat([self.layer("before", self.body(ROWS[rank]), rank) for rank in range(2)])
        return sum(self.layer("after", whole[order[rank]], rank).square().sum() for rank in range(2)) / 2

    def training_step(self, rows):
        return self(rows)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, weight_decay=0.5)


def gather(_, rows):
    return dp.gather(rows, sync_grads=True)


def shuffle(_, rows):
    return dp.shuffle(rows, seed=0)[0]


def lightnings_gather(model, rows):
    return model.all_gather(rows, sync_grads=True).flatten(0, 1)


def reference(left_out, mix):
    order = dp.shuffle(torch.zeros(3), seed=0)[1].indices.chunk(2) if mix is shuffle else [slice(None)] * 2
    model = Branches(left_out)
    model.in_one_process(order).backward()
    return model


def test_under_torchs_ddp_and_with_hooks_on_unused_parameters(hardware):
    def check():
        for left_out, mix in [(name, mix) for name in ("before", "after") for mix in (gather, shuffle)]:
            model, seen = Branches(left_out, mix).to(hardware.device), []
            for each in model.parameters():
                each.register_hook(lambda gradient, seen=seen: seen.append(gradient.shape))
            hooks = [dict(each._backward_hooks) for each in model.parameters()]
            ddp = nn.parallel.DistributedDataParallel(model, **A_BUCKET_EACH)
            ddp(ROWS[dist.get_rank()].to(hardware.device)).backward()
            found, expected = ([each.grad for each in it.parameters()] for it in (model, reference(left_out, mix)))
            torch.testing.assert_close(found, expected, check_device=False)
            assert len(seen) == 4 + 2 * dist.get_rank()
            assert hooks == [each._backward_hooks for each in model.parameters()]

    hardware.run(2, check)


@pytest.mark.parametrize("mix", [gather, lightnings_gather])
def test_in_a_fit(hardware, mix):
    def check():
        for left_out in ("before", "after"):
            trainer = hardware.trainer(
                dp.DistPlugStrategy(**A_BUCKET_EACH), max_epochs=1, use_distributed_sampler=False
            )
            trainer.fit(model := Branches(left_out, mix), DataLoader(ROWS[dist.get_rank()], 3))
            expected = reference(left_out, mix)
            expected.configure_optimizers().step()
            torch.testing.assert_close(model.state_dict(), expected.state_dict(), check_device=False)

    hardware.run(2, check)


class SimCLR(nn.Module):
    """The temperature is used after the gather, so its gradient is ready long before SyncBatchNorm's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4), nn.ReLU(), nn.Linear(4, 4))
        self.temperature = nn.Parameter(torch.ones(1))

    def forward(self, rows):
        views = dp.gather(self.encoder(rows), sync_grads=True)
        return (views @ views.T / self.temperature).logsumexp(1).mean()


@only("sim", "cuda")
def test_the_order_does_not_depend_on_how_fast_a_ranks_threads_are(hardware):
    """The node that releases DDP's all-reduces is slow on rank 0 alone, so it must not run beside other nodes."""

    def check():
        def slow(ctx, gradient, backward=ddp_order._Held.backward):
            time.sleep(0.2 * (dist.get_rank() == 0))
            return backward(ctx, gradient)

        model = SimCLR().to(hardware.device)
        model.encoder[3].register_full_backward_pre_hook(lambda *_: time.sleep(0.05))  # a layer takes its time
        with mock.patch.object(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"):  # CUDA only
            ddp = nn.parallel.DistributedDataParallel(model, **A_BUCKET_EACH)
        with mock.patch.object(ddp_order._Held, "backward", staticmethod(slow)):
            ddp(ROWS[dist.get_rank()].to(hardware.device)).backward()
        return [each.grad for each in model.parameters()]

    torch.testing.assert_close(*hardware.run(2, check, deadline=60))
