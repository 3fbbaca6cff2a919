"""The layer's convolution and SiLU as one operator, for `torch.compile` on a GPU.

The compiler's own backward pass would go over the activations four times.
"""

from typing import Any

import torch
from torch import Tensor

from qdelta import _fusion


def can_fuse(x: Tensor, weight: Tensor) -> bool:
    return _fusion.is_compiled() and _fusion.can_fuse(x) and weight.shape[1] == 4


def _blank_parts(x: Tensor, weight: Tensor, keys: int) -> list[Tensor]:
    return [x.new_empty(*x.shape[:2], width) for width in (keys, keys, x.shape[2] - 2 * keys)]


def _blank_gradients(x: Tensor, weight: Tensor, grad_parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


@torch.library.custom_op("qdelta::silu_of_convolution", mutates_args=())
def silu_of_convolution(x: Tensor, weight: Tensor, keys: int) -> list[Tensor]:
    """From x [B, T, C] with no history, and weight [C, 4]: q and k of `keys` channels, and v."""
    from qdelta import _triton_convolution

    parts = _blank_parts(x, weight, keys)
    with torch.cuda.device(x.get_device()):
        _triton_convolution.forward(x.contiguous(), weight.contiguous(), parts)
    return parts


@torch.library.custom_op("qdelta::silu_of_convolution_backward", mutates_args=())
def _gradients(x: Tensor, weight: Tensor, grad_parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    from qdelta import _triton_convolution

    grad_parts = [part.contiguous() for part in grad_parts]
    with torch.cuda.device(x.get_device()):
        return _triton_convolution.backward(x.contiguous(), weight.contiguous(), grad_parts)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, grad_parts: list[Tensor]) -> tuple[Tensor | None, ...]:
    return *_gradients(*ctx.saved_tensors, grad_parts), None


silu_of_convolution.register_fake(_blank_parts)
_gradients.register_fake(_blank_gradients)
silu_of_convolution.register_autograd(_differentiate, setup_context=_save_inputs)
