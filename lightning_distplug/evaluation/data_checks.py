"""Notice data that would be lost or seen twice, and say what to set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.fabric.utilities.data import sized_len

from lightning_distplug.adapters.datasets import is_table
from lightning_distplug.adapters.litdata import drops_samples
from lightning_distplug.collectives.agreement import CollectiveError, preparing, require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.loaders import is_indexed
from lightning_distplug.evaluation.warn_once import WarnOnce
from lightning_distplug.sharding.digests import dataset_digest, digest
from lightning_distplug.sharding.layouts import Batches, without_padding
from lightning_distplug.sharding.shard import Shard
from lightning_distplug.sharding.streams import StreamShard

_CALL = "exact evaluation"
_OWN_SHARES = "Give all ranks the same loaders, or set `use_distributed_sampler=False` if each has its own share."
_COMPARED_BATCHES = 2


class DataChecks:
    def __init__(self, channel: Channel, warn: WarnOnce) -> None:
        self._channel, self._warn = channel, warn
        self._have_one_dataset: list[bool] = []
        self._first_batches: list[str | None] = []

    def compare_datasets(self, loaders: Sequence[Any], shards: Sequence[Shard | None], counts: Any) -> list[Any]:
        """Check that the ranks hold the same data wherever we shard it, and return each rank's `counts`."""
        with preparing(self._channel, _CALL):
            datasets = [None if each is None else each.loader.dataset for each in shards]
            kinds = [_kind(shard) for shard in shards]
            contents = [(sized_len(each), dataset_digest(each) if self._channel.peers else None) for each in datasets]  # type: ignore[arg-type]
        reports = share(self._channel, _CALL, (kinds, contents, counts))
        require_same(
            "The evaluation data",
            {rank: str(theirs).replace("'", "") for rank, (theirs, _, _) in enumerate(reports)},
            _OWN_SHARES,
        )
        self._have_one_dataset = [len({each[1][index] for each in reports}) == 1 for index in range(len(shards))]
        for index, shard in enumerate(shards):
            if shard is not None and not shard.is_own_share and not self._have_one_dataset[index]:
                problem = (
                    f"The ranks hold different data in evaluation loader {index}, and each would use only a part of "
                    f"its own. {_OWN_SHARES}"
                )
                if is_table(shard.loader.dataset):  # other datasets may only be random numbers with no seed
                    raise CollectiveError(problem)
                self._warn(problem)
            if self._channel.peers and drops_samples(loaders[index]):
                self._warn(
                    f"litdata drops samples of evaluation loader {index} to give all ranks equally many batches. Pass "
                    "`drop_last=False` to its StreamingDataset: uneven ranks are safe under this strategy."
                )
        return [each[2] for each in reports]

    def each_once(self, index: int, shard: Shard, shares: list[Batches]) -> list[Batches]:
        """Return what the ranks' own samplers gave, less their padding."""
        length = sized_len(shard.loader.dataset)
        if not self._have_one_dataset[index] or length is None:
            return shares
        batched = shares if shard.yields_lists else [[[sample] for sample in each] for each in shares]
        if any(not isinstance(sample, int) for each in batched for batch in each[:1] for sample in batch):
            return shares
        if shard.was_resumed and hasattr(shard.sampler, "total_size"):
            # The first samples, which the padding repeats, are gone. It is the last sample of the last ranks.
            real = len(shares) - (shard.sampler.total_size - length)
            trimmed = [
                each if rank < real or not each else [*each[:-1], each[-1][:-1]] for rank, each in enumerate(batched)
            ]
            trimmed = [[batch for batch in each if batch] for each in trimmed]
        else:
            trimmed = without_padding(batched)
            uses = Counter(sample for each in trimmed for batch in each for sample in batch)
            repeats, is_whole = uses.total() - len(uses), len(shares[self._channel.me]) == sized_len(shard.loader)
            if repeats or (is_whole and len(uses) < length):
                self._warn(
                    f"The {type(getattr(shard, 'sampler', shard.loader.batch_sampler)).__name__} of evaluation loader "
                    f"{index} shards by itself. Together the ranks draw {len(uses)} of its {length} samples, and "
                    f"{repeats} repeats. Leave the sampler out to have each sample once."
                )
            if repeats:
                return shares
        return trimmed if shard.yields_lists else [[sample for (sample,) in each] for each in trimmed]

    def open_stream(self, index: int, stream: StreamShard) -> None:
        if not stream.open(self._channel):
            self._warn(
                f"shard_streams=True leaves evaluation loader {index} as it is, because it starts differently on each "
                "rank. That is right if it shards itself. If it is only shuffled or augmented, each rank sees all of "
                "it: give it the same seed on every rank."
            )

    def see_batch(self, loader: Any, step: int, batch: Any) -> None:
        if step < _COMPARED_BATCHES and self._channel.peers and not is_indexed(loader):
            self._first_batches.append(digest(batch))

    def take_first_batches(self) -> list[str | None]:
        seen, self._first_batches = self._first_batches, []
        return seen

    def compare_streams(self, index: int, loader: Any, first_batches: Mapping[int, list[str | None]]) -> None:
        starts = Counter(tuple(each) for each in first_batches.values() if each and None not in each)
        if not isinstance(loader, StreamShard) and any(count > 1 for count in starts.values()):
            self._warn(
                f"Evaluation loader {index} yields the same batches on several ranks, so each sample counts several "
                "times. Set `DistPlugStrategy(shard_streams=True)`, or shard the stream yourself."
            )


def _kind(shard: Shard | None) -> str:
    if shard is None or shard.is_own_share:
        return "not sharded" if shard is None else "sharded by its sampler"
    return f"{sized_len(shard.loader.dataset)} samples"
