"""Models of equal size, and their training."""

import dataclasses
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
from qdelta.memory._command import whole

SECONDS_BETWEEN_CHECKPOINTS = 60.0
_WARM_UP = 0.05


def config(rule: str, settings: Compare, tokenizer: Any) -> lm.QDeltaConfig:
    """The MLP makes up for a rule's gates, in steps of 8, to match Q-Delta's parameters."""

    def with_mlp(name: str, inner: int) -> lm.QDeltaConfig:
        return lm.QDeltaConfig(
            vocab_size=len(tokenizer),
            hidden_size=settings.width,
            num_hidden_layers=settings.layers,
            intermediate_size=inner,
            num_heads=settings.heads,
            head_dim=3 * settings.width // (4 * settings.heads),
            max_position_embeddings=settings.context,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
            **RULES[name][1],
        )

    inner = 8 * math.ceil(settings.width / 3)
    with torch.device("meta"):
        own, wanted = (
            lm.QDeltaForCausalLM(with_mlp(name, inner)).num_parameters()
            for name in (rule, "qdelta")
        )
    per_step = 8 * 3 * settings.width * settings.layers
    return with_mlp(rule, inner + 8 * round((wanted - own) / per_step))


@dataclasses.dataclass(frozen=True)
class Trainer:
    settings: Compare
    tokenizer: Any
    rows: Rows
    device: str

    def train(self, rule: str, seed: int, checkpoint: Path) -> Any:
        """Goes on from the checkpoint, if any. Raises FloatingPointError if training diverges."""
        torch.manual_seed(seed)
        model = lm.QDeltaForCausalLM(config(rule, self.settings, self.tokenizer)).to(self.device)
        optimizer, first = _optimizer(model), 0
        if checkpoint.exists():
            first, weights, moments = torch.load(checkpoint, self.device, weights_only=True)
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        steps, order, saved = self.settings.steps, self._order(seed), time.monotonic()
        with tqdm(range(first, steps), checkpoint.stem, steps, initial=first, delay=2) as progress:
            for step in progress:
                ids = self._batch(self.rows[order[step]], np.random.default_rng([seed, 1, step]))
                loss = self._step(model, optimizer, ids, step)
                progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                if time.monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS:
                    with whole(checkpoint) as partial:
                        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), partial)
                    saved = time.monotonic()
        return model.eval()

    def _order(self, seed: int) -> Rows:
        """[steps, batch]: the numbers of rows. One seed gives every rule the same."""
        rng, count = np.random.default_rng(seed), self.settings.steps * self.settings.batch
        epochs = [rng.permutation(len(self.rows)) for _ in range(0, count, len(self.rows))]
        return np.concatenate(epochs)[:count].reshape(-1, self.settings.batch)

    def _batch(self, rows: Rows, rng: np.random.Generator) -> torch.Tensor:
        for row in rows:
            if rng.random() < self.settings.fact_share:
                row[:] = _tasks.with_facts(rng, self.tokenizer, row)
        return torch.from_numpy(rows).to(self.device)

    def _step(
        self, model: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor, step: int
    ) -> float:
        done = (step + 1) / self.settings.steps
        share = min(done / _WARM_UP, 1) * (0.55 + 0.45 * math.cos(math.pi * done))
        for group in optimizer.param_groups:
            group["lr"] = share * self.settings.learning_rate
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            loss = model(ids, labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            raise FloatingPointError(f"the gradient of step {step + 1} is not finite")
        optimizer.step()
        return float(loss.detach())


def _optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    """Only matrices decay."""
    matrices: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for name, parameter in model.named_parameters():
        (matrices if parameter.ndim > 1 and "bias" not in name else others).append(parameter)
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
