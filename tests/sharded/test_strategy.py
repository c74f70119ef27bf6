"""The one-word change on modules as people write them, and what is refused."""

import copy
import logging
import re

import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader

import lightning_distplug as dp
import lightning_distplug.pytorch_lightning as dp_pl
from lightning_distplug.compat.patches import patched
from lightning_distplug.optimizations import Compile
from tests.ranks import run_ranks
from tests.sharded.support import (
    LM,
    Block,
    Mesh,
    Net,
    ShardsItself,
    error_of,
    loader,
    needs_fsdp,
    texts,
    weights,
)
from tests.stalls.stalling import STALL_AFTER, copy_stderr, reports, wait_until
from tests.training.support import Stream

Strategy = dp.DistPlugModelParallelStrategy
_STREAMS = "Stream", "Event", "stream", "current_stream"


class CallsAMethod(LM):
    def loss(self, tokens):
        hidden = self.net.encode(tokens)
        return (hidden @ self.net.embed.weight.T).logsumexp(2).mean() + self(tokens).square().mean()


class SharesBlocks(LM):
    def __init__(self):
        super().__init__()
        blocks = self.net.blocks
        blocks.extend([Block(), Block(), blocks[0]])
        blocks[2].up.weight = blocks[1].up.weight


class Transformer(LM):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
        self.net.blocks = nn.ModuleList([nn.TransformerEncoder(layer, 2)])


class HasNoBlocks(LM):
    def __init__(self):
        super().__init__()
        self.net.blocks = nn.ModuleList()


class BuildsLate(LM):
    def configure_model(self):
        if not hasattr(self, "net_is_built"):
            torch.manual_seed(1)
            self.net, self.net_is_built = Net(), True


class Averages(LM):
    """Its hooks call a child, and keep a moving average."""

    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        self.average(texts(1))
        for mean, weight in zip(self.average.parameters(), self.net.parameters(), strict=True):
            mean.lerp_(weight, 0.5)


MODULES = [LM, CallsAMethod, SharesBlocks, Transformer, HasNoBlocks, BuildsLate, Averages]


def fit_and_score(mesh, cls, **options):
    trainer, model = mesh.trainer(max_epochs=2, **options), cls()
    trainer.fit(model, loader(4, 4 // mesh.ranks), loader(3, 1))
    scores = trainer.validate(model, loader(5, 2), verbose=False)
    with torch.no_grad():
        return weights(model), scores, model(texts(2)), type(model).__name__ == cls.__name__


@needs_fsdp
def test_one_word_gives_one_devices_weights():
    found = run_ranks(2, lambda: [fit_and_score(Mesh("2x1"), cls, strategy="distplug_fsdp") for cls in MODULES])
    (expected,) = run_ranks(1, lambda: [fit_and_score(Mesh(), cls) for cls in MODULES])
    torch.testing.assert_close(found, [expected] * 2, rtol=1e-4, atol=1e-5)


@needs_fsdp
def test_on_a_device_each_rank_holds_its_part_and_says_so(hardware):
    def run():
        lines = []
        logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(lambda line: lines.append(line.msg))
        model = LM()
        if hardware.simulated:  # FSDP needs streams, and cannot move parameters to a third party's device
            vars(torch.sim).update({name: getattr(torch.cpu, name) for name in _STREAMS})
            torch.cpu.Stream.stream_id = torch.cpu.Stream.device_index = torch.cpu.Stream.device_type = 0
            model.to(hardware.device)
            model.net.head.weight = model.net.embed.weight
        model.net.head.weight.data += dist.get_rank()
        trainer = hardware.trainer(Strategy(exact_train=True, micro_batch_size=2), max_epochs=1, gradient_clip_val=0.3)
        trainer.fit(model, loader(7, 5), loader(5, 2))
        held = sum(each.to_local().numel() for each in model.parameters())
        return weights(model), trainer.callback_metrics["loss"].item(), held, lines, patched()

    def alone():
        trainer = Mesh().trainer(max_epochs=1, gradient_clip_val=0.3)
        trainer.fit(model := LM(), loader(7, 5), loader(5, 2))
        return weights(model), trainer.callback_metrics["loss"].item()

    first, second = hardware.run(2, run)
    torch.testing.assert_close([first[:2], second[:2]], run_ranks(1, alone) * 2, rtol=1e-4, atol=1e-5)
    assert (first[2], second[2]) == (146, 140)
    assert "Sharded over 2 ranks: 2 Block (220 parameters), and the rest as one unit (66 parameters)." in first[3]
    assert first[4] == []


@needs_fsdp
def test_the_other_namespace_device_strings_and_compile():
    class Module(pytorch_lightning.LightningModule):
        forward, loss, training_step = LM.forward, LM.loss, LM.training_step
        configure_optimizers = LM.configure_optimizers

    def run():
        model = Module()
        model.net = LM().net
        options = {"devices": "2xcpu", "optimizations": ["recompute", Compile(backend="eager")], "exact_train": True}
        trainer = pytorch_lightning.Trainer(
            strategy=dp_pl.DistPlugModelParallelStrategy(**options), max_epochs=1, barebones=True
        )
        trainer.fit(model, loader(8, 4))
        Mesh().trainer(max_epochs=1).fit(alone := LM(), loader(8, 4))
        return weights(model), weights(alone)

    assert "distplug_fsdp" in pytorch_lightning.strategies.StrategyRegistry
    for found, expected in run_ranks(2, run):
        torch.testing.assert_close(found, expected)


@needs_fsdp
def test_batch_shuffle_and_statistics_are_as_under_ddp():
    class Keys(LM):
        def __init__(self):
            super().__init__()
            self.keys = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))

        def loss(self, tokens):
            return super().loss(tokens) + (self.keys(tokens.float()) * tokens[:, :3]).mean()

    def run(strategy):
        trainer = Mesh("2x1").trainer(strategy=strategy, max_epochs=1, callbacks=[dp.BatchShuffle("keys", seed=0)])
        trainer.fit(model := Keys(), loader(16, 4), loader(5, 2))
        return weights(model), trainer.callback_metrics["loss"]

    for sharded, whole in run_ranks(2, lambda: (run("distplug_fsdp"), run("distplug"))):
        torch.testing.assert_close(sharded, whole)


@needs_fsdp
def test_the_stall_report_names_the_rank_that_holds_a_layer_up():
    def hold_up(trainer, *_):
        if trainer.global_step == trainer.global_rank == 1:
            wait_until(lambda: reports("hold_up"))

    def run():
        copy_stderr()
        callback = LambdaCallback(on_train_batch_start=hold_up)
        Mesh("2x1").trainer({"stall_after": STALL_AFTER}, max_steps=2, callbacks=[callback]).fit(LM(), loader(8, 2))
        return reports("hold_up")[0]

    assert re.search(r"(?is)rank 1\b.*hold_up", run_ranks(2, run)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizations": "powersgd"}, 'powersgd changes how DDP.*strategy="distplug"'),
        ({"optimizations": "bf16_allreduce"}, "bf16_allreduce.*MixedPrecisionPolicy"),
        ({"optimizations": "recompute, lars"}, "lars needs whole parameters"),
        ({"exact_train": True, "micro_batch_size": 2, "micro_batch_modules": "net"}, "micro_batch_modules would"),
        ({"exact_train": True, "micro_batch_size": 2, "balance": True}, "balance=True gives ranks"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size=0 is not a count"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Strategy(**options)


def test_conflicts_may_be_dropped():
    with pytest.warns(UserWarning, match="dropped dgc"):
        assert Strategy(optimizations=["dgc", "compile"], on_conflict="drop").plan.applied == ["compile"]


@needs_fsdp
def test_runs_that_cannot_work_are_refused_on_every_rank():
    class Sharded(LM):
        def configure_model(self):
            torch.distributed.fsdp.fully_shard(self.net)

    class Clamps(LM):
        def on_before_zero_grad(self, optimizer):
            self.net.embed.weight.data.clamp_(-0.1, 0.1)

    class Loops(LM):
        def on_train_start(self):
            for batch in dp.shard(loader(3, 1)):
                self(batch)

    class Branches(LM):
        def setup(self, stage):
            self.heads = nn.ModuleDict({"0": nn.Linear(11, 1), "1": nn.Linear(11, 1)})

        def loss(self, tokens):
            return self.heads[str(self.global_rank)](self(tokens)).mean()

    class Unseeded(ShardsItself, LM):
        def setup(self, stage):
            self.net.embed.weight.data += self.global_rank

    def run():
        def fit(model, strategy="distplug_fsdp", data=None, **options):
            trainer = Mesh("2x1").trainer(strategy=strategy, max_steps=1, **options)
            return error_of(trainer.fit, model, loader(4, 2) if data is None else data)

        own = DataLoader(Stream(texts(4, dist.get_rank())), 2)
        return {
            'Set strategy="distplug_fsdp"': fit(Sharded(), "distplug"),
            "needs a plan for the layers": fit(LM(), Strategy(tensor_parallel_size=2)),
            "do not fit 2 ranks": fit(LM(), Strategy(3)),
            "convert_sync_batchnorm": fit(Sharded(), sync_batchnorm=True),
            "'net.embed.weight' was changed": fit(Clamps()),
            "On rank 1, the loss does not depend on heads.0.bias": fit(Branches()),
            "torch.no_grad()": fit(Loops()),
            "get_group('data_parallel')": fit(Mesh("1x2").model(Loops), Strategy()),
            "have loaded different batches": fit(Mesh("1x2").model(), Strategy(), own),
            "Make the average a submodule": fit(LM(), callbacks=[StochasticWeightAveraging(0.1)]),
            "seed_everything": fit(Unseeded(), Strategy()),
        }

    for errors in run_ranks(2, run):
        assert {fix: error for fix, error in errors.items() if fix not in error} == {}
