"""A CLIP-style loss whose negatives come from all ranks: python contrastive_loss.py 2xcpu

The weights come out as on one device with the whole batch, even where the ranks' batches differ in size.
"""

import sys

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_distplug as dp


class TwoTowers(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(16, 8), nn.Linear(16, 8)

    def training_step(self, batch):
        mine = F.normalize(self.left(batch[:, 0])), F.normalize(self.right(batch[:, 1]))
        left, right = dp.gather(mine, sync_grads=True)
        # Every rank computes the whole loss. The gather sums their gradients, and DDP divides by the rank count.
        logits = left @ right.T / 0.1
        matches = torch.arange(len(logits), device=self.device)
        loss = (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2
        self.log("loss", loss, prog_bar=True)
        return loss

    def train_dataloader(self):
        pairs = torch.randn(10, 31, 2, 16, generator=torch.Generator().manual_seed(0)).cumsum(2)
        return DataLoader(pairs.tensor_split(self.trainer.world_size, 1)[self.global_rank], batch_size=None)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def main(devices="2xcpu"):
    pl.seed_everything(0)
    model = TwoTowers()
    options = {"max_epochs": 2, "use_distributed_sampler": False, "logger": False, "enable_checkpointing": False}
    dp.DistPlugTrainer(devices=devices, strategy="distplug", **options).fit(model)
    return model


if __name__ == "__main__":
    main(*sys.argv[1:])
