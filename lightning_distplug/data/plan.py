"""The plan for the data: which samples, on which rank, in which step. Evaluation, `exact_train` and `shard` use it.

The functions are pure. Most return a list of batches for each rank.
"""

import heapq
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


def as_stock(samples: Sequence[Any], ranks: int, batch_size: int, only_full: bool = False) -> list[Batches]:
    """Lay samples out as stock DDP does, less its padding. With `only_full`, the last step is for fewer ranks.

    >>> as_stock("abcdefg", 2, 2), as_stock("abcdef", 2, 2, only_full=True)
    ([['ac', 'eg'], ['bd', 'f']], [['ac', 'ef'], ['bd']])
    """
    end = len(samples) - len(samples) % (ranks * batch_size) * only_full
    shares = [
        [own[start : start + batch_size] for start in range(0, len(own), batch_size)]
        for own in in_turn(samples[:end], ranks)
    ]
    last = (len(samples) - end) // batch_size
    for share, batch in zip(shares, in_turn(samples[end : end + last * batch_size], last), strict=False):
        share.append(batch)
    return list(shares)


def is_even(shares: Sequence[Batches], of_lists: bool) -> bool:
    """Return whether all ranks have as many batches, of the same sizes."""
    return len({tuple(map(len, share)) if of_lists else len(share) for share in shares}) == 1


def has_unequal_last_step(shares: Sequence[Batches]) -> bool:
    """Return whether the ranks' batches are of equal sizes up to the last step, and in that step are not.

    A rank without a batch counts as unequal, unless the others have one sample each, which no other cut improves on.
    """
    last = len(shares[0]) - 1
    ends = [share[last] for share in itertools.takewhile(lambda share: len(share) > last >= 0, shares)]
    is_regular = sum(map(len, shares)) == last * len(shares) + len(ends) and is_even([s[:last] for s in shares], True)
    return is_regular and any(len(end) > 1 for end in ends) and not is_even(shares, True)


def samples_from(shares: Sequence[Batches], first_step: int) -> list[Any]:
    """Return the samples of `first_step` and all later steps, in the order in which they were dealt to the ranks.

    >>> samples_from([["ac", "eg"], ["bd", "f"]], 1)
    ['e', 'f', 'g']
    """
    samples = []
    for step in range(first_step, max(map(len, shares))):
        batches = [share[step] for share in shares if step < len(share)]
        samples += [batch[row] for row in range(max(map(len, batches))) for batch in batches if row < len(batch)]
    return samples


def end_for_stand_ins(shares: Sequence[Batches], first_step: int) -> list[Batches]:
    """Cut the steps from `first_step` on anew, for a module that needs every rank in every step, with equal sizes.

    The last step has one sample on each of the first ranks. The other ranks stand in on one sample each, so they
    repeat as many samples as stock DDP's padding does, and in the same places.

    >>> end_for_stand_ins([["ac", "eg"], ["bd", "f"]], 1)
    [[['e'], ['g']], [['f']]]
    """
    largest = max(len(batch) for share in shares for batch in share[first_step:])
    return strided(samples_from(shares, first_step), len(shares), largest)


def without_last_single(share: Batches) -> Batches:
    """If one rank's last batch has one sample, give it another from the batch before.

    >>> without_last_single(["abcd", "e"])
    ['abc', ['d', 'e']]
    """
    if len(share) < 2 or len(share[-1]) != 1 or len(share[-2]) < 3:
        return share
    return [*share[:-2], share[-2][:-1], [share[-2][-1], *share[-1]]]


def equal_end(shares: Sequence[Batches], batch_size: int) -> list[Batches]:
    """Cut an unequal last step anew, for a module of which nothing is known yet.

    The ranks in each new step get equal sizes, in case the module gathers. A batch of one is avoided, in case it calls
    `squeeze()`.

    >>> equal_end([["aceg"], ["bdf"]], 4)
    [[['a', 'c'], ['e', 'f', 'g']], [['b', 'd']]]
    """
    last = len(shares[0]) - 1
    samples, takers = samples_from(shares, last), sum(len(share) > last for share in shares)
    result: list[list[Any]] = [[] for _ in shares]
    steps = _equal_steps(len(samples), takers, batch_size)
    if last == 0 and steps[0][0] < takers == len(shares):  # a module may count on a batch on each rank
        steps = [(takers, len(samples) // takers), *_equal_steps(len(samples) % takers, takers, batch_size)]
    for ranks, size in steps:
        step, samples = samples[: ranks * size], samples[ranks * size :]
        for share, batch in zip(result, in_turn(step, ranks), strict=False):
            share.append(batch)
    return list(result)


def _equal_steps(count: int, ranks: int, largest: int) -> list[tuple[int, int]]:
    """Return the ranks and the batch size of each step: as many ranks as can be, and no batch of one if it can be."""

    def leaves_no_single(rest: int) -> bool:
        return rest != 1 and (largest > 2 or rest % 2 == 0)

    if not count:
        return []
    for takers in range(min(ranks, count // 2), 0, -1):
        for size in range(min(largest, count // takers), 1, -1):
            if leaves_no_single(count - takers * size) or not leaves_no_single(count):
                return [(takers, size), *_equal_steps(count - takers * size, takers, largest)]
    return [(min(ranks, count), 1), *_equal_steps(count - min(ranks, count), ranks, largest)]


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
    for rank, batches in enumerate(as_stock(samples[:even], ranks, batch_size)):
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


def by_cost(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Give the places of `costs`, the largest first, each to the rank with the least work so far.

    >>> by_cost([5, 3, 2, 1], 2)
    [[0, 3], [1, 2]]
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, 0, rank) for rank in range(ranks)]
    for place in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, count, rank = loads[0]
        heapq.heapreplace(loads, (load + costs[place], count + 1, rank))
        shares[rank].append(place)
    return shares
