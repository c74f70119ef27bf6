"""The places where Lightning decides something for all ranks from one rank's logged value."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_distplug.compat.namespaces import is_lightning
from lightning_distplug.compat.patches import Patch

_MONITORS = Patch(
    "how `ModelCheckpoint`, `EarlyStopping` and plateau schedulers read their value",
    "a fit with `uneven_train`",
    "Ranks with different values, or none, would decide differently.",
)

Values = dict[str, Tensor]
Common = Callable[[Callable[[], Values]], Values]  # from how a rank reads its values to those that all go by


@contextmanager
def common_monitors(trainer: pl.Trainer, common: Common) -> Iterator[None]:
    def candidates(stock: Callable[..., Values]) -> Callable[..., Values]:
        return lambda trainer: common(lambda: stock(trainer))

    def early_stopping(callback: Any, stock: Callable[..., None]) -> Callable[..., None]:
        def check(trainer: pl.Trainer) -> None:
            values = common(lambda: trainer.callback_metrics)
            validate = partial(_after_update, values)
            with _MONITORS.wrap(callback, "_validate_condition_metric", validate):
                stock(trainer)

        return check

    def plateau_value(key: str) -> Tensor | None:
        return common(lambda: {} if (own := stock_value(key)) is None else {key: own}).get(key)

    loop = trainer.fit_loop.epoch_loop
    stock_value = loop._get_monitor_value
    with ExitStack() as stack:
        stack.enter_context(_MONITORS.set(loop, "_get_monitor_value", plateau_value))
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if is_lightning(callback, "ModelCheckpoint") and (callback.monitor or callback.filename):
                stack.enter_context(_MONITORS.wrap(callback, "_monitor_candidates", candidates))
            elif is_lightning(callback, "EarlyStopping"):
                wrapper = partial(early_stopping, callback)
                stack.enter_context(_MONITORS.wrap(callback, "_run_early_stopping_check", wrapper))
        yield


def _after_update(values: Values, validate: Callable[[Values], bool]) -> Callable[[Values], bool]:
    def updated(logs: Values) -> bool:
        logs.update(values)  # `EarlyStopping` reads on from this dict
        return validate(logs)

    return updated
