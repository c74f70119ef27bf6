"""The command in new interpreters. Lightning's launcher runs the command line again for each further rank."""

import shutil
import site
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.commands import ROOT, run_command

pytestmark = pytest.mark.slow

STOCK_CLI = "from lightning.pytorch.cli import LightningCLI\nLightningCLI()\n"


@pytest.mark.parametrize(
    ("command", "config"),
    [
        ([Path(sysconfig.get_path("scripts"), "distplug")], "minimal.yaml"),
        ([sys.executable, "-m", "lightning_distplug"], "minimal.yaml"),
        ([sys.executable, "stock.py"], "options.yaml"),  # which never imports us itself
    ],
    ids=["script", "module", "stock"],
)
def test_fit_on_two_ranks_with_a_model_in_the_current_directory(command, config, tmp_path):
    shutil.copytree(ROOT / "examples" / "configs", tmp_path, dirs_exist_ok=True)
    (tmp_path / "stock.py").write_text(STOCK_CLI)
    output = run_command([*command, "fit", "--config", config], tmp_path)
    assert output.count("Trained on 2 rank(s) for 12 steps.") == 1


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
