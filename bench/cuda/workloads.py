"""The calls that are timed, their inputs, and their exact results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch.nn.functional import logsigmoid, normalize


@dataclass(frozen=True)
class Shape:
    batch: int
    tokens: int
    key_heads: int
    value_heads: int
    key_dim: int = 128
    value_dim: int = 128

    def __str__(self) -> str:
        heads = f"{self.key_heads}/{self.value_heads}"
        return f"{self.batch}, {self.tokens}, {heads}, {self.key_dim}×{self.value_dim}"


# Qwen3.5's heads, whole and split over eight GPUs, then the Q-Delta paper's models.
PREFILL = [
    Shape(1, 8192, 16, 32),
    Shape(8, 4096, 16, 32),
    Shape(1, 32768, 2, 8),
    Shape(16, 2048, 6, 6, 128, 256),
    Shape(2, 16384, 6, 6, 128, 256),
    Shape(8, 4096, 6, 6, 256, 512),
]
PER_KEY = [Shape(1, 8192, 32, 32), Shape(8, 4096, 32, 32)]
F32 = Shape(1, 2048, 16, 32)
DECODE = [Shape(batch, 1, 16, 32) for batch in (1, 2, 4, 16, 64, 256)]


@dataclass
class Inputs:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor
    lam: torch.Tensor | None = None
    initial: torch.Tensor | None = None
    cu_seqlens: torch.Tensor | None = None
    l2norm: bool = field(default=False, kw_only=True)
    value_first: bool = field(default=False, kw_only=True)

    def state_shape(self) -> tuple[int, ...]:
        count = self.q.shape[0] if self.cu_seqlens is None else len(self.cu_seqlens) - 1
        sizes = (self.q.shape[3], self.v.shape[3])
        return (count, self.v.shape[2], *(sizes[::-1] if self.value_first else sizes))

    def leaves(self) -> tuple[torch.Tensor, ...]:
        """What has a gradient."""
        return (
            self.q,
            self.k,
            self.v,
            self.g,
            self.beta,
            *([] if self.lam is None else [self.lam]),
        )

    def least_bytes(self) -> int:
        """Every input read once, and the output and the final state written once."""
        tensors = (self.q, self.k, self.v, self.v, self.g, self.beta, self.lam, self.initial)
        final = 4 * torch.Size(self.state_shape()).numel()
        return final + sum(tensor.nbytes for tensor in tensors if tensor is not None)


def draw(shape: Shape, *, per_key: bool = False, initial: bool = False) -> Inputs:
    """Unit q and k in bf16, β in (0, 1), and a decay that halves the state in some 14 tokens."""
    torch.manual_seed(0)

    def normal(*sizes: int) -> torch.Tensor:
        return torch.randn(shape.batch, shape.tokens, *sizes, device="cuda")

    q, k = (normalize(normal(shape.key_heads, shape.key_dim), dim=-1).bfloat16() for _ in "qk")
    heads = shape.value_heads
    g = logsigmoid(normal(heads, shape.key_dim) if per_key else normal(heads)) / 16
    drawn = Inputs(q, k, normal(heads, shape.value_dim).bfloat16(), g, normal(heads).sigmoid())
    if initial:
        drawn.initial = torch.randn(drawn.state_shape(), device="cuda")
    return drawn


def with_gradients(
    output_of: Callable[[Inputs], torch.Tensor], x: Inputs, d_out: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """The output, and then the gradients of q, k, v, g and β, by autograd."""
    q, k, v, g, beta = leaves = [leaf.detach().requires_grad_() for leaf in x.leaves()]
    with torch.enable_grad():
        out = output_of(replace(x, q=q, k=k, v=v, g=g, beta=beta))
        return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(out.dtype))


def exact_gradients(x: Inputs, d_out: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return with_gradients(exact, Inputs(*(leaf.double() for leaf in x.leaves())), d_out)


def exact(inputs: Inputs) -> torch.Tensor:
    """The outputs of the gated delta rule from a zero state, token by token in f64."""
    group = inputs.v.shape[2] // inputs.k.shape[2]
    q, k = (tensor.double().repeat_interleave(group, dim=2) for tensor in (inputs.q, inputs.k))
    v, beta = inputs.v.double(), inputs.beta.double()
    alpha = inputs.g.double().exp().reshape(*beta.shape, -1, 1)
    state = v.new_zeros(inputs.state_shape())
    outputs = []
    for query, key, value, a, b in zip(*(x.unbind(1) for x in (q, k, v, alpha, beta)), strict=True):
        state = a * state
        z = b[..., None] * (value - (key[..., None] * state).sum(2))
        state = state + key[..., None] * z[:, :, None]
        outputs.append((query[..., None] * state).sum(2))
    return torch.stack(outputs, 1) / float(q.shape[3] ** 0.5)


def distance(got: torch.Tensor, want: torch.Tensor) -> float:
    """The relative error in the Frobenius norm."""
    return float((got.double() - want.double()).norm() / want.double().norm())
