"""Errors against a token loop in f64, which shares no code with the library."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from contenders import FLA, QDELTA, Contender
from table import Rows, failure, scientific
from timing import distance
from torch import Tensor
from workloads import Inputs, Workload, draw, state_shape


def _token_loop(rule: str, x: Inputs) -> tuple[Tensor, Tensor]:
    group = x["v"].shape[2] // x["k"].shape[2]
    q, k = (x[name].repeat_interleave(group, dim=2) for name in "qk")
    alpha = x["g"].exp().reshape(*x["beta"].shape, -1, 1)
    state = q.new_zeros(state_shape(x))
    outputs = []
    tokens = (tensor.unbind(1) for tensor in (q, k, x["v"], alpha, x["beta"]))
    for query, key, value, a, b in zip(*tokens, strict=True):
        state = a * state
        z = b[..., None] * (value - (key[..., None] * state).sum(2))
        state = state + key[..., None] * z[:, :, None]
        outputs.append((query[..., None] * state).sum(2))
    return torch.stack(outputs, 1) / math.sqrt(q.shape[3]), state


_EXACT = replace(QDELTA, call=_token_loop)


def _hard_inputs(x: Inputs) -> dict[str, Inputs]:
    g, beta = x["g"], x["beta"]
    rare = torch.rand_like(g) < 0.06
    repeated = x | {"k": x["k"][:, :1].expand_as(x["k"]).contiguous(), "g": g * 1e-5}
    return {
        "ordinary": x,
        "g near −1e-6": x | {"g": repeated["g"]},
        "6% of g = −1e6": x | {"g": g.masked_fill(rare, -1e6)},
        "6% of g = −∞": x | {"g": g.masked_fill(rare, -math.inf)},
        "identical keys, β near 1": repeated | {"beta": 0.9 + 0.1 * beta},
        "identical keys, β = 1.99": repeated | {"beta": torch.full_like(beta, 1.99)},
    }


def _exact_results(rule: str, inputs: list[Inputs], d_out: Tensor) -> Iterator[dict[str, Tensor]]:
    """Two inputs at a time: the loop is bound by its launches, and takes 12 GiB for each."""
    for first in range(0, len(inputs), 2):
        pair = inputs[first : first + 2]
        batch = {name: torch.cat([x[name] for x in pair]).double() for name in pair[0]}
        results = _EXACT.results(rule, batch, d_out.expand_as(batch["v"]))
        for row in range(len(pair)):
            yield {name: result[row : row + 1] for name, result in results.items()}


def errors(w: Workload, peers: Sequence[Contender]) -> Rows:
    """Ours in each result, and FLA's in the output."""
    beside = [peer for peer in peers if peer is FLA]
    names = "output", "dq", "dk", "dv", "dg", "dbeta"
    yield ["Input", "Output", "dq", "dk", "dv", "dg", "dβ", *(f"{p.name}'s output" for p in beside)]
    inputs = _hard_inputs(draw(w))
    d_out = torch.randn_like(inputs["ordinary"]["v"])
    exact = _exact_results(w.rule, list(inputs.values()), d_out)
    for (kind, x), want in zip(inputs.items(), exact, strict=True):
        got = QDELTA.results(w.rule, x, d_out)
        row = [kind, *(scientific(distance(got[name], want[name])) for name in names)]
        for peer in beside:
            try:
                row.append(scientific(distance(peer.results(w.rule, x)["output"], want["output"])))
            except Exception as error:
                row.append("fails")
                yield failure(peer.name, error)
        yield row
