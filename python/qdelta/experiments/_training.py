"""Models of equal size, and their training."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from qdelta import lm
from qdelta.experiments import _tasks
from qdelta.experiments._corpus import Rows
from qdelta.experiments._settings import RULES, Compare
from qdelta.experiments._step import Step
from qdelta.memory._command import whole

SECONDS_BETWEEN_CHECKPOINTS = 60.0
_WARM_UP = 0.05
_CURRICULUM = 0.5  #: the share of training in which facts move away from their questions
_POINTS = 40

#: The loss in equal stretches of training: on the text, and on each task's answers.
Curves = dict[str, list[float]]


def _attention(settings: Compare) -> dict[str, Any]:
    """In the middle block, with heads of up to 64."""
    heads = settings.width // math.gcd(settings.width, 64)
    return {"attention_layers": [settings.layers // 2], "num_attention_heads": heads}


def config(rule: str, settings: Compare, tokenizer: Any) -> lm.QDeltaConfig:
    """The MLP makes up for a rule's gates, in steps of 8, to match Q-Delta's parameters."""

    def with_mlp(name: str, inner: int) -> lm.QDeltaConfig:
        keys = 3 * settings.width // (4 * settings.heads)
        own = {"head_dim": keys} | RULES[name][1]
        if name == "hybrid":
            own |= _attention(settings)
        return lm.QDeltaConfig(
            vocab_size=len(tokenizer),
            hidden_size=settings.width,
            num_hidden_layers=settings.layers,
            intermediate_size=inner,
            num_heads=settings.heads,
            expand_v=2 * keys / own["head_dim"],
            max_position_embeddings=settings.context,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
            **own,
        )

    inner = 8 * math.ceil(settings.width / 3)
    with torch.device("meta"):
        own, wanted = (
            lm.QDeltaForCausalLM(with_mlp(name, inner)).num_parameters()
            for name in (rule, "qdelta")
        )
    per_step = 8 * 3 * settings.width * settings.layers
    return with_mlp(rule, inner + 8 * round((wanted - own) / per_step))


class Trainer:
    def __init__(self, settings: Compare, tokenizer: Any, rows: Rows, device: str) -> None:
        self.settings, self.tokenizer, self.rows, self.device = settings, tokenizer, rows, device
        self._facts = _tasks.Facts(tokenizer)

    def train(self, rule: str, seed: int, checkpoint: Path) -> tuple[Any, Curves]:
        """Goes on from the checkpoint, if any. Raises FloatingPointError if training diverges."""
        torch.manual_seed(seed)
        model = lm.QDeltaForCausalLM(config(rule, self.settings, self.tokenizer)).to(self.device)
        step, steps = Step(model, self.settings.answer_weight, self.device), self.settings.steps
        history: list[list[float]] = []
        if checkpoint.exists():
            history, weights, moments = torch.load(checkpoint, self.device, weights_only=True)
            model.load_state_dict(weights)
            step.optimizer.load_state_dict(moments)
        first, order, saved = len(history), self._order(seed), time.monotonic()
        batch = self._batch(order, seed, first)
        with tqdm(range(first, steps), checkpoint.stem, steps, initial=first, delay=2) as progress:
            for number in progress:
                pending = step(batch, self._rate(number))
                batch = self._batch(order, seed, number + 1)  # while the GPU works
                norm, *losses = pending.tolist()
                if not math.isfinite(norm):
                    raise FloatingPointError(f"the gradient of step {number + 1} is not finite")
                history.append(losses)
                progress.set_postfix_str(f"loss {losses[0] / batch[0].numel():.3f}", refresh=False)
                if time.monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS:
                    with whole(checkpoint) as partial:
                        state = history, model.state_dict(), step.optimizer.state_dict()
                        torch.save(state, partial)
                    saved = time.monotonic()
        return model.eval(), _curves(history)

    def _order(self, seed: int) -> Rows:
        """[steps, batch]: the numbers of rows. One seed gives every rule the same."""
        rng, count = np.random.default_rng(seed), self.settings.steps * self.settings.batch
        epochs = [rng.permutation(len(self.rows)) for _ in range(0, count, len(self.rows))]
        return np.concatenate(epochs)[:count].reshape(-1, self.settings.batch)

    def _batch(self, order: Rows, seed: int, number: int) -> torch.Tensor:
        rng = np.random.default_rng([seed, 1, number])
        ids = self.rows[order[number % len(order)]].astype(np.int64)
        marks, spread = np.zeros_like(ids), min(number / len(order) / _CURRICULUM, 1)
        for n in np.flatnonzero(rng.random(len(ids)) < self.settings.fact_share):
            ids[n], marks[n] = self._facts.among(rng, ids[n], spread)
        return torch.from_numpy(np.stack([ids, marks]))

    def _rate(self, number: int) -> float:
        done = (number + 1) / self.settings.steps
        share = min(done / _WARM_UP, 1) * (0.55 + 0.45 * math.cos(math.pi * done))
        return share * self.settings.learning_rate


def _curves(history: list[list[float]]) -> Curves:
    """From each step's sums and counts. NaN where a stretch had no such token."""
    stretches = np.array_split(np.array(history), min(len(history), _POINTS))
    sums, counts = np.split(np.array([stretch.sum(0) for stretch in stretches]).T, 2)
    means = sums / np.where(counts > 0, counts, math.nan)
    return dict(zip(["text", *_tasks.TASKS], means.round(4).tolist(), strict=True))
