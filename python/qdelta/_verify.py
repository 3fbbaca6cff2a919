"""The checker, on a user's own tensors: verify, recorded results, and the stages of a chunk."""

import dataclasses
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from qdelta import _native
from qdelta._call import DIFFERENTIABLE, Array, Call, Keywords, as_targets, bad
from qdelta._check import Report, Verdict
from qdelta._check_adapter import on_host
from qdelta._explain import explain
from qdelta._kernels import run

Progress = Callable[[int, int], object]

_STAGES = ("A", "T", "W", "U", "P", "states", "Z")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """True if both methods agree with the reference. Print it for the errors."""

    verdict: Verdict
    recurrent: Report  #: the token loop, against the reference
    chunked: Report  #: the chunked method, against the reference
    apart: Mapping[str, float]  #: the relative distance between the two, for each result
    text: str

    def __bool__(self) -> bool:
        return self.verdict == "agrees"

    def __repr__(self) -> str:
        return self.text.rstrip()


class _OnStandardError:
    """Says nothing unless the work takes seconds."""

    _INTERVAL = 2.0

    def __init__(self) -> None:
        self._due = time.monotonic() + self._INTERVAL
        self._shown = False

    def __call__(self, done: int, total: int) -> None:
        last = done == total
        if time.monotonic() < self._due and not (last and self._shown):
            return
        end = "\r" if sys.stderr.isatty() and not last else "\n"
        print(f"qdelta: the reference has done {done} of {total} heads", end=end, file=sys.stderr)
        self._due, self._shown = time.monotonic() + self._INTERVAL, not last


def _callback(progress: Progress | bool) -> Progress:
    """Even a silent one lets Python see Ctrl-C."""
    if callable(progress):
        return progress
    return _OnStandardError() if progress else lambda done, total: None


def _host_call(call: Call) -> Call:
    return Call(**on_host(call._asdict()))


def _require_names(argument: str, given: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise bad(argument, f"names among {', '.join(known)}", repr(name))


def verify(
    q: Array,
    k: Array,
    v: Array,
    *,
    initial_state: Array | None = None,
    tolerance: float | None = None,
    progress: Progress | bool = True,
    **keywords: Unpack[Keywords],
) -> Verification:
    """Runs the token loop, the chunked method and the reference, and reports their agreement.

    It takes the arguments of `forward`, but for `method`. The two methods run where the tensors
    are, and the reference in float64 on the CPU's cores.

    Args:
        tolerance: the relative error allowed; by default it follows from the types and the input.
        progress: called with how many heads are done, and of how many. True prints that on
            standard error if the work takes seconds.
    """
    if "method" in keywords:
        raise bad("method", "none, because each is run", repr(keywords["method"]))
    given = Call(q, k, v, initial_state=initial_state, **keywords)._asdict()
    call = Call(**{n: a.detach() if hasattr(a, "detach") else a for n, a in given.items()})
    if call.variant != "none":
        raise bad("variant", "none, as that has no token loop", repr(call.variant))
    recurrent, chunked = (
        on_host(dict(zip(("out", "final_state"), run(call._replace(method=method)), strict=True)))
        for method in ("recurrent", "chunked")
    )
    choice = explain(q, k, v, initial_state=initial_state, method="chunked", **keywords)
    no_chunks = (choice.obstacle or choice.reason) if choice.method == "recurrent" else ""
    fields = _native.verify(
        _host_call(call), recurrent, chunked, no_chunks, tolerance, _callback(progress)
    )
    for method in ("recurrent", "chunked"):
        fields[method] = Report(**fields[method])
    return Verification(**fields)


def check_results(
    q: Array,
    k: Array,
    v: Array,
    *,
    initial_state: Array | None = None,
    out: Array | None = None,
    final_state: Array | None = None,
    grad_out: Array | None = None,
    grad_final_state: Array | None = None,
    gradients: Mapping[str, Array] | None = None,
    tolerance: float | None = None,
    progress: Progress | bool = True,
    **keywords: Unpack[Keywords],
) -> Report:
    """Judges what some kernel made of the arguments of `forward`, and names its mistake.

    Args:
        out, final_state: the kernel's results. Those that are given are judged.
        grad_out, grad_final_state: the gradients that its backward pass was given.
        gradients: those that it gave, by the names of the inputs, as `backward` returns them.
        chunk: the kernel's chunk size, if it is an unusual one.
        tolerance, progress: as for `verify`.
    """
    _require_names("gradients", gradients or {}, DIFFERENTIABLE)
    results = {"out": out, "final_state": final_state} | as_targets(gradients or {})
    results |= {"grad_out": grad_out, "grad_final_state": grad_final_state}
    call = _host_call(Call(q, k, v, initial_state=initial_state, **keywords))
    return Report(**_native.check_results(call, on_host(results), tolerance, _callback(progress)))


def stages(
    q: Array,
    k: Array,
    v: Array,
    *,
    initial_state: Array | None = None,
    **keywords: Unpack[Keywords],
) -> dict[str, NDArray[np.float64]]:
    """What the reference computes on the way, for chunks of `chunk` tokens (C, 64 by default).

    Returns:
        "A", "T" and "P", [B, T, H, C]; "W", [B, T, Hv, K]; "U" and "Z", [B, T, Hv, V]; and
        "states", [chunks of all sequences, Hv, K, V], as each chunk begins.
    """
    call = _host_call(Call(q, k, v, initial_state=initial_state, **keywords))
    return _native.stages(call._replace(chunk=call.chunk or 64))


def check_stages(
    theirs: Mapping[str, Array],
    q: Array,
    k: Array,
    v: Array,
    *,
    initial_state: Array | None = None,
    tolerance: float | None = None,
    **keywords: Unpack[Keywords],
) -> Report:
    """Judges any of a kernel's `stages`. The report's `term` is the first that is wrong."""
    _require_names("theirs", theirs, _STAGES)
    call = _host_call(Call(q, k, v, initial_state=initial_state, **keywords))
    return Report(**_native.check_stages(call, on_host(theirs), tolerance))
