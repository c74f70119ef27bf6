"""A job of 400 steps for torchrun. It slows down at two steps, until a node has joined and until it has left."""

import signal
import sys
import time
from pathlib import Path

from tests.cluster.restarting import Logged, fit

STEPS = 400


class LongRun(Logged):
    def configure_optimizers(self):
        (optimizer,), (schedule,) = super().configure_optimizers()
        schedule["scheduler"].gamma = 0.995  # or the late steps would change nothing
        optimizer.param_groups[0]["lr"] = 0.005
        return [optimizer], [schedule]


class Waiting(LongRun):
    def on_train_batch_start(self, *_):
        super().on_train_batch_start()
        joined = self.log_file.with_name("joined")
        if self.trainer.world_size == 3 and self.step >= 150:
            joined.touch()
        waits = self.trainer.world_size == 3 if joined.exists() else self.step >= 100 and self.trainer.world_size == 1
        time.sleep(0.5 if waits else 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a forked worker has inherited its agent's handler
    fit(Path(sys.argv[1]), steps=STEPS, model=Waiting, limit_val_batches=0)
