"""SiLU of a causal convolution of width 4, as Triton kernels that read each tensor once.

    p_t = w_0 x_{t−3} + w_1 x_{t−2} + w_2 x_{t−1} + w_3 x_t,    y_t = p_t σ(p_t)

The channels of y are those of q, k and v, which are separate tensors. A program takes some
channels of one of them in several spans of tokens, and walks along each span with the last three
tokens in registers. It loads each token a step before it needs it.
"""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILING = {"TOKENS": 32, "SPANS": 2, "CHANNELS": 256, "num_warps": 4}


@triton.jit
def _channels(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's channels in q, k or v, that tensor's width, their indices in x, and a mask."""
    block, key_blocks = tl.program_id(1), tl.cdiv(KEYS, CHANNELS)
    part = tl.minimum(block // key_blocks, 2)
    if part == 0:
        tensor = q
    elif part == 1:
        tensor = k
    else:
        tensor = v
    width = tl.where(part < 2, KEYS, VALUES)
    own = (block - part * key_blocks) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return tensor + own, width, part * KEYS + own, own < width


@triton.jit
def _spans(
    rows: tl.tensor, tokens: tl.tensor, TOKENS: tl.constexpr, SPANS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For each span: its first token in the batch and in its row, and the length of that row."""
    span, per_row = tl.program_id(0) * SPANS + tl.arange(0, SPANS)[:, None], tl.cdiv(tokens, TOKENS)
    row, first = span // per_row, span % per_row * TOKENS
    return row.to(tl.int64) * tokens + first, first, tl.where(row < rows, tokens, 0)


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _taps(weight: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    return (
        _read(weight, mask),
        _read(weight + 1, mask),
        _read(weight + 2, mask),
        _read(weight + 3, mask),
    )


@triton.jit
def _history(x: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    return _read(x - 3 * stride, mask), _read(x - 2 * stride, mask), _read(x - stride, mask)


@triton.jit
def _forward(
    x: tl.tensor, weight: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, rows: tl.tensor,
    tokens: tl.tensor, KEYS: tl.constexpr, VALUES: tl.constexpr, TOKENS: tl.constexpr,
    SPANS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    y, width, channel, exists = _channels(q, k, v, KEYS, VALUES, CHANNELS)
    start, first, length = _spans(rows, tokens, TOKENS, SPANS)
    stride = 2 * KEYS + VALUES
    x, y = x + start * stride + channel, y + start * width
    w0, w1, w2, w3 = _taps(weight + 4 * channel, exists)
    x0, x1, x2 = _history(x, stride, exists & (first > 0) & (first < length))
    next_x = tl.load(x, exists & (first < length), 0.0)
    for t in range(TOKENS):
        x3, follows = next_x.to(tl.float32), exists & (first + t + 1 < length) & (t + 1 < TOKENS)
        next_x = tl.load(x + (t + 1) * stride, follows, 0.0)
        p = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        tl.store(y + t * width, p * tl.sigmoid(p), exists & (first + t < length))
        x0, x1, x2 = x1, x2, x3


@triton.jit
def _backward(
    x: tl.tensor, weight: tl.tensor, grad_q: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    grad_x: tl.tensor, sums: tl.tensor, rows: tl.tensor, tokens: tl.tensor, KEYS: tl.constexpr,
    VALUES: tl.constexpr, TOKENS: tl.constexpr, SPANS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """With d = ∂p:  ∂x_{t−3} = w_3 d_{t−3} + ⋯ + w_0 d_t,  and ∂w_i = Σ_t d_t x_{t−3+i}."""
    grad_y, width, channel, exists = _channels(grad_q, grad_k, grad_v, KEYS, VALUES, CHANNELS)
    start, first, length = _spans(rows, tokens, TOKENS, SPANS)
    stride = 2 * KEYS + VALUES
    x, grad_x = x + start * stride + channel, grad_x + start * stride + channel
    grad_y += start * width
    w0, w1, w2, w3 = _taps(weight + 4 * channel, exists)
    x0, x1, x2 = _history(x, stride, exists & (first > 0) & (first < length))
    # If these were one value, Triton would see no change in d0 = d1, and leave d0 out of the loop.
    d0, d1, d2 = tl.zeros_like(x0), tl.zeros_like(x0), tl.zeros_like(x0)
    sum0, sum1, sum2, sum3 = d0, d0, d0, d0
    next_x = tl.load(x, exists & (first < length), 0.0)
    next_grad = tl.load(grad_y, exists & (first < length), 0.0)
    for t in range(TOKENS + 3):
        x3, grad = next_x.to(tl.float32), next_grad.to(tl.float32)
        follows = exists & (first + t + 1 < length) & (t + 1 < TOKENS + 3)
        next_x = tl.load(x + (t + 1) * stride, follows, 0.0)
        next_grad = tl.load(grad_y + (t + 1) * width, follows, 0.0)
        p = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        sigmoid = tl.sigmoid(p)
        d3 = grad * sigmoid * (1 + p * (1 - sigmoid))
        complete = exists & (t >= 3) & (first + t - 3 < length)
        tl.store(grad_x + (t - 3) * stride, w3 * d0 + w2 * d1 + w1 * d2 + w0 * d3, complete)
        own = tl.where(t < TOKENS, d3, 0.0)  # The last three tokens belong to the next span.
        sum0, sum1, sum2, sum3 = sum0 + own * x0, sum1 + own * x1, sum2 + own * x2, sum3 + own * x3
        x0, x1, x2, d0, d1, d2 = x1, x2, x3, d1, d2, d3
    sums += tl.program_id(0).to(tl.int64) * 4 * stride + channel
    tl.store(sums, tl.sum(sum0, 0, keep_dims=True), exists)
    tl.store(sums + stride, tl.sum(sum1, 0, keep_dims=True), exists)
    tl.store(sums + 2 * stride, tl.sum(sum2, 0, keep_dims=True), exists)
    tl.store(sums + 3 * stride, tl.sum(sum3, 0, keep_dims=True), exists)


def _grid(parts: list[Tensor]) -> tuple[int, int]:
    rows, tokens, _ = parts[0].shape
    spans = rows * triton.cdiv(tokens, _TILING["TOKENS"])
    blocks = sum(triton.cdiv(part.shape[2], _TILING["CHANNELS"]) for part in parts)
    return triton.cdiv(spans, _TILING["SPANS"]), blocks


def forward(x: Tensor, weight: Tensor, parts: list[Tensor]) -> None:
    """Writes q, k and v. Every tensor is contiguous."""
    _forward[_grid(parts)](x, weight, *parts, *parts[0].shape, parts[2].shape[2], **_TILING)


def backward(x: Tensor, weight: Tensor, grad_parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the weight. Every tensor is contiguous."""
    grid, sizes = _grid(grad_parts), (*grad_parts[0].shape, grad_parts[2].shape[2])
    grad_x, sums = torch.empty_like(x), x.new_empty(grid[0], *weight.T.shape, dtype=torch.float32)
    _backward[grid](x, weight, *grad_parts, grad_x, sums, *sizes, **_TILING)
    return grad_x, torch.empty_like(weight).copy_(sums.sum(0).T)
