"""From a request and Lightning's flags to a frozen plan. Nothing here changes anything."""

import graphlib
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lightning_distplug.optimizations.optimization import STAGES, Optimization, Request, resolve, spell_options


@dataclass(frozen=True)
class Plan:
    """What will be applied and what was dropped. `str(plan)` is a table.

    Attributes:
        optimizations: The option objects, in the order they are applied.
    """

    optimizations: tuple[Optimization, ...]
    _dropped: tuple[tuple[str, str], ...]
    _flags: tuple[tuple[str, str], ...]
    _cautions: tuple[tuple[str, str], ...]

    @property
    def applied(self) -> list[str]:
        """The names, in the order they are applied."""
        return [each.name for each in self.optimizations]

    @property
    def dropped(self) -> dict[str, str]:
        """The reason for each name that was left out."""
        return dict(self._dropped)

    @property
    def warnings(self) -> list[str]:
        """A sentence for each drop and each caution."""
        messages = [f"dropped {name}, which {reason}" for name, reason in self._dropped]
        return messages + [f"{name} {reason}" for name, reason in self._cautions]

    def without(self, name: str, reason: str) -> "Plan":
        """Return this plan with one more technique dropped."""
        kept = tuple(each for each in self.optimizations if each.name != name)
        return replace(self, optimizations=kept, _dropped=(*self._dropped, (name, reason)))

    def __str__(self) -> str:
        rows = [("name", "status", "details")]
        rows += [(each.name, "applied", spell_options(each)) for each in self.optimizations]
        rows += [(name, "dropped", reason) for name, reason in self._dropped]
        rows += [(name, "flag", value) for name, value in self._flags]
        rows += [(name, "caution", reason) for name, reason in self._cautions]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{name:{width}}  {status:7}  {details}".rstrip() for name, status, details in rows)


def compile_plan(
    optimizations: Request, on_conflict: str = "error", *, flags: Mapping[str, object] | None = None
) -> Plan:
    """Order the optimisations and check them against each other.

    Args:
        optimizations: Names and option objects.
        on_conflict: `"error"` raises a `ValueError`. `"drop"` keeps a largest compatible set, preferring what is
            listed first, and warns about the rest.
        flags: The settings of Lightning that are on, by name. The strategy fills this in. Flags are never dropped.

    >>> compile_plan(["sharding", "lars", "fp16_allreduce", "powersgd", "recompute"]).applied
    ['recompute', 'powersgd', 'fp16_allreduce', 'lars', 'sharding']
    """
    plan = decide(resolve(optimizations), on_conflict, flags or {})
    warn_about(plan)
    return plan


def decide(asked: Sequence[Optimization], on_conflict: str, flags: Mapping[str, object]) -> Plan:
    if on_conflict not in ("error", "drop"):
        raise ValueError(f"on_conflict is {on_conflict!r}. Choose 'error' or 'drop'.")
    conflicts = _conflicts(asked, flags)
    if conflicts and on_conflict == "error":
        causes = [f"{first} conflicts with {second}: {reason}." for (first, second), reason in conflicts.items()]
        raise ValueError(f"optimizations: {' '.join(causes)} Remove one side, or pass on_conflict='drop'.")
    losers = _fewest_to_drop([each.name for each in asked], conflicts)
    kept = [each for each in _in_order(asked) if each.name not in losers]
    present = {*flags, *(each.name for each in kept)}
    return Plan(
        optimizations=tuple(kept),
        _dropped=tuple((name, "; ".join(_reasons(name, present, conflicts))) for name in sorted(losers)),
        _flags=tuple((name, str(value)) for name, value in sorted(flags.items())),
        _cautions=tuple(
            (each.name, f"with {other}: {reason}")
            for each in kept
            for other, reason in each.cautions.items()
            if other in present
        ),
    )


def warn_about(plan: Plan) -> None:
    for message in plan.warnings:
        warnings.warn(f"optimizations: {message}.", stacklevel=1)  # one place, so that Python shows a repeat once


def _conflicts(asked: Sequence[Optimization], flags: Mapping[str, object]) -> dict[tuple[str, str], str]:
    present = {*flags, *(each.name for each in asked)}
    found: dict[tuple[str, str], str] = {}
    for each in sorted(asked, key=lambda each: each.name):
        for other, reason in each.conflicts.items():
            if other in present and other != each.name and (other, each.name) not in found:
                found[each.name, other] = reason
    return found


def _fewest_to_drop(names: Sequence[str], conflicts: Mapping[tuple[str, str], str]) -> set[str]:
    """Search every subset, largest first: a greedy choice can drop two techniques to keep one."""
    contested = [name for name in names if any(name in pair for pair in conflicts)]
    subsets = (kept for size in range(len(contested), -1, -1) for kept in itertools.combinations(contested, size))
    candidates = (set(contested) - set(kept) for kept in subsets)
    return next(losers for losers in candidates if not any(losers.isdisjoint(pair) for pair in conflicts))


def _reasons(name: str, present: set[str], conflicts: Mapping[tuple[str, str], str]) -> Iterator[str]:
    for pair, reason in conflicts.items():
        if name in pair:
            yield from (f"conflicts with {other}: {reason}" for other in pair if other in present)


def _in_order(asked: Sequence[Optimization]) -> list[Optimization]:
    by_name = {each.name: each for each in sorted(asked, key=lambda each: each.name)}
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(by_name, ()))
    for first, second in itertools.permutations(by_name.values(), 2):
        earlier_stage = STAGES.index(first.stage) < STAGES.index(second.stage)
        if earlier_stage or first.name in second.after or second.name in first.before:
            sorter.add(second.name, first.name)
    try:
        return [by_name[name] for name in sorter.static_order()]
    except graphlib.CycleError as error:
        raise ValueError(
            f"optimizations: the order has a cycle: {' -> '.join(error.args[1])}. "
            "Check the `stage`, `after` and `before` of these classes."
        ) from None
