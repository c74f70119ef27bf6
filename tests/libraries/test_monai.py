"""MONAI's metrics, loaders and samplers, used as in its tutorials."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

from tests.evaluation.scoring import make_trainer, numbers, warnings_given
from tests.monai_peer import monai_helpers
from tests.ranks import run_ranks

monai_helpers()
from monai import data, metrics  # noqa: E402


def volumes(count):
    draw = torch.Generator().manual_seed(count)
    labels = (torch.rand(count, 2, 6, 6, 6, generator=draw) < 0.5).float()
    guesses = (labels - (torch.rand(labels.shape, generator=draw) < 0.3).float()).abs()
    return data.Dataset([{"guess": guess, "label": label} for guess, label in zip(guesses, labels, strict=True)])


class Segmenter(pl.LightningModule):
    def __init__(self, in_each_step):
        super().__init__()
        self.in_each_step, self.average = in_each_step, metrics.CumulativeAverage()
        self.metrics = {
            "dice": metrics.DiceMetric(),
            "generalised dice": metrics.GeneralizedDiceScore(),
            "iou": metrics.MeanIoU(),
            "f1": metrics.ConfusionMatrixMetric(metric_name="f1 score"),
            "f beta": metrics.FBetaScore(),
            "hausdorff": metrics.HausdorffDistanceMetric(),
            "surface": metrics.SurfaceDistanceMetric(),
            "mse": metrics.MSEMetric(),
            "psnr": metrics.PSNRMetric(1.0),
        }
        self.auc = metrics.ROCAUCMetric()

    def validation_step(self, batch):
        for metric in self.metrics.values():
            metric(y_pred=data.decollate_batch(batch["guess"]), y=data.decollate_batch(batch["label"]))
        self.auc(batch["guess"][:, 0, 0, 0].flatten(), batch["label"][:, 0, 0, 0].flatten())
        self.average.append(batch["guess"].mean(), count=len(batch["guess"]))
        if self.in_each_step:
            self.metrics["dice"].aggregate()
            self.average.get_current()

    def on_validation_epoch_end(self):
        for name, metric in self.metrics.items():
            result = metric.aggregate()
            self.log(name, (result[0] if isinstance(result, list) else result).mean())
        self.log_dict({"auc": float(self.auc.aggregate()), "average": float(self.average.aggregate())})
        if self.trainer.is_global_zero:  # MONAI keeps what it has synced
            self.rows = len(self.metrics["dice"].get_buffer())


def score(count, in_each_step, loader=data.DataLoader, sampler=None):
    model, trainer, dataset = Segmenter(in_each_step), make_trainer(), volumes(count)
    sampler = sampler(dataset) if sampler and dist.is_initialized() else None
    with warnings_given() as warned:
        trainer.validate(model, loader(dataset, batch_size=1, sampler=sampler), verbose=False)
    return numbers(trainer.callback_metrics), getattr(model, "rows", count), warned


CASES = [
    (2, False),
    (5, True),
    (2, True),
    (7, False, data.ThreadDataLoader),
    (7, False, data.DataLoader, data.DistributedSampler),
    (7, False, data.DataLoader, lambda each: data.DistributedSampler(each, even_divisible=False)),
]


def score_all():
    weighted = score(7, False, data.DataLoader, lambda each: data.DistributedWeightedRandomSampler(each, [1, 0.01] * 4))
    return [score(*case) for case in CASES], weighted[2]


def test_metrics_and_loaders_give_one_devices_scores():
    results = run_ranks(3, score_all)
    for case, *runs in zip(CASES, *(each for each, _ in results), strict=True):
        oracle, rows, _ = score(*case)
        assert runs == [(pytest.approx(oracle, abs=1e-5), rows, [])] * 3
    assert "DistributedWeightedRandomSampler" in results[0][1][0]
