"""The quantities of the theory, for every token and head of a call."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from qdelta import _native
from qdelta._call import Array, Call, Keywords, bad

Values = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Trace:
    """S is the state before a token, S' = Diag(α) S, and a = kᵀx."""

    # Each [B, T, Hv].
    beta_a: Values  #: βa. The write multiplies the error by 1 − βa
    contracts: NDArray[np.bool_]  #: 0 < βa < 2
    error_before: Values  #: ‖v − S'ᵀx‖
    error_after: Values  #: ‖e‖: the same, after the write
    drift: Values  #: ‖r‖ for r = Δv − SᵀΔx, as in the paper
    gated_drift: Values  #: ‖r̃‖ for r̃ = r + (S − S')ᵀx, which the bounds need under decay
    closed_bound: Values  #: on ‖e‖, from the sequence's largest |1 − βa| and ‖r̃‖
    running_bound: Values  #: on ‖e‖: b = |1 − βa| (b + ‖r̃‖)
    slack: Values  #: what rounding may add to ‖e‖, beyond either bound
    growth: Values  #: max α · ‖I − β k xᵀ‖₂: the most that the token can stretch S
    state_norm: Values  #: ‖S‖ after the token
    state_bound: Values  #: on that: s = growth · s + |β| ‖k‖ ‖v‖
    cosine: Values  #: between Sᵀk and Sᵀq; NaN if either is zero

    # Each [Hv, V]: shares of energy, strongest direction first.
    query_energy: Values  #: of Sᵀq, along its principal directions
    key_energy: Values  #: of Sᵀk, along its own
    key_energy_on_query: Values  #: of Sᵀk, along those of Sᵀq


def trace(
    q: Array,
    k: Array,
    v: Array,
    *,
    initial_state: Array | None = None,
    **keywords: Unpack[Keywords],
) -> Trace:
    """Follows the call that `forward` would make, in float64. The results are NumPy arrays."""
    call = Call(q, k, v, initial_state=initial_state, **keywords)
    if call.variant != "none":
        raise bad("variant", "none, because a trace follows the recurrence", call.variant)
    arrays: dict[str, Any] = _native.trace(call)
    arrays["contracts"] = arrays["contracts"] == 1
    return Trace(**arrays)
