"""Many ranks give one device's answers, never hang on uneven data, and move data fast.

Importing this package registers the `"distplug"` strategies.
"""

from lightning_distplug import optimizations
from lightning_distplug.callbacks.batch_shuffle import BatchShuffle
from lightning_distplug.callbacks.gather_lists import GatherLists
from lightning_distplug.callbacks.gather_outputs import GatherOutputs
from lightning_distplug.callbacks.preemptible import Preemptible
from lightning_distplug.callbacks.rank_logging import RankLogging
from lightning_distplug.callbacks.write_outputs import WriteOutputs, read_outputs
from lightning_distplug.checking.api import check
from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.gather import gather
from lightning_distplug.collectives.gather.drop_ins import evenly_divisible_all_gather, string_list_all_gather
from lightning_distplug.collectives.group import get_dist_device
from lightning_distplug.collectives.permutation import Permutation
from lightning_distplug.collectives.shuffle import shuffle, unshuffle
from lightning_distplug.collectives.voxels import Voxels
from lightning_distplug.data.lengths import with_lengths
from lightning_distplug.data.own_loops import shard
from lightning_distplug.devices import (
    DeviceSpec,
    RemoteDevice,
    determine_root_gpu_device,
    parse_devices,
    parse_gpu_ids,
    parse_tpu_cores,
)
from lightning_distplug.lockstep.stand_in import is_stand_in
from lightning_distplug.rank_filter import RankFilter
from lightning_distplug.strategy.distplug import DistPlugModelParallelStrategy, DistPlugStrategy
from lightning_distplug.trainer import DistPlugTrainer

__all__ = [
    "BatchShuffle",
    "CollectiveError",
    "DeviceSpec",
    "DistPlugModelParallelStrategy",
    "DistPlugStrategy",
    "DistPlugTrainer",
    "GatherLists",
    "GatherOutputs",
    "Permutation",
    "Preemptible",
    "RankFilter",
    "RankLogging",
    "RemoteDevice",
    "Voxels",
    "WriteOutputs",
    "check",
    "determine_root_gpu_device",
    "evenly_divisible_all_gather",
    "gather",
    "get_dist_device",
    "is_stand_in",
    "optimizations",
    "parse_devices",
    "parse_gpu_ids",
    "parse_tpu_cores",
    "read_outputs",
    "shard",
    "shuffle",
    "string_list_all_gather",
    "unshuffle",
    "with_lengths",
]
