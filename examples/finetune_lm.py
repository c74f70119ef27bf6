"""Fine-tune a language model on a file's lines: python finetune_lm.py texts.txt --devices 2xcpu

Kill it at any point, and run the same command again on any number of devices. It goes on from its last checkpoint, and
ends with the weights of an uninterrupted run on one device. With `--strategy distplug_fsdp`, each device holds a part
of the model. Under torchrun, pass `--devices auto`.
"""

import argparse
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_distplug as dp

STRATEGIES = {
    "distplug": dp.DistPlugStrategy,
    "distplug_fsdp": partial(dp.DistPlugModelParallelStrategy, save_distributed_checkpoint=False),
}


class LanguageModel(pl.LightningModule):
    def __init__(self, name, lr):
        super().__init__()
        self.lr = lr
        self.net = AutoModelForCausalLM.from_pretrained(name).train()  # with dropout
        self.net.get_input_embeddings().requires_grad_(False)

    def training_step(self, batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        loss, tokens = self.net(**batch, labels=labels).loss, (labels[:, 1:] != -100).sum()
        self.log("loss", loss, batch_size=tokens, prog_bar=True)
        return {"loss": loss, "num_items": tokens}  # the loss is a mean over tokens, and batches have different numbers

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.SGD(trained, self.lr, momentum=0.9)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def make_loader(texts, name, batch_size):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(lines):
        return dict(tokenizer(lines, padding=True, truncation=True, max_length=128, return_tensors="pt"))

    # Texts of like lengths then share a micro-batch, which has little padding.
    return dp.with_lengths(DataLoader(texts, batch_size, shuffle=True, collate_fn=collate), list(map(len, texts)))


def main(argv=None, **trainer_options):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path, help="one text on each line")
    parser.add_argument("--devices", default="2xcpu")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="one of the GPT-2 family")
    parser.add_argument("--batch-size", type=int, default=8, help="of all devices together")
    parser.add_argument("--micro-batch-size", type=int, default=4, help="what one device takes at a time")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--save-every", type=float, default=60, help="in seconds")
    parser.add_argument("--out", type=Path, default="finetuned", help="the checkpoint's folder")
    parser.add_argument("--strategy", default="distplug", choices=STRATEGIES)
    args = parser.parse_args(argv)

    pl.seed_everything(0)
    texts = [line for line in args.texts.read_text(encoding="utf-8").splitlines() if line.strip()]
    model = LanguageModel(args.model, args.lr)
    strategy = STRATEGIES[args.strategy](exact_train=True, micro_batch_size=args.micro_batch_size)
    options = {"strategy": strategy, "logger": False, "enable_checkpointing": False, **trainer_options}
    options["callbacks"] = [dp.Preemptible(args.out, every=args.save_every), *options.get("callbacks", [])]
    trainer = dp.DistPlugTrainer(devices=args.devices, max_epochs=args.epochs, gradient_clip_val=1.0, **options)
    trainer.fit(model, make_loader(texts, args.model, args.batch_size), ckpt_path="last")
    weights = get_model_state_dict(model.net, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if trainer.is_global_zero:
        model.net.save_pretrained(args.out / "model", state_dict=weights)
    return model


if __name__ == "__main__":
    main()
