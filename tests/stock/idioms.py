"""Modules in the ways of open_clip, lightly, solo-learn and DINO, which are written for stock DDP."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.distributed.nn
import torchmetrics as tm
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_distplug as dp


def pairs(count):
    """Two views of each sample, sorted by class, so that a contiguous share is unlike the whole."""
    draw = torch.Generator().manual_seed(count)
    labels = torch.arange(count) * 4 // count
    first = torch.randn(4, 8, generator=draw)[labels] + 0.5 * torch.randn(count, 8, generator=draw)
    second = first + 0.5 * torch.randn(count, 8, generator=draw)
    return lambda size: DataLoader(TensorDataset(F.normalize(first), F.normalize(second), labels), size)


def identity(count):
    return lambda size: DataLoader(TensorDataset(torch.eye(count), torch.eye(count), torch.arange(count)), size)


class Contrastive(pl.LightningModule):
    """Each rank scores its own rows against all ranks' keys, and finds its labels by its rank."""

    def keys(self, own):
        return self.all_gather(own).reshape(-1, own.shape[1])

    def offset(self, own):
        return self.global_rank * len(own)

    def validation_step(self, batch):
        queries, own, _ = batch
        logits = queries @ self.keys(own).T / 0.2
        labels = torch.arange(len(own), device=self.device) + self.offset(own)
        self.log("top1", (logits.argmax(1) == labels).float().mean(), sync_dist=True)
        self.log("loss", F.cross_entropy(logits, labels), sync_dist=True)


class PicksItsOwn(Contrastive):
    def keys(self, own):
        if self.trainer.world_size > 1:
            assert torch.equal(self.all_gather(own)[self.global_rank], own)
        return super().keys(own)


class WithOurGather(Contrastive):
    def keys(self, own):
        keys, self.rows_before = dp.gather(own, with_offset=True)
        return keys

    def offset(self, own):
        return self.rows_before


class WithTorchsAutogradGather(Contrastive):
    def keys(self, own):
        return torch.cat(torch.distributed.nn.all_gather(own)) if dist.is_initialized() else own


class WithAGatherLayer(Contrastive):
    def keys(self, own):
        if not dist.is_initialized():
            return own
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own)
        return torch.cat(parts)


class SigmoidRing(pl.LightningModule):
    """Keys go round the ranks, from neighbour to neighbour."""

    def validation_step(self, batch):
        queries, keys, _ = batch
        rank, ranks = self.global_rank, self.trainer.world_size
        signs = 2 * torch.eye(len(keys), device=self.device) - 1
        loss = -F.logsigmoid(signs * (queries @ keys.T)).sum()
        for _ in range(ranks - 1):
            arriving = torch.empty_like(keys)
            ring = [
                dist.P2POp(dist.isend, keys, (rank + 1) % ranks),
                dist.P2POp(dist.irecv, arriving, (rank - 1) % ranks),
            ]
            for request in dist.batch_isend_irecv(ring):
                request.wait()
            keys = arriving
            loss = loss - F.logsigmoid(-(queries @ keys.T)).sum()
        self.log("loss", loss / len(queries), sync_dist=True)


class Centred(pl.LightningModule):
    """A centre from a raw all-reduce, beside a count, a list and a metric that a stand-in step must not reach."""

    def __init__(self):
        super().__init__()
        self.count, self.labels, self.mean = 0, [], tm.MeanMetric()

    def validation_step(self, batch):
        outputs, _, labels = batch
        if not dp.is_stand_in(self.trainer):
            self.count += len(labels)
            self.labels.append(labels)
        self.mean.update(labels)
        self.log("mean label", self.mean)
        self.log("samples", float(len(labels)), reduce_fx="sum", sync_dist=True)
        centre = outputs.sum(0)
        if dist.is_initialized():
            dist.all_reduce(centre)
        self.log("loss", (outputs - centre / (len(outputs) * self.trainer.world_size)).square().mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("counted", float(self.count), reduce_fx="sum", sync_dist=True)
        self.log("listed", float(sum(map(len, self.labels))), reduce_fx="sum", sync_dist=True)


class WeightedSteps(pl.LightningModule):
    """Keeps each step's score with its size, and logs their weighted mean."""

    def __init__(self):
        super().__init__()
        self.outputs = []

    def validation_step(self, batch):
        self.outputs.append({"size": len(batch[0]), "score": (batch[0] * batch[1]).sum(1).mean()})

    def on_validation_epoch_end(self):
        total = sum(each["size"] * each["score"] for each in self.outputs)
        self.log_dict({"score": total / sum(each["size"] for each in self.outputs)}, sync_dist=True)


class NearestNeighbour(pl.LightningModule):
    """The first loader fills a bank, which the first step of the second gathers."""

    def on_validation_epoch_start(self):
        self.parts, self.bank = [], None

    def validation_step(self, batch, batch_idx, dataloader_idx):
        if dataloader_idx == 0:
            self.parts.append((batch[0], batch[2]))
            return
        if self.bank is None:
            features, labels = (self.all_gather(torch.cat(each)) for each in zip(*self.parts, strict=True))
            self.bank = features.reshape(-1, 8), labels.flatten()
        nearest = (batch[1] @ self.bank[0].T).argmax(1)
        self.log("knn", (self.bank[1][nearest] == batch[2]).float().mean(), sync_dist=True)
