"""One step of training. On a GPU it is compiled, and replayed as a CUDA graph."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qdelta.experiments._tasks import TASKS

_STEPS_BEFORE_CAPTURE = 2


def mixed_precision(device: str) -> torch.autocast:
    """A CUDA graph cannot hold autocast's cache of weights."""
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False)


def _losses(model: Any, hidden: Tensor, ids: Tensor, marks: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of the loss and the counts of tokens: for the text, and for each task's answers."""
    targets = functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()
    logits = model.lm_head(hidden).flatten(0, 1).float()
    losses = functional.cross_entropy(logits, targets, reduction="none")
    kinds = functional.pad(marks[:, 1:], (0, 1), value=-1).flatten()
    of_kind = kinds == torch.arange(1 + len(TASKS), device=ids.device)[:, None]
    return (losses * of_kind).sum(1), of_kind.sum(1)


def _optimizer(model: torch.nn.Module, device: str) -> torch.optim.Optimizer:
    """Only matrices decay. The rate is a tensor, so that a graph sees it change."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        (matrices if parameter.ndim > 1 and "bias" not in name else others).append(parameter)
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    rate = torch.zeros((), device=device)
    return torch.optim.AdamW(groups, rate, (0.9, 0.95), fused=True, capturable=device == "cuda")


class Step:
    """A small model's kernels take less time than Python needs to launch them one by one."""

    def __init__(self, model: Any, answer_weight: float, device: str) -> None:
        self.model, self.optimizer = model, _optimizer(model, device)
        self._answer_weight, self._device, self._losses = answer_weight, device, _losses
        self._taken = 0
        if device == "cuda":
            for block in model.model.layers:
                block.compile(dynamic=False)
            self._losses = torch.compile(_losses, dynamic=False)
            self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            self._graph = torch.cuda.CUDAGraph()

    def __call__(self, batch: Tensor, rate: float) -> Tensor:
        """From ids and marks, [2, B, T]: the gradient's norm, the sums of the loss, and the counts.

        On a GPU it returns before they are known.
        """
        for group in self.optimizer.param_groups:
            group["lr"].fill_(rate)
        if self._device != "cuda":
            return self._update(batch)
        self._taken += 1
        if self._taken > _STEPS_BEFORE_CAPTURE + 1:
            self._batch.copy_(batch)
        else:
            self._batch: Tensor = batch.to(self._device)
        if self._taken <= _STEPS_BEFORE_CAPTURE:
            return self._warm_up()
        if self._taken == _STEPS_BEFORE_CAPTURE + 1:
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._result = self._update(self._batch)
        self._graph.replay()
        return self._result

    def _warm_up(self) -> Tensor:
        """Compiles, and allocates the optimiser's moments, on the stream that will be captured."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = self._update(self._batch)
        torch.cuda.synchronize()
        return result

    def _update(self, batch: Tensor) -> Tensor:
        ids, marks = batch
        with mixed_precision(self._device):
            hidden = self.model.model(ids).last_hidden_state
            sums, counts = self._losses(self.model, hidden, ids, marks)
        ((sums[0] + self._answer_weight * sums[1:].sum()) / ids.numel()).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.cat([norm[None], sums.detach(), counts])
