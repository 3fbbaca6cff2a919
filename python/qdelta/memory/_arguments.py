"""Checks and conversions of arguments."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qdelta._call import bad

Values = NDArray[np.float64]


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise bad(name, "an integer", repr(value)) from None


def index(name: str, value: Any, count: int) -> int:
    if not 0 <= integer(name, value) < count:
        raise bad(name, f"0 to {count - 1}" if count else "none, as there are none", value)
    return integer(name, value)


def at_least(name: str, value: Any, lowest: int) -> int:
    if integer(name, value) < lowest:
        raise bad(name, f"{lowest} or more", value)
    return integer(name, value)


def span(tokens: int | range) -> range:
    if not isinstance(tokens, range):
        return range(at_least("tokens", tokens, 0), integer("tokens", tokens) + 1)
    if tokens.step != 1 or not 0 <= tokens.start <= tokens.stop:
        raise bad("tokens", "a rising range from 0 or more, in steps of 1", tokens)
    return tokens


def doubles(array: Any) -> Values:
    """A NumPy array, from one of those, a torch tensor or a list."""
    if hasattr(array, "detach"):
        array = array.detach().cpu().double().numpy()
    return np.asarray(array, np.float64)
