"""Validation inside fit."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.evaluation.scoring import Regressor, Stream, loader, make_trainer
from tests.ranks import run_ranks


class SizedStream(Stream):
    def __len__(self):
        return self.sizes[dist.get_rank()]


@pytest.mark.parametrize(
    ("data", "options", "strategy_options"),
    [
        (loader(29), {"enable_progress_bar": True}, {}),
        (loader(2), {"val_check_interval": 0.5}, {"broadcast_buffers": False}),
        (DataLoader(Stream(0, 7, 2), 2), {}, {}),
    ],
)
def test_stored_scores_equal_one_device_and_all_ranks_decide_alike(tmp_path, data, options, strategy_options):
    def fit():
        checkpoints = ModelCheckpoint(tmp_path, monitor="loss", save_top_k=-1)
        callbacks = [checkpoints, EarlyStopping("loss", min_delta=10, patience=4)]
        strategy, model = dp.DistPlugStrategy(**strategy_options), Regressor()
        trainer = make_trainer(strategy, callbacks=callbacks, enable_checkpointing=True, max_epochs=9, **options)
        trainer.fit(model, loader(48), data)
        scores = {path: score.item() for path, score in checkpoints.best_k_models.items()}
        return scores, model.history, model.net[1].running_mean.tolist()

    (scores, history, own_mean), *others = run_ranks(3, fit)
    assert [other[:2] for other in others] == [(scores, history)] * 2
    assert len(scores) == 5
    assert history[-1][1] < history[0][1]
    assert (others[0][2] != own_mean) == bool(strategy_options)
    for path, score in scores.items():
        (oracle,) = make_trainer().validate(Regressor.load_from_checkpoint(path), data, verbose=False)
        assert score == pytest.approx(oracle["loss"], abs=1e-5)


def test_training_and_the_sanity_check_are_as_under_stock_ddp():
    def fit(strategy):
        model = Regressor()
        make_trainer(strategy, max_epochs=2).fit(model, loader(48, shuffle=True), loader(48))
        return model.sanity_steps, [parameter.tolist() for parameter in model.parameters()]

    for ours, stock in run_ranks(2, lambda: (fit("distplug"), fit("ddp"))):
        assert ours == stock
        assert ours[0] == 2


@pytest.mark.parametrize("interval", [1.0, 0.5])
def test_resuming_goes_on_with_the_same_scores(tmp_path, interval):
    def fit(checkpoint=None):
        model = Regressor()
        # Lightning saves before a plateau scheduler's step, and so loses it.
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.05)
        checkpoints = ModelCheckpoint(tmp_path, "{epoch}-{step}", monitor="loss", save_top_k=-1)
        options = {"callbacks": [checkpoints], "enable_checkpointing": True, "val_check_interval": interval}
        make_trainer(max_epochs=3, **options).fit(model, loader(48), loader(29), ckpt_path=checkpoint)
        return model.history

    whole, resumed = run_ranks(3, lambda: (fit(), fit(tmp_path / "epoch=0-step=4.ckpt")))[2]
    assert resumed[-2:] == whole[-2:]


@pytest.mark.parametrize("data", [lambda: loader(11), lambda: loader(7), lambda: DataLoader(SizedStream(2, 5), 2)])
def test_the_progress_bar_never_passes_its_total(data):
    class Bar(TQDMProgressBar):
        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
            super().on_validation_batch_end(trainer, module, outputs, batch, batch_idx)
            shown.append((batch_idx + 1, self.val_progress_bar.total))

    class Gathering(Regressor):
        def validation_step(self, batch):
            super().validation_step(batch)
            self.all_gather(batch["id"])

    def fit():
        make_trainer(callbacks=[Bar()], enable_progress_bar=True, max_epochs=2).fit(Gathering(), loader(8), data())
        return shown

    shown = []
    on_rank_0 = run_ranks(2, fit)[0]
    assert all(step <= total for step, total in on_rank_0), on_rank_0
    assert on_rank_0[-1] == (max(on_rank_0)[0],) * 2
