"""SLURM as Lightning sees it, for ranks that `run_ranks` has started."""

import os
import signal
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment

REQUEUE = signal.SIGUSR2  # `run_ranks` uses SIGUSR1


class Slurm(SLURMEnvironment):
    def __init__(self):
        os.environ.update(SLURM_JOB_ID="7", SLURM_NODEID="0")
        super().__init__(auto_requeue=True, requeue_signal=REQUEUE)

    def world_size(self):
        return dist.get_world_size()

    def global_rank(self):
        return dist.get_rank()

    local_rank = global_rank

    def validate_settings(self, num_devices, num_nodes):
        pass


@contextmanager
def mocked_scontrol():
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as scontrol:
        yield scontrol
