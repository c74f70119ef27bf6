"""The page of options says what the code does, and the recipes there and on the page of hangs work on several ranks."""

import ast
import inspect
import re

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.strategies import StrategyRegistry
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.commands import ROOT
from tests.ranks import QUIET, run_ranks
from tests.training.support import ROWS, Model, weights

OPTIONS = (ROOT / "docs" / "options.md").read_text(encoding="utf-8")


def python_with(text, page):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    (block,) = [block for block in blocks if text in block]
    return block


def defaults_of(strategy):
    parameters = inspect.signature(strategy).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is not each.VAR_KEYWORD}


def test_the_table_has_each_option_with_its_default():
    listed = [(name, ast.literal_eval(text)) for name, text in re.findall(r"(?m)^\| `(\w+)` \| `(.+?)` \|", OPTIONS)]
    assert listed == list(defaults_of(dp.DistPlugStrategy).items())
    sharded = defaults_of(dp.DistPlugModelParallelStrategy)
    assert listed == [(name, sharded.pop(name)) for name, _ in listed]
    assert [name for name in sharded if f"`{name}`" not in OPTIONS] == []


def test_each_name_stands_for_what_the_table_says():
    rows = re.findall(r'(?m)^\| `"(\w+)"` \| `(\w+)(\(.*\))` \|', OPTIONS)
    without_endings = {re.sub("_(spawn|fork|notebook|find_unused).*", "", name) for name in StrategyRegistry}
    assert {name for name, *_ in rows} == {name for name in without_endings if name.startswith("distplug")}
    for name, strategy, arguments in rows:
        entry = StrategyRegistry[name]
        options = {option: value for option, value in entry["init_params"].items() if option != "start_method"}
        assert (entry["strategy"].__name__, options) == (strategy, eval(f"dict{arguments}"))


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_name_of_ones_own_trains_with_its_options(package):
    def fit():
        ours = "lightning_distplug" if package == "lightning.pytorch" else "lightning_distplug.pytorch_lightning"
        recipe = python_with("StrategyRegistry.register", "options.md").replace("lightning.pytorch", package)
        exec(f"import {package} as pl, {ours} as dp\n{recipe}", names := {})

        class Sums(names["pl"].LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.sizes = torch.nn.Parameter(torch.zeros(())), []

            def training_step(self, batch):
                self.sizes.append(len(batch))
                return (self.weight * batch).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1)

        trainer = names["pl"].Trainer(strategy="my_distplug", accelerator="cpu", devices=2, max_epochs=1, **QUIET)
        trainer.fit(model := Sums(), DataLoader(torch.arange(7.0), 7))
        return max(model.sizes), model.weight.item()

    assert run_ranks(2, fit) == [(2, pytest.approx(-3))] * 2  # the mean of 0 to 6, in micro-batches of 2


class WithMetric(Model):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def test_step(self, batch):
        self.error.update(self.net(batch[:, :3])[:, 0], batch[:, 3])
        self.log("error", self.error)

    def train_dataloader(self):
        return DataLoader(ROWS[:8], 4)

    def test_dataloader(self):
        return DataLoader(ROWS[:23], 4)


def test_both_ways_to_test_after_a_fit_give_one_devices_score():
    def run():
        trainer = pl.Trainer(strategy="distplug", accelerator="cpu", devices=2, max_epochs=1, **QUIET)
        trainer.fit(model := WithMetric())
        exec(python_with("trainer.test(model", "hangs.md"), names := {"pl": pl, "trainer": trainer, "model": model})
        on_every_rank = names.pop("scores")
        exec(python_with("destroy_process_group", "hangs.md"), names)
        return on_every_rank, names.get("scores"), weights(model)

    (everywhere, on_rank_zero, trained), (on_other_rank, nothing, _) = run_ranks(2, run)
    model = WithMetric()
    model.net.load_state_dict(trained)
    (expected,) = pl.Trainer(accelerator="cpu", **QUIET).test(model, verbose=False)
    assert everywhere == on_other_rank == on_rank_zero == [pytest.approx(expected)]
    assert nothing is None
