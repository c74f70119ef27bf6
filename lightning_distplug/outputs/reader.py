"""Read what the evaluation steps return, with the samples that it is for. Both callbacks are sinks of this."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.collectives.copies import without_copies
from lightning_distplug.compat.loops import observer_of
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.trainer_state import active_loaders
from lightning_distplug.data.fingerprint import Fingerprint
from lightning_distplug.data.shard import shard_of
from lightning_distplug.outputs.lists import known_samples
from lightning_distplug.outputs.sample_order import Origin, StreamRecorder, recorder_of

_RECORDING = Patch(
    "the strategy's `process_dataloader`",
    "`GatherOutputs` or `WriteOutputs` is set up",
    "It numbers each batch's samples, and leaves out those that are on disk.",
)


class StepOutput(NamedTuple):
    output: Any
    origin: Origin | None
    samples: int | None  # in the batch, if that is known


class Reader:
    """One loader's steps on this rank.

    Args:
        loader: As `recorded` returned it, or `None` for combined loaders that number their samples differently.
        samples: Where exact evaluation notes the batches, if other ranks may have the same.
    """

    def __init__(self, loader: Any, samples: Sequence[Fingerprint | None] = (None,)) -> None:
        self.loader, self.recorder, self._samples = loader, recorder_of(loader), samples
        self.steps = 0
        if isinstance(self.recorder, StreamRecorder) and self.recorder.skipping is not None and samples[0] is not None:
            self.recorder.report_skipped_to(samples[0])

    @property
    def may_have_copies(self) -> bool:
        return None not in self._samples

    @property
    def fingerprint(self) -> Hashable:
        values = tuple(None if each is None else each.value for each in self._samples)
        return None if None in values else values

    def read(self, output: Any, batch: Any) -> StepOutput:
        origin = None if self.recorder is None else self.recorder.origin(self.steps)
        self.steps += 1
        return StepOutput(output, origin, None if output is None else known_samples(origin, batch))


def recording(trainer: pl.Trainer, prepare: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Pass each evaluation loader through `prepare`."""

    def wrapper(process: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda loader: process(loader if trainer.training else prepare(loader))

    return _RECORDING.wrap(trainer.strategy, "process_dataloader", wrapper)


def readers_of(trainer: pl.Trainer, caller: str) -> list[Reader]:
    """Return one for each `dataloader_idx` of the run that is starting."""
    loaders, mode = active_loaders(trainer)
    evaluation = observer_of(trainer)
    samples = [None] * len(loaders) if evaluation is None else [each.fingerprint for each in evaluation.passes]
    if mode == "sequential":
        return [Reader(loader, [each]) for loader, each in zip(loaders, samples, strict=True)]
    if trainer.world_size > 1 and any(getattr(recorder_of(each), "pads", False) for each in loaders):
        rank_zero_warn(
            f"{caller} cannot take repeated samples out of, or sort, a CombinedLoader that is not sequential. "
            'Use strategy="distplug", which repeats none.'
        )
    return [Reader(_pacemaker(loaders, mode), samples)]


def _pacemaker(loaders: Sequence[Any], mode: str) -> Any:
    """Return the one of combined loaders that has a batch in every step, if all number their samples as it does."""
    shards = [shard for shard in map(shard_of, loaders) if shard is not None and shard.is_in_dataset_order]
    if len(shards) < len(loaders) or len({shard.batch_size for shard in shards}) > 1:
        return None
    return (min if mode == "min_size" else max)(loaders, key=lambda loader: len(loader.dataset))


def copies_among(samples: Sequence[Hashable], outputs: Sequence[Hashable], caller: str) -> set[int]:
    """Return the ranks whose outputs repeat another's, given fingerprints of each rank's samples and outputs."""

    def agree(first: int, second: int) -> bool:
        if outputs[first] is None or outputs[first] != outputs[second]:
            rank_zero_warn(
                f"{caller}: several ranks hold the same samples but return different outputs, so all are kept. To "
                "have each sample once, shard the data."
            )
        return outputs[first] is not None and outputs[first] == outputs[second]

    return set(range(len(samples))) - set(without_copies(dict(enumerate(samples)), agree))
