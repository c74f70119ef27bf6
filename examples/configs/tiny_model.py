"""A small classifier and synthetic data, for the example configs."""

import logging

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

log = logging.getLogger(__name__)


class TinyModel(pl.LightningModule):
    """Tells on which side of a plane a point lies.

    Args:
        width: The size of the hidden layer.
        learning_rate: The step size of SGD.
    """

    def __init__(self, width: int = 16, learning_rate: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU())
        self.head = nn.Linear(width, 2)

    def forward(self, points):
        return self.head(self.encoder(points))

    def training_step(self, batch):
        points, labels = batch
        return nn.functional.cross_entropy(self(points), labels)

    def validation_step(self, batch):
        points, labels = batch
        correct = self(points).argmax(dim=1) == labels
        self.log("accuracy", correct.float().mean(), sync_dist=True, prog_bar=True)
        return {"correct": correct}

    def test_step(self, batch):
        return self.validation_step(batch)

    def predict_step(self, batch):
        return self(batch[0]).argmax(dim=1)

    def on_outputs_gathered(self, outputs, stage, dataloader_idx):
        """GatherOutputs calls this with what the steps of all ranks returned."""
        if stage != "predict":
            return {"held_out": len(outputs["correct"])}

    def on_train_end(self):
        log.warning("Trained on %d rank(s) for %d steps.", self.trainer.world_size, self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.learning_rate)


class TinyData(pl.LightningDataModule):
    """Random points: 96 to train on and 29 held out.

    Args:
        batch_size: Samples in a batch, on each rank.
    """

    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(_points(96, seed=0), batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(_points(29, seed=1), batch_size=self.batch_size)

    def test_dataloader(self):
        return self.val_dataloader()

    def predict_dataloader(self):
        return self.val_dataloader()


def _points(count, seed):
    points = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (points.sum(dim=1) > 0).long())
