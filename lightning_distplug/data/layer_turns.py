"""Ranks that need different layers of a sharded model take turns, since gathering a layer needs every rank's shard.

Each rank that needs a layer tells the others its number. All ranks then gather the layer of the lowest such rank,
and those that needed another layer ask again. How the ranks tell each other is up to the caller.
"""

from collections.abc import Mapping

from lightning_distplug.compat.sharded import Unit, lend_shards, live_units, reshard


def number_of(layer: Unit) -> int:
    """Return the number by which all ranks know `layer`."""
    return live_units().index(layer)


def take_turn(wishes: Mapping[int, int], rank: int) -> bool:
    """Return whether `rank`, which is this one, may now gather its own layer. If not, it has lent its shards.

    Args:
        wishes: The number of the layer that each rank needs, for at least one rank.
        rank: This rank's key in `wishes`, where it is absent if it needs no layer.
    """
    chosen = wishes[min(wishes)]
    is_own_turn = wishes.get(rank) == chosen
    if not is_own_turn:
        lend_shards(live_units()[chosen])
    return is_own_turn


def end_turns() -> None:
    """Ranks that went different ways may have kept different layers whole, and would not gather the same ones next."""
    reshard(live_units())
