"""A short causal convolution that continues from a history, over packed or padded batches.

Each sequence is laid out right after its history of W − 1 tokens, and one plain convolution runs
over the whole.
"""

import torch
from torch import Tensor


def spread_positions(cu_seqlens: Tensor, tokens: int, gap: int) -> Tensor:
    """Where each packed token goes when every sequence has `gap` places before it."""
    token = torch.arange(tokens, device=cu_seqlens.device)
    sequence = torch.searchsorted(cu_seqlens[1:-1].long().contiguous(), token, right=True)
    return token + gap * (sequence + 1)


def _sum_of_shifts(stream: Tensor, weight: Tensor) -> Tensor:
    """A compiler fuses this with its neighbours, which it cannot do with cuDNN's convolution."""
    tokens = stream.shape[1] - weight.shape[1] + 1
    first, *rest = (stream[:, n : n + tokens] * tap for n, tap in enumerate(weight.unbind(1)))
    return sum(rest, first).to(stream.dtype)


def _convolve(stream: Tensor, weight: Tensor) -> Tensor:
    """[B, W − 1 + T, C] to [B, T, C]. conv2d keeps channels innermost, which conv1d cannot."""
    if stream.shape[1] < weight.shape[-1]:
        return stream[:, :0]
    if stream.is_cuda and torch.compiler.is_compiling():
        return _sum_of_shifts(stream, weight)
    image = stream.transpose(1, 2).unsqueeze(2)
    result = torch.nn.functional.conv2d(image, weight[:, None, None], groups=weight.shape[0])
    return result.squeeze(2).transpose(1, 2)


def _packed(x: Tensor, weight: Tensor, history: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    sequences, gap, channels = history.shape
    tokens = x.shape[1]
    # The kernel is the one to refuse bad bounds; here they only have to stay in range.
    bounds = bounds.long().clamp(0, tokens)
    positions = spread_positions(bounds, tokens, gap)
    steps = torch.arange(sequences * gap, device=x.device).view(sequences, gap)
    stream = x.new_zeros(tokens + sequences * gap, channels)
    stream = stream.index_copy(0, (bounds[:-1, None] + steps).flatten(), history.flatten(0, 1))
    stream = stream.index_copy(0, positions, x[0])
    out = _convolve(stream[None], weight).index_select(1, positions - gap)
    return out, stream[bounds[1:, None] + steps]


def _padded(x: Tensor, weight: Tensor, history: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    gap = history.shape[1]
    # Padding moves to the front of each row, ahead of the history.
    kept = torch.nn.functional.pad(mask.to(torch.int8), (gap, 0), value=1)
    order = kept.argsort(dim=1, stable=True)
    stream = torch.cat([history, x], 1).take_along_dim(order[..., None], 1)
    positions = (order.argsort(dim=1)[:, gap:] - gap).clamp_min(0)
    out = _convolve(stream, weight).take_along_dim(positions[..., None], 1)
    return out, stream[:, x.shape[1] :]


def causal_convolution(
    x: Tensor, weight: Tensor, history: Tensor, cu_seqlens: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """From x [B, T, C], weight [C, W] and history [N, W − 1, C]: the output and the new history."""
    if cu_seqlens is not None:
        return _packed(x, weight, history, cu_seqlens)
    if mask is not None:
        return _padded(x, weight, history, mask)
    stream = torch.cat([history, x], 1)
    return _convolve(stream, weight), stream[:, x.shape[1] :]
