"""The one place where layers call the kernel: `qdelta.nn`'s, and those of transformers and FLA."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from qdelta._call import Call
from qdelta._kernels import run

Kernel = Callable[[Call], tuple[Any, Any]]
Interceptor = Callable[[Call, Kernel], tuple[Any, Any]]

_thread = threading.local()


def layer_kernel(call: Call, final_state: bool) -> tuple[Any, Any]:
    """The output, and the final state or None."""
    kernel: Kernel | None = getattr(_thread, "kernel", None)
    if kernel is None:
        return run(call, final_state)
    out, state = kernel(call)
    return out, state if final_state else None


def is_intercepted() -> bool:
    return getattr(_thread, "kernel", None) is not None


def _through(interceptor: Interceptor, proceed: Kernel, call: Call) -> tuple[Any, Any]:
    return interceptor(call, proceed)


@contextlib.contextmanager
def intercept(interceptor: Interceptor) -> Iterator[None]:
    """Hands each layer's call in this thread to `interceptor(call, proceed)`.

    Both it and `proceed(call)` return the output and the final state. Blocks nest, and the
    innermost sees a call first.
    """
    outer: Kernel | None = getattr(_thread, "kernel", None)
    _thread.kernel = functools.partial(_through, interceptor, outer or run)
    try:
        yield
    finally:
        _thread.kernel = outer
