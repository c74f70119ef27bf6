"""Lightning's fit loop sets up the training loaders. Here it iterates over passes of ours in their place."""

import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len

from lightning_distplug.compat.loops import LOADERS, LOOPS
from lightning_distplug.compat.namespaces import extended, from_lightning, is_lightning, namespaces_of
from lightning_distplug.compat.short_epochs import ending_short_epochs

if TYPE_CHECKING:
    from lightning.pytorch.loops import _FitLoop
else:
    _FitLoop = object  # `extended` supplies the loop's own class


class FitLoaders(Protocol):
    """`training/feeding/loaders.py` describes each member."""

    passes: Sequence[Any]
    is_held: bool

    @property
    def shows_other_loaders(self) -> bool: ...
    def from_all_ranks(self, subject: str, value: Any) -> list[Any]: ...
    def prepare(self, loaders: list[Any], combination: str) -> list[Any] | None: ...
    def make_passes(self, loaders: list[Any]) -> None: ...
    def after_setup(self) -> None: ...


def over_passes(combined: Any, loaders: FitLoaders) -> AbstractContextManager[None]:
    """Put the passes in the place of the user's loaders. An iterator that starts meanwhile keeps them afterwards."""
    return LOADERS.assign(combined, "_flattened", list(loaders.passes))


class _FitLoopOverPasses(_FitLoop):
    loaders: FitLoaders
    around_setup: Callable[[], AbstractContextManager[None]]
    _setting_up: ExitStack | None = None

    @property  # type: ignore[override]
    def max_batches(self) -> int | float:
        return vars(self)["max_batches"]

    @max_batches.setter
    def max_batches(self, own: int | float) -> None:
        # An epoch is as long as the longest rank's. `setup_data` goes on to work out the validation points from this.
        vars(self)["max_batches"] = (
            max(self.loaders.from_all_ranks("the batch count", own)) if self._setting_up else own
        )

    def setup_data(self) -> None:
        if self._combined_loader is not None and (self.loaders.is_held or not self._should_reload_train_dl):
            return
        module = importlib.import_module(f"{namespaces_of(self.trainer)[-1]}.loops.fit_loop")
        with ExitStack() as stack:
            stack.enter_context(self.around_setup())
            stack.enter_context(LOADERS.set(self, "_setting_up", stack))
            stack.enter_context(LOADERS.wrap(module, "has_len_all_ranks", self._all_sized))
            stack.enter_context(LOADERS.wrap(module, "_request_dataloader", partial(self._request, stack)))
            super().setup_data()
        self.loaders.after_setup()

    def _load_combined_loader_states(self) -> None:
        """Lightning calls this just before it iterates over the loaders, so our passes go in here."""
        super()._load_combined_loader_states()
        if self._setting_up is None or (combined := self._combined_loader) is None:
            return
        self.loaders.make_passes(combined.flattened)
        trainer: Any = self.trainer
        parse, limits = from_lightning(trainer, "loops.fit_loop._parse_num_batches"), combined.limits
        assert limits is not None
        for index, (loader, own) in enumerate(zip(combined.flattened, self.loaders.passes, strict=True)):
            if (length := sized_len(own)) != sized_len(loader):
                limits[index] = parse(trainer.state.stage, length, trainer.limit_train_batches)
        self._setting_up.enter_context(over_passes(combined, self.loaders))

    def on_save_checkpoint(self) -> dict[str, Any]:
        if not self.loaders.shows_other_loaders:
            return super().on_save_checkpoint()
        with LOADERS.assign(self, "_combined_loader", None):  # asking a loader for its state would start it
            return super().on_save_checkpoint()

    def _all_sized(self, stock: Callable[..., bool]) -> Callable[..., bool]:
        def all_sized(loader: Any, strategy: Any, allow_zero_length: bool = False) -> bool:
            sized = sized_len(loader) is not None
            if not all(self.loaders.from_all_ranks("a training loader", sized)):
                return False
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*but local rank has zero length")
                return stock(loader, strategy, True)

        return all_sized

    def _request(self, stack: ExitStack, stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def request(source: Any) -> Any:
            given = stock(source)
            combined = given
            if not is_lightning(given, "CombinedLoader"):
                combined = from_lightning(self.trainer, "utilities.CombinedLoader")(given, "max_size_cycle")
            if (loaders := self.loaders.prepare(combined.flattened, combined._mode)) is None:
                return given
            stack.enter_context(LOADERS.set(self.trainer._accelerator_connector, "use_distributed_sampler", False))
            prepared = type(combined)(combined.iterables, combined._mode)
            prepared.flattened = loaders
            return prepared

        return request

    def run(self) -> None:
        if self._combined_loader is not None and self.restarting and self._combined_loader_states_to_load:
            # `estimated_stepping_batches` has started the loaders before their positions were restored.
            self._load_combined_loader_states()
            self.loaders.make_passes(self._combined_loader.flattened)
            with over_passes(self._combined_loader, self.loaders):
                iter(self._data_fetcher)  # type: ignore[arg-type]
        super().run()


@contextmanager
def observing_loaders(
    trainer: pl.Trainer, loaders: FitLoaders, around_setup: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    loop = trainer.fit_loop
    with (
        LOOPS.set(loop, "__class__", extended(type(loop), _FitLoopOverPasses)),
        LOOPS.set(loop, "loaders", loaders),
        LOOPS.set(loop, "around_setup", around_setup),
        ending_short_epochs(trainer),
    ):
        yield
