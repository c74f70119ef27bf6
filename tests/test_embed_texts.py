"""The example that embeds texts into Parquet, with the real sentence encoder."""

import contextlib
import io
import os
import re
import sys

import pytest
import torch

import lightning_distplug as dp
from lightning_distplug.cli import main
from tests.commands import ROOT
from tests.outputs.support import kill_once_written, on_disk
from tests.ranks import RankFailure, run_ranks

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ["A dog chases its ball in the park", "Bond yields fell after the bank's report"]
TEXTS = [f"{TOPICS[number % 2]}{', again' * (number % 5)} \u2013 {number}" for number in range(61)]


@pytest.mark.slow
def test_three_ranks_survive_a_kill_and_equal_one_device(tmp_path):
    from huggingface_hub import snapshot_download

    try:
        encoder = snapshot_download(NAME, allow_patterns=["config.json", "token*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    texts = tmp_path / "texts.txt"
    texts.write_text("\n".join(TEXTS), encoding="utf-8")

    def command(folder, devices, dies=False):
        sys.argv[1:] = []
        os.chdir(tmp_path)  # each run meets what the earlier ones left
        sys.path.insert(0, str(ROOT / "examples"))
        from embed_texts import TextEmbedder

        computed, step = [], TextEmbedder.__dict__["predict_step"]

        def watched(self, batch):
            if dies and len(computed) == 8:
                kill_once_written(folder, 24)
            computed.extend(batch)
            return step(self, batch)

        flags = [
            f"--model.name={encoder}",
            f"--data.path={texts}",
            "--data.batch_size=4",
            f"--trainer.devices={devices}",
        ]
        flags += [f"--trainer.callbacks.folder={folder}", "--trainer.callbacks.rows_per_file=8"]
        TextEmbedder.predict_step = watched
        with contextlib.redirect_stdout(io.StringIO()) as screen:
            main(["predict", "--config", str(ROOT / "examples" / "embed_texts.yaml"), *flags])
        TextEmbedder.predict_step = step
        return computed, re.findall(r"(\d+/\d+) \[", screen.getvalue())

    with pytest.raises(RankFailure, match="ended with code -9"):
        run_ranks(3, command, tmp_path / "three", "3xcpu", dies=True, deadline=240)
    missing = [text for number, text in enumerate(TEXTS) if number not in on_disk(tmp_path / "three")]
    assert len(missing) == 37

    computed, bars = zip(*run_ranks(3, command, tmp_path / "three", "3xcpu", deadline=240), strict=True)
    run_ranks(1, command, tmp_path / "one", "cpu", deadline=240)
    assert sorted(text for rank in computed for text in rank) == sorted(missing)
    assert (bars[0][0], bars[0][-1], bars[1], bars[2]) == ("24/61", "61/61", [], [])
    (three,), (one,) = dp.read_outputs(tmp_path / "three"), dp.read_outputs(tmp_path / "one")
    assert three["text"] == one["text"] == TEXTS
    torch.testing.assert_close(three["embedding"], one["embedding"])
    nearest = (three["embedding"] @ three["embedding"][:2].T).argmax(dim=1)
    assert nearest.tolist() == [number % 2 for number in range(61)]
