"""On even data, a module trains as under stock DDP, bit for bit."""

import pickle

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.compat.patches import patched
from tests.hardware import only
from tests.marks import exhaustive
from tests.ranks import run_ranks
from tests.training.support import ROWS, Model, loss_of, make_trainer, own_loader, weights


class OwnFetching(Model):
    def training_step(self, dataloader_iter):
        return loss_of(self.net, next(dataloader_iter)[0]) + loss_of(self.net, next(dataloader_iter)[0])


class Combined(Model):
    def training_step(self, batch):
        return sum(loss_of(self.net, each) for each in batch.values() if each is not None)


class EndsEarly(Model):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


class Stops(Model):
    def on_train_batch_start(self, *_):
        self.trainer.should_stop = self.global_step >= 2


class SecondOrder(Model):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3, tolerance_change=0, tolerance_grad=0)


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model(sync_grad=batch_idx % 2 == 1):
                self.manual_backward(loss_of(self.net, batch))
                if batch_idx % 2:
                    optimizer.step()
                    optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[place].parameters(), 0.1) for place in (0, -1)]


def shuffled(rows=48):
    return DataLoader(ROWS[:rows], 4, shuffle=True)


def combined(mode):
    return lambda: CombinedLoader({"long": shuffled(), "short": shuffled(24)}, mode)


CASES = [
    (lambda: Model(nn.BatchNorm1d(4), nn.Dropout()), shuffled, {}, {"accumulate_grad_batches": 3}),
    (Model, lambda: own_loader([10] * 3, stream=True), {}, {"val_check_interval": 2}),
    (Model, shuffled, {"static_graph": True}, {"max_steps": 5, "reload_dataloaders_every_n_epochs": 1}),
    (Model, shuffled, {"find_unused_parameters": True}, {"overfit_batches": 2}),
    (OwnFetching, shuffled, {}, {}),
    (Combined, combined("max_size_cycle"), {}, {"limit_train_batches": 0.8}),
    (Combined, combined("max_size"), {}, {}),
    (EndsEarly, shuffled, {}, {}),
    (Stops, shuffled, {}, {}),
    (SecondOrder, shuffled, {}, {}),
    (TwoOptimizers, shuffled, {"find_unused_parameters": True}, {}),
]


@pytest.mark.parametrize("ranks", [exhaustive(1), 3])
def test_weights_steps_and_validation_points(ranks):
    def fit(strategy, make_model, make_data, strategy_options, options):
        model = make_model()
        trainer = make_trainer(strategy(**strategy_options), **options)
        trainer.fit(model, make_data(), DataLoader(ROWS[:6], 2))
        return weights(model), trainer.global_step, model.validated_at

    def check():
        for case in CASES:
            ours, stock = fit(dp.DistPlugStrategy, *case), fit(DDPStrategy, *case)
            for result in (ours, stock):  # exact evaluation gives all ranks rank 0's statistics
                result[0].pop("1.running_mean", None), result[0].pop("1.running_var", None)
            assert_close(ours, stock, atol=0, rtol=0, msg=lambda text, case=case: f"{case}: {text}")
        assert not patched()

    run_ranks(ranks, check, deadline=240)


def test_the_tuner_and_a_stock_checkpoint():
    class Tuned(Model):
        lr = 0.1

    def fit(strategy):
        model = Tuned()
        trainer = make_trainer(strategy)
        finder = Tuner(trainer).lr_find(model, shuffled(), num_training=5, update_attr=False)
        trainer.fit(model, shuffled())
        resumed = Model()
        make_trainer(strategy).fit(resumed, shuffled(), ckpt_path="stock/step=4.ckpt")
        return finder.results["loss"], weights(model), weights(resumed)

    def check():
        saver = pl.callbacks.ModelCheckpoint("stock", "{step}", every_n_train_steps=4, save_top_k=-1)
        make_trainer("ddp", callbacks=saver).fit(Model(), shuffled())
        assert_close(fit("distplug"), fit("ddp"), atol=0, rtol=0)

    run_ranks(2, check, deadline=240)


def test_the_other_namespace_trains_on_uneven_data():
    def fit():
        import pytorch_lightning

        import lightning_distplug.pytorch_lightning  # noqa: F401
        from tests.training.support import OWN_DATA, by_hand, make_net

        class Other(pytorch_lightning.LightningModule):
            def configure_optimizers(self):
                return Model.configure_optimizers(self)

            def training_step(self, batch):
                self.log("rows", 1.0, on_epoch=True, reduce_fx="sum", sync_dist=True)
                return loss_of(self.net, batch)

        model = Other()
        model.net = make_net()
        trainer = make_trainer(lightning=pytorch_lightning, **OWN_DATA)
        trainer.fit(model, own_loader([4, 12]))
        assert_close(weights(model), by_hand([4, 12]))
        assert trainer.callback_metrics["rows"] == 4

    run_ranks(2, fit, deadline=240)


@only("sim")
def test_a_step_never_waits_for_the_device(hardware):
    class Logs(Model):
        def training_step(self, batch):
            loss = loss_of(self.net, batch)
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            return loss

        def on_train_batch_start(self, *_):
            self.syncs = [*getattr(self, "syncs", []), hardware.totals().host_syncs]

    def syncs(strategy):
        model = Logs()
        hardware.trainer(strategy, max_epochs=1).fit(model, DataLoader(ROWS[:48], 8))
        return model.syncs[-1] - model.syncs[-2]

    def check():
        return syncs("ddp"), syncs("distplug"), syncs(dp.DistPlugStrategy(exact_train=True))

    for stock, uneven, exact in hardware.run(2, check):
        assert max(uneven, exact) <= stock


class PicklesTrainer(Model):
    """A spawned loader worker does that, if its `collate_fn` is a method of a datamodule."""

    pickles = 0

    def on_validation_epoch_start(self):
        self.pickles += bool(pickle.dumps(self.trainer))


def test_the_trainer_can_be_pickled_in_mid_fit():
    def fit(exact):
        model, callbacks = (
            PicklesTrainer(),
            [pl.callbacks.EarlyStopping("val"), pl.callbacks.ModelCheckpoint(monitor="val")],
        )
        make_trainer(dp.DistPlugStrategy(exact_train=exact), callbacks=callbacks).fit(
            model, shuffled(8), DataLoader(ROWS[:4])
        )
        return model.pickles

    assert run_ranks(2, lambda: (fit(False), fit(True))) == [(2, 2)] * 2
