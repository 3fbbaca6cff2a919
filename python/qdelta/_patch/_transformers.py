"""Which functions of transformers we replace: those that layers call, and that we reproduce."""

import functools
import importlib
from types import ModuleType
from typing import Any

import transformers

from qdelta._patch import _discovery
from qdelta._patch import _transformers_functions as ours
from qdelta._patch._discovery import innermost
from qdelta._patch._plan import Function, Plan
from qdelta._patch._recurrences import RECURRENCES, disagreement
from qdelta._patch._replacement import (
    cpu_replacement_for,
    replacement_for,
    signature_mismatch,
    stock_of,
)

_COMPANIONS = ("causal_conv1d_fn", "causal_conv1d_update")


@functools.cache
def _replacement(name: str, stock: Any) -> Function | str:
    """Our function in place of this one, or why there is none."""
    if name == "causal_conv1d_update":
        return cpu_replacement_for(stock, innermost(stock))
    if name == "causal_conv1d_fn":
        function = ours.convolution_around(stock)
        return signature_mismatch(stock, function) or replacement_for(stock, function, lambda _: "")
    recurrence = RECURRENCES[name]
    return (
        signature_mismatch(stock, recurrence.function)
        or disagreement(stock, recurrence)
        or replacement_for(stock, recurrence.function, recurrence.obstacle, "transformers")
    )


def _add_model(plan: Plan, module: ModuleType) -> None:
    model = module.__name__.rpartition(".modeling_")[2].removeprefix("modeling_")
    used = {name for layer in _discovery.layers_in(module) for name in _discovery.names_used(layer)}
    for name in (*RECURRENCES, *_COMPANIONS):
        stock = stock_of(vars(module).get(name))
        if not callable(stock) or (name in _COMPANIONS and name not in used):
            continue
        found = _replacement(name, stock) if name in used else "is not looked up by a running layer"
        if isinstance(found, str):
            plan.skipped[f"{model}.{name}"] = found
            continue
        plan.replacements[module, name] = stock, found
        if name in RECURRENCES:
            plan.models.add(model)


def plan() -> Plan:
    made = Plan(transformers.__version__)
    for name in _discovery.model_modules_naming(transformers, tuple(RECURRENCES)):
        try:
            importlib.import_module(name)
        except Exception as error:
            made.skipped[name] = f"cannot be imported ({error!r})"
    for module in _discovery.loaded_model_modules():
        if not vars(module).keys().isdisjoint(RECURRENCES):
            _add_model(made, module)
    return made
