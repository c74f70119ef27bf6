"""What another thread's stack says about a run: the hook that it is in, and the DataLoader worker that it waits for."""

import gc
import sys
from types import FrameType
from typing import NamedTuple

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


class Frame(NamedTuple):
    """A frame's place. A real frame would keep its tensors alive."""

    module: str
    function: str
    file: str
    line: int

    def is_in(self, *packages: str) -> bool:
        return f"{self.module}.".startswith(tuple(f"{package}." for package in packages))

    @property
    def fetches(self) -> bool:
        lightnings = ".loops.fetchers", ".utilities.combined_loader"
        return self.is_in("torch.utils.data") or (self.is_in(*LIGHTNING) and self.module.endswith(lightnings))

    @property
    def holds_logged_values(self) -> bool:
        return self.is_in(*LIGHTNING) and self.module.endswith(".logger_connector.result")

    @property
    def awaits_prepared_data(self) -> bool:
        """That barrier is a method of a process group, so torch has no frame in it."""
        in_barrier = self.module.endswith(".utilities.distributed") and self.function in ("__call__", "__exit__")
        return in_barrier and self.is_in(*LIGHTNING)

    @property
    def compiles(self) -> bool:
        return self.is_in("torch._dynamo.convert_frame", "torch._inductor")


class Stack(NamedTuple):
    frames: list[Frame]  # from the Trainer's run inwards
    in_loop: bool = False
    callback: int | None = None  # the `id` of the callback whose hook runs
    callback_hook: Frame | None = None
    worker: tuple[int, int] | None = None  # number and process


def stack_of(thread: int) -> Stack:
    frames: list[Frame] = []
    in_loop, callback, callback_hook, worker = False, None, None, None
    live = _innermost(thread)
    while live is not None:
        code = live.f_code
        frame = Frame(str(live.f_globals.get("__name__")), code.co_name, code.co_filename, live.f_lineno or 0)
        # Reading `f_locals` keeps them until the frame ends, so never read the user's.
        if frame.function == "_next_data" and frame.is_in("torch.utils.data", "torchdata"):
            worker = worker or _awaited_worker(live.f_locals.get("self"))
        elif frame.function == "_call_callback_hooks" and frames and callback is None:
            callback, callback_hook = id(live.f_locals.get("callback")), frames[-1]
        frames.append(frame)
        if frame.module.endswith(".trainer.trainer") and frame.is_in(*LIGHTNING):
            in_loop |= frame.function == "_run_stage"
            if frame.function == "_run":
                break
        live = live.f_back
    return Stack(frames[::-1], in_loop, callback, callback_hook, worker)


def _innermost(thread: int) -> FrameType | None:
    # Python 3.11 can deadlock if a collection starts inside this call.
    pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if pause:
            gc.enable()


def _awaited_worker(iterator: object) -> tuple[int, int] | None:
    try:
        number = iterator._task_info[iterator._rcvd_idx][0]  # type: ignore[attr-defined]
        return number, iterator._workers[number].pid  # type: ignore[attr-defined]
    except (AttributeError, LookupError):  # it has no workers, or the batch has just come
        return None
