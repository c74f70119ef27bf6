"""A checkpoint from one mesh resumes on another, in mid-epoch, and ends at the unbroken run's weights."""

import os
import tempfile
import time

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

import lightning_distplug as dp
from lightning_distplug.sharding import checkpoints
from tests.outputs.test_s3 import s3  # noqa: F401
from tests.ranks import run_ranks
from tests.sharded.support import LM, Mesh, error_of, loader, needs_fsdp, weights
from tests.sharded.test_training import Tokens

OPTIONS = {"exact_train": True, "micro_batch_size": 2}


class Tuned(Tokens):
    """Its optimizer has only some parameters, in an order of its own, and one of them never has a state."""

    def __init__(self):
        super().__init__(dropout=0.2)
        self.net.unused = nn.Parameter(torch.ones(4))
        self.net.blocks[0].up.requires_grad_(False)

    def configure_optimizers(self):
        net = self.net
        groups = [{"params": [net.unused, *net.blocks[1].parameters()]}, {"params": [net.embed.weight], "lr": 0.02}]
        optimizer = torch.optim.AdamW(groups, 0.01, betas=(0.8, 0.9))
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def fit(name, ckpt_path=None, save_to=None, is_sharded=True):
    def save(trainer, *_):
        steps.append(trainer.fit_loop.total_batch_idx)
        if save_to and steps[-1] == 2:  # with gradients that no optimizer step has used
            trainer.save_checkpoint(save_to)

    mesh, steps = Mesh(name), []
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "callbacks": [LambdaCallback(on_train_batch_end=save)]}
    options |= {} if name else {"strategy": dp.DistPlugStrategy(**OPTIONS, find_unused_parameters=True)}
    trainer, model = mesh.trainer({**OPTIONS, "save_distributed_checkpoint": is_sharded}, **options), mesh.model(Tuned)
    trainer.fit(model, loader(18, 5, shuffle=True), ckpt_path=ckpt_path)
    return steps, weights(model)


@pytest.fixture
def saved():
    """The folder with checkpoints, and the unbroken run's weights."""
    with tempfile.TemporaryDirectory() as folder:
        ((_, expected),) = run_ranks(1, fit, None, None, f"{folder}/one device")
        for name in ("2x1", "2x2"):
            kinds = {f"{folder}/{name} shards": True, f"{folder}/{name} file": False}
            run_ranks(Mesh(name).ranks, lambda: [fit(name, None, *each) for each in kinds.items()])  # noqa: B023
        yield folder, expected


@pytest.mark.slow
@needs_fsdp
def test_a_run_goes_on_in_mid_epoch_on_another_mesh(saved):
    def resume(mesh, sources):
        return [fit(mesh, f"{folder}/{each}") for each in sources]

    folder, expected = saved
    for mesh, sources in {
        "3x1": ["2x1 shards", "2x1 file", "2x2 shards", "one device"],
        "2x2": ["2x1 shards"],
        "1x2": ["2x2 shards", "2x1 file"],
        None: ["2x1 file", "2x2 file"],
    }.items():
        for runs in run_ranks(Mesh(mesh).ranks, resume, mesh, sources):
            for steps, found in runs:
                assert steps == [3, 4, 5, 6, 7], mesh
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert 'strategy="distplug_fsdp"' in run_ranks(1, error_of, fit, None, f"{folder}/2x1 shards")[0]


def test_checkpoints_pass_between_lightnings_strategy_and_ours():
    def resumed(first, second, is_sharded):
        mesh, path = Mesh("1x2"), f"{first.__name__}-{is_sharded}"
        for cls, epochs in ((first, 1), (second, 2)):
            trainer, model = mesh.trainer(strategy=cls(1, 2, is_sharded), max_epochs=epochs), mesh.model()
            trainer.fit(model, loader(4, 4), ckpt_path=path if epochs == 2 else None)
            trainer.save_checkpoint(path + "-end" * (epochs == 2))
        return weights(model)

    def run():
        Mesh().trainer(max_epochs=2).fit(model := LM(), loader(4, 4))
        classes = ModelParallelStrategy, dp.DistPlugModelParallelStrategy
        return weights(model), [resumed(*order, kind) for order in (classes, classes[::-1]) for kind in (True, False)]

    for expected, runs in run_ranks(2, run):
        torch.testing.assert_close(runs, [expected] * 4)


@needs_fsdp
def test_without_exact_train_a_run_goes_on_as_the_unbroken_one():
    def run():
        def fit(**options):
            saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
            trainer = mesh.trainer(strategy="distplug_fsdp", max_epochs=2, callbacks=[saver], enable_checkpointing=True)
            trainer.fit(model := LM(0.3), loader(14, 2, shuffle=True), loader(3, 2), **options)
            return weights(model), trainer.validate(model, loader(3, 2), ckpt_path="step=2.ckpt", verbose=False)

        mesh = Mesh("2x1")
        unbroken, resumed = fit(), fit(ckpt_path="step=2.ckpt")
        return unbroken, resumed, Mesh().trainer().validate(LM.load_from_checkpoint("step=2.ckpt"), loader(3, 2))

    for unbroken, resumed, scores in run_ranks(2, run):
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        torch.testing.assert_close(unbroken[1], scores, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("failing", [(0, 1), (0,)])
@needs_fsdp
def test_an_exception_saves_a_checkpoint_only_if_all_ranks_can(failing):
    def fail(trainer, *_):
        if trainer.global_step == 2:
            if trainer.global_rank not in failing:  # it is too late for the checkpoint
                time.sleep(2)
            raise KeyError("the cause")

    def run():
        checkpoints._PATIENCE = 0.3 if len(failing) == 1 else 30
        callbacks = [LambdaCallback(on_train_batch_start=fail), OnExceptionCheckpoint(".")]
        trainer = Mesh("2x1").trainer(strategy="distplug_fsdp", callbacks=callbacks, enable_checkpointing=True)
        return error_of(trainer.fit, LM(), loader(16, 2)), os.path.exists("on_exception.ckpt")

    for error, is_saved in run_ranks(2, run):
        assert "the cause" in error
        assert is_saved == (len(failing) == 2)


@pytest.mark.slow
@needs_fsdp
def test_both_kinds_of_checkpoint_go_to_an_object_store_and_resume_from_it(s3):  # noqa: F811
    def run():
        import fsspec.config

        fsspec.config.conf["s3"] = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "key": "owner", "secret": "dummy"}
        url, runs = "s3://bucket/mine/step 2.ckpt", []
        for is_sharded in (True, False, True):  # each takes the place of the other kind
            unbroken = fit("2x1", None, url, is_sharded)[1]
            runs.append((fit("2x1", url), ([3, 4, 5, 6, 7], unbroken)))
        whole = Mesh("2x1").trainer(strategy="distplug")
        return runs, error_of(whole.validate, LM(), loader(2, 1), ckpt_path=url), os.listdir()

    for runs, error, local_files in run_ranks(2, run, deadline=240):
        for resumed, unbroken in runs:
            torch.testing.assert_close(resumed, unbroken)
        assert 'is a sharded checkpoint. Open it with strategy="distplug_fsdp"' in error
        assert local_files == []
    keys = {each["Key"].removeprefix("mine/") for each in s3[0].list_objects_v2(Bucket="bucket")["Contents"]}
    assert keys == {f"step 2.ckpt/{name}" for name in (".metadata", "__0_0.distcp", "__1_0.distcp", "meta.pt")}


@needs_fsdp
def test_ranks_that_name_different_checkpoints_all_take_their_shards_from_rank_zeros():
    def run():
        trainer, model, saved = Mesh("2x1").trainer(strategy="distplug_fsdp", max_epochs=0), LM(), []
        for epochs in (1, 2):
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(model, loader(4, 2))
            trainer.save_checkpoint(f"{epochs}.ckpt")
            saved.append(weights(model))
        trainer.validate(model, loader(2, 1), ckpt_path=f"{trainer.global_rank + 1}.ckpt", verbose=False)
        torch.testing.assert_close(weights(model), saved[0], rtol=0, atol=0)

    run_ranks(2, run)
