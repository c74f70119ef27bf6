"""`eval_batches="auto"`: keep one device's batches until the steps are seen to talk to other ranks."""

from collections.abc import Sequence

from lightning.pytorch.utilities import rank_zero_info

from lightning_distplug.compat.loops import ObservedLoop, StartOver
from lightning_distplug.compat.namespaces import is_ours
from lightning_distplug.evaluation.warn_once import WarnOnce
from lightning_distplug.lockstep.snapshot import Snapshot
from lightning_distplug.lockstep.sync_points import Note, Phase

_TAKE_OUTPUTS = "GatherOutputs", "WriteOutputs"
_STEP_HOOKS = "{}_step", "on_{}_batch_start", "on_{}_batch_end"


class LayoutChoice:
    """It lasts for all the validation runs of a fit."""

    def __init__(self, option: str, loop: ObservedLoop, warn: WarnOnce) -> None:
        self._loop, self._warn = loop, warn
        self.layout = "global" if option == "global" else "whole"
        self._is_open = option == "auto"
        self._before_steps: Snapshot | None = None

    def before_steps(self, first_loader_is_sharded: bool) -> None:
        if self._is_open and first_loader_is_sharded and not self._loop.trainer.predicting:
            self._before_steps = user_state(self._loop)

    def after_first_step(self) -> None:
        self._before_steps = None

    def on_talk(self, notes: Sequence[Note]) -> None:
        """Start the run over in the global layout if no rank has finished a step, or else warn."""
        if not self._is_open:
            return
        self._is_open, trainer = False, self._loop.trainer
        if trainer.predicting:
            self._warn(
                "`predict_step` talks to other ranks, whose batches are from other stretches of the data and may "
                "differ in size. Set `eval_batches='global'` for stock DDP's batches, or `'whole'` to keep these."
            )
            return
        self.layout = "global"
        # Our own callbacks have passed the step's outputs on by the time that a later one's batch-end hook talks.
        keeps_outputs = any(is_ours(each, *_TAKE_OUTPUTS) for each in trainer.callbacks)  # type: ignore[attr-defined]
        latest = Phase.STEP if keeps_outputs else Phase.BATCH_END
        if self._before_steps is None or not all(_is_at_the_start(note, latest) for note in notes):
            if not trainer.sanity_checking:
                self._warn(
                    "An evaluation step talked to other ranks after the first, too late to lay this run's batches out "
                    "as stock DDP does. A value that depends on the other ranks' batches may be off. Set "
                    "`eval_batches='global'`, or `'whole'` if none does."
                )
            return
        rank_zero_info(
            "The evaluation steps talk to other ranks, so the first starts over with stock DDP's batches. "
            "`eval_batches='global'` saves that."
        )
        self._before_steps.restore()
        self._before_steps = None
        raise StartOver


def user_state(loop: ObservedLoop) -> Snapshot:
    trainer = loop.trainer
    module, callbacks = trainer.lightning_module, trainer.callbacks  # type: ignore[attr-defined]
    stage = "predict" if trainer.predicting else "test" if trainer.testing else "validation"
    owners = [module, *(each for each in callbacks if not is_ours(each, *_TAKE_OUTPUTS))]
    return Snapshot(owners, [getattr(owner, hook.format(stage), None) for owner in owners for hook in _STEP_HOOKS])


def _is_at_the_start(note: Note, latest: Phase) -> bool:
    here = note.position
    return note.steps == 0 or (note.steps == 1 and here.loader == 0 and not here.exhausted and here.phase <= latest)
