"""What `compat/hook_logs.py` assumes about Lightning's logged results."""

import lightning.pytorch as pl

from lightning_distplug.compat.hook_logs import Logged, logged_in_hook, show
from tests.evaluation.scoring import loader, make_trainer, numbers


def test_a_hooks_own_values_are_read_and_others_can_be_shown():
    class Logs(pl.LightningModule):
        def validation_step(self, batch):
            self.log("from a step", 1.0)

        def on_validation_epoch_end(self):
            assert logged_in_hook(self.trainer) == {}  # also in the second run
            self.log("mean", 2.0, prog_bar=True, batch_size=4)
            self.log("sum", 3.0, reduce_fx="sum")
            assert logged_in_hook(self.trainer) == {"mean": Logged(2, True), "sum": Logged(3, False)}
            show(self.trainer, {"theirs": Logged(5.0, True)})

    trainer = make_trainer()
    for _ in range(2):
        trainer.validate(Logs(), loader(4), verbose=False)
        assert trainer.progress_bar_metrics == {"mean": 2, "theirs": 5}
        assert numbers(trainer.callback_metrics) == {"from a step": 1, "mean": 2, "sum": 3, "theirs": 5}
