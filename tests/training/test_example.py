"""The language model example, with the pretrained model cut to two layers."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from tests.commands import example
from tests.ranks import RankFailure, run_ranks
from tests.sharded.support import HAS_FSDP

NAME = "distilbert/distilgpt2"
WORDS = "the quick brown fox jumps over a lazy dog"


@pytest.mark.slow
def test_a_killed_run_resumes_on_three_ranks_and_ends_at_one_devices_weights(tmp_path):
    from huggingface_hub import snapshot_download

    try:
        files = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model.safetensors"]
        pretrained = snapshot_download(NAME, allow_patterns=files)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    # A text of one word has no token to predict.
    (tmp_path / "texts.txt").write_text("\n".join(" ".join(WORDS.split()[: 1 + 4 * at % 9]) for at in range(17)))

    def fit(folder, strategy="distplug", kill_at=None):
        steps = []

        def on_step(trainer, *_):
            steps.append(trainer.global_step)
            if trainer.global_step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

        arguments = [tmp_path / "texts.txt", "--model", tmp_path / "cut", "--out", tmp_path / folder, "--epochs", 1]
        arguments += ["--devices", f"{dist.get_world_size()}xcpu", "--batch-size", 5, "--lr", 0.1]
        arguments += ["--micro-batch-size", 2, "--strategy", strategy]
        arguments += ["--save-every", 1e-6 if kill_at else 600]
        options = {"callbacks": [LambdaCallback(on_train_batch_start=on_step)], "enable_progress_bar": False}
        example("finetune_lm").main(list(map(str, arguments)), **options)
        return steps, None if dist.get_rank() else weight_in(tmp_path / folder / "model")

    def weight_in(folder):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(folder).transformer.h[0].mlp.c_fc.weight.detach()

    def on_one_device():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        cut = AutoModelForCausalLM.from_pretrained(pretrained, n_layer=2)
        cut.save_pretrained(tmp_path / "cut")
        AutoTokenizer.from_pretrained(pretrained).save_pretrained(tmp_path / "cut")
        return weight_in(tmp_path / "cut"), fit("whole")[1]

    start, expected = run_ranks(1, on_one_device, deadline=400)[0]
    for strategy in ("distplug", "distplug_fsdp") if HAS_FSDP else ("distplug",):
        with pytest.raises(RankFailure, match=f"ended with code -{signal.SIGKILL.value}"):
            run_ranks(2, fit, strategy, strategy, kill_at=3, deadline=400)
        steps, resumed = run_ranks(3, fit, strategy, strategy, deadline=400)[0]
        assert steps == [3]
        assert torch.dist(resumed, expected) < 1e-3 * torch.dist(start, expected)
