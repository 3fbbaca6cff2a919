"""What sizes, types, layouts and options cost, as multiples of the plain call."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from contenders import QDELTA
from table import Rows, microseconds
from timing import Graph, seconds_in_turn
from torch import Tensor
from workloads import DEVICE, Inputs, Workload, bounds_of, draw, state_shape

import qdelta

#: A call that costs more than this many plain ones is a cliff.
CLIFF = 1.5

#: The inputs of a call that differs from a plain one, or None if it has no such form.
Variation = Callable[[Workload], Inputs | None]


def _other(**fields: Any) -> Variation:
    return lambda w: draw(replace(w, **fields))


def _with(changes: Callable[[Inputs], Inputs]) -> Variation:
    def vary(w: Workload) -> Inputs:
        x = draw(w)
        return {name: value for name, value in (x | changes(x)).items() if value is not None}

    return vary


def _each(names: str, change: Callable[[Tensor], Tensor]) -> Variation:
    return _with(lambda x: {name: change(x[name]) for name in names.split()})


def _prompts(variation: Variation) -> Variation:
    return lambda w: variation(w) if w.tokens > 1 else None


def _steps(variation: Variation) -> Variation:
    return lambda w: variation(w) if w.tokens == 1 else None


def _cut(length: int) -> Variation:
    """About as many tokens, in sequences of this length."""
    return _prompts(lambda w: draw(replace(w, batch=w.batch * w.tokens // length, tokens=length)))


def _packed(w: Workload, lengths: Callable[[int], list[int]]) -> Inputs:
    tokens = w.batch * w.tokens
    x = draw(replace(w, batch=1, tokens=tokens)) | {"cu_seqlens": bounds_of(lengths(tokens))}
    return x | {"initial_state": _states(x)} if w.tokens == 1 else x


def _states(x: Inputs) -> Tensor:
    return torch.randn(state_shape(x), device=DEVICE)


def _in_place(more: Callable[[Inputs], Inputs]) -> Variation:
    variation = _with(lambda x: {"initial_state": None, "state": _states(x)} | more(x))
    return lambda w: None if w.training else variation(w)


def _snapshots(every: int) -> Variation:
    def more(x: Inputs) -> Inputs:
        count, *state = state_shape(x)
        kept = torch.empty(count, x["q"].shape[1] // every, *state, device=DEVICE)
        return {"snapshots": kept, "snapshot_every": every}

    return _prompts(_in_place(more))


def _misaligned(tensor: Tensor) -> Tensor:
    return torch.nn.functional.pad(tensor, (1, 0))[..., 1:]


def _one_projection(x: Inputs) -> Inputs:
    heads = [x[name].shape[2] for name in "qkv"]
    joined = torch.cat([x[name] for name in "qkv"], 2)
    return dict(zip("qkv", torch.split(joined, heads, 2), strict=True))


def _raw_gates(x: Inputs) -> Inputs:
    heads = torch.zeros(x["g"].shape[2], device=DEVICE)
    raw = {"a": x["g"].bfloat16(), "a_log": heads - 3, "dt_bias": heads}
    return raw | {"beta_logit": x["beta"].logit().bfloat16(), "g": None, "beta": None}


OPTIONS = {
    "Q-Delta": _other(rule="Q-Delta"),
    "the caller's x": _with(lambda x: {"x": x["k"] + 0.5 * x["q"]}),
    "no β": _other(rule="simple GLA"),
    "l2norm": _with(lambda _: {"l2norm": True}),
    "batch_invariant": _with(lambda _: {"batch_invariant": True}),
    "time innermost": _other(time_innermost=True),
    **{f"snapshots every {every}": _snapshots(every) for every in (512, 528, 80)},
}
EVERYTHING = OPTIONS | {
    "snapshots every 16": _snapshots(16),
    "batch_invariant and recurrent": _steps(
        _with(lambda _: {"batch_invariant": True, "method": "recurrent"})
    ),
    "time innermost, one token fewer": _prompts(
        lambda w: draw(replace(w, tokens=w.tokens - 1, time_innermost=True))
    ),
    "a pool with slots": _in_place(lambda x: {"slots": torch.randperm(len(x["q"]), device=DEVICE)}),
    "initial states": _prompts(_with(lambda x: {"initial_state": _states(x)})),
    "bf16 states": _in_place(lambda x: {"state": _states(x).bfloat16()}),
    "states with V first": _other(value_first=True),
    "tiled heads": _with(lambda _: {"head_map": "tiled"}),
    "raw gates": _with(_raw_gates),
    "6% of g = −∞": _each("g", lambda g: g.masked_fill(torch.rand_like(g) < 0.06, -math.inf)),
    **{rule: _other(rule=rule) for rule in ("linear attention", "GLA", "DeltaNet", "KDA")},
    "fp16": _other(dtype=torch.float16),
    "f32": _other(dtype=torch.float32),
    "f64": _other(dtype=torch.float64),
    "bf16 gates": _each("g beta", Tensor.bfloat16),
    "f32 q and k": _each("q k", Tensor.float),
    "f32 output": _with(lambda _: {"out_dtype": torch.float32}),
    "heads outermost": _each(
        "q k v g beta", lambda t: t.transpose(1, 2).contiguous().transpose(1, 2)
    ),
    "slices of one projection": _with(_one_projection),
    "misaligned rows": _each("q k v", _misaligned),
    "q and k broadcast over heads": _each("q k", lambda t: t[:, :, :1].expand_as(t)),
    "one key head": _other(key_heads=1),
    "two query heads to a state": _each("q", lambda q: q.repeat(1, 1, 4, 1)),
    **{
        f"{keys}×{values}": _other(key_dim=keys, value_dim=values)
        for keys, values in (
            *((32, 32), (64, 64), (128, 64), (64, 128), (96, 192), (100, 100), (136, 136)),
            *((128, 256), (256, 256), (320, 128)),
        )
    },
    **{f"sequences of {length}": _cut(length) for length in (8, 15, 16, 65, 129, 1000, 8192)},
    "one more sequence": lambda w: draw(replace(w, batch=w.batch + 1)),
    "packed": lambda w: _packed(w, lambda _: [w.tokens] * w.batch),
    "packed with 64 single tokens": _prompts(lambda w: _packed(w, lambda n: [1] * 64 + [n - 64])),
}


def _updates(x: Inputs) -> int:
    """Of the elements of a state, which is what times are divided by."""
    return int(x["v"].numel() * x["k"].shape[3])


def _graph(w: Workload, x: Inputs) -> Graph:
    d_out = None
    if w.training:
        out, _ = qdelta.forward(**x)
        d_out = torch.randn_like(out)
    return Graph(QDELTA.work(w.rule, x, d_out))


def _explanations(w: Workload, x: Inputs) -> list[str]:
    report = qdelta.explain(**x, backward=w.training)
    return [report.obstacle, report.reason]


def _cause(w: Workload, x: Inputs, usual: list[str]) -> str:
    """What the kernel report says of this call, and not of the plain one."""
    return next((text for text in _explanations(w, x) if text and text not in usual), "")


def costs(workloads: list[Workload], variations: dict[str, Variation], report: bool) -> Rows:
    """Time for each token and element of the state. With `report`, the causes of the cliffs."""

    def row(name: str, cells: Iterable[str], last: str) -> list[str]:
        return [name, *cells, last] if report else [name, *cells]

    yield row("Variation", map(str, workloads), "Kernel report")
    plain = {w: (_graph(w, x := draw(w)), _updates(x), _explanations(w, x)) for w in workloads}
    times = seconds_in_turn(*(graph for graph, _, _ in plain.values()))
    yield row("plain, µs", map(microseconds, times), "")
    for name, variation in variations.items():
        cells, causes = [], []
        for w, (plain_graph, plain_updates, explanations) in plain.items():
            if (varied := variation(w)) is None:
                cells.append("")
                continue
            usual, time = seconds_in_turn(plain_graph, _graph(w, varied))
            cost = time / usual * plain_updates / _updates(varied)
            cells.append(f"{cost:.2f}")
            if cost > CLIFF:
                causes.append(_cause(w, varied, explanations))
        yield row(name, cells, "; ".join(dict.fromkeys(filter(None, causes))))
