"""Name the optimisations you want, and get them in the right order or a clear conflict."""

from lightning_distplug.optimizations.base import Optimization
from lightning_distplug.optimizations.casts import BF16AllReduce, FP16AllReduce
from lightning_distplug.optimizations.compile import Compile
from lightning_distplug.optimizations.compiler import Plan, compile_plan
from lightning_distplug.optimizations.dgc import DGC
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.lamb import LAMB
from lightning_distplug.optimizations.lars import LARS
from lightning_distplug.optimizations.localsgd import LocalSGD
from lightning_distplug.optimizations.powersgd import PowerSGD
from lightning_distplug.optimizations.recompute import Recompute
from lightning_distplug.optimizations.sharding import Sharding

__all__ = [
    "DGC",
    "LAMB",
    "LARS",
    "BF16AllReduce",
    "Compile",
    "FP16AllReduce",
    "Fit",
    "LocalSGD",
    "Optimization",
    "Plan",
    "PowerSGD",
    "Recompute",
    "Sharding",
    "compile_plan",
]
