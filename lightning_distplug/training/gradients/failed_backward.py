"""A backward pass that fails on one rank, mostly for want of memory, in a module that may catch the error.

The other ranks wait in DDP's all-reduce. The failed rank joins that with zeros, and then all ranks give up the step.
"""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.compat.ddp_reducer import (
    can_send_remaining_buckets,
    forget_backward_pass,
    send_remaining_buckets,
    settle_buckets,
)
from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.process_groups import backends_count, collective_count
from lightning_distplug.compat.training import awaits_gradients
from lightning_distplug.training.gradients.graph import missing_gradients_error, unused_parameters

_CAUGHT = "the module's `backward` returned without finishing it"


class BackwardGuard:
    """Sees to it that no rank leaves a backward pass while the others wait in it.

    Attributes:
        collectives: How many DDP has made in the backward passes that were guarded with a round.
    """

    def __init__(self, trainer: pl.Trainer, channel: Channel, is_sharded: bool) -> None:
        self._trainer, self._channel, self._is_sharded = trainer, channel, is_sharded
        is_overridden = from_lightning(trainer, "utilities.model_helpers.is_overridden")
        self._overrides_backward = is_overridden("backward", trainer.lightning_module)
        self.collectives = 0
        self._bypasses_ddp = False  # whether the module's `backward` makes its gradients in a way of its own
        self._beyond_repair: RuntimeError | None = None

    def run(self, backward: Callable[[], Any], loss: Tensor, step_made_collectives: bool) -> Any:
        self.raise_if_beyond_repair()
        ddp: Any = self._trainer.strategy.model
        if self._is_sharded or not ddp.require_backward_grad_sync:
            return backward()
        may_catch = self._overrides_backward or not self._trainer.lightning_module.automatic_optimization
        if may_catch and self._channel.peers:
            return self._run_and_agree(ddp, backward, loss, step_made_collectives)
        result = backward()
        if awaits_gradients(ddp):
            self._give_up(missing_gradients_error(ddp, loss, self._channel.me))
        return result

    def _run_and_agree(self, ddp: Any, backward: Callable[[], Any], loss: Tensor, step_made_collectives: bool) -> Any:
        """If `backward` raises on one rank it raises on all, so that their handlers do the same. This costs a round."""
        at_start = collective_count([ddp.process_group])
        settle_buckets(ddp)
        before, result, error = backends_count(ddp.process_group, ddp.device), None, None
        try:
            result = backward()
        except RuntimeError as raised:  # as torch's `OutOfMemoryError` is
            error = raised
        sent = backends_count(ddp.process_group, ddp.device) - before
        awaits = awaits_gradients(ddp)
        # Without an error, either the module's `backward` has caught one, or the loss left parameters unused.
        if awaits and error is None and not self._may_have_caught(ddp, loss):
            self._give_up(missing_gradients_error(ddp, loss, self._channel.me))
        is_unfinished = awaits or not (sent or self._bypasses_ddp)
        # The others may wait in the backward pass of a gather or of SyncBatchNorm, which nothing can stand in for.
        can_repair = is_unfinished and not step_made_collectives and can_send_remaining_buckets(ddp)
        if can_repair:
            send_remaining_buckets(ddp, sent)
        elif is_unfinished and (error is not None or awaits or not self._has_gradients()):
            self._give_up(self._cannot_skip(error))
        self.collectives += collective_count([ddp.process_group]) - at_start
        is_bypass = can_repair and error is None and not awaits
        failure = _describe(error) if error is not None else _CAUGHT if can_repair else None
        own = failure, is_bypass, isinstance(error, torch.OutOfMemoryError)
        failures, are_bypasses, are_out_of_memory = zip(*share(self._channel, "a backward pass", own), strict=True)
        if all(are_bypasses):  # nobody has waited for anybody, as under stock DDP
            has_gradients = any(share(self._channel, "a backward pass", self._has_gradients()))
            self._bypasses_ddp = self._overrides_backward and has_gradients
        elif any(failures):
            self._skip_step({rank: text for rank, text in enumerate(failures) if text}, error, any(are_out_of_memory))
        return result

    def raise_if_beyond_repair(self) -> None:
        """The module's handler may have swallowed our error too."""
        if self._beyond_repair is not None:
            raise self._beyond_repair

    def _may_have_caught(self, ddp: Any, loss: Tensor) -> bool:
        return self._overrides_backward and (ddp.find_unused_parameters or not unused_parameters(ddp, loss))

    def _give_up(self, error: RuntimeError) -> NoReturn:
        self._beyond_repair = error
        raise error

    def _cannot_skip(self, cause: RuntimeError | None) -> RuntimeError:
        error = RuntimeError(
            f"The backward pass failed on rank {self._channel.me}, and the other ranks wait in it: "
            f"{_CAUGHT if cause is None else _describe(cause)}. A step with collectives of its own, `static_graph`, "
            "sparse gradients or a communication hook cannot be skipped from there. Use a smaller batch, or catch the "
            "error in the forward pass and return None."
        )
        error.__cause__ = cause
        return error

    def _skip_step(self, failures: dict[int, str], own_error: RuntimeError | None, is_out_of_memory: bool) -> None:
        """Some buckets have the failed rank's gradients and others do not, so none of them are of use."""
        forget_backward_pass(self._trainer.strategy.model)  # type: ignore[arg-type]
        self._trainer.lightning_module.zero_grad()
        message = f"The backward pass failed on {name_ranks(failures)}: {next(iter(failures.values()))}."
        if set(failures.values()) == {_CAUGHT}:
            warnings.warn(f"{message} All ranks drop the gradients of this optimizer step.", stacklevel=1)
        elif own_error is not None:
            raise own_error
        else:
            raise (torch.OutOfMemoryError if is_out_of_memory else RuntimeError)(message)

    def _has_gradients(self) -> bool:
        return any(each.grad is not None for each in self._trainer.lightning_module.parameters())


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"
