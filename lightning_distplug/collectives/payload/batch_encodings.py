"""The `BatchEncoding` of Hugging Face's tokenizers. Beside its entries, it holds each sample's tokens."""

import sys
from typing import Any


def is_batch_encoding(node: Any) -> bool:
    module = sys.modules.get("transformers.tokenization_utils_base")  # never imported for our sake
    return module is not None and isinstance(node, module.BatchEncoding)


def extra_children(node: Any) -> list[tuple[str, Any]]:
    return [(".encodings", node.encodings)] if is_batch_encoding(node) and node.encodings is not None else []


def refilled(container: Any, children: list[Any]) -> Any:
    """The children are the entries, and then the encodings if it has any."""
    entries = dict(zip(container, children, strict=False))
    fresh = type(container)(entries, n_sequences=getattr(container, "n_sequences", None))  # a pickle loses that
    if len(children) > len(entries):
        fresh.__setstate__({"encodings": children[-1]})  # unlike the constructor, this takes any value
    return fresh
