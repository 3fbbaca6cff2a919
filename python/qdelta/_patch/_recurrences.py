"""The recurrences that transformers' layers call, and a check that one is what we take it for."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qdelta._kernels import run
from qdelta._layer_kernel import intercept
from qdelta._patch import _transformers_functions as ours
from qdelta._patch._discovery import innermost
from qdelta._patch._plan import Function
from qdelta._patch._replacement import Arguments, Obstacle, device_obstacle


def _example(*shape: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def _delta_example(*decay_shape: int) -> Arguments:
    return {
        "query": _example(1, 5, 2, 4, seed=0) - 0.5,
        "key": _example(1, 5, 2, 4, seed=1) - 0.5,
        "value": _example(1, 5, 2, 3, seed=2) - 0.5,
        "g": -_example(1, 5, 2, *decay_shape, seed=3),
        "beta": _example(1, 5, 2, seed=4),
        "initial_state": _example(1, 2, 4, 3, seed=5),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }


class Recurrence(NamedTuple):
    function: Function
    example: Callable[[], Arguments]  #: a small call, on which the stock function has to agree
    obstacle: Obstacle = device_obstacle


_GATED_DELTA = Recurrence(ours.delta_rule, _delta_example)
_KDA = Recurrence(ours.delta_rule, functools.partial(_delta_example, 4))
RECURRENCES = {
    "torch_chunk_gated_delta_rule": _GATED_DELTA,
    "torch_recurrent_gated_delta_rule": _GATED_DELTA,
    "chunk_kimi_delta_attention": _KDA,
    "recurrent_kimi_delta_attention": _KDA,
}


def _results(function: Function, arguments: Arguments) -> list[Tensor]:
    """What a call returns, and its tensors afterwards, since it may change them in place."""
    unrecorded = intercept(lambda call, _: run(call))
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False), unrecorded:
        results = function(**arguments)
    values = (*(results if isinstance(results, tuple) else (results,)), *arguments.values())
    return [value for value in values if isinstance(value, Tensor)]


def disagreement(stock: Function, recurrence: Recurrence) -> str:
    """A model may keep a function's name and parameters, and change its equations."""
    got = _results(recurrence.function, recurrence.example())
    try:
        want = _results(innermost(stock), recurrence.example())
    except Exception as error:
        return f"fails on a small example ({error!r})"
    # The tolerance allows for matrix products that the user has set to run in bf16.
    agree = len(got) == len(want) and all(
        a.shape == b.shape and (a - b).norm() <= 0.01 * b.norm()
        for a, b in zip(got, want, strict=True)
    )
    return "" if agree else "computes something else than qdelta on a small example"
