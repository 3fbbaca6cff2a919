"""The tokens after the last bound of packed sequences.

The kernels do not read them, so they may hold NaN. Arithmetic in torch does read them, and would
turn their gradients of zero, and those of any parameter that they meet, into NaN.
"""

from typing import Any

import torch
from torch import Tensor


def zero_padding(tensor: Tensor, cu_seqlens: Any) -> Tensor:
    """[B, T, ...] with zeros in those tokens. Bad arguments are left for the kernels to refuse."""
    packed = isinstance(cu_seqlens, Tensor) and cu_seqlens.ndim == 1 and cu_seqlens.shape[0] > 0
    if not packed or tensor.ndim < 3:
        return tensor
    padding = torch.arange(tensor.shape[1], device=tensor.device) >= cu_seqlens[-1]
    return tensor.masked_fill(padding.view(tensor.shape[1], *[1] * (tensor.ndim - 2)), 0)
