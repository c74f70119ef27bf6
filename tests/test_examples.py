import copy
import csv
import os
import sys

import pytest
import torch
import torch.distributed as dist

from lightning_distplug.cli import DistPlugCLI
from tests.commands import EXAMPLES, example
from tests.ranks import run_ranks


def devices():
    return f"{dist.get_world_size()}xcpu"


@pytest.mark.slow
def test_moco_with_a_resnet_ends_at_the_same_weights_on_one_two_and_three_ranks(tmp_path):
    def fit(epochs, *flags, scored=None):
        example("moco_resnet")
        sys.argv[1:] = []
        os.chdir(tmp_path)
        small = ["--data.images=24", "--data.batch_size=24", "--model.queue_size=32", "--trainer.logger=false"]
        small += ["--trainer.strategy.micro_batch_size=8", f"--trainer.devices={devices()}"]
        config = ["--config", str(EXAMPLES / "moco_resnet.yaml"), f"--trainer.max_epochs={epochs}"]
        cli = DistPlugCLI(args=["fit", *config, *small, *flags], save_config_callback=None)
        assert len(cli.model.bank) == 24
        weights = copy.deepcopy(cli.model.state_dict())
        if scored is not None:  # so early, rounding in the weights changes an image's neighbours
            cli.model.load_state_dict(scored)
            cli.trainer.validate(cli.model, cli.datamodule)
        return None if dist.get_rank() else (weights, cli.trainer.callback_metrics["knn_accuracy"])

    first, _ = run_ranks(2, fit, 1, deadline=240)[0]
    resumed = run_ranks(3, fit, 2, "--ckpt_path=moco_checkpoints/last.ckpt", deadline=240)[0]
    whole = run_ranks(1, fit, 2, scored=resumed[0], deadline=240)[0]
    names = [name for name in first if name.startswith("encoder_q.0") and name.endswith(("weight", "bias"))]
    early, ours, expected = (
        torch.cat([each[name].flatten() for name in names]) for each in (first, resumed[0], whole[0])
    )
    assert 11e6 < len(ours) < 11.3e6
    assert torch.dist(ours, expected) < 1e-2 * torch.dist(early, expected)
    torch.testing.assert_close(resumed, whole, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_pretrained_classifier_writes_the_same_file_on_one_and_three_ranks(tmp_path):
    from huggingface_hub import snapshot_download

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    try:
        folder = snapshot_download(
            name, allow_patterns=["config.json", "tokenizer_config.json", "vocab.txt", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    verdicts = {"POSITIVE": 'a "wonderful", moving film', "NEGATIVE": "dull and far too long"}
    labels = ["POSITIVE" if index % 3 else "NEGATIVE" for index in range(17)]
    texts = [f"{'truly ' * (index * 5 % 7)}{verdicts[label]}" for index, label in enumerate(labels)]
    (tmp_path / "in.txt").write_text("\n".join(texts))

    def score(out):
        example("score_texts").main([str(tmp_path / "in.txt"), str(out), "--devices", devices(), "--model", folder])

    for ranks in (1, 3):
        run_ranks(ranks, score, tmp_path / f"{ranks}.csv", deadline=240)
    written = (tmp_path / "3.csv").read_text()
    assert written == (tmp_path / "1.csv").read_text()
    assert [(row["text"], row["label"]) for row in csv.DictReader(written.splitlines())] == list(
        zip(texts, labels, strict=True)
    )


def test_a_contrastive_loss_trains_as_on_one_device():
    def train():
        return example("contrastive_loss").main(devices()).state_dict()

    torch.testing.assert_close(run_ranks(3, train), run_ranks(1, train) * 3)


@pytest.mark.slow
def test_a_clip_style_model_has_the_same_validation_loss_on_one_two_and_three_ranks():
    losses = [
        each for ranks in (1, 2, 3) for each in run_ranks(ranks, lambda: example("clip_digits").main(devices(), 2))
    ]
    assert losses == [pytest.approx(losses[0], abs=1e-4)] * 6
    assert losses[0] < 3.2  # chance is about 3.85


def test_point_clouds_learn_to_match_their_voxels():
    first, later = run_ranks(2, lambda: [example("point_clouds").main(devices(), epochs) for epochs in (1, 6)])[0]
    assert later < first / 2
