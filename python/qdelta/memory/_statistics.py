"""Means with intervals."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from qdelta._call import bad
from qdelta.memory._arguments import at_least, doubles


class Estimate(NamedTuple):
    """A mean, and its 95% interval. All NaN if there was nothing to count."""

    mean: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        """As in f"{estimate:.1%}"."""
        return "{} [{}, {}]".format(*(format(number, spec or ".3g") for number in self))


def bootstrap(values: Any, per: Any = None, *, resamples: int = 2000, seed: int = 0) -> Estimate:
    """Σ values / Σ per, by default the mean, with a percentile interval over resampled sources.

    Each has an entry for each source. Sources that all agree give an interval of no width.
    """
    top = doubles(values)
    bottom = np.ones_like(top) if per is None else doubles(per)
    if top.ndim != 1 or top.size == 0:
        raise bad("values", "one for each source", list(top.shape))
    if bottom.shape != top.shape:
        raise bad("per", f"{list(top.shape)}, as values is", list(bottom.shape))
    size = (at_least("resamples", resamples, 1), len(top))
    drawn = np.random.default_rng(seed).integers(len(top), size=size)
    tops, bottoms = top[drawn].sum(1), bottom[drawn].sum(1)
    if bottom.sum() == 0 or not bottoms.any():
        return Estimate(math.nan, math.nan, math.nan)
    low, high = np.quantile(tops[bottoms != 0] / bottoms[bottoms != 0], [0.025, 0.975])
    return Estimate(float(top.sum() / bottom.sum()), float(low), float(high))


@functools.cache
def student_quantile(freedom: int) -> float:
    """The t that leaves 2.5% above it. With t = √ν tan θ, the density is ∝ cos θ ^ (ν − 1)."""
    edges = np.linspace(0, math.pi / 2, 20001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, mass / mass[-1], edges[1:]))


def over_seeds(values: Iterable[float]) -> Estimate:
    """The mean, with Student's interval."""
    seeds = np.array(list(values))
    mean, half = float(seeds.mean()), math.nan
    if len(seeds) > 1:
        half = student_quantile(len(seeds) - 1) * float(seeds.std(ddof=1)) / math.sqrt(len(seeds))
    return Estimate(mean, mean - half, mean + half)
