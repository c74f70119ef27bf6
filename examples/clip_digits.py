"""A CLIP-style model that matches the left half of a handwritten digit to its right: python clip_digits.py 3xcpu

Negatives come from all ranks, in training and in validation. The losses are the same on 1, 2 and 3 ranks. The images
are scikit-learn's digits, so nothing is downloaded.
"""

import sys

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset

import lightning_distplug as dp
from lightning_distplug.demos.digits_task import load_split

GLOBAL_BATCH = 48


def tower():
    return nn.Sequential(nn.Flatten(), nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 16))


class Halves(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.left, self.right = tower(), tower()
        self.train_set, self.held_out = load_split()

    def loss(self, images):
        left, right = F.normalize(self.left(images[..., :4])), F.normalize(self.right(images[..., 4:]))
        (all_left, all_right), offset = dp.gather((left, right), sync_grads=True, with_offset=True)
        matches = offset + torch.arange(len(left), device=self.device)
        return (
            F.cross_entropy(left @ all_right.T / 0.2, matches) + F.cross_entropy(right @ all_left.T / 0.2, matches)
        ) / 2

    def training_step(self, batch):
        return self.loss(batch[0])

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch[0]), prog_bar=True, sync_dist=True)

    def train_dataloader(self):
        return DataLoader(self.train_set, GLOBAL_BATCH, shuffle=True)  # exact_train splits each batch

    def val_dataloader(self):
        # 516 of the 517 divide among the ranks. One left over would make a step with no negatives.
        return DataLoader(Subset(self.held_out, range(516)), GLOBAL_BATCH // self.trainer.world_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def main(devices="3xcpu", epochs=10):
    pl.seed_everything(0)
    strategy = dp.DistPlugStrategy(exact_train=True)
    options = {"max_epochs": int(epochs), "logger": False, "enable_checkpointing": False}
    trainer = dp.DistPlugTrainer(devices=devices, strategy=strategy, **options)
    trainer.fit(Halves())
    return trainer.callback_metrics["val_loss"].item()


if __name__ == "__main__":
    main(*sys.argv[1:])
