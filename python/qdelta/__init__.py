"""Linear attention, DeltaNet, Gated DeltaNet and Q-Delta, on NumPy arrays and torch tensors."""

import importlib
from typing import TYPE_CHECKING

from qdelta import _native, fla, ssm
from qdelta._check import KindReport, Report, Support, assert_correct, check
from qdelta._explain import KernelReport, explain
from qdelta._kernels import advance, backward, forward
from qdelta._native import Error, SlowKernelWarning, has_cuda, instruction_set
from qdelta._patch import Patch, patch_fla, patch_transformers, unpatch_fla, unpatch_transformers
from qdelta._trace import Trace, trace
from qdelta._verify import Verification, check_results, check_stages, stages, verify

__version__ = _native.version

__all__ = [
    "Error",
    "KernelReport",
    "KindReport",
    "Patch",
    "Report",
    "SlowKernelWarning",
    "Support",
    "Trace",
    "Verification",
    "advance",
    "assert_correct",
    "backward",
    "check",
    "check_results",
    "check_stages",
    "explain",
    "fla",
    "forward",
    "has_cuda",
    "instruction_set",
    "patch_fla",
    "patch_transformers",
    "ssm",
    "stages",
    "trace",
    "unpatch_fla",
    "unpatch_transformers",
    "verify",
]

if TYPE_CHECKING:
    from qdelta import distributed as distributed
    from qdelta import lm as lm
    from qdelta import nn as nn
    from qdelta import onnx as onnx
    from qdelta import ops as ops
    from qdelta import serving as serving
else:

    def __getattr__(name):
        """Imports the modules that may need torch on first use."""
        if name in ("distributed", "lm", "memory", "nn", "onnx", "ops", "serving"):
            return importlib.import_module(f"qdelta.{name}")
        raise AttributeError(f"module 'qdelta' has no attribute {name!r}")
