import lightning.pytorch as pl
import pytest
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lightning_distplug.compat.connector import devices_given_to_trainer, replace_cluster_environment
from tests.ranks import QUIET


class Watching(DDPStrategy):
    def set_world_ranks(self):
        self.seen = devices_given_to_trainer(), self.accelerator, self.cluster_environment, self.num_nodes
        self.parallel_devices = self.parallel_devices[:1] * 5
        super().set_world_ranks()


@pytest.mark.parametrize("devices", ["auto", 1, " 2"])
def test_set_world_ranks_comes_after_the_trainers_choices_and_before_the_launcher(devices):
    strategy = Watching()
    trainer = pl.Trainer(accelerator="cpu", devices=devices, num_nodes=3, strategy=strategy, **QUIET)
    assert strategy.seen == (devices, trainer.accelerator, strategy.cluster_environment, 3)
    assert strategy.launcher.num_processes == trainer.num_devices == 5
    assert devices_given_to_trainer() is None


def test_a_replaced_environment_reaches_the_ranks_and_the_launcher():
    class SecondNode(LightningEnvironment):
        def node_rank(self):
            return 1

    trainer = pl.Trainer(accelerator="cpu", devices=2, num_nodes=2, strategy="ddp", **QUIET)
    environment = SecondNode()
    try:
        replace_cluster_environment(trainer.strategy, environment)
        assert (trainer.global_rank, trainer.world_size) == (2, 4)
        assert trainer.strategy.launcher.cluster_environment is environment
    finally:
        environment.set_global_rank(0)  # Lightning keeps the rank in a global
