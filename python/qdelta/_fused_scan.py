"""Mamba's recurrence as one operator on a GPU.

The one recurrence would need its decays in memory, and they are K times the size of x.
"""

from typing import Any

import torch
from torch import Tensor

from qdelta import _fusion

_TILE_TOKENS = 16
_MOST_KEYS = 128


def can_fuse(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> bool:
    states = [] if state is None else [state]
    return _fusion.can_fuse(x, dt, A, B, C, *states) and A.shape[-1] <= _MOST_KEYS


def scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns y, which is like x, and the final state in float32.

    Args:
        x, dt: [batch, T, groups, channels].
        A: [groups, channels, K].
        B, C: [batch, T, groups, K].
        state: [batch, groups, channels, K].
    """
    if state is None:
        state = x.new_zeros(x.shape[0], *A.shape)
    y, final, _ = _scan(x, dt, A, B, C, state.float())
    return y, final


def _blank_results(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    tiles = (x.shape[1] + _TILE_TOKENS - 1) // _TILE_TOKENS
    starts = state.new_empty(x.shape[0], tiles, *A.shape)
    return x.new_empty(x.shape), state.new_empty(state.shape), starts


def _blank_gradients(given: list[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (*given[:5], given[-1])]


@torch.library.custom_op("qdelta::selective_scan", mutates_args=())
def _scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    from qdelta import _triton_scan

    results = _blank_results(x, dt, A, B, C, state)
    inputs = [tensor.contiguous() for tensor in (x, dt, A, B, C, state)]
    with torch.cuda.device(x.get_device()):
        _triton_scan.forward(inputs, list(results), _TILE_TOKENS)
    return results


@torch.library.custom_op("qdelta::selective_scan_backward", mutates_args=())
def _gradients(given: list[Tensor]) -> list[Tensor]:
    """From x, Δ, A, B, C, the state before each tile, and the gradients of the two results."""
    from qdelta import _triton_scan

    with torch.cuda.device(given[0].get_device()):
        return _triton_scan.backward([tensor.contiguous() for tensor in given], _TILE_TOKENS)


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(*inputs[:5], output[2])


def _differentiate(ctx: Any, grad_y: Tensor, grad_final: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    return tuple(_gradients([*ctx.saved_tensors, grad_y, grad_final]))


_scan.register_fake(_blank_results)
_gradients.register_fake(_blank_gradients)
_scan.register_autograd(_differentiate, setup_context=_save_inputs)
