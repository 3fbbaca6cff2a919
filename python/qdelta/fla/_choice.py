"""Chooses between the two ways of `_undecayed`, so that the result is exact at any decay."""

from typing import Any

import numpy as np

from qdelta._call import Call, bad
from qdelta._layer_kernel import is_intercepted
from qdelta.fla._undecayed import lowest_log_decay, with_division, without_division


def evaluate_undecayed(
    call: Call, b: Any, final_state: bool, lower_bound: float | None = None
) -> tuple[Any, Any]:
    """It goes by the caller's bound on g, or else by a look at g."""
    if lower_bound is not None and not lower_bound < 0:
        raise bad("lower_bound", "a negative number", lower_bound)
    lowest = lowest_log_decay(call.g)
    # `qdelta.memory` counts on the same steps and keys in every call.
    if (lower_bound is not None and lower_bound >= lowest) or is_intercepted():
        return with_division(call, b, final_state)
    if isinstance(call.g, np.ndarray):
        return (without_division if (call.g < lowest).any() else with_division)(
            call, b, final_state
        )
    from qdelta.fla import _torch_choice

    return _torch_choice.evaluate(call, b, final_state)
