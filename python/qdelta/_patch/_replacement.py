"""Functions that run ours where they can, and the stock one elsewhere."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qdelta import _native
from qdelta._patch._discovery import innermost
from qdelta._patch._plan import Function, served, warn_once

Arguments = dict[str, Any]
#: Says what keeps a call on the stock code, or returns "".
Obstacle = Callable[[Arguments], str]

_stock_functions: dict[int, tuple[Function, Function]] = {}


# torch.compile runs these two as it traces, and leaves them out of the graph.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _count(library: str) -> None:
    served[library] += 1


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(name: str, obstacle: str) -> None:
    warn_once(f"qdelta leaves calls of {name} on stock code: {obstacle}")


def stock_of(function: Any) -> Any:
    """The function itself, or the one that it replaces if it is ours."""
    return _stock_functions.get(id(function), (function,))[0]


def in_place_of(stock: Function, replacement: Function) -> Function:
    _stock_functions[id(replacement)] = stock, replacement
    return functools.update_wrapper(replacement, stock, ("__doc__",), ())


def named_parameters(function: Function) -> dict[str, Any]:
    """Each parameter's default, or `inspect.Parameter.empty`."""
    parameters = inspect.signature(innermost(function)).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {p.name: p.default for p in parameters if p.kind not in variadic}


def signature_mismatch(stock: Function, ours: Function) -> str:
    """Why ours cannot take the stock function's arguments by name, or ""."""
    theirs, known = named_parameters(stock), named_parameters(ours)
    for parameters, others, problem in ((known, theirs, "lacks"), (theirs, known, "needs")):
        required = (name for name, value in parameters.items() if value is inspect.Parameter.empty)
        if names := [name for name in required if name not in others]:
            return f"{problem} the parameters {', '.join(names)}"
    return ""


def device_obstacle(arguments: Arguments) -> str:
    """The first argument says where the call runs."""
    first = next(iter(arguments.values()))
    if not isinstance(first, Tensor) or first.is_cpu:
        return ""
    if not first.is_cuda:
        return f"it has no kernels for the device {first.device.type}"
    if not _native.has_cuda:
        return "the tensors are on a GPU, and this build of qdelta has no CUDA"
    return ""


def replacement_for(
    stock: Function, ours: Function, obstacle_to: Obstacle, library: str | None = None
) -> Function:
    """Hands ours the arguments by name, in the stock order, and counts the call for `library`.

    A parameter that ours does not know is harmless for as long as callers leave it at its default.
    """
    parameters, known = named_parameters(stock), named_parameters(ours)
    names, label = tuple(parameters), getattr(innermost(stock), "__name__", ours.__name__)
    defaults = {
        n: None if value is inspect.Parameter.empty else value for n, value in parameters.items()
    }
    unknown = {name: default for name, default in defaults.items() if name not in known}

    def replacement(*args: Any, **keywords: Any) -> Any:
        arguments = {**defaults, **dict(zip(names[: len(args)], args, strict=True)), **keywords}
        obstacle = obstacle_to(arguments)
        for name, default in unknown.items():
            value = arguments.pop(name)
            if isinstance(value, Tensor) or value != default:
                obstacle = f"it does not know the argument {name}"
        if obstacle:
            _warn(label, obstacle)
            return stock(*args, **keywords)
        results = ours(**arguments)
        if library is not None:
            _count(library)
        return results

    return in_place_of(stock, replacement)


def cpu_replacement_for(stock: Function, ours: Function) -> Function:
    """For the small functions around a recurrence, whose stock versions may need a GPU."""

    def replacement(*args: Any, **keywords: Any) -> Any:
        tensors = [value for value in (*args, *keywords.values()) if isinstance(value, Tensor)]
        return (ours if tensors[0].is_cpu else stock)(*args, **keywords)

    return in_place_of(stock, replacement)
