"""What `compat/restarting.py` counts on in Lightning and torch."""

import importlib
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_distplug.compat import patches
from lightning_distplug.compat.restarting import (
    change_mark,
    choosing_checkpoint_late,
    launch_through,
    running_hook,
    save_without_barrier,
)
from tests.ranks import QUIET


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def lightning(request):
    return importlib.import_module(request.param)


def make(lightning, **options):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="cpu", devices=1, max_steps=2, **QUIET, **options)
    return trainer, Module(), DataLoader(torch.ones(4, 1))


def test_a_launcher_sees_ckpt_path_first_and_the_choice_can_wait_until_the_load(lightning):
    trainer, module, loader = make(lightning)
    trainer.fit(module, loader)
    save_without_barrier(trainer, "copy.ckpt")
    seen = []

    def choose(asked, look):
        with pytest.warns(UserWarning, match="there is no last checkpoint available"):
            seen.append((asked, look()))
        return nullcontext(("name.ckpt", "copy.ckpt"))

    def run(trainer, function, *args):
        with choosing_checkpoint_late(trainer, choose):
            return function(*args)

    trainer, resumed, _ = make(lightning)
    launch_through(trainer.strategy, run)
    trainer.fit(resumed, loader, ckpt_path="last")
    assert (seen, trainer.ckpt_path, patches.patched()) == ([("last", None)], "name.ckpt", [])
    torch.testing.assert_close(resumed.state_dict(), module.state_dict())


@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "configure_gradient_clipping", "on_train_batch_end"])
def test_the_name_of_a_hook_that_has_raised_stays(lightning, hook):
    def run(trainer, function, *args):
        with pytest.raises(ZeroDivisionError):
            function(*args)
        assert running_hook(trainer) == hook

    trainer, module, loader = make(lightning)
    setattr(module, hook, lambda *_, **__: 1 / 0)
    launch_through(trainer.strategy, run)
    trainer.fit(module, loader)


def test_a_tensors_mark_changes_when_it_is_written_or_replaced():
    parameter = torch.nn.Parameter(torch.ones(2))
    marks = [change_mark(parameter)]
    (2 * parameter).sum().backward()
    assert change_mark(parameter) == marks[0]
    parameter.detach().mul_(2)
    marks.append(change_mark(parameter))
    parameter.data = parameter.data * 2
    assert len({*marks, change_mark(parameter)}) == 3
    with torch.inference_mode():
        assert change_mark(torch.ones(2).to_sparse()) == (0, 0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="with an older torch's NCCL there may be no proof, and no save")
def test_torch_has_a_record_of_a_backends_errors():
    assert torch._C._distributed_c10d.ErrorType.SUCCESS.name == "SUCCESS"
    assert not dist.is_nccl_available() or hasattr(dist.ProcessGroupNCCL, "get_error")
