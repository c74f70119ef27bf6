"""Share batches out among ranks. Each function returns a list of batches for each rank."""

import itertools
from collections.abc import Sequence
from typing import Any

Batches = Sequence[Any]


def even_runs(items: Sequence[Any], parts: int) -> list[Sequence[Any]]:
    """Cut `items` into `parts` runs, the longer ones first.

    >>> even_runs("abcde", 3)
    ['ab', 'cd', 'e']
    """
    size, longer = divmod(len(items), parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return [items[start:stop] for start, stop in itertools.pairwise(edges)]


def split_for(batches: Batches, ranks: int) -> Batches:
    """If there are fewer batches than ranks, cut the largest ones until there are enough or none can be cut.

    >>> split_for(["abcd", "e"], 3)
    ['ab', 'cd', 'e']
    """
    if not 0 < len(batches) < ranks:
        return batches
    parts = [1] * len(batches)
    for _ in range(ranks - len(batches)):
        largest = max(range(len(batches)), key=lambda index: len(batches[index]) / parts[index])
        parts[largest] += parts[largest] < len(batches[largest])
    return [run for batch, count in zip(batches, parts, strict=True) for run in even_runs(batch, count)]


def in_turn(items: Sequence[Any], ranks: int) -> list[Batches]:
    return [items[rank::ranks] for rank in range(ranks)]


def strided(samples: Sequence[Any], ranks: int, batch_size: int, drop_last: bool = False) -> list[Batches]:
    """Lay samples out as stock DDP does. Where it would pad, the samples left over make one more step.

    >>> strided("abcdefg", 2, 2)
    [['ac', 'e', 'g'], ['bd', 'f']]
    """
    step = ranks * batch_size
    # Stock fills a last batch that lacks fewer samples than there are ranks. If it is the only one, it must stay.
    drops = drop_last and not step - ranks < len(samples) < step
    even = len(samples) - len(samples) % (step if drops else ranks)
    shares: list[Batches] = []
    for rank, own in enumerate(in_turn(samples[:even], ranks)):
        batches = [own[start : start + batch_size] for start in range(0, len(own), batch_size)]
        left_over = samples[even + rank : even + rank + 1]
        shares.append([*batches, left_over] if len(left_over) and not drops else batches)
    return shares


def with_even_end(shares: Sequence[Batches]) -> list[Batches]:
    """If the ranks' batches are of equal sizes up to the last step, share that step out equally too.

    >>> with_even_end([["ab", "ef"], ["cd", "g"]])
    [['ab', ['e'], ['g']], ['cd', ['f']]]
    """
    last = max(map(len, shares)) - 1
    sizes = [[len(batch) for batch in share[:last]] for share in shares]
    ends = [share[last] for share in shares if len(share) > last >= 0]
    if (
        any(each != sizes[0] for each in sizes)
        or not ends
        or (len(ends) == len(shares) and len(set(map(len, ends))) == 1)
    ):
        return list(shares)
    samples = list(itertools.chain.from_iterable(ends))
    return [
        [*share[:last], *end] for share, end in zip(shares, strided(samples, len(shares), len(samples)), strict=True)
    ]


def without_padding(shares: Sequence[Batches]) -> list[Batches]:
    """Take out of the last step the samples that an earlier step or rank has.

    >>> without_padding([["a", "c"], ["b", "a"]])
    [['a', ['c']], ['b']]
    """
    last = max(map(len, shares)) - 1
    seen = {sample for share in shares for batch in share[:last] for sample in batch}
    result: list[Batches] = []
    for share in shares:
        new = [sample for batch in share[last:] for sample in dict.fromkeys(batch) if sample not in seen]
        seen.update(new)
        result.append([*share[:last], new] if new else share[:last])
    return result
