"""Label each line of a file with a pretrained classifier. The result is the same on any number of ranks.

python score_texts.py reviews.txt labels.csv --devices 3xcpu
"""

import argparse
import csv
from pathlib import Path

import lightning.pytorch as pl
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lightning_distplug as dp

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class TextScorer(pl.LightningModule):
    def __init__(self, name, texts, out):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.classifier = AutoModelForSequenceClassification.from_pretrained(name)
        self.texts, self.out = texts, out

    def predict_dataloader(self):
        # Texts of like length share a batch, which saves padding. GatherOutputs restores the file's order.
        by_length = sorted(range(len(self.texts)), key=lambda index: len(self.texts[index]))
        return DataLoader(self.texts, batch_size=4, sampler=by_length, collate_fn=self.tokenize)

    def tokenize(self, texts):
        return self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")

    def predict_step(self, batch):
        probability, label = self.classifier(**batch).logits.softmax(1).max(1)
        return {"label": [self.classifier.config.id2label[each] for each in label.tolist()], "probability": probability}

    def on_outputs_gathered(self, outputs, stage, dataloader_idx):
        with self.out.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["text", "label", "probability"])
            probabilities = [f"{each:.4f}" for each in outputs["probability"].tolist()]
            writer.writerows(zip(self.texts, outputs["label"], probabilities, strict=True))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--devices", default="2xcpu")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    args = parser.parse_args(argv)
    model = TextScorer(args.model, args.texts.read_text(encoding="utf-8-sig").splitlines(), args.out)
    callbacks = [dp.GatherOutputs(dst="rank:0/cpu"), dp.RankLogging()]
    trainer = dp.DistPlugTrainer(devices=args.devices, strategy="distplug", callbacks=callbacks, logger=False)
    trainer.predict(model, return_predictions=False)


if __name__ == "__main__":
    main()
