"""Whether one of the package's Triton kernels may serve a tensor.

Triton comes with torch on Linux, and is imported only when such a kernel runs.
"""

import importlib.util

import torch
from torch import Tensor

from qdelta._tracing import is_exporting, is_traced

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def is_compiled() -> bool:
    """By `torch.compile`, and not for export."""
    return torch.compiler.is_compiling() and not is_exporting()


def can_fuse(*tensors: Tensor) -> bool:
    """The kernels compute in float32. Exporters and transforms need plain operators."""
    device = tensors[0].device
    fit = all(
        t.device == device and t.is_floating_point() and t.dtype != torch.float64 and t.numel() > 0
        for t in tensors
    )
    return _HAS_TRITON and device.type == "cuda" and fit and (is_compiled() or not is_traced())
