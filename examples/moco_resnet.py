"""MoCo with a ResNet-18 and a kNN monitor. In this folder: distplug fit --config moco_resnet.yaml

The images are scikit-learn's digits, so nothing is downloaded. Put your own data in `Digits`.
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from transformers import ResNetConfig, ResNetModel

import lightning_distplug as dp
from lightning_distplug.demos.digits_task import load_split, random_view
from lightning_distplug.demos.moco import MoCo


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = ResNetModel(ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]))

    def forward(self, images):
        return self.net(images).pooler_output.flatten(1)


class ResNetMoCo(MoCo):
    """Labels each held-out image by its nearest training images, after each epoch."""

    def __init__(self, queue_size: int = 512, neighbours: int = 5, lr: float = 1e-3):
        super().__init__(ResNet18(), width=512, dim=128, queue_size=queue_size, temperature=0.2, lr=lr)
        self.neighbours = neighbours

    def on_validation_epoch_start(self):
        # The training loader drops its last batch and pads this rank's share. `shard` gives each image once.
        data, features, labels = self.trainer.datamodule, [], []
        for images, targets in dp.shard(self.trainer.train_dataloader or data.train_dataloader()):
            features.append(self(data.enlarged(images.to(self.device))))
            labels.append(targets.to(self.device))
        self.bank, self.bank_labels = dp.gather((torch.cat(features), torch.cat(labels)))

    def validation_step(self, batch):
        nearest = (self(batch[0]) @ self.bank.T).topk(self.neighbours).indices
        votes = self.bank_labels[nearest].mode().values
        self.log("knn_accuracy", (votes == batch[1]).float().mean(), prog_bar=True, sync_dist=True)


class Digits(pl.LightningDataModule):
    def __init__(self, batch_size: int = 32, image_size: int = 32, images: int = 1280):
        super().__init__()
        self.batch_size, self.image_size = batch_size, image_size
        self.train_set, self.held_out = (Subset(each, range(min(images, len(each)))) for each in load_split())

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.held_out, self.batch_size)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        images, labels = batch
        if not self.trainer.training:
            return self.enlarged(images), labels
        # Seeded by the step, so that a resumed run sees the views that an uninterrupted one would.
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            torch.manual_seed(self.trainer.global_step * self.trainer.world_size + self.trainer.global_rank)
            return self.enlarged(random_view(images)), self.enlarged(random_view(images))

    def enlarged(self, images):
        return nn.functional.interpolate(images, self.image_size, mode="bilinear").expand(-1, 3, -1, -1)
