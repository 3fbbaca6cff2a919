"""The models, and their training."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Linear, Module, functional

from qdelta.memory.experiment import _task
from qdelta.nn import QDelta

WIDTH, LAYERS, HEADS, HEAD_DIM = 32, 2, 2, 16
MAX_LOAD, MAX_FILLER = 32, 192
TOKENS_PER_STEP = 1024
LEARNING_RATE = 0.01

# By the name in files: the name in reports, and the layer's keywords.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "linear": ("Linear attention", {"rule": "linear"}),
    "gla": ("GLA", {"rule": "linear", "decay": "key"}),
    "deltanet": ("DeltaNet", {"rule": "deltanet"}),
    "gdn": ("Gated DeltaNet", {"rule": "gdn"}),
    "qdelta": ("Q-Delta", {"rule": "qdelta"}),
    "qdelta-fixed": ("Q-Delta, λ = 0.5", {"rule": "qdelta", "lam": 0.5}),
}


def parameter_count(module: Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@torch.no_grad()
def _start_near_recall(mixer: QDelta) -> None:
    """Keys start as the queries of the token before. From a random start, models stay at chance
    for a time that depends on the seed, and a short run would measure that luck."""
    query, key, _ = mixer.qkv_proj.weight.chunk(3)
    key.copy_(query)
    query_taps, key_taps, value_taps = mixer.conv_weight.mul_(0.25).chunk(3)
    query_taps[:, -1] += 1
    key_taps[:, -2] += 1
    value_taps[:, -1] += 1


def _mixer(variant: str) -> QDelta:
    mixer = QDelta(WIDTH, HEADS, HEAD_DIM, expand_v=1, **VARIANTS[variant][1])
    if mixer.decay != "none":
        # The layer's own start suits many heads. Of two, both may forget within a few tokens.
        torch.nn.init.constant_(mixer.A_log, -2)
    _start_near_recall(mixer)
    return mixer


def _normed(hidden: Tensor) -> Tensor:
    return functional.rms_norm(hidden, (WIDTH,))


class Block(Module):
    """A mixer, and an MLP that takes up the parameters which the mixer's gates leave."""

    PARAMETERS = 8800

    def __init__(self, variant: str) -> None:
        super().__init__()
        self.mixer = _mixer(variant)
        inner = round((self.PARAMETERS - parameter_count(self.mixer)) / (2 * WIDTH))
        self.up = Linear(WIDTH, inner, bias=False)
        self.down = Linear(inner, WIDTH, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.mixer(_normed(hidden))
        out: Tensor = hidden + self.down(functional.silu(self.up(_normed(hidden))))
        return out


class RecallModel(Module):
    """From tokens [B, T] to the logits of the values, [B, T, VALUES]."""

    def __init__(self, variant: str) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(_task.VOCABULARY, WIDTH)
        self.blocks = torch.nn.Sequential(*(Block(variant) for _ in range(LAYERS)))
        self.answer = Linear(WIDTH, _task.VALUES, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.answer(_normed(self.blocks(self.embedding(tokens))))
        return logits


def _lesson(rng: np.random.Generator, done: float) -> tuple[Tensor, Tensor]:
    """Loads and lengths grow over the first half of training. Short contexts are commoner."""
    reach = min(1 / 8 + 7 / 4 * done, 1)
    load = int(rng.integers(1, round(reach * MAX_LOAD), endpoint=True))
    length = 2 * load + round(reach * MAX_FILLER * rng.random() ** 2)
    return _task.batch(rng, TOKENS_PER_STEP // (length + load), load, length)


def train(variant: str, seed: int, steps: int) -> RecallModel:
    """One seed gives every variant the same data."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    model = RecallModel(variant)
    matrices = [p for name, p in model.named_parameters() if p.ndim > 1 and "bias" not in name]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min((step + 1) / 30, 1, (steps - step) / (0.3 * steps))
        tokens, answers = _lesson(rng, step / steps)
        logits = model(tokens)[:, -answers.shape[1] :]
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(logits.flatten(0, 1), answers.flatten()))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return model.eval()
