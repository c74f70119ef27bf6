"""Embed each line of a file with a pretrained sentence encoder. `embed_texts.yaml` runs it into Parquet."""

import re
from pathlib import Path

import lightning.pytorch as pl
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import lightning_distplug as dp

PIECES = re.compile(r"\w+|\S")  # closer to the tokens than characters are


class TextEmbedder(pl.LightningModule):
    """The mean of a text's token vectors, at unit length.

    Args:
        name: A sentence encoder's name on Hugging Face, or its folder.
        max_tokens: Longer texts are cut.
    """

    def __init__(self, name: str = "sentence-transformers/all-MiniLM-L6-v2", max_tokens: int = 256):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.encoder = AutoModel.from_pretrained(name)
        self.max_tokens = max_tokens

    def predict_step(self, texts):
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt")
        vectors = self.encoder(**tokens.to(self.device)).last_hidden_state
        sums = (vectors * tokens["attention_mask"][..., None]).sum(dim=1)
        return {"text": texts, "embedding": nn.functional.normalize(sums, dim=1)}


class Lines(pl.LightningDataModule):
    """The lines of a text file. A row's `index` is its line's number, from 0.

    Args:
        path: A UTF-8 file.
        batch_size: Lines in a batch.
    """

    def __init__(self, path: str, batch_size: int = 32):
        super().__init__()
        self.path, self.batch_size = path, batch_size

    def predict_dataloader(self):
        with Path(self.path).open(encoding="utf-8-sig") as file:
            lines = [line.removesuffix("\n") for line in file]
        # Lines of like lengths share a batch, which has little padding. The outputs keep the file's order.
        lengths = [len(PIECES.findall(line)) for line in lines]
        return dp.with_lengths(DataLoader(lines, batch_size=self.batch_size), lengths)
