"""Puts our kernels in place of the functions that transformers' models look up."""

import importlib
import inspect
import threading
from types import ModuleType
from typing import Any, Self

_GATED_DELTA = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
_RECURRENCES = {
    "qwen3_5": _GATED_DELTA,
    "qwen3_5_moe": _GATED_DELTA,
    "qwen3_next": _GATED_DELTA,
    "olmo_hybrid": _GATED_DELTA,
    "kimi_linear": ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
}

_lock = threading.RLock()
_patches: list["Patch"] = []
_originals: dict[tuple[ModuleType, str], Any] = {}


class Patch:
    """What `patch_transformers` returns. The stock code is back once every patch is undone."""

    def undo(self) -> None:
        with _lock:
            if self in _patches:
                _patches.remove(self)
            if not _patches:
                unpatch_transformers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def plain_torch(stock: Any) -> Any:
    """transformers' own version, from under the wrapper that prefers a package for GPUs."""
    if hasattr(type(stock), "forward"):
        # With the package `kernels` installed it is a module, whose forward closes over that.
        enclosed = inspect.getclosurevars(type(stock).forward).nonlocals.values()
        for inner in filter(callable, enclosed):
            return plain_torch(inner)
    return inspect.unwrap(stock)


def _unknown_layout(problem: str) -> RuntimeError:
    version = importlib.import_module("transformers").__version__
    return RuntimeError(
        f"qdelta does not know the layout of transformers {version}, and has patched nothing: "
        f"{problem}. It knows that of transformers 5.17."
    )


def _modeling_module(model: str) -> ModuleType | None:
    name = f"transformers.models.{model}.modeling_{model}"
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != f"transformers.models.{model}":
            raise _unknown_layout(f"{name} cannot be imported ({error})") from error
        return None


def _looked_up_by_a_layer(module: ModuleType, name: str) -> bool:
    """A layer that bound the function when it was built would never see ours."""
    for layer in vars(module).values():
        if isinstance(layer, type) and "forward" in vars(layer):
            code = getattr(inspect.unwrap(vars(layer)["forward"]), "__code__", None)
            if code is not None and name in code.co_names:
                return True
    return False


def _known_function(module: ModuleType, name: str, parameters: tuple[str, ...]) -> Any:
    function = getattr(module, name, None)
    if not callable(function):
        raise _unknown_layout(f"{module.__name__} has no function {name}")
    if not _looked_up_by_a_layer(module, name):
        raise _unknown_layout(f"no layer in {module.__name__} looks up {name} when it runs")
    signature = inspect.signature(plain_torch(function))
    found = tuple(p for p in signature.parameters if p not in ("chunk_size", "kwargs"))
    if found != parameters:
        raise _unknown_layout(f"{module.__name__}.{name} takes {', '.join(found)}")
    return function


def _replacements() -> dict[tuple[ModuleType, str], Any]:
    importlib.import_module("transformers")
    from qdelta import _transformers as ours

    replacements = {}
    for model, recurrences in _RECURRENCES.items():
        module = _modeling_module(model)
        if module is None:
            continue
        kinds = dict.fromkeys(recurrences, ours.RECURRENCE) | ours.CONVOLUTIONS
        for name, (parameters, replace) in kinds.items():
            replacements[module, name] = replace(_known_function(module, name, parameters))
    if not replacements:
        raise _unknown_layout(f"it has none of the models {', '.join(_RECURRENCES)}")
    return replacements


def patch_transformers() -> Patch:
    """Runs Qwen3.5, Qwen3-Next, OLMo-Hybrid and Kimi-Linear on qdelta, loaded already or not.

    It lasts until `unpatch_transformers()` or the result's `undo()`, or to the end of a `with`
    block. Calls that qdelta cannot serve, such as those on other devices, go to the stock code.
    """
    with _lock:
        if not _patches:
            for (module, name), replacement in _replacements().items():
                _originals[module, name] = getattr(module, name)
                setattr(module, name, replacement)
        _patches.append(Patch())
        return _patches[-1]


def unpatch_transformers() -> None:
    """Undoes every patch."""
    with _lock:
        for (module, name), original in _originals.items():
            setattr(module, name, original)
        _originals.clear()
        _patches.clear()
