"""Name the optimisations you want, and get them in the right order or a clear conflict."""

from lightning_distplug.optimizations.exchange import Exchange
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.optimization import Optimization
from lightning_distplug.optimizations.plan import Plan, compile_plan
from lightning_distplug.optimizations.reducer import Reducer
from lightning_distplug.optimizations.techniques.casts import BF16AllReduce, FP16AllReduce
from lightning_distplug.optimizations.techniques.compile import Compile
from lightning_distplug.optimizations.techniques.dgc import DGC
from lightning_distplug.optimizations.techniques.lamb import LAMB
from lightning_distplug.optimizations.techniques.lars import LARS
from lightning_distplug.optimizations.techniques.localsgd import LocalSGD
from lightning_distplug.optimizations.techniques.powersgd import PowerSGD
from lightning_distplug.optimizations.techniques.recompute import Recompute
from lightning_distplug.optimizations.techniques.zero import Sharding

__all__ = [
    "DGC",
    "LAMB",
    "LARS",
    "BF16AllReduce",
    "Compile",
    "Exchange",
    "FP16AllReduce",
    "Fit",
    "LocalSGD",
    "Optimization",
    "Plan",
    "PowerSGD",
    "Recompute",
    "Reducer",
    "Sharding",
    "compile_plan",
]
