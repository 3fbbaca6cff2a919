"""Our versions of the functions that transformers' layers call, by the stock parameters' names.

Layers pass on every keyword of the model, so each function takes some that it does not need.
Packed sequences come as `cu_seqlens`, `cu_seq_lens_q` or `seq_idx`, depending on the model and on
the data collator.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qdelta._call import Call, bad
from qdelta._convolution import spread_positions
from qdelta._layer_kernel import layer_kernel
from qdelta._patch._discovery import innermost
from qdelta._patch._plan import Function, precisions


def _first_tokens(seq_idx: Tensor, rows: int, tokens: int) -> Tensor:
    """[B, T]: where a packed sequence follows another."""
    if seq_idx.shape != (rows, tokens):
        raise bad("seq_idx", f"[B, T] = [{rows}, {tokens}]", list(seq_idx.shape))
    return seq_idx.diff(prepend=seq_idx[:, :1]) != 0


def kept_apart(call: Call, bounds: Tensor | None, seq_idx: Tensor | None) -> Call:
    """Without bounds, a decay to zero ends each sequence. That leaves one state for each row."""
    if bounds is None and seq_idx is None:
        return call
    # The convolution counts the bounds back from the last token, so they have to reach it.
    eager = not torch.compiler.is_compiling()
    if eager and bounds is not None and bounds.is_cpu and bounds[-1] != call.q.shape[1]:
        raise bad("cu_seq_lens_q", f"bounds that end at T = {call.q.shape[1]}", bounds.tolist())
    if bounds is not None or seq_idx is None:
        return call._replace(cu_seqlens=bounds)
    first = _first_tokens(seq_idx, *call.g.shape[:2])
    first = first.view(*first.shape, *[1] * (call.g.ndim - 2))
    return call._replace(g=call.g.masked_fill(first, -math.inf))


def with_precision(call: Call) -> Call:
    """Products in bf16, if the patch asks for them and the layer runs in bf16 on the CPU."""
    if call.v.dtype == torch.bfloat16 and call.v.is_cpu and precisions[-1:] == ["bf16"]:
        return call._replace(precision="bf16")
    return call


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    seq_idx: Tensor | None = None,
    **model_keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet and KDA, chunked or recurrent."""
    call = Call(
        query, key, value, g=g, beta=beta, initial_state=initial_state,
        l2norm=use_qk_l2norm_in_kernel,
    )  # fmt: skip
    call = kept_apart(call, cu_seq_lens_q if cu_seqlens is None else cu_seqlens, seq_idx)
    out, state = layer_kernel(with_precision(call), bool(output_final_state))
    return out if out.dtype == query.dtype else out.to(query.dtype), state


def _spread(
    shape: torch.Size, gap: int, bounds: Tensor | None, seq_idx: Tensor | None
) -> tuple[Tensor, int] | None:
    """Each column's place, [B, T], once sequences have `gap` zeros between them; and the length.

    The cache may have put earlier columns before the first sequence.
    """
    rows, _, length = shape
    if bounds is not None and rows == 1:
        positions = spread_positions(bounds + (length - bounds[-1]), length, gap)
        return positions[None], length + gap * (bounds.shape[0] - 1)
    if seq_idx is None:
        return None
    first = _first_tokens(seq_idx, rows, min(seq_idx.shape[-1], length))
    sequence = pad(first, (length - first.shape[1], 0)).cumsum(1)
    positions = torch.arange(length, device=sequence.device) + gap * sequence
    return positions, length + gap * int(sequence.max())


def convolution_around(stock: Function) -> Function:
    """The stock convolution, with zeros between packed sequences to keep one out of the next."""
    plain = innermost(stock)

    def convolution(
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        cu_seq_lens_q: Tensor | None = None,
        seq_idx: Tensor | None = None,
        **model_keywords: Any,
    ) -> Any:
        # On the CPU the stock wrapper may pick a package that needs a GPU.
        convolve = plain if hidden_states.is_cpu else stock
        options: dict[str, Any] = {"weight": weight, "bias": bias, "activation": activation}
        options |= {} if dilation == 1 else {"dilation": dilation}
        gap = (weight.shape[-1] - 1) * dilation
        spread = _spread(hidden_states.shape, gap, cu_seq_lens_q, seq_idx)
        if spread is None:
            return convolve(hidden_states, **options)
        positions, length = spread[0][:, None].expand_as(hidden_states), spread[1]
        columns = hidden_states.new_zeros(*hidden_states.shape[:2], length)
        return convolve(columns.scatter(2, positions, hidden_states), **options).gather(
            2, positions
        )

    return convolution
