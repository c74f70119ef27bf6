"""Training on a mesh ends at one device's weights."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import lightning_distplug as dp
from tests.ranks import run_ranks
from tests.sharded.support import (
    LM,
    TESTED_MESHES,
    Mesh,
    assert_as_on_one_device,
    loader,
    needs_fsdp,
    texts,
    weights,
)
from tests.training.support import Stream

EXACT = {"exact_train": True}


class Tokens(LM):
    """Its loss is a mean over the tokens that are not 0."""

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten(), ignore_index=0)
        return {"loss": loss, "num_items": (batch[:, 1:] != 0).sum()}


def fitted(mesh, model, data, ours=EXACT, **options):
    mesh.trainer(ours, **{"max_epochs": 2, **options}).fit(model, data)
    return weights(model)


def by_steps(mesh, steps):
    """Return this rank's stream of `steps`, which have a batch or `None` for each of two shares."""
    joined = (torch.cat([each for each in step if each is not None]) for step in steps)
    own = joined if mesh.data == 1 else (step[mesh.place] for step in steps if mesh.place < 2)
    return DataLoader(Stream([each for each in own if each is not None]), None)


def a_short_last_batch_with_clipping(mesh):
    return fitted(mesh, mesh.model(), loader(13, 6), gradient_clip_val=0.3)


def clipping_by_value(mesh):
    return fitted(mesh, mesh.model(), loader(6, 6), gradient_clip_val=0.02, gradient_clip_algorithm="value")


def uneven_streams(mesh):
    first, second = texts(4, 1).split(2), texts(8, 2).split(2)
    steps = [(first[step] if step < 2 else None, second[step]) for step in range(4)]
    return fitted(mesh, mesh.model(), by_steps(mesh, steps), {})


def a_stream_that_all_read(mesh):
    return fitted(mesh, mesh.model(), DataLoader(Stream(texts(13)), 6))


def items_under_accumulation(mesh):
    return fitted(
        mesh, mesh.model(Tokens), loader(13, 4 if mesh.name else 8), accumulate_grad_batches=1 + bool(mesh.name)
    )


def micro_batches_with_dropout_and_lengths(mesh):
    data, ours = dp.with_lengths(loader(15, 7), list(range(1, 16))), {**EXACT, "micro_batch_size": 2}
    options = {} if mesh.name else {"strategy": dp.DistPlugStrategy(**ours)}
    return fitted(mesh, mesh.model(Tokens, 0.3), data, ours, **options)


def skips(mesh):
    """A batch that starts with 0 is skipped before the first layer, one with 1 after the last, one with 2 by a 0."""

    class Skipping(LM):
        def training_step(self, batch, batch_idx):
            kept = batch[batch[:, 0] > 2]
            if len(kept):
                return self.loss(kept)
            if batch[0, 0] == 1:
                self.loss(batch)
            return torch.zeros((), requires_grad=True) if batch[0, 0] == 2 else None

    starts = [(0, 0), (0, 5), (5, 1), (5, 0), (1, 1), (2, 5), (1, 0), (5, 5)]
    batches = [F.pad(texts(2, seed)[:, 1:], (1, 0), value=first) for seed, first in enumerate(sum(starts, ()))]
    steps = list(zip(batches[::2], batches[1::2], strict=True))
    return fitted(mesh, mesh.model(Skipping), by_steps(mesh, steps), {}, max_epochs=1)


def manual_optimization(mesh):
    class Manual(LM):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                self.manual_backward(self.loss(batch))
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.SGD(each.parameters(), 0.1) for each in (self.net.blocks, self.net.embed)]

    model = mesh.model(Manual)
    model.automatic_optimization = False
    return fitted(mesh, model, loader(7, 6))


def logged_values(mesh):
    class Logging(LM):
        def training_step(self, batch, batch_idx):
            self.log("rows", float(len(batch)), reduce_fx="sum", on_epoch=True, sync_dist=True)
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            self.tokens.update(batch.sum())
            return loss

        def on_train_epoch_end(self):
            self.log("tokens", self.tokens.compute())

    model, trainer = mesh.model(Logging), mesh.trainer(EXACT, max_epochs=1)
    model.tokens = SumMetric()
    trainer.fit(model, loader(11, 6))
    return dict(trainer.callback_metrics)


def recomputed_blocks_and_a_scalar(mesh):
    class Scaled(LM):
        def forward(self, tokens):
            return self.net(tokens) * self.scale

    model = mesh.model(Scaled)
    model.scale = nn.Parameter(torch.tensor(0.5))
    return fitted(mesh, model, loader(7, 6), {**EXACT, "optimizations": "recompute"}, gradient_clip_val=0.3)


def a_backbone_that_is_unfrozen(mesh):
    class Tuned(LM):
        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1)

    model = mesh.model(Tuned)
    model.backbone = model.net.blocks
    return fitted(mesh, model, loader(6, 6), callbacks=[BackboneFinetuning(1)])


def a_skip_ahead_of_a_raw_call(mesh):
    class Skipping(LM):
        def training_step(self, batch, batch_idx):
            if batch[0, 0]:
                torch.distributed.all_reduce(torch.ones(1))
                return self.loss(batch[batch[:, 0] > 0])

    batches = [F.pad(texts(2, seed)[:, 1:], (1, 0), value=first) for seed, first in enumerate([5, 5, 5, 0, 0, 0])]
    steps = list(zip(batches[::2], batches[1::2], strict=True))
    return fitted(mesh, mesh.model(Skipping), by_steps(mesh, steps), {}, max_epochs=1)


def skipped_micro_batches_that_log(mesh):
    class Skipping(LM):
        def training_step(self, batch, batch_idx):
            self.log("rows", float(len(batch)), reduce_fx="sum", on_epoch=True, sync_dist=True)
            loss = self.loss(batch)
            return loss if batch[0, 0] % 3 else None

    ours = {**EXACT, "micro_batch_size": 2}
    trainer = mesh.trainer(ours, max_epochs=1, **({} if mesh.name else {"strategy": dp.DistPlugStrategy(**ours)}))
    trainer.fit(model := mesh.model(Skipping), loader(27, 10))
    assert (trainer.callback_metrics["rows_step"], trainer.callback_metrics["rows_epoch"]) == (7, 27)
    return weights(model)


def the_best_checkpoint_and_a_second_fit(mesh):
    saver = ModelCheckpoint("best", monitor="loss")
    trainer, model = mesh.trainer(EXACT, max_epochs=1, enable_checkpointing=True, callbacks=[saver]), mesh.model()
    trainer.fit(model, loader(7, 6), loader(3, 2))
    scores = trainer.validate(model, loader(3, 2), ckpt_path="best", verbose=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(7, 6), loader(3, 2))
    return scores, weights(model)


CASES = (
    a_short_last_batch_with_clipping,
    clipping_by_value,
    uneven_streams,
    a_stream_that_all_read,
    items_under_accumulation,
    micro_batches_with_dropout_and_lengths,
    skips,
    manual_optimization,
    logged_values,
    recomputed_blocks_and_a_scalar,
)


@pytest.mark.parametrize("mesh", TESTED_MESHES)
def test_every_rank_has_one_devices_result(mesh):
    assert_as_on_one_device(mesh, CASES)


@pytest.mark.slow
@needs_fsdp
def test_rarer_runs_under_the_automatic_sharding():
    cases = a_backbone_that_is_unfrozen, a_skip_ahead_of_a_raw_call, skipped_micro_batches_that_log
    assert_as_on_one_device("2x1", (*cases, the_best_checkpoint_and_a_second_fit))


@needs_fsdp
def test_peers_keep_one_random_state_in_steps_and_workers():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.randint(11, (5,))

    def run():
        mesh, seen = Mesh("2x2"), []
        model = mesh.model()
        pl.seed_everything(torch.distributed.get_rank(), workers=True)
        callback = LambdaCallback(
            on_train_batch_start=lambda trainer, module, batch, _: seen.append((batch.tolist(), torch.rand(1).item())),
            on_train_batch_end=lambda trainer, *_: trainer.is_global_zero and torch.rand(1),
        )
        mesh.trainer(max_epochs=1, callbacks=[callback]).fit(model, DataLoader(Noisy(), 2, num_workers=1))
        return seen

    first, second, third, fourth = run_ranks(4, run)
    assert first == second != third == fourth
