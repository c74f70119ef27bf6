"""Read the strategy's options, and refuse those that nothing would read."""

import difflib
import inspect
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from lightning_distplug.submodules.selection import Selector, read_selectors

_SET_BY_LIGHTNING = {"kwargs", "module", "device_ids"}


def refuse_unknown(names: Sequence[str], strategy: type) -> None:
    """Lightning hands what it does not know to DDP, which only a fit builds."""
    takers = strategy, DDPStrategy, DistributedDataParallel
    known = sorted({name for taker in takers for name in inspect.signature(taker).parameters} - _SET_BY_LIGHTNING)
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name.strip().lower(), known, n=1)
            advice = f"Did you mean {near[0]!r}?" if near else f"The options are {', '.join(known)}."
            raise TypeError(f"DistPlugStrategy has no option {name!r}. {advice}")


def read_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is not a bool. Pass True or False.")
    return value


def read_choice(name: str, value: object, choices: Sequence[str]) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise ValueError(f"{name}={value!r} is not valid. Choose one of {', '.join(map(repr, choices))}.")
    return choice


def read_seconds(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is not a time. Pass a number of seconds above 0, or None to turn it off.")
    return int(value) if isinstance(value, Integral) else float(value)


def read_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name}={value!r} is not a count of samples. Pass a whole number from 1, or None.")
    return int(value)


def read_size(name: str, value: object) -> Any:
    text = str(value).strip().lower()
    if text != "auto" and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"{name}={value!r} is not a count of ranks. Pass a whole number from 1, or 'auto'.")
    return text if text == "auto" else int(text)


def read_modules(name: str, value: object) -> tuple[Selector, ...]:
    if (selectors := read_selectors(() if value is None else value)) is None:
        raise TypeError(f"{name}={value!r} names no modules. Pass names such as 'encoder' or 'towers.*', or classes.")
    return selectors
