"""The functions that `patch_transformers` installs, each made from the stock one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qdelta import _native
from qdelta._call import Call
from qdelta._convolution import spread_positions
from qdelta._layer_kernel import layer_kernel
from qdelta._patch import plain_torch

Function = Callable[..., Any]


def _can_serve_on_cuda(*tensors: Tensor | None) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    if not (given[0].is_cuda and _native.has_cuda):
        return False
    # Without tensor cores, our backward pass is slower than the stock one.
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
    return not training or all(vector.element_size() == 2 for vector in given[:3])


def _recurrence(stock: Function) -> Function:
    def recurrence(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **model_keywords: Any,
    ) -> Any:
        tensors = (query, key, value, g, beta, initial_state)
        if not query.is_cpu and not _can_serve_on_cuda(*tensors):
            return stock(
                query,
                key,
                value,
                g=g,
                beta=beta,
                initial_state=initial_state,
                output_final_state=output_final_state,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
                **model_keywords,
            )
        # Layers pass on every keyword of the model. Kimi-Linear does not rename the bounds.
        bounds = model_keywords.get("cu_seqlens")
        if bounds is None:
            bounds = model_keywords.get("cu_seq_lens_q")
        l2norm = use_qk_l2norm_in_kernel
        call = Call(query, key, value, g, beta, None, None, initial_state, bounds, None, l2norm)
        out, state = layer_kernel(call, bool(output_final_state))
        return out if out.dtype == query.dtype else out.to(query.dtype), state

    def chunked(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,
        *args: Any,
        **keywords: Any,
    ) -> Any:
        return recurrence(query, key, value, g, beta, *args, **keywords)

    takes_chunk_size = "chunk_size" in inspect.signature(plain_torch(stock)).parameters
    return chunked if takes_chunk_size else recurrence


def _convolution(stock: Function) -> Function:
    plain = plain_torch(stock)

    def convolution(hidden_states: Tensor, weight: Tensor, *args: Any, **keywords: Any) -> Any:
        bounds = keywords.get("cu_seq_lens_q")
        if bounds is None or hidden_states.shape[0] != 1:
            chosen = plain if hidden_states.is_cpu else stock
            return chosen(hidden_states, weight, *args, **keywords)
        # Zeros between packed sequences keep one out of the next. The cache may have put
        # earlier columns before the first.
        _, channels, length = hidden_states.shape
        gap = weight.shape[-1] - 1
        positions = spread_positions(bounds + (length - bounds[-1]), length, gap)
        spread = hidden_states.new_zeros(1, channels, length + gap * (bounds.shape[0] - 1))
        spread = spread.index_copy(2, positions, hidden_states)
        return plain(spread, weight, *args, **keywords).index_select(2, positions)

    return convolution


def _convolution_step(stock: Function) -> Function:
    plain = plain_torch(stock)

    def convolution_step(hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
        return (plain if hidden_states.is_cpu else stock)(hidden_states, *args, **keywords)

    return convolution_step


# The parameters that each stock function has to have, and what makes its replacement.
Kind = tuple[tuple[str, ...], Callable[[Function], Function]]
_STATES = ("initial_state", "output_final_state")
_FILTER = ("weight", "bias", "activation")
RECURRENCE: Kind = (
    ("query", "key", "value", "g", "beta", *_STATES, "use_qk_l2norm_in_kernel"),
    _recurrence,
)
CONVOLUTIONS: dict[str, Kind] = {
    "causal_conv1d_fn": (("hidden_states", *_FILTER), _convolution),
    "causal_conv1d_update": (("hidden_states", "conv_state", *_FILTER), _convolution_step),
}
