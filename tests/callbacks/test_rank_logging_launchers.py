import logging
import sys
import time
from pathlib import Path

import pytest
from torch.multiprocessing import ProcessRaisedException

from lightning_distplug import RankLogging
from tests.callbacks.logging_runs import Acts, info_and_error, make_trainer
from tests.commands import run_command
from tests.marks import exhaustive
from tests.ranks import run_ranks

SCRIPT = """
import logging, logging.handlers, sys, warnings
import lightning.pytorch as pl
from lightning.pytorch.demos.boring_classes import BoringModel
import lightning_distplug as dp

log, side = logging.getLogger("app"), logging.getLogger("side")

class Model(BoringModel):
    def training_step(self, batch, batch_idx):
        log.info("<info>")
        log.error("<error>")
        warnings.warn("<" + "warning>")
        print("<print>")
        return super().training_step(batch, batch_idx)

if __name__ == "__main__":
    handlers = [logging.StreamHandler(), logging.FileHandler("shared.log")]
    logging.basicConfig(level=logging.INFO, format="%(name)s says %(message)s", handlers=handlers)
    side.addHandler(logging.handlers.BufferingHandler(1))
    pl.Trainer(
        accelerator="cpu", devices=2, strategy=sys.argv[1], callbacks=dp.RankLogging(log_dir="logs", prints=True),
        max_steps=1, limit_val_batches=0, logger=False, enable_checkpointing=False, enable_progress_bar=False,
    ).fit(Model())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "strategy"),
    [
        ([], "distplug_spawn"),
        exhaustive(
            ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"], "distplug"
        ),
    ],
    ids=["spawn", "torchrun"],
)
def test_with_logging_set_up_under_the_main_guard(launcher, strategy, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    output = run_command([sys.executable, *launcher, "train.py", strategy], tmp_path)
    for text in (output, (tmp_path / "shared.log").read_text()):
        assert text.count("app says <info>") == text.count("<info>") == 1
        assert text.count("app says <error>") == text.count("app says [rank 1] <error>") == 1
    assert output.count("<warning>") == output.count("<print>") == 1
    assert output.count("cannot carry <BufferingHandler") == ("spawn" in strategy)
    for rank in range(2):
        text = (tmp_path / f"logs/rank_{rank}.log").read_text()
        assert [text.count(f"<{kind}>") for kind in ("info", "error", "warning", "print")] == [1] * 4


def test_fork():
    def fit():
        logging.getLogger("app").addHandler(logging.FileHandler("shared.log"))
        logging.getLogger("app").setLevel(logging.INFO)
        make_trainer(RankLogging(), strategy="distplug_fork").fit(Acts(info_and_error))
        return sorted(Path("shared.log").read_text().splitlines())

    assert run_ranks(1, fit, backend=None) == [["[rank 1] bad batch", "bad batch", "step"]]


def test_a_forked_ranks_crash_reaches_the_main_process_and_that_ranks_file():
    def crash(rank):
        if rank == 1:
            raise KeyError("only here")
        time.sleep(60)  # until the launcher ends it, so that rank 1's is the failure reported

    def fit():
        callback = RankLogging(others_level="CRITICAL", log_dir="logs", prints=True)
        with pytest.raises(ProcessRaisedException, match="KeyError: 'only here'"):
            make_trainer(callback, strategy="ddp_fork").fit(Acts(crash))
        return ["KeyError: 'only here'" in Path(f"logs/rank_{rank}.log").read_text() for rank in range(2)]

    assert run_ranks(1, fit, backend=None) == [[False, True]]
