"""The recurrences that transformers' layers call, and a check that one is what we take it for."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qdelta._kernels import run
from qdelta._layer_kernel import intercept
from qdelta._patch import _mamba, _mamba2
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


def _scan_example() -> Arguments:
    return {
        "hidden_states": _example(1, 5, 4, 3, seed=0) - 0.5,
        "dt": _example(1, 5, 4, seed=1),
        "A": -_example(4, seed=2),
        "B": _example(1, 5, 2, 6, seed=3) - 0.5,
        "C": _example(1, 5, 2, 6, seed=4) - 0.5,
        "chunk_size": 4,
        "D": _example(4, seed=5),
        "dt_bias": -_example(4, seed=6),
        "initial_states": _example(1, 4, 3, 6, seed=7),
        "dt_softplus": True,
        "return_final_states": True,
    }


def _state_update_example() -> Arguments:
    scan = _scan_example()
    return {name: scan[name][:, 0] for name in ("hidden_states", "B", "C")} | {
        "state": scan["initial_states"],
        "dt": scan["dt"][:, 0, :, None].expand(1, 4, 3),
        "A": scan["A"][:, None, None].expand(4, 3, 6),
        "D": scan["D"][:, None].expand(4, 3),
        "dt_bias": scan["dt_bias"][:, None].expand(4, 3),
        "dt_softplus": True,
    }


def _selective_scan_example() -> Arguments:
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(["hidden_states", "dt", "z"], (1, 3, 5))
    shapes |= {"B": (1, 4, 5), "C": (1, 4, 5), "A": (3, 4), "D": (3,), "delta_bias": (3,)}
    tensors = {name: -_example(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    return tensors | {"delta_softplus": True, "return_last_state": True}


class Recurrence(NamedTuple):
    function: Function
    example: Callable[[], Arguments]  #: a small call, on which the stock function has to agree
    obstacle: Obstacle = device_obstacle
    recordable: bool = (
        True  #: it makes one call of `layer_kernel`, which `qdelta.memory` can follow
    )


_GATED_DELTA = Recurrence(ours.delta_rule, _delta_example)
_KDA = Recurrence(ours.delta_rule, functools.partial(_delta_example, 4))
RECURRENCES = {
    "torch_chunk_gated_delta_rule": _GATED_DELTA,
    "torch_recurrent_gated_delta_rule": _GATED_DELTA,
    "chunk_kimi_delta_attention": _KDA,
    "recurrent_kimi_delta_attention": _KDA,
    "mamba2_chunk_scan": Recurrence(_mamba2.chunk_scan, _scan_example),
    "mamba2_selective_state_update": Recurrence(
        _mamba2.state_update, _state_update_example, _mamba2.state_update_obstacle
    ),
    "mamba_selective_scan": Recurrence(
        _mamba.selective_scan, _selective_scan_example, _mamba.obstacle, recordable=False
    ),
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
