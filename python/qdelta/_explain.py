"""Which kernel a call would run on."""

from dataclasses import dataclass
from typing import Any

from qdelta._call import Array, Call, Method, PoolKeywords, bad
from qdelta._kernels import backend_of


@dataclass(frozen=True)
class KernelReport:
    """The library's choice for one call."""

    kernel: str  #: a short name
    method: Method  #: "auto" if it differs between the sequences
    workspace_bytes: int  #: the scratch memory that the call needs
    reason: str  #: why this kernel was chosen
    obstacle: str  #: what keeps the call off a faster kernel, or ""

    def __str__(self) -> str:
        text = f"{self.kernel}, with a workspace of {self.workspace_bytes:,} bytes: {self.reason}"
        return f"{text}\nNot on a faster kernel: {self.obstacle}" if self.obstacle else text


def explain(
    q: Array,
    k: Array,
    v: Array,
    *,
    initial_state: Array | None = None,
    state: Array | None = None,
    backward: bool = False,
    **keywords: Any,
) -> KernelReport:
    """What `forward` would do with these arguments, or `advance` if `state` is given.

    With `backward`, it reports on the backward pass of that call to `forward`. Nothing is computed
    or written, and bad arguments raise as they would there.
    """
    more = None
    if state is not None:
        if backward or initial_state is not None:
            other = "backward" if backward else "initial_state"
            raise bad("state", f"none beside {other}", type(state).__name__)
        more = {n: keywords.pop(n) for n in PoolKeywords.__annotations__ if n in keywords}
        initial_state = state
    call = Call(q, k, v, initial_state=initial_state, **keywords)
    return KernelReport(**backend_of(q).explain(call, more, backward))
