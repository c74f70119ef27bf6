"""Libraries that are too heavy for `make test`. `make test-frameworks` installs them and runs this."""

import importlib.util
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from tests.ranks import QUIET, run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("darts"), reason="`make test-frameworks` runs these")


def test_darts_fits_and_validates_through_pytorch_lightning():
    def fit():
        from darts import TimeSeries
        from darts.models import NLinearModel

        import lightning_distplug.pytorch_lightning  # noqa: F401

        ranks = {"devices": dist.get_world_size(), "strategy": "distplug"} if dist.is_initialized() else {"devices": 1}
        series = TimeSeries.from_values(np.sin(np.arange(120, dtype=np.float32) / 5))
        options = {**QUIET, "accelerator": "cpu", **ranks}
        scores = []
        for rate in (0, 0.01):  # with no learning, any rank count has the same model
            model = NLinearModel(
                8, 2, n_epochs=3, batch_size=4, random_state=0, optimizer_kwargs={"lr": rate}, pl_trainer_kwargs=options
            )
            model.fit(series[:80], val_series=series[80:])
            scores.append(model.trainer.callback_metrics["val_loss"].item())
        return scores

    ((untrained, _),) = run_ranks(1, fit, backend=None, deadline=300)
    first, *others = run_ranks(3, fit, deadline=300)
    assert others == [first] * 2
    assert first[0] == pytest.approx(untrained, abs=1e-6)
    assert first[1] < first[0] / 2


def test_pytorch_forecasting_predicts_one_devices_rows_and_files(tmp_path):
    def predict():
        import pandas as pd
        from pytorch_forecasting import Baseline, TimeSeriesDataSet

        rows = [{"series": each, "time": time, "value": float(each + time)} for each in range(12) for time in range(6)]
        data = TimeSeriesDataSet(
            pd.DataFrame(rows), "time", "value", ["series"], max_encoder_length=4, max_prediction_length=2
        )
        folder = tmp_path / str(dist.is_initialized())

        def run(**options):
            ranks = {"devices": 3, "strategy": dp.DistPlugStrategy(exact_predict=True)} if dist.is_initialized() else {}
            loader = data.to_dataloader(train=False, batch_size=2)
            return Baseline().predict(loader, trainer_kwargs={**QUIET, "accelerator": "cpu", **ranks}, **options)

        result = run(return_index=True)
        os.makedirs(folder, exist_ok=True)
        run(output_dir=str(folder))
        dp.gather([])
        files = {path.name: torch.load(path, weights_only=False).output.tolist() for path in folder.iterdir()}
        return result.output.tolist(), result.index["series"].tolist(), files

    (oracle,) = run_ranks(1, predict, backend=None, deadline=300)
    assert (len(oracle[0]), len(oracle[2])) == (12, 6)
    assert run_ranks(3, predict, deadline=300) == [oracle] * 3


@pytest.mark.parametrize("count", [23, 24])
def test_litdata_keeps_every_sample_or_asks(tmp_path, count):
    def write():
        from litdata.streaming import Cache

        cache = Cache(str(tmp_path), chunk_size=3)
        for index in range(count):
            cache[index] = {"id": index}
        cache.done()
        cache.merge()

    def run():
        from litdata import StreamingDataLoader, StreamingDataset

        from tests.libraries.reading import read

        def loader(batch_size=5, **options):
            return StreamingDataLoader(StreamingDataset(str(tmp_path), **options), batch_size=batch_size)

        for options in ({}, {"drop_last": True}):
            with pytest.raises(Exception, match=r"would lose samples.*drop_last=False.*exact_eval=False"):
                read(loader(**options))
        # Only 24 samples fill whole batches of four on every rank, so that the default loses none.
        return read(loader(drop_last=False)), read(loader(4, drop_last=None if count == 24 else False))

    run_ranks(1, write, backend=None, deadline=300)
    assert run_ranks(3, run, deadline=300)[0] == ((list(range(count)), []),) * 2
