"""Which functions of transformers we replace: those that layers call, and that we reproduce."""

import functools
import importlib
from collections import Counter
from types import ModuleType
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

from qdelta._patch import _discovery, _mamba2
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

_PLAIN_ON_THE_CPU = ("causal_conv1d_update", "mamba_inner_fn", "mamba_selective_state_update")
_COMPANIONS = (*_PLAIN_ON_THE_CPU, "causal_conv1d_fn", "mamba2_split_conv1d_scan_combined")


@functools.cache
def _replacement(name: str, stock: Any) -> Function | str:
    """Our function in place of this one, or why there is none."""
    if name in _PLAIN_ON_THE_CPU:
        return cpu_replacement_for(stock, innermost(stock))
    if name == "mamba2_split_conv1d_scan_combined":
        return _mamba2.without_fusion(stock)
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
    used: set[str] = set()
    for layer in _discovery.layers_in(module):
        with plan.skipping_on_error(f"{model}.{layer.__name__}", "cannot be inspected"):
            used |= _discovery.names_used(layer)
    for name in (*RECURRENCES, *_COMPANIONS):
        stock = stock_of(vars(module).get(name))
        if not callable(stock) or (name in _COMPANIONS and name not in used):
            continue
        if name not in used:
            plan.skipped[f"{model}.{name}"] = "is not looked up by a running layer"
            continue
        with plan.skipping_on_error(f"{model}.{name}", "cannot be inspected"):
            found = _replacement(name, stock)
            if isinstance(found, str):
                plan.skipped[f"{model}.{name}"] = found
                continue
            plan.replacements[module, name] = stock, found
            if name in RECURRENCES:
                plan.models.add(model)


def _overridden_model_types() -> set[str]:
    return {name for name, count in Counter(CONFIG_MAPPING.keys()).items() if count > 1}


def _import_models(plan: Plan) -> None:
    """They import FLA if it is installed, which would make AutoModel load FLA's own Mamba."""
    overridden = _overridden_model_types()
    for name in _discovery.model_modules_naming(transformers, tuple(RECURRENCES)):
        with plan.skipping_on_error(name, "cannot be imported"):
            importlib.import_module(name)
    for name in _overridden_model_types() - overridden:
        own = getattr(transformers, CONFIG_MAPPING_NAMES[name])
        CONFIG_MAPPING.register(name, own, exist_ok=True)


def plan() -> Plan:
    made = Plan(transformers.__version__)
    _import_models(made)
    for module in _discovery.loaded_model_modules():
        if not vars(module).keys().isdisjoint(RECURRENCES):
            _add_model(made, module)
    return made
