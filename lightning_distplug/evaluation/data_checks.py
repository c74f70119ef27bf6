"""Notice data that would be lost or seen twice, and say what to set."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len

from lightning_distplug.adapters.litdata import require_every_sample
from lightning_distplug.collectives.agreement import preparing, require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.loaders import is_indexed
from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.data.plan import Batches, without_padding
from lightning_distplug.data.shard import Shard, sampler_of
from lightning_distplug.data.stored_samples import content_digest
from lightning_distplug.data.streams import StreamShard
from lightning_distplug.evaluation.leaks import require_no_leak
from lightning_distplug.warn_once import WarnOnce

_CALL = "exact evaluation"
_OWN_SHARES = "Give all ranks the same loaders, or set `use_distributed_sampler=False` if each has its own share."


class DataChecks:
    def __init__(self, channel: Channel, warn: WarnOnce) -> None:
        self._channel, self._warn = channel, warn
        self._have_one_dataset: list[bool] = []
        self._look_whole: list[int] = []  # the loaders of which every rank seems to draw all
        self._differing: dict[int, Any] = {}  # the datasets that we shard although they differ, by the loader's index

    def require_every_sample(self, loaders: Sequence[Any]) -> None:
        """Another collective must follow, in which the other ranks hear of an error."""
        with preparing(self._channel, _CALL):
            for loader in loaders:
                require_every_sample(loader)

    def compare_datasets(self, loaders: Sequence[Any], shards: Sequence[Shard | None], own: Any) -> list[Any]:
        """Check that the ranks hold the same data wherever we shard it, and return each rank's `own`."""
        with preparing(self._channel, _CALL):
            datasets: list[Any] = [each.dataset if is_indexed(each) else None for each in loaders]
            contents = [(sized_len(each), content_digest(each) if self._channel.peers else None) for each in datasets]
            report = list(map(_kind, shards)), contents, own
        kinds, all_contents, owns = zip(*share(self._channel, _CALL, report), strict=True)
        require_same(
            "The evaluation data", {at: str(each).replace("'", "") for at, each in enumerate(kinds)}, _OWN_SHARES
        )
        self._have_one_dataset = [len(set(each)) == 1 for each in zip(*all_contents, strict=True)]
        self._look_whole, self._differing = [], {}
        for index, (shard, (length, digest)) in enumerate(zip(shards, contents, strict=True)):
            if shard is None and self._have_one_dataset[index] and digest is not None:
                self._look_whole += [index] * (sized_len(sampler_of(loaders[index])) == length)
            elif shard is not None and not shard.is_own_share and not self._have_one_dataset[index]:
                # This alone proves no fault. The rows may hold each node's own paths, or be random numbers.
                self._differing[index] = datasets[index]
                self._warn(
                    f"The ranks hold different data in evaluation loader {index}, and each uses only a part of its "
                    "own. If it comes from a random split or shuffle, one rank may evaluate what another trains on: "
                    "give that a seed, or call `seed_everything` before it. If each rank has its own share, set "
                    "`use_distributed_sampler=False`."
                )
        return list(owns)

    def require_no_leak(self, trainer: pl.Trainer) -> None:
        """Compare evaluation data that differs between the ranks with the training data, if that is set up yet."""
        if self._differing and trainer.train_dataloader is not None:
            loaders = from_lightning(trainer, "utilities.CombinedLoader")(trainer.train_dataloader).flattened
            require_no_leak(self._channel, self._differing, [each.dataset for each in loaders if is_indexed(each)])

    def compare_loaded(self, fingerprints: Sequence[Sequence[Hashable]]) -> None:
        for index in self._look_whole:
            if len({each[index] for each in fingerprints}) > 1:
                self._warn(
                    f"Every rank draws all of evaluation loader {index}, whose dataset looks the same on all, but they "
                    "load different batches, as with random augmentation. Each rank's samples count. To count them "
                    "once, leave the loader to be sharded."
                )

    def each_once(self, index: int, shard: Shard, shares: list[Batches]) -> list[Batches]:
        """Return what the ranks' own samplers gave, less their padding."""
        length = sized_len(shard.whole.dataset)
        if not self._have_one_dataset[index] or length is None:
            return shares
        batched = shares if shard.yields_lists else [[[sample] for sample in each] for each in shares]
        if any(not isinstance(sample, int) for each in batched for batch in each[:1] for sample in batch):
            return shares
        if shard.was_resumed and hasattr(shard.inner_sampler, "total_size"):
            # The first samples, which the padding repeats, are gone. It is the last sample of the last ranks.
            real = len(shares) - (shard.inner_sampler.total_size - length)
            trimmed = [
                each if rank < real or not each else [*each[:-1], each[-1][:-1]] for rank, each in enumerate(batched)
            ]
            trimmed = [[batch for batch in each if batch] for each in trimmed]
        else:
            trimmed = without_padding(batched)
            uses = Counter(sample for each in trimmed for batch in each for sample in batch)
            repeats, is_whole = uses.total() - len(uses), max(map(len, shares)) >= (sized_len(shard.whole) or math.inf)
            if repeats or (is_whole and len(uses) < length):
                self._warn(
                    f"The {type(shard.inner_sampler).__name__} of evaluation loader "
                    f"{index} shards by itself. Together the ranks draw {len(uses)} of its {length} samples, and "
                    f"{repeats} repeats. Leave the sampler out to have each sample once."
                )
            if repeats:
                return shares
        return trimmed if shard.yields_lists else [[sample for (sample,) in each] for each in trimmed]

    def open_stream(self, index: int, stream: StreamShard, data: Channel) -> None:
        if not stream.open(data):
            self._warn(
                f"shard_streams=True leaves evaluation loader {index} as it is, because it starts differently on each "
                "rank. That is right if it shards itself. If it is only shuffled or augmented, each rank sees all of "
                "it: give it the same seed on every rank."
            )


def _kind(shard: Shard | None) -> str:
    if shard is None or shard.is_own_share:
        return "not sharded" if shard is None else "sharded by its sampler"
    return f"{sized_len(shard.whole.dataset)} samples"
