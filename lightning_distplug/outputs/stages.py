"""The stages whose outputs a callback takes."""

from collections.abc import Sequence

import lightning.pytorch as pl

STAGES = ("validate", "test", "predict")


def read_stages(stages: Sequence[str] | str) -> tuple[str, ...]:
    names = stages.split(",") if isinstance(stages, str) else stages
    chosen = tuple(str(name).strip().lower() for name in names)
    if not chosen or not set(chosen) <= set(STAGES):
        raise ValueError(f"stages={stages!r} is not valid. Name one or more of {', '.join(map(repr, STAGES))}.")
    return chosen


def stage_of(trainer: pl.Trainer) -> str:
    assert trainer.state.fn is not None
    return "validate" if trainer.state.fn == "fit" else trainer.state.fn.value
