"""One rank's work in one run. The process ends afterwards, so its copy of the user's objects may be changed."""

import importlib
import inspect
import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.fabric import seed_everything

from lightning_distplug.checking.job import Build, Run, Settings, Subject
from lightning_distplug.checking.parts import Parts
from lightning_distplug.checking.probe import Probe, ProbeLogger, Record
from lightning_distplug.checking.unions import Unions
from lightning_distplug.compat.checking import ddp_options, unplace
from lightning_distplug.compat.namespaces import extended, from_lightning, is_lightning, is_ours, namespaces_of
from lightning_distplug.strategy.mixin import DistPlugMixin

_HOOKS = {
    "fit": ("training_step", "train_dataloader"),
    "validate": ("validation_step", "val_dataloader"),
    "test": ("test_step", "test_dataloader"),
    "predict": (None, "predict_dataloader"),
}
# They write files, end or prolong the run, or log what the machine does.
_LIGHTNINGS = ["Checkpoint", "BasePredictionWriter", "SaveConfigCallback", "ProgressBar", "ModelSummary", "Timer"]
_LIGHTNINGS += ["EarlyStopping", "DeviceStatsMonitor", "ThroughputMonitor", "BatchSizeFinder", "LearningRateFinder"]
_KEPT = ["callbacks", "strategy", "max_epochs", "max_steps", "accumulate_grad_batches", "use_distributed_sampler"]
_KEPT += ["gradient_clip_val", "gradient_clip_algorithm", "inference_mode", "deterministic", "detect_anomaly"]
_LOSSY = ["fp16_allreduce", "bf16_allreduce", "powersgd", "dgc", "localsgd"]
_QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def run_rank(build: Build, settings: Settings, run: Run, rank: int, folder: Path) -> Record:
    seed_everything(int(os.environ.get("PL_GLOBAL_SEED", 0)), verbose=False)
    subject = build()
    model, given = subject.model, subject.trainer_options
    is_old = (namespace := namespaces_of(model)[-1]) == "pytorch_lightning"
    ours = importlib.import_module("lightning_distplug.pytorch_lightning" if is_old else "lightning_distplug")
    strategy = _strategy(model, given.get("strategy", "auto"), settings, run)

    unions = Unions(run, rank)
    probe = extended(from_lightning(model, "Callback"), Probe)(run, unions, folder / "status" if rank == 0 else None)
    facts = probe.record.facts
    facts.update(exact=strategy.exact_train, micro=strategy.micro_batch_size is not None)
    facts.update(micro_modules=bool(strategy.micro_batch_modules), has_ddp=ddp_options(strategy) is not None)
    facts.update(sync_batchnorm=given.get("sync_batchnorm"), accumulates=given.get("accumulate_grad_batches", 1))
    unions.is_needed = not facts["micro"]
    if run.is_stock:
        strategy = from_lightning(model, "strategies.DDPStrategy")(**ddp_options(strategy) or {})
    logger = extended(from_lightning(model, "loggers.logger.DummyLogger"), ProbeLogger)()
    logger.probe, logger.save_dir, logger.log_dir = probe, str(folder), str(folder)

    options = _kept_options(given, settings, from_lightning(model, "Trainer"), aside := facts.setdefault("aside", []))
    options["callbacks"] = [probe, *_kept_callbacks(options.get("callbacks"), aside)]
    own_callbacks = model.configure_callbacks
    model.configure_callbacks = lambda: _kept_callbacks(own_callbacks(), aside)
    model.log = probe.watching(model.log)
    stages, other_stages = _stages(subject, settings)
    facts.update(stages=stages, other_stages=other_stages)
    trainer = ours.DistPlugTrainer(
        **{**options, **_QUIET, "strategy": strategy},
        accelerator=settings.accelerator,
        devices=run.ranks if settings.accelerator == "cpu" else settings.indices[: run.ranks],
        plugins=[importlib.import_module(f"{namespace}.plugins.environments").LightningEnvironment()],
        logger=logger,
        log_every_n_steps=1,
        default_root_dir=folder,
        num_sanity_val_steps=0,
        limit_train_batches=settings.steps * facts["accumulates"],
        limit_val_batches=None if "validate" in stages else 0,
    )
    parts = Parts(trainer, settings, run, facts["exact"], unions)
    _route_data(subject, trainer, parts, probe, unions)

    # Stock DDP has no stall report, so its collectives give up instead.
    timeout = timedelta(seconds=settings.stall_after if run.is_stock else 2 * settings.deadline)
    backend, store = "gloo" if settings.accelerator == "cpu" else "nccl", dist.FileStore(str(folder / "store"), -1)
    dist.init_process_group(backend, store=store, rank=rank, world_size=run.ranks, timeout=timeout)
    with warnings.catch_warnings(record=True) as caught:
        for stage in stages:
            # Many datamodules have validation data only in a fit.
            if stage == "fit" or not ("fit" in stages and (stage == "validate" or run.holds_layers)):
                keeps_none = {"return_predictions": False} if stage == "predict" and "WriteOutputs" in aside else {}
                getattr(trainer, stage)(model, datamodule=subject.datamodule, **keeps_none)
    applied = strategy.plan.applied if hasattr(strategy, "plan") else []
    facts.update(module=type(model).__name__, lossy=next((each for each in applied if each in _LOSSY), ""))
    facts.update(plans={stage: each for stage, each in parts.plans.items() if stage in stages})
    facts.update(unjoined=unions.failure, warnings=[str(each.message) for each in caught])
    return probe.record


def _strategy(model: Any, given: Any, settings: Settings, run: Run) -> Any:
    strategy = given
    if isinstance(given, str):
        name, registry = given.strip().lower(), from_lightning(model, "strategies.StrategyRegistry")
        strategy = (
            registry.get("distplug" if name == "auto" else name) if name.startswith(("distplug", "auto")) else None
        )
    if not isinstance(strategy, DistPlugMixin):
        raise ValueError(
            f"strategy={given!r} is not one of ours. Check with strategy='distplug', and add `stock` to see stock DDP."
        )
    unplace(strategy, is_alone=run.ranks == 1)
    strategy.stall_after = settings.stall_after
    return strategy


def _kept_options(given: dict[str, Any], settings: Settings, trainer_class: type, aside: list[str]) -> dict[str, Any]:
    kept = [*_KEPT, *["sync_batchnorm"] * (settings.accelerator != "cpu")]  # torch has it only for GPUs
    kept += ["precision"] * str(given.get("precision")).startswith(("32", "64"))  # 16 bits would hide differences
    defaults = {name: each.default for name, each in inspect.signature(trainer_class).parameters.items()}
    aside += [name for name, each in given.items() if name not in kept and each not in (None, defaults.get(name))]
    return {name: each for name, each in given.items() if name in kept}


def _kept_callbacks(given: Any, aside: list[str]) -> list[Any]:
    kept = []
    for each in given if isinstance(given, list | tuple) else [given] * (given is not None):
        if is_ours(each, "WriteOutputs", "RankLogging", "Preemptible") or any(
            is_lightning(each, name) for name in _LIGHTNINGS
        ):
            aside.append(type(each).__name__)
        else:
            kept.append(each)
    return kept


def _stages(subject: Subject, settings: Settings) -> tuple[list[str], list[str]]:
    """Return the stages to run, and the others that the module has."""
    model, source = subject.model, subject.datamodule or subject.model
    is_overridden = from_lightning(model, "utilities.model_helpers.is_overridden")
    found = [
        stage
        for stage, (step, hook) in _HOOKS.items()
        if (step is None or is_overridden(step, model)) and is_overridden(hook, source)
    ]
    if subject.trainer_options.get("limit_val_batches") == 0 and "validate" in found:
        found.remove("validate")
    if missing := [_HOOKS[stage] for stage in settings.stages if stage not in found] or [_HOOKS["fit"]] * (not found):
        step, hook = missing[0]
        raise ValueError(f"There is nothing to run: it takes a `{step or 'predict_step'}`, and a `{hook}` or a loader.")
    chosen = {*settings.stages, *["validate"] * ("fit" in settings.stages)} if settings.stages else {"fit", "validate"}
    stages = [stage for stage in found if stage in chosen] or found[:1]
    return stages, [stage for stage in found if stage not in stages]


def _route_data(subject: Subject, trainer: Any, parts: Parts, probe: Probe, unions: Unions) -> None:
    model, source = subject.model, subject.datamodule or subject.model
    is_overridden = from_lightning(model, "utilities.model_helpers.is_overridden")

    running: list[str] = []

    def small_loaders(stage: str, hook: Callable[[], Any]) -> Callable[[], Any]:
        def in_its_place() -> Any:
            if running:  # as when `test_dataloader` returns `self.val_dataloader()`
                return hook()
            running.append(stage)
            try:
                loaders = parts.of(stage, hook())
            finally:
                running.clear()
            probe.reseed(trainer)  # workers take their seeds next
            return loaders

        return in_its_place

    for stage, (_, name) in _HOOKS.items():
        if is_overridden(name, source):
            setattr(source, name, small_loaders(stage, getattr(source, name)))
    owner = source if is_overridden("on_before_batch_transfer", source) else model
    transfer = owner.on_before_batch_transfer
    owner.on_before_batch_transfer = lambda batch, dataloader_idx: transfer(
        unions.before_transfer(batch) if trainer.training else batch, dataloader_idx
    )
