"""Whole weights go into a module that we have sharded, and come out of it."""

import csv
import re
from pathlib import Path

import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from tests.ranks import run_ranks
from tests.sharded.support import LM, Mesh, error_of, loader, needs_fsdp, texts, weights

pytestmark = needs_fsdp
MANUAL = Path(__file__).parents[2] / "docs" / "sharded.md"


def fit(model, strategy="distplug_fsdp", **options):
    trainer = Mesh("2x1").trainer(strategy=strategy, max_epochs=1, **options)
    trainer.fit(model, loader(8, 2))
    return trainer


def test_whole_weights_load_after_a_fit_and_train_on():
    def run():
        model, start = LM(), LM().state_dict()
        fit(model).save_checkpoint("end.ckpt")
        end = weights(model)

        model(texts(1))  # this leaves the parameters outside the blocks gathered
        model.load_state_dict(start)
        assert not any(hasattr(each, "to_local") for each in start.values())
        torch.testing.assert_close(weights(model), weights(LM()), rtol=0, atol=0)
        fit(model)
        torch.testing.assert_close(weights(model), end)

        model.net.blocks[1].load_state_dict(LM().net.blocks[1].state_dict())
        assert torch.equal(weights(model)["net.blocks.1.up.weight"], start["net.blocks.1.up.weight"])
        model.load_state_dict(torch.load("end.ckpt")["state_dict"])
        model.load_state_dict(model.state_dict())
        torch.testing.assert_close(weights(model), end)
        return error_of(model.load_state_dict, {**start, "net.blocks.0.up.bias": torch.ones(3)})

    assert all("size mismatch for net.blocks.0.up.bias" in error for error in run_ranks(2, run))


class Scaled(LM):
    """FSDP leaves a scalar whole, so this module has parameters of both kinds."""

    def __init__(self):
        super().__init__()
        if torch.__version__ >= "2.7":
            self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, tokens):
        return self.net(tokens) * getattr(self, "scale", 1)


def test_the_manuals_recipes_give_one_devices_weights_and_norms():
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    code = "\n".join(block for block in blocks if "whole(" in block)

    def run(mesh):
        exec(code, recipes := {})
        during, logger = [], CSVLogger(".", version=0)
        watcher = LambdaCallback(on_train_epoch_end=lambda _, module: during.append(recipes["whole_weights"](module)))
        options = {"callbacks": [recipes["GradientNorm"](), watcher], "logger": logger, "log_every_n_steps": 1}
        trainer = mesh.trainer({"exact_train": True}, max_epochs=2, **options)
        trainer.fit(model := Scaled(), loader(5, 4))  # rank 1 has no sample in an epoch's last step
        after = recipes["whole_weights"](model)
        trainer.strategy.barrier()
        rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
        return during, torch.tensor([float(row["grad_norm"]) for row in rows]), after

    (expected,) = run_ranks(1, run, Mesh())
    assert len(expected[1]) == 4 and not torch.equal(*(each["net.head.weight"] for each in expected[0]))
    torch.testing.assert_close(run_ranks(2, run, Mesh("2x1")), [expected] * 2)
