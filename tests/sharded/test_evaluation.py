"""Validation, prediction and outputs on a mesh equal one device's."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import lightning_distplug as dp
from lightning_distplug.collectives.channel import Channel
from tests.ranks import run_ranks
from tests.sharded.support import (
    LM,
    TESTED_MESHES,
    Mesh,
    assert_as_on_one_device,
    error_of,
    loader,
    needs_fsdp,
    texts,
)
from tests.training.support import Stream


class Scored(LM):
    def __init__(self):
        super().__init__()
        self.tokens = SumMetric()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step(batch, batch_idx)
        self.tokens.update(batch.sum())
        self.log("sum", batch.sum().float(), reduce_fx="sum", sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("tokens", self.tokens.compute())


def own_stream(mesh, counts=(8, 12, 0)):
    shares = texts(20).split(counts[:2] if mesh.data == 2 else counts) if mesh.data > 1 else [texts(20)]
    return DataLoader(Stream(shares[mesh.place]), 2)


def uneven_and_empty_ranks(mesh):
    return mesh.trainer().validate(mesh.model(Scored), [loader(13, 2), loader(1, 2), loader(12, 2)], verbose=False)


def uneven_streams(mesh):
    return mesh.trainer().validate(mesh.model(Scored), own_stream(mesh), verbose=False)


def a_stream_that_all_read(mesh):
    return mesh.trainer().validate(mesh.model(Scored), DataLoader(Stream(texts(7)), 2), verbose=False)


def gathers_between_layers(mesh):
    class Gathering(LM):
        def validation_step(self, batch, batch_idx):
            group = self.device_mesh.get_group(0) if mesh.tensor > 1 else None
            self(batch)
            rows = dp.gather(batch, group=group) if mesh.name else batch
            self.all_gather(batch.sum())
            self.log("loss", self.loss(batch), batch_size=len(batch), on_step=True, on_epoch=True, sync_dist=True)
            self.seen += [] if dp.is_stand_in(self.trainer) else rows.tolist()

    model = mesh.model(Gathering)
    model.seen = []
    (scores,) = mesh.trainer().validate(model, loader(7, 1), verbose=False)
    seen = [model.seen]
    if mesh.name:
        dist.broadcast_object_list(seen)
    return scores, sorted(seen[0])


def predictions(mesh):
    gathered, folder = dp.GatherOutputs(), f"{mesh.name}-predictions"
    trainer = mesh.trainer({"exact_predict": True}, callbacks=[gathered, dp.WriteOutputs(folder)])
    return trainer.predict(mesh.model(), loader(13, 2)), gathered.outputs, dp.read_outputs(folder)


def predictions_of_streams(mesh):
    gathered, folder = dp.GatherOutputs(), f"{mesh.name}-streams"
    trainer = mesh.trainer(callbacks=[gathered, dp.WriteOutputs(folder)])
    trainer.predict(mesh.model(), own_stream(mesh), return_predictions=False)
    return gathered.outputs, dp.read_outputs(folder)


def generation_of_different_lengths(mesh):
    class Generating(LM):
        def predict_step(self, batch):
            for _ in range(1 + batch[0, 0] % 4):
                batch = torch.cat([batch[:, 1:], self(batch)[:, -2:-1].argmin(2)], 1)
            dp.gather(batch) if mesh.name else None
            return self(batch)[:, -1]

    return mesh.trainer({"exact_predict": True}).predict(mesh.model(Generating), loader(7, 1))


def a_step_that_returns_early(mesh):
    class Choosy(LM):
        def validation_step(self, batch, batch_idx):
            if batch[0, 0] % 2:
                super().validation_step(batch, batch_idx)

    return mesh.trainer().validate(mesh.model(Choosy), loader(7, 1), verbose=False)


def a_loop_of_ones_own(mesh):
    class Looping(LM):
        def on_validation_epoch_end(self):
            group, self.rows = self.device_mesh.get_group(0) if mesh.name else None, []
            for source in (loader(7, 1), loader(1, 1)):
                own = [self(batch)[:, -1] for batch in (dp.shard(source, group) if mesh.name else source)]
                self.rows.append(torch.cat(dp.gather(own, group=group) if mesh.name else own))

    mesh.trainer().validate(model := mesh.model(Looping), loader(4, 1), verbose=False)
    return model.rows


def a_resumed_folder(mesh):
    class Failing(pl.Callback):
        def on_predict_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
            if batch_idx == 2:
                raise KeyError("stop")

    def predict(model, *callbacks):
        writer = dp.WriteOutputs(f"{mesh.name}-resumed", resume=True)
        mesh.trainer(callbacks=[writer, *callbacks]).predict(model, loader(13, 1), return_predictions=False)

    assert "stop" in error_of(predict, mesh.model(), Failing())
    dist.barrier() if mesh.name else None
    other = mesh.model()
    other.net.blocks[1].up.weight.data += 1
    assert "other weights" in error_of(predict, other)
    predict(mesh.model())
    return dp.read_outputs(f"{mesh.name}-resumed")


CASES = (
    uneven_and_empty_ranks,
    uneven_streams,
    a_stream_that_all_read,
    gathers_between_layers,
    predictions,
    predictions_of_streams,
    generation_of_different_lengths,
    a_step_that_returns_early,
    a_loop_of_ones_own,
    a_resumed_folder,
)


@pytest.mark.parametrize("mesh", TESTED_MESHES)
def test_every_rank_has_one_devices_result(mesh):
    assert_as_on_one_device(mesh, CASES)


@pytest.mark.slow
@needs_fsdp
def test_transformers_generates_another_number_of_tokens_on_each_rank():
    class Generating(pl.LightningModule):
        def __init__(self):
            from transformers import GPT2Config, GPT2LMHeadModel

            super().__init__()
            torch.manual_seed(0)
            self.net = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=2, n_head=2, initializer_range=1.0))

        def predict_step(self, batch):
            mask, tokens = torch.ones_like(batch), 1 + int(batch[0, 0]) % 5
            return self.net.generate(batch, attention_mask=mask, max_new_tokens=tokens, pad_token_id=0)

    def generated(mesh):
        return mesh.trainer({"exact_predict": True}).predict(Generating(), loader(7, 1))

    assert_as_on_one_device("2x1", (generated,))


@needs_fsdp
def test_the_host_rounds_do_not_grow_with_the_layers():
    def rounds(blocks):
        model, count, swap = LM(), [], Channel.swap
        model.net.blocks.extend(LM().net.blocks[0] for _ in range(blocks - 2))
        Channel.swap = lambda *args: count.append(1) or swap(*args)
        Mesh("2x1").trainer(max_epochs=1).fit(model, loader(8, 2), loader(13, 2))
        Channel.swap = swap
        return len(count)

    for few, many in run_ranks(2, lambda: (rounds(2), rounds(5))):
        assert few == many > 0


@pytest.mark.parametrize("is_stock", [True, False])
@needs_fsdp
def test_the_callbacks_return_whole_tensors_and_each_sample_once(is_stock):
    class Distributed(LM):
        def predict_step(self, batch):
            from torch.distributed._functional_collectives import all_reduce
            from torch.distributed.tensor import Shard, distribute_tensor

            logits, peers = self(batch)[:, -1], self.device_mesh["tensor_parallel"]
            return {"shards": distribute_tensor(logits, peers, [Shard(1)]), "pending": all_reduce(logits, "max", peers)}

    class Partial(LM):
        def predict_step(self, batch):
            return self(batch)[:, self.global_rank % 2]

    def run():
        def predict(cls, *callbacks):
            options = {"strategy": ModelParallelStrategy(2, 2)} if is_stock else {}
            return mesh.trainer(callbacks=list(callbacks), **options).predict(mesh.model(cls), loader(12, 2))

        mesh, gathered = Mesh("2x2"), dp.GatherOutputs()
        returned = predict(Distributed, gathered, dp.WriteOutputs("out"))
        kinds = {type(each).__name__ for each in returned[0].values()}
        return *gathered.outputs, *dp.read_outputs("out"), kinds, error_of(predict, Partial, dp.GatherOutputs())

    expected = LM()(texts(12))[:, -1].detach()
    for gathered, written, kinds, error in run_ranks(4, run):
        for found in (*gathered.values(), *written.values()):
            assert type(found) is torch.Tensor
            torch.testing.assert_close(found, expected)
        assert is_stock or kinds == {"Tensor"}
        assert "differs between the tensor-parallel peers" in error
