"""The callback and the logger that take down one rank's numbers."""

import contextlib
import math
import numbers
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor, nn

from lightning_distplug.checking.job import Run
from lightning_distplug.checking.unions import Unions
from lightning_distplug.collectives.payload.tree import Tree
from lightning_distplug.compat.sharded import is_dtensor, local, whole
from lightning_distplug.compat.training import batch_norms
from lightning_distplug.data.random_state import RandomState
from lightning_distplug.lockstep.stand_in import is_stand_in
from lightning_distplug.outputs.stages import stage_of

_ELEMENTS, _ELEMENTS_OF_A_ROW = 16384, 256  # of a larger tensor, so many are spread over it
_NUDGE = 1e-6  # a few times float32's rounding
_DROPOUT = re.compile("drop_?(out|path)|stochastic_?depth", re.IGNORECASE)


@dataclass
class Record:
    """
    Attributes:
        logged: By phase and key. The phases are "step" and "epoch" of training, and the other stages.
        at_epoch_end: By phase and key, what this rank handed to `self.log` outside the steps.
        per_batch: The keys that evaluation logged for single batches. The runs' batches differ, so they are not kept.
        grown_lists: By phase, the names of the module's lists that its steps added to.
        losses: By batch.
        settings: By step, optimizer, parameter group and name, the optimizers' numbers, such as the learning rate.
        gradients: By step and parameter.
        updates: By step and tensor, how far it has moved since the start.
        outputs: By stage, loader and place in the step's output, the rows of each batch.
        samples: By stage and loader, as far as the batches tell.
        facts: What the report needs to know of the module, the strategy and the data.
    """

    logged: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    at_epoch_end: dict[tuple[str, str], str] = field(default_factory=dict)
    per_batch: set[str] = field(default_factory=set)
    grown_lists: dict[str, list[str]] = field(default_factory=dict)
    losses: dict[int, float] = field(default_factory=dict)
    settings: dict[tuple[int, int, int, str], tuple[float, ...]] = field(default_factory=dict)
    gradients: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    updates: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    outputs: dict[tuple[str, int, str], list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    samples: Counter[tuple[str, int]] = field(default_factory=Counter)
    facts: dict[str, Any] = field(default_factory=dict)


class Probe:
    """A mixin for either namespace's `Callback`. It is the first of the Trainer's."""

    def __init__(self, run: Run, unions: Unions, status: Path | None) -> None:
        self.record, self._run, self._unions, self._status = Record(), run, unions, status
        self._phase: str | None = None  # what is logged in an evaluation step is about that batch alone
        self._start: dict[str, Tensor] = {}
        self._step, self._is_training, self._is_in_batches = 0, False, False
        self._optimizers: dict[int, int] = {}  # by `id`, in the order of their first steps
        self._list_lengths: dict[str, dict[str, int]] = {}  # by phase, before its first step

    def logged(self, metrics: Mapping[str, Any]) -> None:
        for key, value in metrics.items():
            if key != "epoch" and self._is_in_batches:
                self.record.per_batch.add(key)
            elif key != "epoch" and self._phase is not None:
                with contextlib.suppress(TypeError, ValueError, RuntimeError):  # a logger may be handed anything
                    self.record.logged[self._phase, key].append(float(value))

    def watching(self, log: Callable[..., None]) -> Callable[..., None]:
        def log_to_us(
            name: str, value: Any, prog_bar: bool = False, logger: Any = None, *more: Any, **options: Any
        ) -> None:
            if self._phase not in (None, "step"):
                self.record.at_epoch_end[str(self._phase), name] = str(
                    value.tolist() if torch.is_tensor(value) else value
                )
            log(name, value, prog_bar, True, *more, **options)

        return log_to_us

    def reseed(self, trainer: Any) -> None:
        # Micro-batches draw by the seed alone, so another would hide what they are meant to make equal.
        is_yet_to_train = trainer.state.fn == "fit" and (self._is_training or not self._start)
        if self._run.repeat and not (self.record.facts["micro"] and is_yet_to_train):
            RandomState(trainer.strategy.root_device).seed(self._run.repeat)

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        self.reseed(trainer)
        compute_in_full_float32()
        generator = torch.Generator().manual_seed(self._run.repeat)
        for each in module.parameters() if self._run.repeat else ():
            noise = torch.randn(each.shape, generator=generator).mul_(_NUDGE).add_(1)
            local(each).detach().mul_(noise.to(each.device, each.dtype))
        self._start, self._is_training = _weights(module), True

    def on_train_batch_start(self, trainer: Any, module: nn.Module, batch: Any, batch_idx: int) -> None:
        self._note_updates(module)
        self._step, self._phase = batch_idx // trainer.accumulate_grad_batches + 1, "step"
        self._say(f"training step {self._step}")
        self._list_lengths.setdefault("epoch", _list_lengths(module))
        norms = batch_norms(module)
        for name, layer in module.named_modules():
            has_rate = getattr(layer, "p", 1)
            is_dropout = _DROPOUT.search(type(layer).__name__) and has_rate and not [*layer.children()]
            rates = [key for key, rate in vars(layer).items() if _DROPOUT.search(key) and type(rate) is float and rate]
            if layer.training and (name in norms or is_dropout or rates):
                self.record.facts.setdefault("batch_norm" if name in norms else "dropout", name or rates[0])
                if self._run.holds_layers:
                    vars(layer).update(dict.fromkeys(rates, 0.0))
                    layer.training = not (name in norms or is_dropout)

    def on_before_optimizer_step(self, trainer: Any, module: nn.Module, optimizer: Any) -> None:
        number = self._optimizers.setdefault(id(optimizer), len(self._optimizers))
        for place, group in enumerate(optimizer.param_groups):
            for name, value in group.items():
                if (setting := _numbers_in(value)) is not None:
                    self.record.settings.setdefault((self._step, number, place, name), setting)
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for name, each in module.named_parameters():
            if id(each) in stepped and each.grad is not None:
                full = _whole(each.grad)  # its norm covers the few rows that an embedding's has
                self.record.gradients.setdefault((self._step, name), torch.cat([_sample(full), _sample(full.norm())]))

    def on_train_batch_end(self, trainer: Any, module: nn.Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._unions.after_step(is_stand_in(trainer))
        if isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor) and not is_stand_in(trainer):
            self.record.losses[batch_idx] = _sample(_whole(outputs["loss"])).sum().item()
            self.record.facts["counts_items"] = "num_items" in outputs

    def on_train_epoch_end(self, trainer: Any, module: nn.Module) -> None:
        self._phase, trainer.should_stop = "epoch", True
        self._note_grown_lists("epoch", module)

    def on_train_end(self, trainer: Any, module: nn.Module) -> None:
        self._end_training(trainer, module)

    def _note_grown_lists(self, phase: str, module: nn.Module) -> None:
        before = self._list_lengths.pop(phase, {})
        grown = [name for name, length in _list_lengths(module).items() if length > before.get(name, 0)]
        self.record.grown_lists[phase] = grown

    def _note_updates(self, module: nn.Module) -> None:
        for name, now in _weights(module).items() if self._step else ():
            start = self._start.get(name, now[:0])
            self.record.updates[self._step, name] = now - start if now.shape == start.shape else now

    def _end_training(self, trainer: Any, module: nn.Module) -> None:
        """All runs evaluate the same weights, so that a difference in training is found only once."""
        if not self._is_training:
            return
        self._is_training, file = False, self._run.lead / "weights"
        self._note_updates(module)
        if self._run.leads:
            weights = {name: _whole(each).cpu() for name, each in _tensors(module).items()}
            if trainer.is_global_zero:
                torch.save(weights, file.with_suffix(".draft"))
                file.with_suffix(".draft").replace(file)
        elif file.exists():
            weights = torch.load(file, weights_only=True)
            for name, each in _tensors(module).items():
                if name in weights and weights[name].shape == each.shape and not each.is_sparse:
                    own = local(each).detach()
                    with torch.inference_mode():
                        own.copy_(weights[name])

    def _start_evaluation(self, trainer: Any, module: nn.Module) -> None:
        self._end_training(trainer, module)
        self.reseed(trainer)
        compute_in_full_float32()
        self._phase = stage_of(trainer)

    def _start_batch(
        self, trainer: Any, module: nn.Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._phase, self._is_in_batches = None, True
        self._list_lengths.setdefault(stage_of(trainer), _list_lengths(module))
        self._say(f"{stage_of(trainer)}, batch {batch_idx + 1}")

    def _end_batch(
        self, trainer: Any, module: nn.Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if is_stand_in(trainer):
            return
        with contextlib.suppress(Exception):  # a batch may be any object
            self.record.samples[stage_of(trainer), dataloader_idx] += extract_batch_size(batch)
        for path, leaf in Tree(outputs, "outputs").leaves.items():
            if (rows := _rows(leaf)) is not None:
                self.record.outputs[stage_of(trainer), dataloader_idx, path].append(rows)

    def _end_batches(self, trainer: Any, module: nn.Module) -> None:
        self._phase, self._is_in_batches = stage_of(trainer), False
        self._note_grown_lists(stage_of(trainer), module)

    on_validation_start = on_test_start = on_predict_start = _start_evaluation
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_batches

    def _say(self, text: str) -> None:
        if self._status is not None:
            self._status.write_text(text)


class ProbeLogger:
    """A mixin for Lightning's `DummyLogger`, whose `experiment` takes any call."""

    save_dir = log_dir = ""
    probe: Probe

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.probe.logged(metrics)


def compute_in_full_float32() -> None:
    """Turn TF32 off. It rounds to about 0.001, differently for each batch size, and cuDNN uses it by default.

    This is called as each stage starts, since a module may turn it on in any hook before that.
    """
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    if hasattr(torch.backends, "fp32_precision"):  # since torch 2.9, cuDNN falls back on these
        torch.backends.fp32_precision = torch.backends.cudnn.fp32_precision = "ieee"  # type: ignore[attr-defined]


def _list_lengths(module: nn.Module) -> dict[str, int]:
    return {name: len(value) for name, value in vars(module).items() if isinstance(value, list)}


def _numbers_in(setting: Any) -> tuple[float, ...] | None:
    """Return an optimizer's setting if it is a number or a tuple of them, such as Adam's `betas`."""
    values = setting if isinstance(setting, tuple) else (setting,)
    values = tuple(each.item() if isinstance(each, Tensor) and each.numel() == 1 else each for each in values)
    return tuple(map(float, values)) if all(isinstance(each, numbers.Real) for each in values) else None


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.state_dict().items() if isinstance(each, Tensor)}


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: _sample(_whole(each)) for name, each in _tensors(module).items()}


def _whole(tensor: Any) -> Tensor:
    """For a sharded tensor, this is a collective."""
    return whole(tensor).detach().to_dense()


def _sample(tensor: Tensor) -> Tensor:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    return flat[:: len(flat) // _ELEMENTS | 1].to("cpu", torch.float32, copy=True)


def _rows(leaf: Any) -> Tensor | None:
    """Return a table of numbers with a row for each entry of `leaf`, if it has entries."""
    if isinstance(leaf, list) and leaf and all(isinstance(each, str | int | float) for each in leaf):
        leaf = np.array([zlib.crc32(ascii(each).encode()) if isinstance(each, str) else float(each) for each in leaf])
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        leaf = torch.from_numpy(leaf.astype(np.float64))
    if not isinstance(leaf, Tensor) or leaf.is_nested or is_dtensor(leaf) or not leaf.ndim:
        return None
    table = _whole(leaf.as_subclass(Tensor)).reshape(len(leaf), math.prod(leaf.shape[1:]))
    return table[:, :: table.shape[1] // _ELEMENTS_OF_A_ROW | 1].real.to("cpu", torch.float64, copy=True)
