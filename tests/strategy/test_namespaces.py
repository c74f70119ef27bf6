"""`pytorch_lightning` and `lightning.pytorch`, in one process."""

import pytest
import torch
import torchmetrics as tm

from tests.evaluation.scoring import loader, numbers
from tests.foreign_callbacks import takes_foreign_callbacks
from tests.ranks import QUIET, run_ranks
from tests.strategy.namespaces import NEW, OLD


def module_for(pl):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
            self.mean = tm.MeanMetric()

        def training_step(self, batch):
            loss = (self.net(batch["score"][:, None])[:, 0] - batch["label"]).square().mean()
            self.log("train", loss, on_epoch=True, on_step=False, sync_dist=True)
            return loss

        def validation_step(self, batch):
            self.mean.update(batch["id"])
            self.log_dict({"id": self.mean, "rows": float(len(self.all_gather(batch["id"]).flatten()) > 0)})
            if 0 in batch["id"]:
                self.log("rare", 1.0)
            return batch["id"]

        def predict_step(self, batch):
            return batch["id"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Model()


def test_both_give_the_same_names_and_results():
    assert [name for name in NEW[1].__all__ if not hasattr(OLD[1], name)] == []

    def run():
        from tests.strategy.namespaces import NEW, OLD

        results = []
        for pl, dp in (NEW, OLD):
            model, outputs = module_for(pl), dp.GatherOutputs()
            strategy = dp.DistPlugStrategy(optimizations="powersgd, lars", exact_train=True, exact_predict=True)
            callbacks = [outputs, dp.BatchShuffle("net"), dp.RankLogging()]
            trainer = dp.DistPlugTrainer(devices="3xcpu", strategy=strategy, callbacks=callbacks, max_epochs=2, **QUIET)
            trainer.fit(model, loader(24, 12), loader(13))
            scores, gathered = numbers(trainer.callback_metrics), outputs.outputs[0].tolist()
            predicted = torch.cat(trainer.predict(model, loader(13))).tolist()
            by_name = pl.Trainer(accelerator="cpu", devices=3, strategy="distplug", **QUIET)
            assert isinstance(trainer, pl.Trainer) and type(by_name.strategy) is dp.DistPlugStrategy
            results.append((scores, gathered, predicted, [each.tolist() for each in model.parameters()]))
        return results

    for new, old in run_ranks(3, run):
        assert new == old
        assert (new[0]["id"], new[0]["rare"], new[1], new[2]) == (6, 1, list(range(13)), list(range(13)))


@pytest.mark.parametrize(
    ("pl", "dp", "advice"),
    [
        (OLD[0], NEW[1], "import lightning_distplug.pytorch_lightning as dp"),
        (NEW[0], OLD[1], "import lightning_distplug as dp"),
    ],
    ids=["old", "new"],
)
def test_an_object_from_the_wrong_namespace_names_the_right_import(pl, dp, advice):
    with pytest.raises(ValueError, match=advice):
        pl.Trainer(accelerator="cpu", strategy=dp.DistPlugStrategy(), **QUIET)
    with pytest.raises(ValueError, match=advice):
        (OLD if dp is NEW[1] else NEW)[1].DistPlugTrainer(devices="cpu", strategy=dp.DistPlugStrategy(), **QUIET)
    expected = (TypeError, advice) if takes_foreign_callbacks() else (ValueError, "Expected a parent")
    for callback in (dp.GatherOutputs(), dp.BatchShuffle("net")):
        with pytest.raises(expected[0], match=expected[1]):
            pl.Trainer(accelerator="cpu", callbacks=[callback], **QUIET).validate(module_for(pl), loader(4))
