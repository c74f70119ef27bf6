"""`check` from real scripts."""

import functools
import importlib
import sys
import time
from pathlib import Path

import pytest

from lightning_distplug.checking.api import examine_after_imports, subject_of
from tests.check.modules import settings_of
from tests.commands import Job, run_command
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

SCRIPT = """
import pathlib, time
import pytorch_lightning as pl
import torch
import lightning_distplug.pytorch_lightning as dp

class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.steps = torch.nn.Linear(2, 1), 0

    def training_step(self, batch):
        self.steps += 1
        torch.backends.cudnn.benchmark = True  # cloudpickle alone cannot take a class that names this module
        {fault}
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.log("largest", batch.max())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

model = Line()
loader = torch.utils.data.DataLoader(torch.randn(40, 2), 4, collate_fn=lambda rows: torch.stack(rows))
weight, random, attributes = model.layer.weight.clone(), torch.get_rng_state(), set(vars(model))
report = dp.check(model, loader, loader, devices="2xcpu")
assert torch.equal(model.layer.weight, weight) and torch.equal(torch.get_rng_state(), random)
assert model.steps == 0 and set(vars(model)) == attributes and not torch.distributed.is_initialized()
print([(row.name, row.result) for row in report.rows])
"""


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return {"TMPDIR": str(tmp_path / "scratch"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}


def test_a_script_with_no_main_guard_in_the_other_namespace_keeps_its_module(tmp_path, scratch):
    (tmp_path / "script.py").write_text(SCRIPT.format(fault=""))
    output = run_command([sys.executable, "script.py"], tmp_path, env=scratch)
    assert "[('validate: largest', 'DIFFERS'), ('gradients', 'same'), ('weights', 'same')]" in output
    assert "Running on one device again" in output
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["scratch", "script.py"]


def test_a_killed_caller_leaves_no_process_and_no_folder(tmp_path, scratch):
    (tmp_path / "script.py").write_text(SCRIPT.format(fault="pathlib.Path('stuck').touch(); time.sleep(600)"))
    with Job([sys.executable, "script.py"], tmp_path, scratch) as job:
        end = time.monotonic() + 180
        while not (tmp_path / "stuck").exists():
            assert time.monotonic() < end and job.process.poll() is None, job.output
            time.sleep(0.1)
        job.process.kill()
        job.wait(30)
    # Older torch makes a folder of its own when it is imported, which only a normal exit removes.
    assert not [each for each in (tmp_path / "scratch").iterdir() if not any(each.glob("_remote_module_*"))]


STARTS_CUDA = """
import os
import torch
from tests.check.modules import Regression

STARTED_IN = os.getpid()
if "RANK" not in os.environ:  # a rank really runs on the CPU, so torch must not believe this there
    torch.cuda.is_initialized = lambda: True

class Model(Regression):
    def setup(self, stage):
        if os.getpid() != STARTED_IN:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
"""


def test_ranks_are_not_forked_from_a_process_in_which_an_import_has_started_cuda():
    def run():
        Path("starts_cuda.py").write_text(STARTS_CUDA)
        sys.path.insert(0, str(Path.cwd()))
        build = functools.partial(subject_of, importlib.import_module("starts_cuda").Model, None, None, None, {})
        return examine_after_imports(build, settings_of(stages="validate", samples=9), lambda line: None)

    (report,) = run_ranks(1, run, backend=None, deadline=240)
    assert report.passed and report.rows, report
