"""The checker on a Gated DeltaNet kernel with a common mistake, and on the mended one."""

import functools
from typing import Any

import numpy as np

import qdelta


def gated_deltanet(q: Any, k: Any, v: Any, g: Any, beta: Any, *, decay_first: bool) -> Any:
    batch, tokens, heads, key_dim = q.shape
    state = np.zeros((batch, heads, key_dim, v.shape[3]), np.float32)
    out = np.empty_like(v)
    for t in range(tokens):
        decayed = np.exp(g[:, t, :, None, None]) * state
        prediction = np.einsum("bhk,bhkv->bhv", k[:, t], decayed if decay_first else state)
        write = beta[:, t, :, None] * (v[:, t] - prediction)
        state = decayed + k[:, t, :, :, None] * write[:, :, None]
        out[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t], state) / key_dim**0.5
    return out, state


for decay_first in (False, True):
    report = qdelta.check(functools.partial(gated_deltanet, decay_first=decay_first))
    print(report)
    assert report.ok == decay_first
