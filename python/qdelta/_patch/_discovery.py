"""Finds models and layers by the functions that they call."""

import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any


def innermost(function: Any) -> Any:
    """A function from under its decorators: in transformers, the version in plain torch."""
    function = inspect.unwrap(function)
    if hasattr(type(function), "forward"):
        # With the package `kernels` installed it is a module, whose forward closes over that.
        enclosed = inspect.getclosurevars(type(function).forward).nonlocals.values()
        for inner in filter(callable, enclosed):
            return innermost(inner)
    return function


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            yield from _global_names(nested)


@functools.cache
def names_used(layer: type) -> frozenset[str]:
    """The names that `forward` looks up as it runs, through its methods and its module's helpers.

    A function that a layer bound when it was built is not among them, and cannot be replaced.
    """
    found: set[str] = set()
    pending = [vars(base)["forward"] for base in layer.__mro__ if "forward" in vars(base)]
    while pending:
        function = innermost(pending.pop())
        if not isinstance(function, FunctionType):
            continue
        for name in set(_global_names(function.__code__)) - found:
            found.add(name)
            for helper in (function.__globals__.get(name), getattr(layer, name, None)):
                if callable(helper) and not isinstance(helper, type):
                    home = getattr(innermost(helper), "__globals__", None)
                    pending += [helper] if home is function.__globals__ else []
    return frozenset(found)


def layers_in(module: ModuleType) -> list[type]:
    """The classes with a `forward` that a module defines."""
    return [
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and value.__module__ == module.__name__
        and hasattr(value, "forward")
    ]


def loaded_model_modules() -> list[ModuleType]:
    """Those of transformers, and those that came with a checkpoint, which are named alike."""
    return [
        module
        for name, module in list(sys.modules.items())
        if name.rpartition(".")[2].startswith("modeling_") and isinstance(module, ModuleType)
    ]


@functools.cache
def model_modules_naming(package: ModuleType, names: Iterable[str]) -> list[str]:
    """Reads the sources of the package's models, since importing hundreds takes minutes."""
    pattern = re.compile("|".join(names).encode())
    return sorted(
        f"{package.__name__}.models.{path.parent.name}.{path.stem}"
        for path in Path(inspect.getfile(package)).parent.glob("models/*/modeling_*.py")
        if pattern.search(path.read_bytes())
    )
