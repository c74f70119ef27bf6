"""The code in the README and the manual runs, and the layers hold."""

import importlib
import os
import pkgutil
import re
import sys
from unittest import mock

import pytest
import torch
from importlinter.cli import lint_imports
from torch.utils.data import DataLoader

import lightning_distplug
from lightning_distplug.compat import patches
from tests.commands import ROOT
from tests.ranks import run_ranks

README, DOCS = ROOT / "README.md", ROOT / "docs"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


# The tutorial's blocks are separate scripts, which test_tutorial.py runs.
PAGES = [page for page in sorted(DOCS.glob("*.md")) if blocks(page, "python") and page.name != "tutorial.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_runs(page):
    def run():
        sys.argv[1:] = []
        exec(compile("\n".join(blocks(page, "python")), page, "exec"), {"__name__": "manual"})

    run_ranks(1, run, backend=None)


def fit_for_an_epoch(code, namespace):
    """Run an example of the README, and return its steps, its largest batch, its samples and its score."""
    sizes = []

    class Counting(importlib.import_module(namespace).LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            sizes.append(len(batch))
            return self.net(batch[:, None]).mean()

        def validation_step(self, batch):
            self.log("mean", batch.mean())

        def on_train_epoch_end(self):
            self.trainer.should_stop = True

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    train, val = DataLoader(torch.arange(70.0), 48), DataLoader(torch.arange(23.0), 4)
    exec(code, names := {"model": Counting(), "train_loader": train, "val_loader": val})
    all_sizes, trainer = lightning_distplug.gather(sizes), names["trainer"]
    return trainer.global_step, max(all_sizes), sum(all_sizes), round(trainer.callback_metrics["mean"].item(), 4)


def test_each_trainer_in_the_readme_keeps_its_promise():
    levels, old_namespace = blocks(README, "python")
    imports, *trainers, fit = levels.split("\n\n")

    def run():
        results = [fit_for_an_epoch(f"{imports}\n{each}\n{fit}", "lightning.pytorch") for each in trainers]
        return [*results, fit_for_an_epoch(old_namespace, "pytorch_lightning")]

    padded, exact, in_micro_batches = (1, 24, 72, 11), (2, 16, 70, 11), (2, 8, 70, 11)
    assert run_ranks(3, run) == [[padded, exact, in_micro_batches, padded]] * 3


def test_the_readmes_yaml_runs_by_the_command_in_its_first_line(tmp_path):
    (config,) = blocks(README, "yaml")
    command = config.splitlines()[0].removeprefix("# ").split()
    (tmp_path / command[-1]).write_text(config, encoding="utf-8")

    def run():
        from lightning_distplug import cli

        os.chdir(tmp_path)
        sys.argv[:] = command
        trainers = []
        with mock.patch.object(cli.DistPlugCLI, "after_fit", lambda self: trainers.append(self.trainer), create=True):
            cli.main()
        return trainers[0].current_epoch, trainers[0].callback_metrics["rows"].item()

    assert run_ranks(3, run) == [(1, 517)] * 3


def test_the_api_page_lists_each_public_name():
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", (DOCS / "api.md").read_text(encoding="utf-8"))
    assert sorted(re.findall(r"`(\w+)`", " ".join(first_cells))) == sorted(lightning_distplug.__all__)


def test_a_layer_imports_only_from_the_layers_below_it():
    assert run_ranks(1, lint_imports, str(ROOT / "pyproject.toml"), no_cache=True, backend=None) == [0]


def test_the_manuals_table_of_patches_is_the_registrys():
    def table():
        for module in pkgutil.walk_packages(lightning_distplug.__path__, "lightning_distplug."):
            importlib.import_module(module.name)
        return patches.table()

    (expected,) = run_ranks(1, table, backend=None)
    assert f"\n\n{expected}\n\n" in (DOCS / "architecture.md").read_text(encoding="utf-8"), expected
