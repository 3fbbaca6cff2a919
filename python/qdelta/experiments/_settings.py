"""What each command is told. A field is a flag."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from qdelta._call import bad

# By the name in flags and files: the name in reports, and the settings of `QDeltaConfig`.
RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "qdelta": ("Q-Delta", {}),
    "gdn": ("Gated DeltaNet", {"rule": "gdn"}),
    "authors": ("Authors' formula", {"variant": "transposed-gram"}),
    "deltanet": ("DeltaNet", {"rule": "deltanet"}),
    "mamba2": ("Mamba-2", {"rule": "linear", "decay": "head"}),
    "retnet": ("RetNet", {"rule": "linear", "decay": "fixed"}),
    "gla": ("GLA", {"rule": "linear", "decay": "key"}),
    "rwkv7": ("RWKV-7", {"rule": "rwkv7"}),
    "mamba": ("Mamba", {"rule": "mamba", "head_dim": 16}),
    "hybrid": ("Q-Delta with attention", {}),  # Its attention depends on the model's size.
    **{f"lam{lam:g}": (f"Q-Delta, λ = {lam:g}", {"lam": lam}) for lam in (0.2, 0.5, 0.8, 1.0)},
    "no-decay": ("Q-Delta, no decay", {"decay": "none"}),
}
# Each pair is reported as the first less the second.
COMPARISONS = {
    "Main comparisons": [("qdelta", "gdn"), ("authors", "gdn"), ("qdelta", "authors")],
    "Other comparisons": [("qdelta", r) for r in RULES if r not in ("qdelta", "gdn", "authors")],
}


def _flag(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Compare:
    """Trains models of each rule on a text, and compares their perplexity and recall."""

    tokens: int = _flag(20_000_000, "that each model trains on")
    width: int = _flag(512, "the hidden size")
    layers: int = _flag(3, "blocks")
    heads: int = _flag(6, "in each layer, with keys of 3/4 of the width in all")
    vocabulary: int = _flag(4096, "the most tokens that the tokenizer may have")
    context: int = _flag(1024, "tokens in a row of training, and of the perplexity")
    batch: int = _flag(8, "rows in a step")
    learning_rate: float = _flag(1.5e-3, "at its peak")
    fact_share: float = _flag(0.5, "of the training rows, which get facts and questions")
    answer_weight: float = _flag(8.0, "of an answer's tokens in the loss, where others have 1")
    prompts: int = _flag(128, "for each figure of recall")
    lengths: Sequence[int] = _flag((256, 512, 1024, 2048, 4096), "tokens after the needle")
    load: int = _flag(32, "facts in a context that has an overwritten one")
    updates: Sequence[int] = _flag((3, 15), "times that the fact is overwritten")
    distances: Sequence[int] = _flag((512, 2048), "tokens after its latest value")

    def __post_init__(self) -> None:
        if 3 * self.width % (4 * self.heads):
            raise bad(
                "--heads", f"a divisor of 3/4 of the width, {self.width * 0.75:g}", self.heads
            )
        if self.vocabulary < 257:
            raise bad("--vocabulary", "257 or more, to hold every byte", self.vocabulary)
        if self.context < 64:
            raise bad("--context", "64 or more", self.context)
        if not 0 < self.learning_rate < float("inf"):
            raise bad("--learning-rate", "a positive number", self.learning_rate)
        if not 0 <= self.answer_weight < float("inf"):
            raise bad("--answer-weight", "0 or more", self.answer_weight)
        if not 0 <= self.fact_share <= 1:
            raise bad("--fact-share", "0 to 1", self.fact_share)

    @property
    def steps(self) -> int:
        return -(-self.tokens // (self.batch * self.context))


@dataclass(frozen=True)
class Protocol:
    """Finds where a model keeps the facts of its context, by intervening in its states."""

    development: int = _flag(16, "sources on which heads are chosen")
    sources: int = _flag(128, "for each figure")
    load: int = _flag(4, "facts in a context")
    distance: int = _flag(256, "tokens between the fact and the question")
    loads: Sequence[int] = _flag((1, 4, 16), "for the table of load against distance")
    distances: Sequence[int] = _flag((256, 1024), "for that table")
    batch: int = _flag(16, "questions in a run of the model")


@dataclass(frozen=True)
class Dynamics:
    """Measures βa, drift, cosine and the kernels' bf16 error on a model's own tensors."""

    passages: int = _flag(16, "from the start of the text")
    context: int = _flag(1024, "tokens in each")
