"""Our version of the scan that transformers' Mamba layers call for a prompt."""

from typing import Any

from torch import Tensor

from qdelta import _fusion, ssm
from qdelta._patch._mamba2 import time_step, with_skip_and_gate
from qdelta._patch._replacement import Arguments
from qdelta._raw_gates import widen


def selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **model_keywords: Any,
) -> Any:
    """Time is the last axis. The two `use_` flags only choose among the stock algorithms."""
    x = widen(hidden_states.mT.contiguous())
    dt = time_step(dt.mT.contiguous(), delta_bias, delta_softplus)
    out, state = ssm.mamba(x, dt, A, B.mT, C.mT)
    out = with_skip_and_gate(out, x, D, None if z is None else z.mT).mT
    return (out, state) if return_last_state else out


def obstacle(arguments: Arguments) -> str:
    x = arguments["hidden_states"]
    return "" if x.is_cpu or _fusion.can_fuse(x) else "Mamba on a GPU needs Triton, and no float64"
