import copy
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.evaluation.scoring import loader, make_trainer
from tests.hardware import only
from tests.ranks import QUIET, run_ranks


class Spy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.seen = nn.BatchNorm1d(1), []

    def forward(self, ids, scale=1, *, names=None):
        self.seen.append(ids.tolist())
        assert names in (None, list(map(str, ids.tolist())))
        return {"keys": ids * scale, "nested": (names, [ids + 1])}


class Spying(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.own = nn.Parameter(torch.ones(1)), []
        self.encoder_k, self.towers = Spy().requires_grad_(False), nn.ModuleDict({"b": Spy().requires_grad_(False)})

    def training_step(self, batch):
        ids = batch["id"]
        self.own.append(ids.tolist())
        names = list(map(str, ids.tolist()))
        outputs = self.encoder_k(ids, 2, names=names)
        assert outputs["keys"].tolist() == (2 * ids).tolist()
        assert outputs["nested"][0] == names
        assert outputs["nested"][1][0].tolist() == (ids + 1).tolist()
        for _ in range(2):
            assert self.towers["b"](ids=ids)["keys"].tolist() == ids.tolist()
        return self.weight.sum()

    def validation_step(self, batch):
        self.encoder_k(batch["id"])
        assert self.encoder_k.seen.pop() == batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], 0.1)


def hooks(model):
    return sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules())


@pytest.mark.parametrize("strategy", ["distplug", "ddp"])
def test_modules_see_each_sample_once_and_callers_get_their_own(strategy, hardware):
    def fit():
        model = Spying()
        keys = list(model.state_dict())
        shuffle = dp.BatchShuffle(["encoder_k", "towers.b"], seed=0)
        hardware.trainer(strategy, callbacks=[shuffle], max_epochs=2, val_check_interval=1).fit(
            model, loader(45, 8), loader(6)
        )
        assert (list(model.state_dict()), hooks(model)) == (keys, 0)
        assert all(set(share) & set(model.encoder_k.seen[0]) for share in dp.gather([model.own[0]]))
        return model.encoder_k.seen + model.towers["b"].seen

    calls = [tuple(number for share in call for number in share) for call in zip(*hardware.run(3, fit), strict=True)]
    assert len(calls) == len(set(calls)) == 12
    assert sorted(calls[0] + calls[1]) == list(range(45))


def test_a_seeded_run_repeats_and_a_resumed_one_goes_on(tmp_path):
    def fit(global_seed, path=None, **options):
        torch.manual_seed(global_seed + dist.get_rank())
        model, callbacks = Spying(), [dp.BatchShuffle("encoder_k", **options)]
        if path is None:
            callbacks.append(ModelCheckpoint(tmp_path / str(global_seed), "{epoch}", save_top_k=-1))
        trainer = make_trainer(callbacks=callbacks, max_epochs=2, enable_checkpointing=True)
        trainer.fit(model, loader(32, 8), ckpt_path=path)
        return model.encoder_k.seen

    def check():
        first = fit(1)
        assert fit(1) == first != fit(2)
        assert fit(3, seed=7) == fit(4, seed=7)
        assert fit(5, tmp_path / "1" / "epoch=0.ckpt") == first[2:]

    run_ranks(2, check)
    state = torch.load(tmp_path / "1" / "epoch=0.ckpt", weights_only=True)["callbacks"]["BatchShuffle(encoder_k)"]
    assert state == {"version": 1, "seed": 1, "steps": 2}
    with pytest.raises(ValueError, match="version 2"):
        dp.BatchShuffle("encoder_k").load_state_dict({**state, "version": 2})


def test_state_of_version_1_goes_on_with_the_permutation_that_it_was_saved_for():
    class Restored(dp.BatchShuffle):
        def on_fit_start(self, *args):
            self.load_state_dict({"version": 1, "seed": 1, "steps": 2})

    model = Spying()
    make_trainer(callbacks=[Restored("encoder_k")], max_steps=1).fit(model, loader(8, 8))
    assert model.encoder_k.seen == [[7, 3, 5, 2, 4, 0, 6, 1]]


class Convolving(pl.LightningModule):
    def __init__(self, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.BatchNorm1d(8, momentum=None)
        self.encoder, self.recompute, self.keys = nn.Sequential(*layers).double(), recompute, []

    def training_step(self, images):
        keys = checkpoint(self.encoder, images, use_reentrant=False) if self.recompute else self.encoder(images)
        self.keys.append(keys.detach())
        return (keys.exp() * images.flatten(1)[:, :8]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def fit_convolving(splits, recompute=False, trainer=make_trainer):
    model = Convolving(recompute)
    batches = torch.rand(3, 16, 1, 3, 3, dtype=torch.float64)
    if dist.is_initialized():
        batches = batches.chunk(dist.get_world_size(), 1)[dist.get_rank()]
    callbacks = [dp.BatchShuffle("encoder", splits=splits, seed=0)]
    trainer(callbacks=callbacks, max_epochs=1, use_distributed_sampler=False).fit(model, DataLoader(batches, None))
    return torch.stack(model.keys), model.state_dict()


@pytest.mark.parametrize("world_size", [2, 4])
def test_one_device_with_splits_equals_ranks(world_size, hardware):
    keys, state = fit_convolving(4)
    results = hardware.run(world_size, fit_convolving, 4 // world_size, trainer=hardware.trainer)
    torch.testing.assert_close(torch.cat([each for each, _ in results], 1), keys)
    torch.testing.assert_close(results[0][1], state)
    assert not torch.allclose(fit_convolving(2)[0], keys)


def test_recomputing_repeats_the_permutation():
    plain, recomputed = run_ranks(2, lambda: (fit_convolving(2)[0], fit_convolving(2, recompute=True)[0]))[0]
    torch.testing.assert_close(recomputed, plain)


def test_a_short_last_batch_gets_fewer_groups():
    model = Convolving()
    trainer = make_trainer(callbacks=[dp.BatchShuffle("encoder", splits=4)], max_epochs=1)
    trainer.fit(model, DataLoader(torch.rand(11, 1, 3, 3, dtype=torch.float64), 8))
    assert [len(keys) for keys in model.keys] == [8, 3]


def fit_once(model, *args, **options):
    make_trainer(callbacks=[dp.BatchShuffle(*args, **options)], max_steps=1).fit(model, loader(8))


def test_warnings_when_it_can_have_no_effect():
    with pytest.warns(UserWarning, match="one statistic group"):
        fit_once(Spying(), "encoder_k")
    model = Spying()
    del model.encoder_k.norm
    with pytest.warns(UserWarning, match="'encoder_k' has no BatchNorm"):
        fit_once(model, "encoder_k", splits=2)
    with pytest.warns(UserWarning, match="no training step called 'encoder_k.norm'"):
        fit_once(Spying(), "encoder_k.norm", splits=2)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        ("encoder_K", {}, "no submodule 'encoder_K'. Did you mean 'encoder_k'"),
        ("zzz", {}, "Did you mean 'encoder_k' or 'towers'"),
        ("towers", {}, "container that is never called"),
        ("encoder_k, encoder_k.norm", {}, "overlap"),
        ("towers.b", {}, "'towers.b.norm' is a SyncBatchNorm. Its statistics cover all ranks"),
        ("encoder_k", {"splits": 0}, "splits=0"),
        ("encoder_k", {"seed": "1"}, "seed='1'"),
        (nn.Linear(1, 1), {}, "must be a name"),
    ],
)
def test_refusals(module, options, message):
    model = Spying()
    model.towers["b"].norm = nn.SyncBatchNorm(1)
    with pytest.raises((ValueError, TypeError), match=message):
        fit_once(model, module, **options)


def test_a_module_made_in_setup_is_found_and_a_crash_leaves_no_hook():
    class Late(Spying):
        def setup(self, stage):
            self.late = copy.deepcopy(self.encoder_k)

        def training_step(self, batch):
            raise ValueError(hooks(self.late))

    class FailingToo(pl.Callback):
        def on_exception(self, trainer, pl_module, exception):
            raise KeyError(*exception.args)  # Lightning then skips the later callbacks, and all teardown

    def fit():
        model = Late()
        with pytest.raises(KeyError, match="4"):
            make_trainer(callbacks=[FailingToo(), dp.BatchShuffle("late", splits=2)], max_steps=1).fit(model, loader(8))
        return hooks(model)

    assert run_ranks(1, fit) == [0]  # elsewhere, since Lightning's signal handlers stay


def test_one_device_inside_a_larger_job_keeps_to_itself():
    def fit():
        model = Convolving()
        trainer = pl.Trainer(
            accelerator="cpu", callbacks=[dp.BatchShuffle("encoder", 4, seed=0)], max_epochs=1, **QUIET
        )
        trainer.fit(model, DataLoader(torch.rand(3, 16, 1, 3, 3, dtype=torch.float64), None))
        return torch.stack(model.keys), model.state_dict()

    torch.testing.assert_close(run_ranks(2, lambda: fit() if dist.get_rank() else None)[1], fit_convolving(4))


@only("sim")
def test_a_step_makes_no_more_host_syncs_than_under_stock_ddp(hardware):
    class Counter(pl.Callback):
        def __init__(self):
            self.totals = []

        def on_train_batch_end(self, *_):
            self.totals.append(hardware.totals())

    def last_steps(strategy, *callbacks):
        model, counter = Convolving(), Counter()
        model.encoder[4].momentum = 0.1  # without one, BatchNorm reads its count on the host
        trainer = hardware.trainer(strategy, callbacks=[*callbacks, counter], max_steps=5)
        trainer.fit(model, DataLoader(torch.rand(128, 1, 3, 3, dtype=torch.float64), 8))
        before, after = counter.totals[2], counter.totals[4]
        return after.host_syncs - before.host_syncs, {call.op for call in after.calls[len(before.calls) :]}

    def check():
        stock, _ = last_steps("ddp")
        for strategy, splits in [("ddp", 1), ("distplug", 1), ("distplug", 2)]:
            syncs, ops = last_steps(strategy, dp.BatchShuffle("encoder", splits))
            assert "all_to_all" in ops
            assert syncs <= stock, (strategy, splits)

    hardware.run(2, check)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = Convolving().encoder
        self.backbone[4].momentum = 0.1

    def forward(self, images):
        return self.backbone(images)


@pytest.mark.slow
def test_a_compiled_encoder_gives_the_plain_ones_outputs():
    class Twins(Convolving):
        """The twin runs first, so that its graph is there to be taken for the shuffled encoder's."""

        def __init__(self, wrap):
            super().__init__()
            self.twin, self.encoder = wrap(Encoder()), wrap(Encoder())

        def training_step(self, images):
            return self.twin(images).square().mean() + super().training_step(images)

    def keys(wrap, name, splits):
        torch.compiler.reset()
        model, callbacks = Twins(wrap), [dp.BatchShuffle(name, splits, seed=0)]
        make_trainer(callbacks=callbacks, max_epochs=1).fit(model, DataLoader(torch.rand(32, 1, 3, 3).double(), 8))
        assert hooks(model) == 0
        return torch.stack(model.keys)

    def in_place(module):
        module.compile(backend="eager")
        return module

    def check():
        for name, splits in [("encoder", 1), ("encoder", 2), ("encoder.backbone", 1)]:
            expected = keys(lambda module: module, name, splits)
            for wrap in (partial(torch.compile, backend="eager"), in_place):
                torch.testing.assert_close(keys(wrap, name, splits), expected, msg=f"{name} {splits} {wrap}")

    run_ranks(2, check)


def test_a_multi_crop_wrapper_is_told_to_name_its_backbone():
    class MultiCrop(Encoder):
        def forward(self, crops):
            return self.backbone(torch.cat(crops))

    class Cropping(Convolving):
        def training_step(self, images):
            return self.encoder([images, images.flip(-1)]).exp().mean()

    def fit(name):
        model = Cropping()
        model.encoder = MultiCrop()
        trainer = make_trainer(callbacks=[dp.BatchShuffle(name)], max_steps=1)
        trainer.fit(model, DataLoader(torch.rand(8, 1, 3, 3).double(), 4))
        return trainer.global_step

    def check():
        with pytest.raises(dp.CollectiveError, match=r"several crops, name the backbone .* 'encoder\.backbone'"):
            fit("encoder")
        assert fit("encoder.backbone") == 1

    run_ranks(2, check)
