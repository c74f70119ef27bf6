import shutil
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

from lightning_distplug.optimizations import DGC, Compile, LocalSGD, PowerSGD, checkpoint
from tests.hardware import exhaustive_on, only
from tests.optimizations.support import (
    Model,
    adamw,
    assert_ranks_agree,
    assert_same,
    blocks,
    caught_warnings,
    distance,
    fit,
    optimizer_for,
    sgd,
    stock_fit,
    trainer_for,
    weights,
)
from tests.ranks import run_ranks

PLANS = [
    ["recompute", PowerSGD(rank=2, start_step=2), "fp16_allreduce", "lars", "sharding"],
    [PowerSGD(rank=2, start_step=8)],
    [DGC(0.98, 2, warmup_steps=7), "bf16_allreduce"],
    [DGC(0.9, 7), "sharding"],
    [LocalSGD(period=4, start_step=1), "lamb"],
    [LocalSGD(period=4), "fp16_allreduce"],
    [Compile(backend="eager"), "lamb", "sharding"],
]


def scheduled(make):
    def configure(parameters):
        optimizer = make(parameters)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    return configure


def save_after_fit(model, plan, path="saved.ckpt", on=None):
    trainer = trainer_for(plan, on=on)
    trainer.fit(model)
    trainer.save_checkpoint(path)


def resume_warnings(model, plan, path="saved.ckpt", on=None):
    with caught_warnings() as texts:
        fit(model, plan, ckpt_path=path, on=on, max_epochs=2)
    return " ".join(text for text in texts if text.startswith(("Resuming from", "powersgd")))


@pytest.mark.slow
@exhaustive_on("sim")
def test_resuming_equals_the_uninterrupted_run(hardware):
    def work():
        for plan in PLANS[:5:2] if hardware.simulated else PLANS:  # one for each reducer

            def build(plan=plan):
                return Model(blocks, scheduled(optimizer_for(plan)))

            saver = pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1, enable_version_counter=False)
            expected = fit(build(), plan, on=hardware, max_epochs=2, callbacks=[saver], enable_checkpointing=True)
            save_after_fit(build(), plan, on=hardware)
            for path in ("epoch=0.ckpt", "saved.ckpt"):
                build().load_state_dict(torch.load(path, weights_only=True)["state_dict"])
                model = build()
                assert resume_warnings(model, plan, path, hardware) == ""
                assert_same(weights(model), expected, 0)

    hardware.run(2, work, deadline=240)


def test_resuming_inside_an_epoch():
    class ByStep(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(self.global_rank, self.global_step)

    def work():
        for plan in ([PowerSGD(rank=1), "sharding"], [DGC(0.9)], [LocalSGD(period=3)]):
            saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=4, enable_version_counter=False)
            expected = fit(ByStep(), plan, callbacks=[saver], enable_checkpointing=True)
            assert_same(fit(ByStep(), plan, ckpt_path="step=4.ckpt"), expected)

    run_ranks(3, work)


class Resumed(Model):
    def on_train_start(self):
        self.found = weights(self)
        state = self.trainer.optimizers[0].state
        self.moments = {
            number: state[each]["exp_avg"].clone() for number, each in enumerate(self.parameters()) if each in state
        }


def test_another_rank_count_or_plan_keeps_weights_and_optimizer_state(tmp_path):
    path = tmp_path / "saved.ckpt"
    run_ranks(2, lambda: save_after_fit(Model(optimizer=adamw), "powersgd,lamb,sharding", path))
    saved = torch.load(path, weights_only=True)
    moments = {number: each["exp_avg"] for number, each in saved["optimizer_states"][0]["state"].items()}
    assert list(moments) == list(range(6))

    def work():
        for plan, expected in [
            ("powersgd,lamb,sharding", "rank count was 2 and is now 3, so powersgd's per-rank state was reset: resid"),
            ("localsgd", "localsgd starts with its per-rank state reset"),
            ("", "this run has no powersgd"),
        ]:
            model = Resumed(optimizer=adamw)
            assert (expected in resume_warnings(model, plan, path)) == (dist.get_rank() == 0)
            assert_same(model.found, saved["state_dict"], 0)
            everyone = [None] * 3
            dist.all_gather_object(everyone, model.moments)
            assert_same({number: each for held in everyone for number, each in held.items()}, moments, 0)
            assert sum(map(len, everyone)) == (6 if "sharding" in plan else 18)
            assert_ranks_agree(model)

    run_ranks(3, work)


def test_checkpoints_pass_to_and_from_stock_ddp():
    def work():
        expected = stock_fit(Model(optimizer=adamw), max_epochs=2)
        save_after_fit(Model(optimizer=adamw), "sharding")
        assert_same(stock_fit(Model(optimizer=adamw), max_epochs=2, ckpt_path="saved.ckpt"), expected)
        save_after_fit(Model(optimizer=adamw), [])
        assert checkpoint.KEY not in torch.load("saved.ckpt")
        assert_same(fit(Model(optimizer=adamw), "sharding", max_epochs=2, ckpt_path="saved.ckpt"), expected)

        # SGD's momentum goes on at its old size under LARS and DGC: it is neither lost nor taken for a velocity.
        save_after_fit(Model(optimizer=sgd), [])
        saved = torch.load("saved.ckpt")
        for plan in ("lars", "dgc"):
            end = fit(Model(), plan, ckpt_path="saved.ckpt", max_epochs=2, max_steps=7)
            moved = saved["state_dict"]["net.4.bias"] - end["net.4.bias"]
            coasting = 0.05 * 0.9 * saved["optimizer_states"][0]["state"][5]["momentum_buffer"]
            plain = stock_fit(Model(), max_epochs=2, max_steps=7)["net.4.bias"]
            assert_same(*((moved, coasting) if plan == "lars" else (end["net.4.bias"], plain)), 1e-4)

    run_ranks(2, work)


def test_other_options_and_a_newer_version():
    def work():
        save_after_fit(Model(), [PowerSGD(rank=2)])
        assert "factors were reset" in resume_warnings(Model(), [PowerSGD(rank=1)])
        saved = torch.load("saved.ckpt")
        assert saved[checkpoint.KEY]["version"] == 1
        saved[checkpoint.KEY]["version"] = 2
        torch.save(saved, f"newer{dist.get_rank()}.ckpt")
        with pytest.raises(ValueError, match=r"has version 2.*Upgrade"):
            fit(Model(), "powersgd", ckpt_path=f"newer{dist.get_rank()}.ckpt", max_epochs=2)

    run_ranks(2, work)


class Failing(Model):
    failing = (0, 1)

    def on_train_batch_end(self, *_):
        if self.global_step == 3 and self.global_rank in self.failing:
            raise ZeroDivisionError

    def training_step(self, batch, batch_idx):
        return self.loss(self.global_rank, self.global_step)


def test_when_all_ranks_fail_the_checkpoint_is_complete(hardware):
    def work():
        for plan in ([PowerSGD(rank=1), "sharding"], [LocalSGD(period=100)]):
            saver = pl.callbacks.OnExceptionCheckpoint(plan[0].name, "failed")
            with pytest.raises(ZeroDivisionError):
                fit(Failing(), plan, on=hardware, callbacks=[saver], enable_checkpointing=True)
            saved = torch.load(f"{plan[0].name}/failed.ckpt", "cpu")
            assert_same(saved["state_dict"], fit(Model(), plan, on=hardware, max_steps=3), 0)
            assert len(saved["optimizer_states"][0]["state"]) == 6
            assert len(saved[checkpoint.KEY]["reducer"]["ranks"]) == 2

    hardware.run(2, work)


@pytest.mark.parametrize("plan", ["powersgd,sharding", "localsgd"])
def test_a_rank_that_fails_alone_writes_its_checkpoint_without_the_others(plan, tmp_path):
    class Elsewhere(Failing):
        """Rank 1 stands for a rank that is busy: it joins nothing until the file is there."""

        failing = (0,)

        def on_train_batch_end(self, *_):
            super().on_train_batch_end()
            if self.global_step == 3:
                while not Path("failed.ckpt").exists():
                    time.sleep(0.05)
                shutil.copy("failed.ckpt", tmp_path)
                raise ZeroDivisionError

    class SaveOnRankZero(pl.Callback):
        def on_exception(self, trainer, *_):
            if trainer.is_global_zero:
                trainer.save_checkpoint("writing.ckpt")
                Path("writing.ckpt").rename("failed.ckpt")

    def work():
        checkpoint.PATIENCE = 0.2
        with pytest.raises(ZeroDivisionError):
            fit(Elsewhere(), plan, callbacks=[SaveOnRankZero()])
        model = Model()
        text = resume_warnings(model, plan, "failed.ckpt")
        assert_ranks_agree(model)
        return text

    text = run_ranks(2, work)[0]
    assert "saved it without the other ranks" in text
    assert ("other shards' optimizer state was reset" in text) == ("sharding" in plan)
    assert distance(torch.load(tmp_path / "failed.ckpt")["state_dict"], weights(Model())) > 0.01


def test_saving_after_the_group_is_gone_says_what_is_missing():
    def work():
        trainer = trainer_for("sharding")
        trainer.fit(Model())
        dist.barrier()
        dist.destroy_process_group()
        with pytest.warns(UserWarning, match="lacks their state"):
            trainer.save_checkpoint("saved.ckpt")
        assert not trainer.is_global_zero or torch.load("saved.ckpt")[checkpoint.KEY]["shards_missing"]

    run_ranks(2, work)


@only("sim")
def test_what_ranks_hold_apart_is_saved_without_the_device(hardware):
    def work():
        for plan in ("powersgd,sharding", "dgc", "localsgd"):
            trainer = trainer_for(plan, on=hardware)
            trainer.fit(Model())
            with hardware.costs() as costs:
                trainer.save_checkpoint("saved.ckpt")
            assert {call.op for call in costs.calls} <= {"barrier"}
            assert costs.allocated_bytes < 100
            assert len(torch.load("saved.ckpt")[checkpoint.KEY]["reducer"]["ranks"]) == 2

    hardware.run(2, work)


def test_optimizer_state_loads_outside_a_fit():
    def work():
        model, trainer = Model(), trainer_for("powersgd")
        trainer.strategy.optimizers = [sgd(model.parameters())]
        state = torch.optim.SGD(model.parameters(), lr=0.25).state_dict()
        trainer.strategy.load_optimizer_state_dict({"optimizer_states": [state]})
        assert trainer.optimizers[0].param_groups[0]["lr"] == 0.25

    run_ranks(1, work)
