"""With micro-batches, the weights do not depend on the rank count."""

import copy
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.demos.moco import MoCo
from tests.hardware import only
from tests.marks import exhaustive
from tests.ranks import run_ranks
from tests.training.support import (
    ROWS,
    Manual,
    Model,
    Recorder,
    Stream,
    loss_of,
    make_net,
    make_optimizer,
    make_trainer,
    numbers,
)


def noise():
    return torch.rand(()).item() + random.random() + np.random.rand()


class Augmented:
    def __len__(self):
        return 29

    def __getitem__(self, index):
        return ROWS[index] + noise() * torch.tensor([0.1, 0, 0, 0, 0])


class Noisy(Model):
    def __init__(self, counts_items=False, **options):
        super().__init__(nn.BatchNorm1d(4), nn.Dropout(0.3), **options)
        self.counts_items, self.hooks, self.draws = counts_items, [], []

    def on_train_batch_start(self, batch, batch_idx):
        self.hooks.append((batch_idx, noise()))

    def training_step(self, batch):
        self.draws += [] if dp.is_stand_in(self.trainer) else [noise()]
        if self.is_bad(batch):
            return None
        loss = loss_of(self.net, batch) * (1 + noise()) / 4
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("rows", float(len(batch)), reduce_fx="sum")
        return {"loss": loss, "num_items": (batch[:, 0] > 0).sum()} if self.counts_items else loss


def augmented(**options):
    return DataLoader(Augmented(), 12, shuffle=True, **options)


def by_lengths():
    return dp.with_lengths(augmented(), [index * 7 % 11 for index in range(29)])


# The module's options, the loader, the strategy's options and the Trainer's.
CASES = {
    "plain": ({}, augmented, {}, {}),
    "workers": ({}, lambda: augmented(num_workers=dist.get_world_size() % 2), {}, {"max_epochs": 1}),
    "items": ({"counts_items": True}, augmented, {}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
    "skips": ({"bad": [0, 5, 6, 28]}, augmented, {}, {"accumulate_grad_batches": 2}),
    "skipped items": ({"bad": [0, 5, 6, 28], "counts_items": True}, augmented, {}, {}),
    "stream": ({}, lambda: DataLoader(Stream(ROWS[:29]), 12), {}, {}),
    "lengths": ({"counts_items": True}, by_lengths, {}, {}),
    "optimised": ({}, augmented, {"optimizations": ["sharding", dp.optimizations.Recompute(["net"])]}, {}),
    "unused": ({}, augmented, {"find_unused_parameters": True, "gradient_as_bucket_view": True}, {}),
    "bf16": ({}, augmented, {}, {"precision": "bf16-mixed", "max_epochs": 1}),
}


def fit(model, loader, size=3, strategy=None, resume=None, make=make_trainer, **options):
    pl.seed_everything(0, verbose=False)
    strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=size, **copy.deepcopy(strategy or {}))
    make(strategy, **options).fit(model, loader, ckpt_path=resume)
    return model.state_dict()


def run_cases():
    results = {}
    for name, (settings, make_loader, strategy, options) in CASES.items():
        model, logger = Noisy(**settings), Recorder()
        state = fit(model, make_loader(), strategy=strategy, logger=logger, log_every_n_steps=1, **options)
        logged = {key: logger.column(key) for key in ("loss_step", "loss_epoch", "rows")}
        results[name] = state, logged, model.hooks, sorted(dp.gather(model.draws))
    return results


@pytest.fixture(scope="module")
def on_one_device():
    return run_ranks(1, run_cases, deadline=200)[0]


@pytest.mark.parametrize("ranks", [exhaustive(2), 5])
def test_any_rank_count_gives_one_devices_weights_and_logged_values(on_one_device, ranks):
    low, full = on_one_device["bf16"][0], on_one_device["workers"][0]  # the same run, but for its precision
    rounding_of_bf16 = max((low[name] - full[name]).abs().max().item() for name in full)
    for name, found in run_ranks(ranks, run_cases, deadline=300)[0].items():
        tolerance = rounding_of_bf16 if name == "bf16" else 2e-5
        assert_close(
            found, on_one_device[name], atol=tolerance, rtol=1e-4, msg=lambda text, name=name: f"{name}: {text}"
        )
        assert len(set(found[3])) == len(found[3])


def test_it_is_stock_ddp_with_a_rank_for_each_micro_batch():
    def stock():
        rows = ROWS[:24].unflatten(0, (2, 3, 4))[:, dist.get_rank()]
        model = Model(nn.BatchNorm1d(4))
        make_trainer("ddp", use_distributed_sampler=False).fit(model, DataLoader(rows, None))
        return model.state_dict()

    ours = run_ranks(2, lambda: fit(Model(nn.BatchNorm1d(4)), DataLoader(ROWS[:24], 12), 4))
    assert_close(ours[0], run_ranks(3, stock)[0])


def test_a_resume_on_another_rank_count_ends_at_the_same_weights(on_one_device, tmp_path):
    def leg(resumes):
        results = {}
        for name in ("items", "stream", "lengths"):
            settings, make_loader, _, options = CASES[name]
            if resumes:
                options = {**options, "resume": tmp_path / f"{name}.ckpt"}
            else:
                options = {
                    **options,
                    "callbacks": ModelCheckpoint(tmp_path, name, every_n_train_steps=1),
                    "max_steps": 1,
                }
            results[name] = fit(Noisy(**settings), make_loader(), **options)
        return results

    run_ranks(3, leg, False)
    for name, found in run_ranks(2, leg, True)[0].items():
        assert_close(found, on_one_device[name][0], atol=2e-5, rtol=1e-4)


@only("sim", "cuda")
def test_on_a_device(hardware):
    def run():
        return fit(Noisy(counts_items=True), augmented(), make=hardware.trainer, max_epochs=1)

    assert_close(hardware.run(2, run)[0], hardware.run(1, run)[0], atol=2e-5, rtol=1e-4)


def contrastive(left, right, offset=0):
    return F.cross_entropy(left @ right.T, offset + torch.arange(len(left)))


class Towers(Model):
    def __init__(self, *middle):
        super().__init__()
        self.net, self.sizes = nn.ModuleList([make_net(*copy.deepcopy(middle))[:-1] for _ in range(2)]), set()
        self.net[0][0].register_forward_hook(lambda _, inputs, __: self.sizes.add(len(inputs[0])))

    def training_step(self, batch):
        right, offset = dp.gather(self.net[1](batch[:, 1:4]), sync_grads=True, with_offset=True)
        return contrastive(self.net[0](batch[:, :3]), right, offset)


def run_modules():
    named, plain = {"micro_batch_modules": ["net.0", "net.1"]}, Towers()
    results = [fit(plain, DataLoader(ROWS[:29], 12), strategy=named)]
    assert max(plain.sizes) <= 3
    results.append(fit(Towers(nn.BatchNorm1d(4), nn.Dropout(0.3)), augmented(), strategy=named))
    results.append(
        fit(Manual(nn.BatchNorm1d(4), nn.Dropout(0.3)), augmented(), strategy={"micro_batch_modules": "net"})
    )
    pairs = DataLoader([(row[:3], row[1:4]) for row in ROWS[:29]], 12)
    for callbacks in ([dp.BatchShuffle("encoder_k")], []):
        moco = MoCo(make_net(nn.BatchNorm1d(4))[:-1], 4, 4, 16)
        moco.configure_optimizers = lambda moco=moco: torch.optim.SGD(moco.encoder_q.parameters(), 0.5)
        results.append(
            fit(moco, pairs, strategy={"micro_batch_modules": ["encoder_q", "encoder_k"]}, callbacks=callbacks)
        )
    return results


def test_named_modules_give_the_whole_batchs_gradients_and_one_model_on_any_rank_count():
    expected, whole = run_ranks(1, run_modules)[0], Towers()
    optimizer, scheduler = make_optimizer(whole.parameters())
    for batch in ROWS[:29].split(12) * 2:
        optimizer.zero_grad()
        contrastive(whole.net[0](batch[:, :3]), whole.net[1](batch[:, 1:4])).backward()
        optimizer.step()
        scheduler.step()
    assert_close(expected[0], whole.state_dict())
    assert not torch.allclose(expected[-1]["queue"], expected[-2]["queue"], atol=1e-2)
    for ranks in (2, 3):
        assert_close(run_ranks(ranks, run_modules)[0], expected, atol=5e-5, rtol=1e-4)


class Counts(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(()))

    def training_step(self, batch):
        self.queue.data += 1
        return super().training_step(batch)


class Gathers(Model):
    def training_step(self, batch):
        dp.gather(numbers(batch))
        return super().training_step(batch)


class MixesUp(Model):
    def on_train_batch_start(self, batch, batch_idx):
        batch.mul_(2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_would_depend_on_the_cut_is_refused(ranks):
    def check():
        for model, options, message in (
            (Counts(), {}, "changes 'queue'.*micro_batch_modules"),
            (Gathers(), {}, "makes a collective.*micro_batch_modules"),
            (MixesUp(), {}, "on_after_batch_transfer"),
            (Manual(), {}, "manual optimisation.*micro_batch_modules"),
            (Model(), {"strategy": {"static_graph": True}}, "static_graph"),
            (Model(nn.BatchNorm1d(4)), {"callbacks": dp.BatchShuffle("net")}, "BatchShuffle needs the whole batch"),
            (Model(), {"strategy": {"micro_batch_modules": ["nett"]}}, "nett"),
        ):
            with pytest.raises((RuntimeError, ValueError), match=message):
                fit(model, DataLoader(ROWS[:24], 12), **options)

    run_ranks(ranks, check)


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batch_size": 4},
        {"exact_train": True, "micro_batch_size": 0},
        {"exact_train": True, "micro_batch_modules": ["net"]},
    ],
)
def test_options_that_cannot_act_are_refused(options):
    with pytest.raises((TypeError, ValueError), match="micro_batch_size"):
        dp.DistPlugStrategy(**options)


def test_lists_from_hydra_name_modules():
    from omegaconf import OmegaConf

    names = OmegaConf.create(["left", "right"])
    strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=2, micro_batch_modules=names)
    takers = dp.BatchShuffle(names), dp.optimizations.Recompute(names), dp.optimizations.Compile(names)
    assert {strategy.micro_batch_modules, *(each.modules for each in takers)} == {("left", "right")}
