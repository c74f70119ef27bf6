"""An evaluation step on a sharded model, which gathers each layer from all ranks.

The ranks meet at a step's first layer, and then run the others without a word. They meet again only where the step
comes back to a layer, as `generate` does for each token. If some rank has returned or gone another way by then, they
meet at each layer for the rest of the step, and lend their shards to the ranks that need them.
"""

from collections.abc import Mapping

from lightning_distplug.compat.sharded import Unit
from lightning_distplug.data.layer_turns import end_turns, number_of, take_turn
from lightning_distplug.lockstep.sync_points import SyncPoints

_LAYER = "a layer"  # at one position, it sorts ahead of every other topic


class Layers:
    def __init__(self, points: SyncPoints) -> None:
        self._points = points
        self._are_apart = False
        self._is_own_turn = False
        self.start_step()
        points.listeners[_LAYER] = self._take_turn

    def start_step(self) -> None:
        """All ranks have met."""
        if self._are_apart:
            end_turns()
        self._before: dict[Unit, Unit | None] = {}  # what led to each unit's first use
        self._last: Unit | None = None
        self._last_was_new, self._are_apart = False, False

    def before_gather(self, unit: Unit) -> None:
        points, is_new = self._points, unit not in self._before
        if not points.among_steps:
            return
        is_foreseen = self._last_was_new if is_new else self._before[unit] is self._last is not None
        self._before.setdefault(unit, self._last if is_foreseen else None)
        self._last, self._last_was_new = unit, is_new
        if is_foreseen and not self._are_apart:
            return
        self._is_own_turn = False
        while not self._is_own_turn:
            points.sync(_LAYER, number_of(unit))

    def _take_turn(self, wishes: Mapping[int, int]) -> None:
        """Runs on every rank, also on those that need no layer."""
        channel = self._points.channel
        self._are_apart |= len(wishes) < channel.size or len(set(wishes.values())) > 1
        self._is_own_turn = take_turn(wishes, channel.me)
