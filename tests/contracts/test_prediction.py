import lightning.pytorch as pl
import pytest
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_distplug.compat.prediction import forget_seen_indices, keeps_predictions, seen_index_keeper
from tests.ranks import QUIET


@pytest.mark.parametrize(("asked", "kept"), [(None, True), (False, False)])
def test_what_predict_keeps_is_known_at_setup_and_its_indices_can_be_dropped(asked, kept):
    seen = []

    class Watching(pl.Callback):
        def setup(self, trainer, *_, **__):
            seen.append(keeps_predictions(trainer))

        def on_predict_batch_end(self, trainer, *_):
            keeper = seen_index_keeper(trainer, trainer.predict_dataloaders)
            seen.append(list(keeper.seen_batch_indices))
            forget_seen_indices(keeper)

    trainer = pl.Trainer(accelerator="cpu", callbacks=[Watching()], limit_predict_batches=2, **QUIET)
    assert (trainer.predict(BoringModel(), return_predictions=asked) is not None) == kept
    assert seen == [kept, [[0]], [[1]]]
