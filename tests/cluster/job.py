"""A user's script: a stock LightningCLI around a small model that can be told to fail."""

import json
import logging
import os
import signal
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader

from lightning_distplug.collectives.channel import Channel

CONFIG = Path(__file__).with_suffix(".yaml")


class Model(pl.LightningModule):
    def __init__(self, fault: str = ""):
        """`fault` is how, where and on which rank the second epoch fails, as in "kill shuffle 1"."""
        super().__init__()
        self.fault = fault
        self.encoder = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))

    def train_dataloader(self):
        return DataLoader(torch.arange(64.0).view(32, 2), 4)

    def val_dataloader(self):
        return DataLoader(range(29), 4)

    test_dataloader = predict_dataloader = val_dataloader

    def training_step(self, batch):
        self.arm("shuffle")
        return self.encoder(batch).square().mean()

    def validation_step(self, ids):
        if self.fails_in("step"):
            self.fail()
        too_wide_for_a_header = torch.zeros(len(ids), 20_000)
        return {"id": ids, "name": list(map(str, ids.tolist())), "features": too_wide_for_a_header}

    test_step = predict_step = validation_step

    def on_validation_batch_end(self, *_):
        self.arm("gather")

    def on_train_epoch_end(self):
        logging.getLogger("user").warning("finished epoch %d of rank %d", self.current_epoch, self.global_rank)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def fails_in(self, place):
        return self.current_epoch == 1 and self.fault.split()[1:] == [place, str(self.global_rank)]

    def arm(self, place):
        """Fail inside the call, between its agreement and its transfer."""
        transfer = Channel.transfer

        def failing(channel, sends, receives):
            if sys._getframe(1).f_code.co_name in ("finish", "move_on_host"):
                self.fail()
            transfer(channel, sends, receives)

        if self.fails_in(place):
            Channel.transfer = failing

    def fail(self):
        print("failing now", flush=True)
        if self.fault.startswith("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError("the disk is on fire")


def main(arguments):
    cli = LightningCLI(Model, args=["--config", str(CONFIG), *arguments], run=False, save_config_callback=None)
    cli.trainer.fit(cli.model, ckpt_path="last.ckpt" if Path("last.ckpt").exists() else None)
    (outputs,) = next(each.outputs for each in cli.trainer.callbacks if hasattr(each, "outputs"))
    report = {"ranks": cli.trainer.world_size, "id": outputs["id"].tolist(), "name": outputs["name"]}
    Path(f"report{cli.trainer.global_rank}.json").write_text(json.dumps(report))
    return cli


if __name__ == "__main__":
    arguments, sys.argv[1:] = json.loads(os.environ["JOB_ARGUMENTS"]), []
    main(arguments)
