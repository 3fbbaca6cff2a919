"""A call as ONNX's LinearAttention operator, for `torch.onnx.export`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qdelta import _numpy
from qdelta._call import PER_TOKEN, Call, bad, result_shapes, tensors_of
from qdelta._raw_gates import widen

#: ONNX Runtime's, whose operator takes what the standard one does.
DOMAIN = "com.microsoft"
_UPDATE_RULES = {
    (False, False): "linear",
    (True, False): "gated",
    (False, True): "delta",
    (True, True): "gated_delta",
}


def is_exporting() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def require_expressible(call: Call) -> None:
    for name in ("lam", "x", "cu_seqlens"):
        if getattr(call, name) is not None:
            raise bad(name, "none, because ONNX's LinearAttention has no such input", "a tensor")
    if call.variant != "none":
        raise bad("variant", "none, to export to ONNX", call.variant)
    if torch.float64 in (call.q.dtype, call.k.dtype, call.v.dtype):
        raise bad("v", "a type of ONNX's LinearAttention, like q and k", "float64")
    _require_valid(call)


def _require_valid(call: Call) -> None:
    """No kernel will see this call. The extension checks one like it, on a single token."""
    zeros: dict[str, Any] = {}
    for name, tensor in tensors_of(call, {}).items():
        leading = (1, 1) if name in PER_TOKEN else (1,)
        zeros[name] = np.zeros((*leading, *map(int, tensor.shape[len(leading) :])), np.float32)
    _numpy.explain(call._replace(**zeros, out_dtype=None), None, backward=False)


def _with_heads(tensor: Tensor, heads: int, head_map: str) -> Tensor:
    """[B, T, H, D] with its heads repeated to at least `heads`."""
    group = heads // tensor.shape[2]
    if group <= 1:
        return tensor
    if head_map == "tiled":
        return tensor.repeat(1, 1, group, 1)
    return tensor.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3)


def linear_attention(call: Call) -> tuple[Tensor, Tensor]:
    """In float32, because the operator has one type for vectors and gates. No raw gates."""
    require_expressible(call)
    q, k, v = (widen(tensor) for tensor in (call.q, call.k, call.v))
    heads = v.shape[2]
    if call.head_map == "tiled" and q.shape[2] > heads > 1:
        raise bad("head_map", "interleaved, to export more query heads than states", "tiled")
    if call.l2norm:
        q, k = (a * torch.rsqrt(a.square().sum(-1, keepdim=True) + 1e-6) for a in (q, k))
    q, k = (_with_heads(a, heads, call.head_map) for a in (q, k))
    g, beta, state = (
        a if a is None else a.float() for a in (call.g, call.beta, call.initial_state)
    )
    if call.rule == "linear" and beta is not None:
        v, beta = v * beta[..., None], None
    if state is not None and call.state_layout == "vk":
        state = state.mT

    out_shape, state_shape = result_shapes(call._replace(state_layout="kv"))
    attributes: dict[str, Any] = {
        "update_rule": _UPDATE_RULES[g is not None, beta is not None],
        "q_num_heads": int(q.shape[2]),
        "kv_num_heads": int(heads),
    }
    if call.scale == 0:  # which the operator takes for its default
        q = q * 0
    elif call.scale is not None:
        attributes["scale"] = float(call.scale)
    out, state = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::LinearAttention",
        (q.flatten(2), k.flatten(2), v.flatten(2), state, g if g is None else g.flatten(2), beta),
        attributes,
        dtypes=(torch.float32, torch.float32),
        shapes=((*out_shape[:2], out_shape[2] * out_shape[3]), state_shape),
        version=1,
    )
    out = torch.unflatten(out, 2, out_shape[2:]).to(call.out_dtype or call.v.dtype)
    return out, state.mT if call.state_layout == "vk" else state
