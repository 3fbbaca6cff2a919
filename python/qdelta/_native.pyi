from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qdelta._call import Array, Call
from qdelta._check import Support

version: str
has_cuda: bool

class Error(ValueError): ...

def instruction_set() -> str: ...
def forward(
    call: Call,
    out: Array,
    final_state: Array | None,
    slots: Array | None,
    snapshots: Array | None,
    snapshot_every: int,
    threads: int,
    stream: int,
    /,
) -> None: ...
def backward(
    call: Call,
    grad_out: Array | None,
    grad_final_state: Array | None,
    gradients: tuple[Array | None, ...],
    threads: int,
    stream: int,
    /,
) -> None: ...
def trace(call: Call, /) -> dict[str, NDArray[np.float64]]: ...
def check(
    kernel: Callable[[dict[str, Any]], dict[str, Any]],
    backward: Callable[[dict[str, Any], Any, Any], dict[str, Any]] | None,
    supports: Support,
    cases: int,
    seed: int,
    tolerance: float | None,
    chunk: int,
    save_to: str,
    /,
) -> dict[str, Any]: ...
