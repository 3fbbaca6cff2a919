"""Checks and conversions of arguments."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qdelta._call import bad

Values = NDArray[np.float64]
#: An index, a range, or a list or tuple of indices.
Tokens = int | Sequence[int]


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


def _span(tokens: Any) -> range:
    if not isinstance(tokens, range):
        return range(at_least("tokens", tokens, 0), integer("tokens", tokens) + 1)
    if tokens.step != 1 or not 0 <= tokens.start <= tokens.stop:
        raise bad("tokens", "a rising range from 0 or more, in steps of 1", tokens)
    return tokens


def merged(ranges: Iterable[range]) -> list[range]:
    """Ranges that rise, with those that touch or overlap joined."""
    result: list[range] = []
    for part in ranges:
        if result and part.start <= result[-1].stop:
            result[-1] = range(result[-1].start, part.stop)
        else:
            result.append(part)
    return result


def spans(tokens: Tokens) -> list[range]:
    """One range or more, which rise and do not touch."""
    if not isinstance(tokens, list | tuple):
        return [_span(tokens)]
    indices = sorted({at_least("tokens", token, 0) for token in tokens})
    return merged(map(_span, indices)) or [range(0)]


def doubles(array: Any) -> Values:
    """A NumPy array, from one of those, a torch tensor or a list."""
    if hasattr(array, "detach"):
        array = array.detach().cpu().double().numpy()
    return np.asarray(array, np.float64)
