"""The optimisations that need no DDP: those that act on the module itself."""

from contextlib import ExitStack

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_distplug.optimizations import Fit, Plan
from lightning_distplug.optimizations.optimization import Inapplicable, Request, resolve
from lightning_distplug.optimizations.plan import decide, warn_about

_REASONS = {
    "gradients": "changes how DDP exchanges gradients, and a sharded model has no DDP",
    "optimizer": "needs whole parameters, and a sharded model has its optimizer's state sharded already",
}
_CASTS = "For 16-bit gradients, give `fully_shard` a `MixedPrecisionPolicy(reduce_dtype=...)` in `configure_model`."


def plan_for_shards(request: Request, on_conflict: str) -> Plan:
    asked = resolve(request)
    plan = decide([each for each in asked if each.stage == "module"], on_conflict, {})
    for each in asked:
        if each.stage != "module" and on_conflict == "error":
            advice = _CASTS if each.name.endswith("_allreduce") else 'Leave it out, or use strategy="distplug".'
            raise ValueError(f"optimizations: {each.name} {_REASONS[each.stage]}. {advice}")
        if each.stage != "module":
            plan = plan.without(each.name, _REASONS[each.stage])
    warn_about(plan)
    return plan


def apply_plan(plan: Plan, on_conflict: str, trainer: pl.Trainer, run: ExitStack) -> None:
    fit = Fit(trainer)
    run.callback(fit.close)
    if plan.optimizations:
        rank_zero_info(f"Optimizations:\n{plan}")
    for each in plan.optimizations:
        try:
            each.apply(fit)
        except Inapplicable as error:
            if on_conflict != "drop":
                raise
            rank_zero_warn(f"optimizations: dropped {each.name}. {error}")
