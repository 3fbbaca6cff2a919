"""What an engine's options cost, each beside the plain call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from contenders import Qdelta, seconds
from workloads import Shape, draw

Rows = Iterator[list[str]]

BATCH = 256
DRAFTS = 4
CYCLE = 8  # deferred decode writes the state once in this many steps


def _step_seconds(ours: Qdelta, pool: torch.Tensor, layout: str, tokens: int, commit: int) -> float:
    """Of a call that keeps the first `commit` tokens of each sequence in the pool."""
    x = draw(Shape(BATCH, tokens, 16, 32))
    x = replace(x, initial=pool, l2norm=True, value_first=layout == "vk")
    slots = torch.randperm(BATCH, device="cuda")
    kept = torch.full_like(slots, commit) if commit < tokens else None
    out = torch.empty_like(x.v)
    return seconds(partial(ours.run, x, final_state=pool, slots=slots, commit=kept, out=out))


def speculation(ours: Qdelta) -> Rows:
    """The call for drafts also takes in as many tokens, which were accepted the time before."""
    yield ["States", "Scaling them, µs", "One step", "Four drafts", "Deferred step"]
    for dtype, layout in product((torch.float32, torch.bfloat16), ("kv", "vk")):
        pool = torch.randn(BATCH, 32, 128, 128, device="cuda", dtype=dtype)
        step = partial(_step_seconds, ours, pool, layout)
        cycle = [step(pending, 0) for pending in range(1, CYCLE)] + [step(CYCLE, CYCLE)]
        scaling = seconds(partial(pool.mul_, 0.999))
        times = scaling, step(1, 1), step(2 * DRAFTS, DRAFTS), sum(cycle) / CYCLE
        name = "f32" if dtype == torch.float32 else "bf16"
        yield [f"{name}, {layout}", *(f"{1e6 * time:.0f}" for time in times)]


def _time_innermost(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def prefill_options(ours: Qdelta) -> Rows:
    intervals = (512, 528, 80)
    snapshots = (f"Snapshots every {every}" for every in intervals)
    others = "batch_invariant", "Without β"
    yield ["B, T, Hk/Hv, K×V", "Plain, µs", "Time innermost", *snapshots, *others]
    for shape in (Shape(1, 4096, 32, 32), Shape(8, 4096, 16, 32), Shape(1, 32768, 2, 8)):
        x = draw(shape)
        final = torch.empty(x.state_shape(), device="cuda")
        run = partial(ours.run, out=torch.empty_like(x.v), final_state=final)
        q, k, v = map(_time_innermost, (x.q, x.k, x.v))
        times = [seconds(partial(run, x)), seconds(partial(run, replace(x, q=q, k=k, v=v)))]
        for every in intervals:
            kept = final.new_empty(shape.batch, shape.tokens // every, *final.shape[1:])
            times.append(seconds(partial(run, x, snapshots=kept, snapshot_every=every)))
        times.append(seconds(partial(run, x, batch_invariant=True)))
        times.append(seconds(partial(run, x, beta=None)))
        yield [str(shape), *(f"{1e6 * time:.0f}" for time in times)]
