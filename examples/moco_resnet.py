"""MoCo with a ResNet-18 and a kNN monitor. In this folder: distplug fit --config moco_resnet.yaml

The images are scikit-learn's digits, so nothing is downloaded. Put your own data in `Digits`. Any number of devices
gives the same model: the micro-batches are BatchNorm's statistic groups, as the GPUs were in the paper.
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset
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

    def __init__(self, queue_size: int = 512, neighbours: int = 5, lr: float = 0.01):
        super().__init__(ResNet18(), width=512, dim=128, queue_size=queue_size, temperature=0.2, lr=lr)
        self.neighbours = neighbours

    def on_validation_epoch_start(self):
        features, labels = [], []
        for images, targets in dp.shard(self.trainer.datamodule.bank_dataloader()):  # each image once, on one rank
            features.append(self(images.to(self.device)))
            labels.append(targets.to(self.device))
        self.bank, self.bank_labels = dp.gather((torch.cat(features), torch.cat(labels)))

    def validation_step(self, batch):
        nearest = (self(batch[0]) @ self.bank.T).topk(self.neighbours).indices
        votes = self.bank_labels[nearest].mode().values
        self.log("knn_accuracy", (votes == batch[1]).float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.encoder_q.parameters(), self.lr, momentum=0.9, weight_decay=1e-4)


class Images(Dataset):
    """Each image with its label, or as two random views."""

    def __init__(self, labelled, size, as_views=False):
        self.labelled, self.size, self.as_views = labelled, size, as_views

    def __len__(self):
        return len(self.labelled)

    def __getitem__(self, index):
        image, label = self.labelled[index]
        if self.as_views:
            return self.enlarged(random_view(image[None])), self.enlarged(random_view(image[None]))
        return self.enlarged(image[None]), label

    def enlarged(self, image):
        return nn.functional.interpolate(image, self.size, mode="bilinear")[0].expand(3, -1, -1)


class Digits(pl.LightningDataModule):
    def __init__(self, batch_size: int = 64, image_size: int = 32, images: int = 1280):
        super().__init__()
        self.batch_size, self.image_size = batch_size, image_size
        self.train_set, self.held_out = (Subset(each, range(min(images, len(each)))) for each in load_split())

    def train_dataloader(self):
        views = Images(self.train_set, self.image_size, as_views=True)
        return DataLoader(views, self.batch_size, shuffle=True, drop_last=True)

    def bank_dataloader(self):
        return DataLoader(Images(self.train_set, self.image_size), self.batch_size)

    def val_dataloader(self):
        return DataLoader(Images(self.held_out, self.image_size), self.batch_size)
