"""A text as tokens, in a part to train on and a part to measure on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import ByteLevelBPETokenizer
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerFast

from qdelta._call import bad

Rows = NDArray[np.int64]

_PARTS = 400
_HELD_OUT_EVERY = 40
_PIECE = 100_000  #: characters that one thread encodes at a time
_PIECES_AT_ONCE = 64
_CHARACTERS_PER_USE = 10_000  #: a word that is used this often becomes a token
_END = "<|endoftext|>"


def _pieces(text: str, size: int = _PIECE) -> list[str]:
    return [text[start : start + size] for start in range(0, len(text), size)]


def split(text: str) -> tuple[str, str]:
    """What is held out is spread over the text, which may be several works end to end."""
    parts = _pieces(text, len(text) // _PARTS + 1)
    held_out = slice(_HELD_OUT_EVERY // 2, None, _HELD_OUT_EVERY)
    measured = "".join(parts[held_out])
    del parts[held_out]
    return "".join(parts), measured


def new_tokenizer(text: str, vocabulary: int, words: Sequence[str]) -> Any:
    """It treats `words` as common ones."""
    common = "".join(f" {word}" for word in words) * (len(text) // _CHARACTERS_PER_USE)
    bpe = ByteLevelBPETokenizer(unicode_normalizer="nfc")
    pieces = [*_pieces(text), common]
    bpe.train_from_iterator(pieces, vocabulary, special_tokens=[_END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token=_END)


def rows(tokenizer: Any, text: str, context: int, name: Path | str) -> Rows:
    """[n, context], without what is left over."""
    parts = [
        np.array(encoding.ids, np.int64)
        for stretch in tqdm(_pieces(text, _PIECES_AT_ONCE * _PIECE), "encoding", delay=2)
        for encoding in tokenizer.backend_tokenizer.encode_batch_fast(_pieces(stretch))
    ]
    if (count := sum(map(len, parts))) < context:
        raise bad(str(name), f"{context} tokens or more, for --context", count)
    return np.concatenate(parts)[: count - count % context].reshape(-1, context)
