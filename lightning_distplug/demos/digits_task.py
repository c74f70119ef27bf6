"""MoCo on scikit-learn's 8x8 digits (UCI's handwritten digits, by E. Alpaydin and C. Kaynak)."""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_distplug.demos.moco import MoCo

TRAIN_IMAGES, LABELS, BATCH_SIZE = 1280, 64, 16


def load_split() -> tuple[TensorDataset, TensorDataset]:
    """Return the training and the held-out images, the same in every run."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    return (
        TensorDataset(images[:TRAIN_IMAGES], labels[:TRAIN_IMAGES]),
        TensorDataset(images[TRAIN_IMAGES:], labels[TRAIN_IMAGES:]),
    )


def random_view(images: Tensor) -> Tensor:
    """Turn each image by up to 0.15 rad, scale it by up to 7.5% and shift it by up to half a pixel."""
    angle, zoom, across, down = torch.rand(4, len(images), device=images.device) * 2 - 1
    cos, sin = (1 + 0.075 * zoom) * (0.15 * angle).cos(), (1 + 0.075 * zoom) * (0.15 * angle).sin()
    pixel = 2 / images.shape[-1]
    affine = torch.stack([cos, -sin, across * pixel / 2, sin, cos, down * pixel / 2], 1).view(-1, 2, 3)
    return F.grid_sample(images, F.affine_grid(affine, list(images.shape), align_corners=False), align_corners=False)


class DigitsMoCo(MoCo):
    """Scores its features after each epoch by the nearest of a few labelled images."""

    def __init__(self) -> None:
        hidden = nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU()
        super().__init__(nn.Sequential(*hidden, nn.Linear(128, 128), nn.ReLU()))
        self.train_set, self.held_out = load_split()
        self.history: list[dict[str, float]] = []

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, BATCH_SIZE, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out, 64)

    def on_train_start(self) -> None:
        torch.manual_seed(torch.initial_seed() + self.global_rank)  # or all ranks would distort their images alike

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return (random_view(batch[0]), random_view(batch[0])) if self.trainer.training else batch

    def on_outputs_gathered(self, outputs: dict[str, Tensor], stage: str, dataloader_idx: int) -> dict[str, Any]:
        images, labels = self.train_set.tensors
        similarity = outputs["features"] @ self(images.to(self.device)).cpu().T
        # One set of labelled images is a noisy measure, so average over all disjoint sets.
        nearest = similarity.unflatten(1, (-1, LABELS)).argmax(2) + torch.arange(0, TRAIN_IMAGES, LABELS)
        correct = labels[nearest] == outputs["labels"][:, None]
        return {"few_label_accuracy": correct.float().mean(), "rows": len(correct)}

    def on_train_epoch_end(self) -> None:
        self.history.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})
