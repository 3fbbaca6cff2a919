"""Single mistakes in a chunked kernel, each with the name that the checker should give it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from kernels import Array, Changes, Chunk, invert

Change = Callable[[Chunk, Any], Any]


@dataclasses.dataclass(frozen=True)
class Mistake:
    name: str
    changes: Changes
    needs_lambda: bool = False  #: it changes nothing where x = k

    def name_for(self, last_chunk_only: bool) -> str:
        if last_chunk_only:
            return self.name + "-in-last-chunk"
        # In every chunk, this is the same function as a token loop with that mistake.
        return "beta-on-prediction-only" if self.name == "u-beta-missing" else self.name


def _at(site: str, name: str, change: Change, needs_lambda: bool = False) -> Mistake:
    return Mistake(name, {site: change}, needs_lambda)


def _decays() -> Iterator[Mistake]:
    for term in ("A", "P"):
        site, name = f"{term} decay", f"{term.lower()}-decay"
        yield _at(site, "missing-decay-ratios", lambda c, _: (0.0, 0.0))
        yield _at(site, f"{name}-index", lambda c, _: (c.before, -c.sums))
        yield _at(site, f"{name}-index", lambda c, _: (c.sums, -c.before))
        yield _at(site, f"{name}-index", lambda c, _: (c.before, -c.before))
        yield _at(site, f"{name}-index", lambda c, _: (c.sums, 0.0))
        yield _at(site, f"{name}-sign", lambda c, _: (-c.sums, c.sums))
        yield _at(site, f"{name}-twice", lambda c, _: (2 * c.sums, -2 * c.sums))
    for term in ("W", "QS", "carry"):
        site, name = f"{term} decay", f"{term.lower()}-decay"
        yield _at(site, f"{name}-missing", lambda c, right: 0 * right)
        yield _at(site, f"{name}-index", lambda c, right: c.before[:, -right.shape[1] :])
        yield _at(site, f"{name}-index", lambda c, right: c.g[:, -right.shape[1] :])
        yield _at(site, f"{name}-sign", lambda c, right: -right)
        yield _at(site, f"{name}-twice", lambda c, right: 2 * right)
    yield _at("W decay", "w-decay-index", lambda c, _: c.last)
    yield _at("QS decay", "qs-decay-index", lambda c, _: c.last)
    yield _at("KZ decay", "missing-decay-ratios", lambda c, right: 0 * right)
    yield _at("KZ decay", "kz-decay-index", lambda c, _: c.last - c.before)
    yield _at("KZ decay", "kz-decay-index", lambda c, _: c.before[:, -1:] - c.sums)
    yield _at("KZ decay", "kz-decay-index", lambda c, _: c.sums)
    yield _at("KZ decay", "kz-decay-sign", lambda c, right: -right)
    yield _at("G", "gate-sum-exclusive", lambda c, right: right - c.g)
    yield _at("G", "gate-sum-missing", lambda c, _: c.g)
    yield _at("G last", "gate-sum-last-index", lambda c, _: c.before[:, -1:])
    yield _at("G last", "gate-sum-last-index", lambda c, right: 0 * right)


def _after_t(c: Chunk, right: Array) -> Array:
    """Diag(β) T R for T Diag(β) R, given that β was left out before."""
    return np.asarray(c.beta * right)


def _factors() -> Iterator[Mistake]:
    for term in ("A", "W", "U"):
        yield _at(f"{term} beta", f"{term.lower()}-beta-missing", lambda c, _: 1.0)
    for term in ("A", "W", "U", "P", "QS", "KZ"):
        yield _at(f"{term} beta", f"{term.lower()}-beta-extra", lambda c, right: right * c.beta)
        yield _at(f"{term} scale", f"{term.lower()}-scale-extra", lambda c, right: right * c.scale)
    for term in ("P", "QS"):
        yield _at(f"{term} scale", f"{term.lower()}-scale-missing", lambda c, _: 1.0)
    for term in ("W", "P", "QS"):
        yield _at(f"{term} scale", f"{term.lower()}-missing", lambda c, _: 0.0)
    yield _at("W scale", "w-sign", lambda c, _: -1.0)
    yield _at("A scale", "solve-sign", lambda c, _: -1.0)
    yield _at("A beta", "a-beta-index", lambda c, right: right.swapaxes(1, 2))
    for term in ("W", "U"):
        changes: Changes = {f"{term} beta": lambda c, _: 1.0, term: _after_t}
        yield Mistake(f"{term.lower()}-beta-index", changes)


def _series(order: int) -> Change:
    def change(c: Chunk, right: Array) -> Array:
        total = identity = np.eye(c.size, dtype=right.dtype)
        for _ in range(order):
            total = identity - c.values["A"] @ total
        return total

    return change


def _blocks(size: int) -> Change:
    def change(c: Chunk, _: Array) -> Array:
        block = np.arange(c.size) // size
        return invert(c.values["A"] * (block[:, None] == block))

    return change


def _structure() -> Iterator[Mistake]:
    yield _at("A mask", "a-mask", lambda c, _: 0)
    yield _at("A mask", "a-mask", lambda c, _: -2)
    yield _at("P mask", "read-before-write", lambda c, _: -1)
    yield _at("P mask", "p-mask", lambda c, _: 1)
    yield _at("P mask", "p-mask", lambda c, _: c.size)
    yield _at("T", "missing-solve", _series(0))
    for cut in (_series(1), _series(2), _series(3), _blocks(8)):
        yield _at("T", "inverse-cut-short", cut)
    yield _at("T", "inverse-transposed", lambda c, right: right.swapaxes(1, 2))
    yield _at("T", "inverse-diagonal-missing", lambda c, right: np.tril(right, -1))
    yield _at("A vectors", "transposed-gram", lambda c, right: right[::-1], True)
    yield _at("A vectors", "a-wrong-vector", lambda c, _: (c.k, c.k), True)
    yield _at("W vectors", "w-wrong-vector", lambda c, _: c.k, True)
    yield _at("KZ vectors", "kz-wrong-vector", lambda c, _: c.x, True)
    yield _at("P vectors", "p-wrong-vector", lambda c, _: (c.q, c.x), True)
    yield _at("P vectors", "p-transposed", lambda c, right: right[::-1])
    yield _at("QS vectors", "qs-wrong-vector", lambda c, _: c.k)
    yield _at("QS state", "qs-wrong-state", lambda c, _: c.values["leaving"])
    for term in ("P", "KZ"):
        yield _at(f"{term} writes", f"{term.lower()}-wrong-writes", lambda c, _: c.values["U"])
        yield _at(f"{term} writes", f"{term.lower()}-wrong-writes", lambda c, _: c.v)


MISTAKES = [*_decays(), *_factors(), *_structure()]
