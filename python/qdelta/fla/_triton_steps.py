"""DPLR's steps, as Triton kernels that read and write each tensor once.

    q   k   v   g   x                 q   k   v   g      x
    0   b   0   g   −a / exp(g)       0   e   0   −∞ e   −a
    q   k   v   0   0                 0   b   0   g      −e
                                      q   k   v   0      0

The three steps have spare keys, of which e is the first. A program takes a block of one token's
entries, over all heads.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

_TILING = {"BLOCK": 1024, "num_warps": 4}


@triton.jit
def _places(
    HEADS: tl.constexpr, OWN: tl.constexpr, PADDED: tl.constexpr, STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The block's offsets and mask in its token, those in its first step, and where e is 1."""
    token, entry = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, index, exists = entry // PADDED, entry % PADDED, entry < HEADS * PADDED
    own, first = (token * HEADS + head) * OWN + index, token * STEPS * HEADS * PADDED + entry
    return own, exists & (index < OWN), first, exists, index == OWN


@triton.jit
def _raised(g: tl.tensor, lowest: tl.tensor) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(g < lowest, lowest, g)


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor, g: tl.tensor,
    lowest: tl.tensor, step_q: tl.tensor, step_k: tl.tensor, step_v: tl.tensor, step_g: tl.tensor,
    step_x: tl.tensor, HEADS: tl.constexpr, KEYS: tl.constexpr, PADDED: tl.constexpr,
    VALUES: tl.constexpr, STEPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    own, is_own, first, exists, e = _places(HEADS, KEYS, PADDED, STEPS, BLOCK)
    decaying, last = first + (STEPS - 2) * HEADS * PADDED, first + (STEPS - 1) * HEADS * PADDED
    decay, x = _read(g + own, is_own), -_read(a + own, is_own)
    if STEPS == 2:
        decay = _raised(decay, lowest)
        x *= tl.exp(-decay)
    else:
        tl.store(step_q + first, 0.0, exists)
        tl.store(step_k + first, tl.where(e, 1.0, 0.0), exists)
        tl.store(step_g + first, tl.where(e, float("-inf"), 0.0), exists)
        tl.store(step_x + decaying, tl.where(e, -1.0, 0.0), exists)
    tl.store(step_x + first, x, exists)
    tl.store(step_q + decaying, 0.0, exists)
    tl.store(step_k + decaying, _read(b + own, is_own), exists)
    tl.store(step_g + decaying, decay, exists)
    tl.store(step_q + last, _read(q + own, is_own), exists)
    tl.store(step_k + last, _read(k + own, is_own), exists)
    tl.store(step_g + last, 0.0, exists)
    tl.store(step_x + last, 0.0, exists)

    own, is_own, first, exists, e = _places(HEADS, VALUES, VALUES, STEPS, BLOCK)
    for step in tl.static_range(STEPS - 1):
        tl.store(step_v + first + step * HEADS * VALUES, 0.0, exists)
    tl.store(step_v + first + (STEPS - 1) * HEADS * VALUES, _read(v + own, exists), exists)


@triton.jit
def _backward(
    a: tl.tensor, g: tl.tensor, step_q: tl.tensor, step_k: tl.tensor, step_v: tl.tensor,
    step_g: tl.tensor, step_x: tl.tensor, lowest: tl.tensor, grad_q: tl.tensor, grad_k: tl.tensor,
    grad_v: tl.tensor, grad_a: tl.tensor, grad_b: tl.tensor, grad_g: tl.tensor, HEADS: tl.constexpr,
    KEYS: tl.constexpr, PADDED: tl.constexpr, VALUES: tl.constexpr, STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """From the gradients of the steps. With two, ∂a = −∂x / α, and g gets −a ∂a through x."""
    own, is_own, first, _, _ = _places(HEADS, KEYS, PADDED, STEPS, BLOCK)
    decaying, last = first + (STEPS - 2) * HEADS * PADDED, first + (STEPS - 1) * HEADS * PADDED
    of_a, of_g = -_read(step_x + first, is_own), _read(step_g + decaying, is_own)
    if STEPS == 2:
        decay = _read(g + own, is_own)
        of_a *= tl.exp(-_raised(decay, lowest))
        of_g = tl.where(decay < lowest, 0.0, of_g - _read(a + own, is_own) * of_a)
    tl.store(grad_a + own, of_a, is_own)
    tl.store(grad_g + own, of_g, is_own)
    tl.store(grad_b + own, _read(step_k + decaying, is_own), is_own)
    tl.store(grad_q + own, _read(step_q + last, is_own), is_own)
    tl.store(grad_k + own, _read(step_k + last, is_own), is_own)

    own, is_own, first, _, _ = _places(HEADS, VALUES, VALUES, STEPS, BLOCK)
    tl.store(grad_v + own, _read(step_v + first + (STEPS - 1) * HEADS * VALUES, is_own), is_own)


def _launch(
    kernel: triton.JITFunction, a: Tensor, steps: list[Tensor], *arguments: Tensor | float
) -> None:
    (rows, tokens, heads, keys), padded, values = a.shape, steps[0].shape[3], steps[2].shape[3]
    grid = rows * tokens, triton.cdiv(heads * max(padded, values), _TILING["BLOCK"])
    kernel[grid](*arguments, heads, keys, padded, values, steps[0].shape[1] // tokens, **_TILING)


def forward(inputs: list[Tensor], lowest: float, steps: list[Tensor]) -> None:
    """From q, k, v, a, b and g. Every tensor is contiguous."""
    _launch(_forward, inputs[3], steps, *inputs, lowest, *steps)


def backward(given: list[Tensor], lowest: float, gradients: list[Tensor]) -> None:
    """From a, g and the gradients of the steps. Every tensor is contiguous."""
    _launch(_backward, given[0], given[2:], *given, lowest, *gradients)
