"""Which functions of flash-linear-attention we replace, in every module that imported them."""

import functools
import importlib
import pkgutil
import re
import sys
from typing import Any

import fla

import qdelta.fla
from qdelta._patch import _discovery
from qdelta._patch._fla_modules import ON_THE_CPU
from qdelta._patch._plan import Function, Plan
from qdelta._patch._replacement import (
    Arguments,
    cpu_replacement_for,
    device_obstacle,
    replacement_for,
    signature_mismatch,
    stock_of,
)

#: The package of fla.ops that has each rule.
_PACKAGES = {"gdn": "gated_delta_rule", "dplr_delta_rule": "generalized_delta_rule"}


def _rules() -> dict[str, dict[str, Function]]:
    """The functions of `qdelta.fla`, by the module of FLA that has the same."""
    rules: dict[str, dict[str, Function]] = {}
    for name in qdelta.fla.__all__:
        rule = re.sub("^(fused_)?(mul_)?(chunk|recurrent)_", "", name)
        if rule != "qdelta_rule":
            module = f"fla.ops.{_PACKAGES.get(rule, rule)}"
            rules.setdefault(module, {})[name] = getattr(qdelta.fla, name)
    return rules


RULES = _rules()


def _obstacle(arguments: Arguments) -> str:
    """On the CPU there is no stock code to fall back on, so `qdelta.fla` gets to refuse."""
    for name in ("gv", "cp_context"):
        if arguments.get(name) is not None and not arguments["v"].is_cpu:
            return f"it does not implement {name}"
    return device_obstacle(arguments)


@functools.cache
def _replacement(stock: Any, ours: Function, is_rule: bool) -> Function | str:
    if not is_rule:
        return cpu_replacement_for(stock, ours)
    return signature_mismatch(stock, ours) or replacement_for(stock, ours, _obstacle, "fla")


def _find(plan: Plan, table: dict[str, dict[str, Function]]) -> dict[int, Function]:
    """Our function, by the identity of the stock one."""
    found = {}
    for module, functions in table.items():
        for name, ours in functions.items():
            with plan.skipping_on_error(f"{module}.{name}", "cannot be imported or inspected"):
                stock = stock_of(getattr(importlib.import_module(module), name))
                replacement = _replacement(stock, ours, table is RULES)
                if isinstance(replacement, str):
                    plan.skipped[f"{module}.{name}"] = replacement
                else:
                    found[id(stock)] = replacement
    return found


def plan() -> Plan:
    made = Plan(fla.__version__)
    for found in pkgutil.iter_modules(importlib.import_module("fla.layers").__path__):
        with made.skipping_on_error(f"fla.layers.{found.name}", "cannot be imported"):
            importlib.import_module(f"fla.layers.{found.name}")
    rules = _find(made, RULES)
    functions = rules | _find(made, ON_THE_CPU)
    own = [module for name, module in list(sys.modules.items()) if name.startswith("fla.")]
    for module in {*own, *_discovery.loaded_model_modules()}:
        imported_rules = set()
        for name, value in list(vars(module).items()):
            stock = stock_of(value)
            if id(stock) in functions:
                made.replacements[module, name] = stock, functions[id(stock)]
            if id(stock) in rules:
                imported_rules.add(name)
        if imported_rules and not module.__name__.startswith("fla.ops"):
            for layer in _discovery.layers_in(module):
                with made.skipping_on_error(layer.__name__, "cannot be inspected"):
                    if imported_rules & _discovery.names_used(layer):
                        made.models.add(layer.__name__)
    return made
