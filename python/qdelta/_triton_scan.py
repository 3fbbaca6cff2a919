"""Mamba's recurrence, as Triton kernels that never store its decays.

    h_t = α_t h_{t−1} + Δ_t x_t B_t,    α_t = exp(Δ_t A),    y_t = h_t · C_t

A program takes a few channels of one group in one row. It walks along the row in tiles of
[tokens, channels, keys], and keeps the state before each tile for the backward pass.
"""

# mypy: allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHANNELS = 8


@triton.jit
def _compose(a: tl.tensor, b: tl.tensor, then_a: tl.tensor, then_b: tl.tensor) -> tuple[Any, Any]:
    """Of two maps h → a h + b."""
    return a * then_a, b * then_a + then_b


@triton.jit
def _axes(
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's row and group, its channels and its keys, and a mask for each of those."""
    row, group = tl.program_id(0).to(tl.int64) // GROUPS, tl.program_id(0) % GROUPS
    own = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :, None]
    key = tl.arange(0, KEY_BLOCK)[None, None, :]
    return row, group, group * WIDTH + own, key, own < WIDTH, key < KEYS


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A token past the end has Δ = 0, and leaves the state as it is."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _of_token(tile: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, tile, 0.0), 0, keep_dims=True)


@triton.jit
def _forward(
    x: tl.tensor, dt: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, initial: tl.tensor,
    y: tl.tensor, final: tl.tensor, starts: tl.tensor, tokens: tl.tensor, GROUPS: tl.constexpr,
    WIDTH: tl.constexpr, KEYS: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, group, channel, key, is_channel, is_key = _axes(GROUPS, WIDTH, KEYS, CHANNELS, KEY_BLOCK)
    entry, is_entry, size = channel * KEYS + key, is_channel & is_key, GROUPS * WIDTH * KEYS
    rate, state = _read(A + entry, is_entry), _read(initial + row * size + entry, is_entry)
    within, tiles = tl.arange(0, TOKENS)[:, None, None], tl.cdiv(tokens, TOKENS)
    for tile in range(tiles):
        tl.store(starts + (row * tiles + tile) * size + entry, state, is_entry)
        token, is_token = row * tokens + tile * TOKENS + within, tile * TOKENS + within < tokens
        value, is_value = token * GROUPS * WIDTH + channel, is_token & is_channel
        shared, is_shared = (token * GROUPS + group) * KEYS + key, is_token & is_key
        step = _read(dt + value, is_value)
        write = step * _read(x + value, is_value) * _read(B + shared, is_shared)
        decay, h = tl.associative_scan((tl.exp(step * rate), write), 0, _compose)
        h += decay * state
        tl.store(y + value, tl.sum(h * _read(C + shared, is_shared), 2, keep_dims=True), is_value)
        state = _of_token(h, within == TOKENS - 1)
    tl.store(final + row * size + entry, state, is_entry)


@triton.jit
def _backward(
    x: tl.tensor, dt: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, starts: tl.tensor,
    grad_y: tl.tensor, grad_final: tl.tensor, grad_x: tl.tensor, grad_dt: tl.tensor,
    parts_A: tl.tensor, parts_B: tl.tensor, parts_C: tl.tensor, grad_initial: tl.tensor,
    tokens: tl.tensor, GROUPS: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr,
    TOKENS: tl.constexpr, CHANNELS: tl.constexpr, KEY_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """G_t = α_{t+1} G_{t+1} + ∂y_t C_t is the gradient of h_t, and so of the token's write."""
    row, group, channel, key, is_channel, is_key = _axes(GROUPS, WIDTH, KEYS, CHANNELS, KEY_BLOCK)
    entry, is_entry, size = channel * KEYS + key, is_channel & is_key, GROUPS * WIDTH * KEYS
    rate, later = _read(A + entry, is_entry), _read(grad_final + row * size + entry, is_entry)
    within, tiles = tl.arange(0, TOKENS)[:, None, None], tl.cdiv(tokens, TOKENS)
    grad_rate = tl.zeros_like(rate)
    part = tl.program_id(1).to(tl.int64) * tl.num_programs(0) * tokens * KEYS
    for from_end in range(tiles):
        tile = tiles - 1 - from_end
        token, is_token = row * tokens + tile * TOKENS + within, tile * TOKENS + within < tokens
        value, is_value = token * GROUPS * WIDTH + channel, is_token & is_channel
        shared, is_shared = (token * GROUPS + group) * KEYS + key, is_token & is_key
        step, own_x = _read(dt + value, is_value), _read(x + value, is_value)
        own_B, grad_out = _read(B + shared, is_shared), _read(grad_y + value, is_value)

        # kept = α_t h_{t−1} has its own scan, since h_t less the write would cancel.
        before, follows = value - GROUPS * WIDTH, within > 0
        written = _read(dt + before, is_value & follows) * _read(x + before, is_value & follows)
        written = written * _read(B + shared - GROUPS * KEYS, is_shared & follows)
        alpha = tl.exp(step * rate)
        decay, kept = tl.associative_scan((alpha, alpha * written), 0, _compose)
        kept += decay * _read(starts + (row * tiles + tile) * size + entry, is_entry)
        h = kept + step * own_x * own_B

        has_next = (within + 1 < TOKENS) & (tile * TOKENS + within + 1 < tokens) & is_channel
        next_alpha = tl.exp(_read(dt + value + GROUPS * WIDTH, has_next) * rate)
        read = grad_out * _read(C + shared, is_shared)
        decay, G = tl.associative_scan((next_alpha, read), 0, _compose, reverse=True)
        G += decay * later
        later = _of_token(alpha * G, within == 0)

        grad_g, along_B = G * kept, tl.sum(G * own_B, 2, keep_dims=True)
        grad_rate += tl.sum(grad_g * step, 0, keep_dims=True)
        through_decay = tl.sum(grad_g * rate, 2, keep_dims=True)
        tl.store(grad_x + value, step * along_B, is_value)
        tl.store(grad_dt + value, own_x * along_B + through_decay, is_value)
        tl.store(parts_B + part + shared, tl.sum(G * (step * own_x), 1, keep_dims=True), is_shared)
        tl.store(parts_C + part + shared, tl.sum(h * grad_out, 1, keep_dims=True), is_shared)
    tl.store(parts_A + row * size + entry, grad_rate, is_entry)
    tl.store(grad_initial + row * size + entry, later, is_entry)


def _launch(kernel: triton.JITFunction, tensors: list[Tensor], tile_tokens: int) -> None:
    (rows, tokens, groups, width), keys = tensors[0].shape, tensors[3].shape[3]
    key_block = triton.next_power_of_2(keys)
    warps = min(max(_CHANNELS * key_block // 32, 1), 16)
    kernel[rows * groups, triton.cdiv(width, _CHANNELS)](
        *tensors, tokens, groups, width, keys, tile_tokens, _CHANNELS, key_block, num_warps=warps
    )


def forward(inputs: list[Tensor], results: list[Tensor], tile_tokens: int) -> None:
    """Writes y, the final state and the state before each tile. Every tensor is contiguous."""
    _launch(_forward, inputs + results, tile_tokens)


def backward(given: list[Tensor], tile_tokens: int) -> list[Tensor]:
    """The gradients of x, Δ, A, B, C and the initial state. Every tensor is contiguous."""
    x, dt, A, B, C, _, _, grad_final = given
    grad_x, grad_dt, parts_A, grad_initial = map(torch.empty_like, (x, dt, grad_final, grad_final))
    parts = grad_final.new_empty(2, triton.cdiv(x.shape[3], _CHANNELS), *B.shape)
    _launch(_backward, [*given, grad_x, grad_dt, parts_A, *parts, grad_initial], tile_tokens)
    sums = (
        part.sum(0).to(like.dtype) for part, like in zip((parts_A, *parts), (A, B, C), strict=True)
    )
    return [grad_x, grad_dt, *sums, grad_initial]
