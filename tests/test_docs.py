"""The code in the README and the manual runs, and the layers hold."""

import importlib
import pkgutil
import re
import sys

import pytest
import yaml
from importlinter.cli import lint_imports

import lightning_distplug
from lightning_distplug.compat import patches
from tests.commands import ROOT
from tests.ranks import run_ranks


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if blocks(page, "python")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_runs(page):
    def run():
        sys.argv[1:] = []
        exec(compile("\n".join(blocks(page, "python")), page, "exec"), {"__name__": "manual"})

    run_ranks(1, run, backend=None)


def test_the_readmes_python_trains_and_its_yaml_gathers_every_row():
    def run():
        from lightning_distplug.cli import DistPlugCLI
        from lightning_distplug.demos.digits_task import DigitsMoCo

        class Brief(DigitsMoCo):
            def on_train_epoch_end(self):
                self.trainer.should_stop = True

        model, sys.argv[1:] = Brief(), []
        names = {"model": model, "train": model.train_dataloader(), "val": model.val_dataloader()}
        exec(blocks(ROOT / "README.md", "python")[0], names)
        cli = DistPlugCLI(DigitsMoCo, args=yaml.safe_load(blocks(ROOT / "README.md", "yaml")[0]), run=False)
        cli.trainer.validate(cli.model)
        return names["trainer"].current_epoch, cli.trainer.callback_metrics["rows"].item()

    assert run_ranks(3, run) == [(1, 517)] * 3


def test_a_layer_imports_only_from_the_layers_below_it():
    assert run_ranks(1, lint_imports, str(ROOT / "pyproject.toml"), no_cache=True, backend=None) == [0]


def test_the_manuals_table_of_patches_is_the_registrys():
    def table():
        for module in pkgutil.walk_packages(lightning_distplug.__path__, "lightning_distplug."):
            importlib.import_module(module.name)
        return patches.table()

    (expected,) = run_ranks(1, table, backend=None)
    assert f"\n\n{expected}\n\n" in (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"), expected
