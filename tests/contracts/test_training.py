"""What `compat/training.py` assumes of Lightning and torch."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from lightning_distplug.compat import training
from tests.optimizations.support import Model, trainer_for
from tests.ranks import QUIET, run_ranks


def test_ddp_options_are_read_back():
    assert training.ddp_options(DDPStrategy(static_graph=False)) == training.DDPOptions(False, None, None, None, None)
    hook, wrapper = default_hooks.allreduce_hook, default_hooks.fp16_compress_wrapper
    strategy = DDPStrategy(
        static_graph=True,
        ddp_comm_hook=hook,
        ddp_comm_state="state",
        ddp_comm_wrapper=wrapper,
        model_averaging_period=3,
    )
    assert training.ddp_options(strategy) == training.DDPOptions(True, hook, "state", wrapper, 3)


def test_sync_batchnorm_is_seen_on_the_strategy():
    for flag in (False, True):
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", sync_batchnorm=flag, **QUIET)
        assert training.syncs_batchnorm(trainer.strategy) is flag


def test_wrapping_takes_the_users_arguments_and_leaves_the_hook_free():
    class Wrapping(DDPStrategy):
        def configure_ddp(self):
            self.model = training.wrap_without_hook(self)
            self.model.register_comm_hook(None, default_hooks.allreduce_hook)  # a second one would raise
            self.seen = (self.model.module, self.model.find_unused_parameters)

    def work():
        model, strategy = Model(), Wrapping(find_unused_parameters=True, ddp_comm_hook=default_hooks.allreduce_hook)
        trainer_for(strategy=strategy).fit(model)
        assert strategy.seen == (model, True)

    run_ranks(1, work)


def test_one_buffer_broadcast_is_skipped():
    def work():
        layer = torch.nn.Linear(1, 1)
        layer.register_buffer("owner", torch.zeros(()))
        ddp, seen = DistributedDataParallel(layer), []
        layer.owner.fill_(dist.get_rank())
        training.skip_next_buffer_broadcast(ddp)
        for _ in range(2):
            ddp(torch.ones(1)).backward()
            seen.append(layer.owner.item())
        return seen

    assert run_ranks(2, work)[1] == [1, 0]


def test_an_optimizers_hooks_are_copied():
    source, target = (torch.optim.SGD([torch.zeros(1)]) for _ in range(2))
    calls = []
    source.register_step_pre_hook(lambda *_: calls.append("step"))
    source.register_state_dict_post_hook(lambda *_: calls.append("state"))
    training.copy_optimizer_hooks(source, target)
    source.register_step_pre_hook(lambda *_: calls.append("later"))
    target.step()
    target.state_dict()
    assert calls == ["step", "state"]


def test_changes_in_place_are_counted():
    tensor = torch.zeros(2)
    before = training.in_place_count(tensor)
    tensor.relu()
    assert training.in_place_count(tensor) == before
    tensor[:1].relu_()
    assert training.in_place_count(tensor) > before


def test_inductor_knows_our_options():
    known = torch._inductor.list_options()
    assert training.inductor_options(None) == {"fallback_random": True}
    assert {"max_autotune", "fallback_random"} <= set(training.inductor_options("max-autotune")) <= set(known)


def test_batch_norms_and_names_are_found_inside_a_compiled_module():
    inner = nn.Sequential(nn.BatchNorm2d(1), nn.InstanceNorm1d(1), nn.SyncBatchNorm(1), nn.LazyBatchNorm1d())
    assert list(training.batch_norms(inner)) == ["0", "2", "3"]
    root = nn.ModuleDict({"encoder": torch.compile(inner, backend="eager")})
    found = training.submodules_as_written(root)
    assert (found["encoder"], found["encoder.2"]) == (root["encoder"], inner[2])


def test_a_checkpoint_goes_through_the_strategy_in_this_order():
    calls = []

    class Watching(DDPStrategy):
        def lightning_module_state_dict(self):
            calls.append("weights")
            return super().lightning_module_state_dict()

        def optimizer_state(self, optimizer):
            calls.append("optimizer")
            return super().optimizer_state(optimizer)

        def save_checkpoint(self, checkpoint, *args, **kwargs):
            calls.append(("save", self.lightning_module.trainer.interrupted))
            super().save_checkpoint({**checkpoint, "ours": 1}, *args, **kwargs)

        def load_optimizer_state_dict(self, checkpoint):
            calls.append(("load", checkpoint["ours"]))

    def work():
        trainer = trainer_for(strategy=Watching())
        trainer.fit(Model())
        trainer.save_checkpoint("saved.ckpt")
        trainer_for(strategy=Watching()).fit(Model(), ckpt_path="saved.ckpt")
        return calls

    assert run_ranks(1, work) == [["weights", "optimizer", ("save", False), ("load", 1)]]
