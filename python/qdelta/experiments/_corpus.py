"""A text as tokens, in a part to train on and a part to measure on."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import ByteLevelBPETokenizer
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerFast

from qdelta._call import bad

Rows = NDArray[np.int64]

_HELD_OUT = 0.05
_PIECE = 100_000  #: characters that are encoded at a time
_END = "<|endoftext|>"


def split(text: str) -> tuple[str, str]:
    """The end is held out."""
    cut = round((1 - _HELD_OUT) * len(text))
    return text[:cut], text[cut:]


def _pieces(text: str) -> list[str]:
    return [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]


def new_tokenizer(text: str, vocabulary: int) -> Any:
    bpe = ByteLevelBPETokenizer(unicode_normalizer="nfc")
    bpe.train_from_iterator(_pieces(text), vocabulary, special_tokens=[_END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token=_END)


def rows(tokenizer: Any, text: str, context: int, name: Path | str) -> Rows:
    """[n, context], without what is left over."""
    pieces = tqdm(_pieces(text), "encoding", delay=2)
    parts = [np.array(tokenizer.encode(piece), np.int64) for piece in pieces]
    if (count := sum(map(len, parts))) < context:
        raise bad(str(name), f"{context} tokens or more, for --context", count)
    return np.concatenate(parts)[: count - count % context].reshape(-1, context)
