"""The plan's way from the user to a fit: flags, the log, yaml, subclasses and launchers."""

import logging
import pickle
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import yaml
from lightning.pytorch.cli import LightningCLI
from torch import nn

import lightning_distplug as dp
from lightning_distplug import DistPlugStrategy
from lightning_distplug.optimizations import (
    DGC,
    LAMB,
    LARS,
    BF16AllReduce,
    Compile,
    FP16AllReduce,
    LocalSGD,
    Optimization,
    PowerSGD,
    Recompute,
    Sharding,
    compile_plan,
)
from tests.commands import run_command
from tests.optimizations import references
from tests.optimizations.support import (
    Block,
    Model,
    assert_same,
    batch_for,
    blocks,
    caught_warnings,
    distance,
    fit,
    stock_fit,
    trainer_for,
    weights,
)
from tests.ranks import QUIET, run_ranks


def test_rank_zero_logs_the_table_with_lightnings_flags():
    def work():
        flags = {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "sync_batchnorm": True}
        trainer = trainer_for("lars,powersgd", {"static_graph": True}, **flags)
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logger = logging.getLogger("lightning.pytorch")
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        trainer.fit(Model(dtype=torch.float32))
        return str(trainer.strategy.plan), "\n".join(lines)

    (table, first), (same_table, second) = run_ranks(2, work)
    assert table == same_table
    assert table in first
    assert "powersgd" not in second
    assert [line.split()[:3] for line in table.splitlines()[3:]] == [
        ["accumulate_grad_batches", "flag", "2"],
        ["precision", "flag", "bf16-mixed"],
        ["static_graph", "flag", "True"],
        ["sync_batchnorm", "flag", "True"],
    ]


def test_a_users_technique_is_applied_checked_against_flags_and_undone():
    def work():
        class FreezeFirst(Optimization):
            name = "freeze_first"
            conflicts = {"accumulate_grad_batches": "it says so"}  # noqa: RUF012

            def apply(self, fit):
                fit.module.net[0].requires_grad_(False)
                fit.on_teardown(fit.module.net[0].requires_grad_)

        model, start = Model(), weights(Model())
        end = fit(model, "freeze_first,sharding")
        assert [key for key in end if torch.equal(end[key], start[key])] == ["net.0.weight", "net.0.bias"]
        assert model.net[0].weight.requires_grad
        with pytest.raises(ValueError, match="freeze_first conflicts with accumulate_grad_batches: it says so"):
            fit(Model(), "freeze_first", accumulate_grad_batches=2)
        with caught_warnings() as texts:
            end = fit(Model(), "freeze_first", {"on_conflict": "drop"}, accumulate_grad_batches=2)
        assert_same(end, stock_fit(Model(), accumulate_grad_batches=2))
        return any("dropped freeze_first" in text for text in texts)

    assert run_ranks(2, work) == [True, False]


def test_ranks_that_ask_for_different_things_all_raise():
    def work():
        with pytest.raises(ValueError, match=r"rank=1.* on rank 0 but .*rank=2.* on rank 1"):
            fit(Model(), [PowerSGD(rank=1 + dist.get_rank())])

    run_ranks(2, work)


def test_the_strategy_pickles_before_and_after_a_fit():
    def work():
        strategy = DistPlugStrategy(optimizations=[Recompute([Block]), "dgc"])
        twin = pickle.loads(pickle.dumps(strategy))
        assert_same(fit(Model(blocks), strategy=twin), fit(Model(blocks), strategy=strategy), 0)
        assert pickle.loads(pickle.dumps(strategy)).plan == strategy.plan

    run_ranks(1, work)


class Configurable(Model):
    def __init__(self):
        super().__init__(blocks)


def from_yaml(optimizations, **arguments):
    strategy = {"class_path": "lightning_distplug.DistPlugStrategy"}
    strategy["init_args"] = {"optimizations": optimizations, **arguments}
    trainer = {**QUIET, "accelerator": "cpu", "devices": 1, "max_epochs": 1, "strategy": strategy}
    Path("run.yaml").write_text(yaml.safe_dump({"seed_everything": 0, "trainer": trainer}))
    return "run.yaml"


def entry(kind, **arguments):
    return {"class_path": f"lightning_distplug.optimizations.{kind}", "init_args": arguments}


@pytest.mark.filterwarnings("ignore:optimizations", "ignore:LightningCLI's args")
def test_yaml_gives_the_plan_that_python_gives():
    listed = [
        entry("Recompute", modules=["net.1", "torch.nn.Linear"]),
        entry("Compile", backend="eager"),
        entry("DGC", sparsity=0.99, warmup_steps=3),
        entry("LocalSGD", period=8),
        entry("LAMB", adapt_1d=False),
        *(entry(kind) for kind in ("PowerSGD", "FP16AllReduce", "BF16AllReduce", "LARS", "Sharding")),
    ]
    objects = [
        *(Recompute(["net.1", "torch.nn.Linear"]), Compile(backend="eager"), DGC(0.99, warmup_steps=3), LocalSGD(8)),
        *(LAMB(adapt_1d=False), PowerSGD(), FP16AllReduce(), BF16AllReduce(), LARS(), Sharding()),
    ]
    cli = LightningCLI(Configurable, run=False, args=["--config", from_yaml(listed, on_conflict="drop")])
    assert cli.trainer.strategy.plan == compile_plan(objects, "drop")
    assert cli.trainer.strategy._planner.asked == objects


def test_a_saved_config_runs_again():
    def work():
        plan = ["sharding", entry("PowerSGD", rank=2, start_step=1), entry("Recompute", modules=["Block"])]
        with mock.patch.object(sys, "argv", ["script"]):
            first = LightningCLI(Configurable, args=["fit", "--config", from_yaml(plan)])
            again = LightningCLI(Configurable, args=["fit", "--config", "config.yaml"], save_config_callback=None)
        assert "lightning_distplug.optimizations.PowerSGD" in Path("config.yaml").read_text()
        objects = [Recompute(["Block"]), PowerSGD(rank=2, start_step=1), Sharding()]
        assert first.trainer.strategy.plan == again.trainer.strategy.plan == compile_plan(objects)
        assert_same(weights(first.model), weights(again.model), 0)
        assert_same(weights(first.model), fit(Configurable(), objects), 0)

    run_ranks(1, work)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = blocks(), blocks()

    def forward(self, inputs):
        return self.query(inputs) + self.key(inputs)


@pytest.mark.slow
def test_recompute_and_compile_leave_a_batch_shuffle_intact():
    class Validated(Model):
        def val_dataloader(self):
            return torch.utils.data.DataLoader(batch_for(0, 0)[0], batch_size=4)

        def validation_step(self, batch, batch_idx):
            self.net(batch)

    def shuffled(optimizations):
        model, strategy = Validated(Towers), dp.DistPlugStrategy(optimizations=optimizations)
        callbacks = [dp.BatchShuffle("net.key", splits=2, seed=1)]
        end = fit(model, strategy=strategy, callbacks=callbacks, num_sanity_val_steps=1)
        assert not any("forward" in vars(each) for each in model.net.modules())
        return end

    def work():
        expected = shuffled([])
        assert distance(expected, fit(Model(Towers))) > 1e-4
        for plan in (
            ["recompute", Compile(backend="eager")],
            [Recompute("net.key")],
            [Recompute("net")],
            [Compile(backend="eager")],
        ):
            assert_same(shuffled(plan), expected)

    run_ranks(2, work)


@pytest.mark.slow
def test_spawned_ranks_hand_the_weights_back(tmp_path):
    script = """
        import lightning.pytorch as pl, torch
        from lightning_distplug import DistPlugStrategy
        from lightning_distplug.optimizations import PowerSGD
        from tests.optimizations.support import Model

        if __name__ == "__main__":
            strategy = DistPlugStrategy(optimizations=["recompute", PowerSGD(2), "sharding"], start_method="spawn")
            trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, logger=False)
            trainer.fit(Model())
            trainer.save_checkpoint("main.ckpt")
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    run_command([sys.executable, "script.py"], tmp_path)
    expected = references.train(2, 6, references.powersgd(2, 0))
    for path in ("main.ckpt", "checkpoints/epoch=0-step=6.ckpt"):
        assert_same(torch.load(tmp_path / path, weights_only=True)["state_dict"], expected)


@pytest.mark.cuda
def test_real_loss_scaling_and_inductor_on_a_gpu():
    def work():
        flags = {"accelerator": "cuda", "precision": "16-mixed"}
        for name in ("powersgd", "dgc"):
            expected = fit(Model(blocks, dtype=torch.float32), name, **flags)
            assert distance(expected, weights(Model(blocks, dtype=torch.float32))) > 0.01
            assert_same(
                fit(Model(blocks, dtype=torch.float32), [name, "recompute", "compile"], **flags), expected, 0.05
            )

    run_ranks(1, work, backend="nccl", deadline=400)


def test_batchnorm_is_synchronised_before_the_first_technique():
    def work():
        class Look(Optimization):
            name = "look"

            def apply(self, fit):
                raise LookupError(type(fit.module.net[1].norm).__name__)  # DDP would refuse this layer on CPU

        with pytest.raises(LookupError, match="SyncBatchNorm"):
            fit(Model(blocks), [Look()], sync_batchnorm=True)

    run_ranks(1, work)
