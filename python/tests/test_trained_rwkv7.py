"""The small RWKV-7 of rwkv.cpp's tests gives that project's logits with qdelta's recurrence."""

import io
import math
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from qdelta import fla

FOLDER = os.environ.get("QDELTA_TRAINED_MODELS")
PROMPT = b'"in'
pytestmark = pytest.mark.skipif(not FOLDER, reason="QDELTA_TRAINED_MODELS is not set")


def read_weights(path):
    file, weights = io.BytesIO(path.read_bytes()[24:]), {}
    while header := file.read(12):
        rank, length, _ = struct.unpack("<3i", header)
        shape = struct.unpack(f"<{rank}i", file.read(4 * rank))[::-1]
        name = file.read(length).decode()
        values = np.frombuffer(file.read(4 * math.prod(shape)), "<f4")
        weights[name] = torch.tensor(values).view(shape).squeeze()
    return weights


def within(weights, prefix):
    return {n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)}


def norm(x, weights, name, eps=1e-5):
    return functional.layer_norm(x, x.shape[1:], **within(weights, f"{name}."), eps=eps)


def with_previous(x, share):
    return torch.lerp(x, functional.pad(x[:-1], (0, 0, 1, 0)), share)


def time_mix(x, p, first_v, recurrence):
    """Of one head. Later blocks mix in the values of the first."""
    mixed = dict(zip("rwkvag", (with_previous(x, share) for share in p["x_rwkvag"]), strict=True))

    def low_rank(name, activation=torch.clone):
        return activation(mixed[name] @ p[f"{name}1"].T) @ p[f"{name}2"].T + p.get(f"{name}0", 0)

    r, k, v = (mixed[n[0]] @ p[f"{n}.weight"].T for n in ("receptance", "key", "value"))
    w, rate = -math.exp(-0.5) * low_rank("w", torch.tanh).sigmoid(), low_rank("a").sigmoid()
    if first_v is not None:
        v = torch.lerp(v, first_v, low_rank("v").sigmoid())
    removed, k = functional.normalize(k * p["k_k"]), k * (1 + (rate - 1) * p["k_a"])
    out, _ = recurrence(*(t[None, :, None] for t in (r, w, k, v, -removed, rate * removed)))
    out = norm(out[0, :, 0], p, "ln_x", 64e-5) + (r * k * p["r_k"]).sum(1, keepdim=True) * v
    return (out * low_rank("g", torch.sigmoid)) @ p["output.weight"].T, v


def error_of_the_logits(recurrence):
    weights, first_v = read_weights(Path(FOLDER, "rwkv7-834k.bin")), None
    x = norm(weights["emb.weight"][list(PROMPT)], weights, "blocks.0.ln0")
    for layer in range(12):
        p = within(weights, f"blocks.{layer}.")
        out, v = time_mix(norm(x, p, "ln1"), within(p, "att."), first_v, recurrence)
        x, first_v = x + out, v if first_v is None else first_v
        inner = with_previous(norm(x, p, "ln2"), p["ffn.x_k"]) @ p["ffn.key.weight"].T
        x = x + inner.relu().square() @ p["ffn.value.weight"].T
    logits = weights["head.weight"] @ norm(x, weights, "ln_out")[-1]
    return np.abs(logits.numpy() - np.fromfile(Path(FOLDER, "rwkv7-834k-logits.bin"), "<f4")).max()


@pytest.mark.parametrize("recurrence", [fla.chunk_rwkv7, fla.fused_recurrent_rwkv7])
def test_the_logits_are_those_of_rwkv_cpp(recurrence):
    assert error_of_the_logits(lambda *tensors: recurrence(*tensors, scale=1.0)) < 2e-6


def test_they_are_not_without_the_removal():
    error = error_of_the_logits(lambda r, w, k, v, a, b: fla.chunk_rwkv7(r, w, k, v, a, 0 * b))
    assert error > 1e-4
