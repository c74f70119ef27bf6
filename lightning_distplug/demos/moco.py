"""MoCo (He et al., 2020), short enough to copy. It has no shuffle code: add `BatchShuffle("encoder_k")`."""

import copy

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_distplug.collectives.gather import gather


class MoCo(pl.LightningModule):
    """Learns from batches of `(query_view, key_view)`, and embeds batches of `(image, label)`."""

    queue: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        width: int = 128,
        dim: int = 32,
        queue_size: int = 128,
        momentum: float = 0.99,
        temperature: float = 0.5,
        lr: float = 1e-2,
    ) -> None:
        super().__init__()
        self.momentum, self.temperature, self.lr = momentum, temperature, lr
        self.encoder_q = nn.Sequential(backbone, nn.Linear(width, dim))
        self.encoder_k = copy.deepcopy(self.encoder_q).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(queue_size, dim)))

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.encoder_q[0](images))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        q = F.normalize(self.encoder_q(batch[0]))  # N x dim
        with torch.no_grad():
            for key_weight, query_weight in zip(self.encoder_k.parameters(), self.encoder_q.parameters(), strict=True):
                key_weight.lerp_(query_weight, 1 - self.momentum)
            k = F.normalize(self.encoder_k(batch[1]))  # N x dim
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.T], 1)  # N x (1 + K), own key first
        self.queue = torch.cat([gather(k), self.queue])[: len(self.queue)]
        solved = (logits.argmax(1) == 0).float().mean()
        self.log("pretext_accuracy", solved, on_step=False, on_epoch=True, sync_dist=True, prog_bar=True)
        return F.cross_entropy(logits / self.temperature, logits.new_zeros(len(q), dtype=torch.long))

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"features": self(batch[0]), "labels": batch[1]}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.encoder_q.parameters(), self.lr, weight_decay=5e-4)
