"""Ranks that hold the same samples count once."""

from collections.abc import Callable, Hashable, Mapping


def without_copies(fingerprints: Mapping[int, Hashable], agree: Callable[[int, int], bool]) -> list[int]:
    """Return the ranks that count.

    A copy has a lower rank's samples, and its results `agree` with that rank's. Ranks that split the same batches by
    hand, or draw their own noise for them, are no copies. A fingerprint of `None` is like no other.

    >>> without_copies({0: "a", 1: "b", 2: "a", 3: None, 4: None, 5: "a"}, lambda first, second: second < 5)
    [0, 1, 3, 4, 5]
    """
    firsts: dict[Hashable, int] = {}
    counted = []
    for rank, fingerprint in fingerprints.items():
        first = rank if fingerprint is None else firsts.setdefault(fingerprint, rank)
        if first == rank or not agree(first, rank):
            counted.append(rank)
    return counted
