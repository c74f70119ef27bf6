"""Shuffle point clouds of different sizes, in two forms, as DepthContrast does: python point_clouds.py 2xcpu"""

import sys

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_distplug as dp


def collate(clouds):
    """Return the scenes as jagged points and as voxels, neither of them padded."""
    cells = [(cloud * 4).floor().int().unique(dim=0, return_counts=True) for cloud in clouds]
    coords = torch.cat([F.pad(cell, (1, 0), value=scene) for scene, (cell, _) in enumerate(cells)])
    occupancy = torch.cat([counts for _, counts in cells]).float()[:, None]
    return torch.nested.nested_tensor(clouds, layout=torch.jagged), dp.Voxels(coords, occupancy, len(clouds))


class Encoder(nn.Module):
    """A PointNet: one MLP for every point, then a mean for each scene."""

    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 16))

    def forward(self, scenes):
        if isinstance(scenes, dp.Voxels):
            rows = torch.cat([scenes.coords[:, 1:] / 4, scenes.features], 1)
            lengths = scenes.coords[:, 0].bincount(minlength=scenes.batch_size)
        else:
            rows, lengths = scenes.values(), scenes.offsets().diff()
        return F.normalize(torch.stack([scene.mean(0) for scene in self.mlp(rows).split(lengths.tolist())]))


class PointsMeetVoxels(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.points, self.voxels = Encoder(3), Encoder(4)

    def training_step(self, batch):
        points, voxels = batch
        queries, keys = dp.gather((self.points(points), self.voxels(voxels)), sync_grads=True)
        loss = F.cross_entropy(queries @ keys.T / 0.1, torch.arange(len(keys), device=self.device))
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True, batch_size=len(keys))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def main(devices="2xcpu", epochs=10):
    pl.seed_everything(0)
    clouds = [torch.randn(size, 3) * torch.rand(3) + torch.randn(3) for size in torch.randint(20, 200, (64,))]
    trainer = dp.DistPlugTrainer(
        devices=devices,
        strategy="distplug",
        callbacks=[dp.BatchShuffle(["points", "voxels"])],
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(PointsMeetVoxels(), DataLoader(clouds, 8, shuffle=True, collate_fn=collate))
    return trainer.callback_metrics["loss"].item()


if __name__ == "__main__":
    main(*sys.argv[1:])
