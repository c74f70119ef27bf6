"""What every technique declares, and how a name becomes one."""

import difflib
import inspect
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from lightning_distplug.optimizations.fit import Fit

STAGES = ("module", "gradients", "optimizer")

_BY_NAME: dict[str, type["Optimization"]] = {}

# What people coming from other frameworks are likely to type.
_ADVICE = {
    **dict.fromkeys(("amp", "mixedprecision"), "Use Trainer(precision=...) for that."),
    **dict.fromkeys(("gradientmerge", "gradientaccumulation"), "Use Trainer(accumulate_grad_batches=...) for that."),
    **dict.fromkeys(("syncbn", "syncbatchnorm"), "Use Trainer(sync_batchnorm=True) for that."),
    **dict.fromkeys(("zero", "zero1"), "Did you mean 'sharding'?"),
    **dict.fromkeys(("activationcheckpointing", "gradientcheckpointing", "checkpoint"), "Did you mean 'recompute'?"),
    "fp16": "Did you mean 'fp16_allreduce', or Trainer(precision='16-mixed')?",
    "bf16": "Did you mean 'bf16_allreduce', or Trainer(precision='bf16-mixed')?",
    "staticgraph": "Pass static_graph=True to the strategy for that.",
}


class Inapplicable(TypeError):
    """A technique found nothing to act on, and changed nothing. `on_conflict="drop"` goes on without it."""


class Optimization:
    """The options of one technique, and what it can be combined with. Subclass it to add your own.

    An instance holds no training state, so it can serve any number of fits.

    Attributes:
        name: What the technique is called in a list of optimisations. Defining the class registers it.
        stage: When `apply` runs: `"module"` before DDP wraps the module, `"gradients"` after that, and
            `"optimizer"` after `configure_optimizers`.
        after: Techniques that must be applied first, if they are in the plan.
        before: Techniques that must be applied later, if they are in the plan. A cycle is an error.
        conflicts: A reason for each technique or flag that this one cannot go with. One side declaring it is enough.
            The flags are `precision` (any but `"32-true"`), `loss_scaling`, `half_weights`, `accumulate_grad_batches`,
            `sync_batchnorm`, `manual_optimization`, `static_graph`, `ddp_comm_hook`, `ddp_comm_wrapper` and
            `model_averaging_period`.
        cautions: Likewise, for combinations that work but deserve a warning.
    """

    name: ClassVar[str]
    stage: ClassVar[str] = "module"
    after: ClassVar[tuple[str, ...]] = ()
    before: ClassVar[tuple[str, ...]] = ()
    conflicts: ClassVar[Mapping[str, str]] = {}
    cautions: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.stage not in STAGES:
            raise ValueError(f"{cls.__name__}.stage is {cls.stage!r}. Choose one of {STAGES}.")
        if isinstance(cls.after, str) or isinstance(cls.before, str):
            raise TypeError(f"{cls.__name__}.after and .before are tuples of names, such as ('compile',).")
        if "name" not in vars(cls):
            return
        taken = _BY_NAME.get(spelling(cls.name))
        if taken is not None and taken.__module__.startswith(f"{__package__}.") and taken.__module__ != cls.__module__:
            raise ValueError(f"{cls.__name__}.name is {cls.name!r}, which {taken.__name__} has. Choose another name.")
        _BY_NAME[spelling(cls.name)] = cls

    def apply(self, fit: Fit) -> None:
        """Act on a fit that is being set up. Runs on every rank."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(self, fit).")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({spell_options(self)})"


Request = str | Optimization | Iterable[str | Optimization] | None


def spell_options(optimization: Optimization) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in vars(optimization).items())


def resolve(request: Request) -> list[Optimization]:
    """Return an option object for each thing asked for, once each.

    >>> [each.name for each in resolve("Power-SGD, fp16 allreduce")]
    ['powersgd', 'fp16_allreduce']
    """
    if request is None:
        return []
    several = isinstance(request, Iterable) and not isinstance(request, str | Mapping)
    chosen: dict[str, Optimization] = {}
    for item in request if several else [request]:  # type: ignore[union-attr]
        for each in _resolve_item(item):
            if chosen.setdefault(each.name, each) != each:
                raise ValueError(
                    f"optimizations: {each.name} is listed twice, as {chosen[each.name]} and as {each}. Keep one."
                )
    return list(chosen.values())


def _resolve_item(item: object) -> list[Optimization]:
    if isinstance(item, str):
        return [_by_name(name) for name in item.split(",") if name.strip()]
    if isinstance(item, Optimization):
        if not hasattr(item, "name"):
            raise TypeError(f"optimizations: {type(item).__name__} needs a class attribute `name`.")
        return [item]
    if inspect.isclass(item) and issubclass(item, Optimization):
        raise TypeError(f"optimizations: {item.__name__} is a class. Pass an instance: {item.__name__}().")
    raise TypeError(
        f"optimizations: {item!r} is neither a name nor an option object. Write 'powersgd' or PowerSGD(rank=2), or in "
        "yaml {class_path: lightning_distplug.optimizations.PowerSGD, init_args: {rank: 2}}."
    )


def _by_name(name: str) -> Optimization:
    key = spelling(name)
    if key in _BY_NAME:
        return _BY_NAME[key]()
    advice = _ADVICE.get(key, "")
    if not advice and (close := difflib.get_close_matches(key, _BY_NAME, n=1)):
        advice = f"Did you mean {_BY_NAME[close[0]].name!r}?"
    choices = ", ".join(sorted(each.name for each in _BY_NAME.values()))
    sentences = [f"optimizations: there is no {name.strip()!r}.", advice, f"The choices are {choices}."]
    raise ValueError(" ".join(filter(None, sentences)))


def spelling(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def require_count(owner: Optimization, option: str, least: int) -> None:
    value = getattr(owner, option)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{type(owner).__name__}: {option} is {value!r}. Pass a whole number, {least} or more.")


def require_between(owner: Optimization, option: str, low: float, high: float = math.inf) -> None:
    value = getattr(owner, option)
    if isinstance(value, bool) or not isinstance(value, int | float) or not low < value < high:
        bounds = f"above {low}" + (f" and below {high}" if high < math.inf else "")
        raise ValueError(f"{type(owner).__name__}: {option} is {value!r}. Pass a number {bounds}.")
