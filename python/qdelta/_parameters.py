"""Parameters that get their initial values even when a model is built on the meta device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

Initialiser = Callable[[Tensor], object]


class _Unallocated(Parameter):
    """A parameter on the meta device, for which `torch.empty_like` returns initial values.

    That is how `Module.to_empty` and transformers' `from_pretrained` allocate what a checkpoint
    lacks. They go on to initialise only the kinds of module that they know.
    """

    initialise: Initialiser | None = None

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        # Loaders wrap the values that they read in the type of the parameter that those replace.
        if not data.is_meta:
            return Parameter(data, requires_grad)
        return Tensor._make_subclass(cls, data, requires_grad)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if function is torch.empty_like and args and getattr(args[0], "initialise", None):
                args[0].initialise(result.detach())
        return result


def new_parameter(shape: tuple[int, ...], initialise: Initialiser) -> Parameter:
    """Uninitialised. `initialise` is used if it leaves the meta device without values."""
    values = torch.empty(shape)
    if not values.is_meta:
        return Parameter(values)
    parameter: _Unallocated = _Unallocated(values)
    parameter.initialise = initialise
    return parameter
