"""The command in new interpreters. Lightning's launcher runs the command line again for each further rank."""

import shutil
import site
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.commands import ROOT, run_command
from tests.marks import exhaustive

pytestmark = pytest.mark.slow


@pytest.fixture
def examples(tmp_path):
    return shutil.copytree(ROOT / "examples" / "configs", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "command",
    [[Path(sysconfig.get_path("scripts"), "distplug")], exhaustive([sys.executable, "-m", "lightning_distplug"])],
    ids=["script", "module"],
)
def test_fit_on_two_ranks_with_a_model_in_the_current_directory(command, examples):
    output = run_command([*command, "fit", "--config", "minimal.yaml"], examples)
    assert output.count("Trained on 2 rank(s) for 12 steps.") == 1


def test_a_stock_cli_that_never_imports_us(examples):
    (examples / "stock.py").write_text("from lightning.pytorch.cli import LightningCLI\nLightningCLI()\n")
    flags = ["--config", "options.yaml", "--trainer.strategy.devices=cpu"]
    assert "Trained on 1 rank(s) for 24 steps." in run_command([sys.executable, "stock.py", "fit", *flags], examples)


WITHOUT_EXTRA = """
import contextlib
from lightning_distplug.cli import DistPlugCLI, main

try:
    DistPlugCLI()
except ModuleNotFoundError as error:
    print("class:", error)
with contextlib.suppress(SystemExit):
    main(["demo", "--help"])
main(["fit", "--config", "any.yaml"])
"""


def test_without_the_cli_extra_the_demo_starts_and_fit_says_what_to_install(tmp_path):
    packages = tmp_path / "packages"
    packages.mkdir()
    for entry in (entry for folder in site.getsitepackages() for entry in Path(folder).glob("*")):
        if not entry.name.startswith(("jsonargparse", "docstring_parser")) and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    command = [sys.executable, "-S", "-c", WITHOUT_EXTRA]
    output = run_command(command, tmp_path, env={"PYTHONPATH": f"{ROOT}:{packages}"}, succeeds=False)
    assert "--epochs" in output
    assert output.count('pip install ".[cli]"') == 2
    assert "Traceback" not in output
