"""Under torchrun, the launcher decides how many nodes a job has and how many ranks each of them runs."""

import os
from typing import Any

from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from lightning_distplug.devices.errors import DeviceError


class UnevenNodesEnvironment(TorchElasticEnvironment):
    """Lightning's environment for torchrun, without the demand that `devices * num_nodes` be the rank count."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        ranks_here, nodes = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
        if num_devices != ranks_here:
            raise DeviceError(
                f"The Trainer has {num_devices} device(s) on this node, but torchrun has started {ranks_here} rank(s) "
                "here. Leave `devices` out, or make it agree with --nproc-per-node."
            )
        if num_nodes != nodes:
            raise DeviceError(f"The Trainer has num_nodes={num_nodes}, but torchrun's job has {nodes}. Leave it out.")


def follow_torchrun(strategy: Any, devices_are_given: bool) -> None:
    """Take from torchrun what the user has left open: the number of nodes, and of this node's devices."""
    is_stock = type(strategy.cluster_environment).__name__ == "TorchElasticEnvironment"  # in either namespace
    if not (is_stock and {"LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"} <= os.environ.keys()):
        return
    if strategy.num_processes * strategy.num_nodes == strategy.world_size:
        return  # Lightning accepts this as it is
    if not devices_are_given:
        found, ranks_here = strategy.parallel_devices, int(os.environ["LOCAL_WORLD_SIZE"])
        strategy.parallel_devices = found[:1] * ranks_here if found[0].type == "cpu" else found[:ranks_here]
    if strategy.num_nodes == 1:
        strategy.num_nodes = int(os.environ["GROUP_WORLD_SIZE"])
    strategy.cluster_environment = UnevenNodesEnvironment()
