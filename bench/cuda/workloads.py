"""The calls that are timed, and their inputs."""

import itertools
import math
import random
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

DEVICE = "cuda"

#: The arguments of `qdelta.forward` or `qdelta.advance`, by name. RWKV-7 has `a` and `b` too.
Inputs = dict[str, Any]

#: What each rule takes beside q, k and v.
RULES = {
    "linear attention": (),
    "simple GLA": ("g",),
    "GLA": ("g per key",),
    "DeltaNet": ("beta",),
    "GDN": ("g", "beta"),
    "KDA": ("g per key", "beta"),
    "Q-Delta": ("g", "beta", "lam"),
    "RWKV-7": ("a", "b"),
}

#: GLM-5 and Ling bound KDA's gate here, and cuDNN's kernel relies on it.
LOWEST_KEY_GATE = -5.0


@dataclass(frozen=True)
class Workload:
    """One call. A sequence of a single token is a decode step, and starts from a state."""

    rule: str
    batch: int
    tokens: int
    key_heads: int
    value_heads: int
    key_dim: int = 128
    value_dim: int = 128
    _: KW_ONLY
    dtype: torch.dtype = torch.bfloat16
    training: bool = False  #: forward and backward
    documents: bool = False  #: packed, with log-normal lengths whose median is 400
    time_innermost: bool = False
    value_first: bool = False  #: states of [N, Hv, V, K]

    def __str__(self) -> str:
        notes = {
            f"{self.key_dim}×{self.value_dim}": (self.key_dim, self.value_dim) != (128, 128),
            str(self.dtype).removeprefix("torch."): self.dtype != torch.bfloat16,
            "packed": self.documents,
            "time innermost": self.time_innermost,
            "V first": self.value_first,
            "training": self.training,
        }
        size = f"{self.rule} {self.batch} × {self.tokens}, {self.key_heads}/{self.value_heads}"
        return ", ".join([size, *itertools.compress(notes, notes.values())])


@dataclass(frozen=True)
class TrainedGates:
    """g and β of a trained model, as [tokens, heads]. They repeat to fill a larger call."""

    g: Tensor
    beta: Tensor

    @classmethod
    def load(cls, path: str) -> "TrainedGates":
        from safetensors.torch import load_file

        stored = load_file(path, device=DEVICE)
        for name in ("g", "beta"):
            if name not in stored or stored[name].dim() != 3 or not stored[name].numel():
                raise ValueError(f"{path} has no tensor {name} of [B, T, H]")
        return cls(*(stored[name].flatten(0, 1).float() for name in ("g", "beta")))

    def fill(self, name: str, workload: Workload, per_key: bool = False) -> Tensor:
        """Key c of head h gets the gate of head h + c, so that each head has fast and slow keys."""
        gate: Tensor = getattr(self, name)
        tokens = torch.arange(workload.batch * workload.tokens, device=DEVICE)
        heads = torch.arange(workload.value_heads, device=DEVICE)
        if per_key:
            gate = gate.clamp(min=LOWEST_KEY_GATE)
            heads = heads[:, None] + torch.arange(workload.key_dim, device=DEVICE)
        rows = gate[tokens.view(workload.batch, -1) % gate.shape[0]]
        return rows[:, :, heads % gate.shape[1]]


def bounds_of(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE)


def _document_lengths(tokens: int) -> list[int]:
    generator = random.Random(0)
    lengths = []
    while tokens > 0:
        lengths.append(min(tokens, math.ceil(generator.lognormvariate(math.log(400), 1))))
        tokens -= lengths[-1]
    return lengths


def state_shape(x: Inputs) -> tuple[int, ...]:
    count = len(x["cu_seqlens"]) - 1 if "cu_seqlens" in x else len(x["q"])
    sizes = x["q"].shape[3], x["v"].shape[3]
    return count, x["v"].shape[2], *(sizes[::-1] if x.get("state_layout") == "vk" else sizes)


def draw(w: Workload, trained: TrainedGates | None = None) -> Inputs:
    """Unit q and k. A random β is in (0, 1), and a random g halves the state in some 14 tokens."""
    torch.cuda.manual_seed(0)

    def normal(*sizes: int) -> Tensor:
        return torch.randn(w.batch, w.tokens, *sizes, device=DEVICE)

    def unit() -> Tensor:
        return normalize(normal(w.key_heads, w.key_dim), dim=-1).to(w.dtype)

    x: Inputs = {"q": unit(), "k": unit(), "v": normal(w.value_heads, w.value_dim).to(w.dtype)}
    if w.time_innermost:
        x = {n: t.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) for n, t in x.items()}
    gates = RULES[w.rule]
    if (per_key := "g per key" in gates) or "g" in gates:
        sizes = (w.value_heads, w.key_dim) if per_key else (w.value_heads,)
        x["g"] = trained.fill("g", w, per_key) if trained else logsigmoid(normal(*sizes)) / 16
    if "beta" in gates:
        x["beta"] = trained.fill("beta", w) if trained else normal(w.value_heads).sigmoid()
    if "lam" in gates:
        x["lam"] = normal(w.value_heads).sigmoid()
    if "a" in gates:  # as RWKV-7's layer forms them
        rate, decay = (normal(w.key_heads, w.key_dim).sigmoid().to(w.dtype) for _ in range(2))
        removed = unit()
        x |= {"g": -math.exp(-0.5) * decay, "a": -removed, "b": removed * rate}
    if w.documents:
        x["cu_seqlens"] = bounds_of(_document_lengths(w.tokens))
    if w.value_first:
        x["state_layout"] = "vk"
    if w.tokens == 1:
        x["initial_state"] = torch.randn(state_shape(x), device=DEVICE)
    return x
