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
        (left, right), offset = dp.gather(mine, sync_grads=True, with_offset=True)
        # Each rank scores its own pairs against all. `rank * len(batch)` would miss them where batch sizes differ.
        matches = offset + torch.arange(len(batch), device=self.device)
        logits = mine[0] @ right.T / 0.1, mine[1] @ left.T / 0.1
        loss = sum(F.cross_entropy(each, matches) for each in logits) / 2
        self.log("loss", loss, prog_bar=True)
        return {"loss": loss, "num_items": len(batch)}  # a rank with more pairs counts for more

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
