"""Kernels of several designs in NumPy, which round as tensor cores do, and which can be mutated.

They share no code with the checker. Arrays have the heads of all sequences on their first axis.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Chunk:
    """The inputs of a chunk, and the value of each factor as it is computed."""

    def __init__(self, tokens: Mapping[str, Array], state: Array, changes: "Changes") -> None:
        self.q, self.k, self.v, self.x = (tokens[name] for name in "qkvx")
        self.g, self.beta = tokens["g"], tokens["beta"]  # [N, C, 1 or K], [N, C, 1]
        self.state = state
        self.size = self.q.shape[1]
        self.scale = self.q.shape[2] ** -0.5
        self._changes = changes
        self.values: dict[str, Any] = {}
        self.sums = self.site("G", np.cumsum(self.g, axis=1, dtype=np.float64))
        self.before = self.sums - self.g  # G[i - 1]
        self.last = self.site("G last", self.sums[:, -1:])

    def site(self, name: str, right: Any) -> Any:
        """The right value, unless a mutation replaces it."""
        self.values[name] = self._changes[name](self, right) if name in self._changes else right
        return self.values[name]

    def exp(self, exponent: Array) -> Array:
        result: Array = np.exp(exponent.astype(self.q.dtype))
        return result

    def scores(self, left: Array, right: Array, exponents: tuple[Array, Array], mask: int) -> Array:
        """left[i] · right[j] · exp(rows[i] + columns[j]), for j ≤ i + mask."""
        rows, columns = (np.broadcast_to(e, self.sums.shape) for e in exponents)
        kept = np.tri(self.size, k=mask, dtype=bool)[:, :, None]
        decay = self.exp(np.where(kept, rows[:, :, None] + columns[:, None], -np.inf))
        if decay.shape[3] == 1:
            return np.asarray(left @ right.swapaxes(1, 2) * decay[..., 0])
        return np.asarray(np.einsum("nik,njk,nijk->nij", left, right, decay))


Changes = Mapping[str, Callable[[Chunk, Any], Any]]


def substitute(a: Array, right: Array) -> Array:
    """(I + A)⁻¹ · right, for a lower triangular A."""
    y = right.copy()
    for i in range(a.shape[1]):
        y[:, i] -= (a[:, i, None, :i] @ y[:, :i])[:, 0]
        y[:, i] /= 1 + a[:, i, i, None]
    return y


def invert(a: Array) -> Array:
    return substitute(a, np.eye(a.shape[1], dtype=a.dtype) + np.zeros_like(a))


@dataclasses.dataclass(frozen=True)
class Design:
    """Called as `qdelta.forward` is."""

    chunk: int = 64  #: 0 for the token loop
    solve: Literal["inverse", "substitution", "ungated"] = "inverse"
    rounds_system: bool = False  #: β and A are rounded too
    exp_rounds_down: bool = False  #: within one unit in the last place, as a fast exp is
    changes: Changes = dataclasses.field(default_factory=dict)
    last_chunk_only: bool = False

    def __call__(
        self, q: Array, k: Array, v: Array, g: Array, beta: Array, **keywords: Array
    ) -> tuple[Array, Array]:
        batch, count, heads, key_dim = q.shape
        wide = np.promote_types(g.dtype, np.float32)

        def by_head(array: Array) -> Array:
            return array.astype(wide).swapaxes(1, 2).reshape(batch * heads, count, -1)

        def rounded(array: Array) -> Array:
            return array.astype(v.dtype).astype(wide)

        lowest = -87 if wide == np.float32 else -700
        tokens = {"q": q, "k": k, "v": v, "g": np.maximum(g, lowest), "beta": beta}
        tokens = {name: by_head(array) for name, array in tokens.items()}
        tokens["x"] = tokens["k"]
        if "lam" in keywords:
            tokens["x"] = tokens["k"] + by_head(keywords["lam"]) * tokens["q"]
        shape = (batch, heads, key_dim, v.shape[3])
        state = keywords.get("initial_state", np.zeros(shape, wide)).reshape(-1, *shape[2:])
        size = max(self.chunk, 1)
        outputs = []
        with np.errstate(all="ignore"):
            for begin in range(0, count, size):
                mutated = not self.last_chunk_only or begin + size >= count
                part = {name: array[:, begin : begin + size] for name, array in tokens.items()}
                chunk = Chunk(part, state, self.changes if mutated else {})
                out, state = self._chunk(chunk, rounded) if self.chunk else self._token(chunk)
                outputs.append(out)
            out = np.concatenate(outputs, 1).reshape(batch, heads, count, -1).swapaxes(1, 2)
            return out.astype(v.dtype), state.reshape(shape).astype(wide)

    def _token(self, c: Chunk) -> tuple[Array, Array]:
        alpha = c.exp(c.g)
        if self.exp_rounds_down:
            alpha = np.where(
                alpha > np.exp(c.g.astype(np.longdouble)), np.nextafter(alpha, 0), alpha
            )
        state = alpha.swapaxes(1, 2) * c.state
        state = state + c.k.swapaxes(1, 2) * (c.beta * (c.v - c.x @ state))
        return c.scale * (c.q @ state), state

    def _writes(self, c: Chunk, r: Callable[[Array], Array]) -> Array:
        beta = r(c.beta) if self.rounds_system else c.beta
        x = r(c.x)
        left, right = c.site("A vectors", (x, c.k))
        a = c.scores(left, right, c.site("A decay", (c.sums, -c.sums)), c.site("A mask", -1))
        a = a * c.site("A beta", beta) * c.site("A scale", 1.0)
        if self.rounds_system:
            a = r(a)
        x_bar = c.site("W vectors", x) * c.exp(c.site("W decay", c.sums))
        if self.solve == "substitution":
            return r(substitute(a, beta * (c.v - r(x_bar) @ r(c.state))))
        c.values["A"] = a
        t = r(c.site("T", invert(a)))
        u = r(c.site("U", t @ r(c.site("U beta", beta) * c.site("U scale", 1.0) * c.v)))
        if self.solve == "ungated":  # as the Gated DeltaNet and Q-Delta papers print it
            plain = invert(beta * c.scores(x, c.k, (0 * c.sums, 0 * c.sums), -1))
            w = r(c.exp(c.sums) * r(r(plain) @ r(beta * x)))
        else:
            w = r(c.site("W", t @ r(c.site("W beta", beta) * c.site("W scale", 1.0) * x_bar)))
        return r(c.site("Z", u - w @ r(c.state)))

    def _chunk(self, c: Chunk, r: Callable[[Array], Array]) -> tuple[Array, Array]:
        z = self._writes(c, r)
        left, right = c.site("P vectors", (c.q, c.k))
        p = c.scores(left, right, c.site("P decay", (c.sums, -c.sums)), c.site("P mask", 0))
        q_bar = c.site("QS vectors", c.q) * c.exp(c.site("QS decay", c.sums))
        k_hat = c.site("KZ vectors", c.k) * c.exp(c.site("KZ decay", c.last - c.sums))
        k_hat = k_hat * c.site("KZ beta", 1.0) * c.site("KZ scale", 1.0)
        kept = c.exp(c.site("carry decay", c.last)).swapaxes(1, 2) * c.state
        c.values["leaving"] = kept + r(k_hat).swapaxes(1, 2) @ c.site("KZ writes", z)
        from_state = r(c.site("QS beta", 1.0) * q_bar) @ r(c.site("QS state", c.state))
        from_chunk = r(c.site("P beta", 1.0) * p) @ c.site("P writes", z)
        out = c.site("QS scale", c.scale) * from_state + c.site("P scale", c.scale) * from_chunk
        return out, c.values["leaving"]


RIGHT = {
    "token loop": Design(chunk=0),
    "token loop with a fast exp": Design(chunk=0, exp_rounds_down=True),
    "substitution, chunks of 16": Design(16, "substitution"),
    "substitution, chunks of 128": Design(128, "substitution"),
    "rounded inverse, chunks of 32": Design(32),
    "rounded inverse, chunks of 64": Design(64),
    "rounded inverse, A and β": Design(64, rounds_system=True),
    "the papers' WY form": Design(64, "ungated"),
}
