"""Finds the recurrent layers of a model."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from torch.nn import Conv1d, Module

from qdelta import fla
from qdelta._call import bad
from qdelta._patch import Patch, patch_fla, patch_transformers
from qdelta._patch._discovery import names_used
from qdelta._patch._recurrences import RECURRENCES
from qdelta.nn import QDelta


class Layer(NamedTuple):
    module: Module
    heads: int  #: value heads
    conv_size: int  #: a token enters the writes of this many tokens

    @property
    def steps(self) -> int:
        """Of the recurrence, for each token: several in RWKV-7, DPLR and DeltaProduct."""
        own = isinstance(self.module, QDelta) and str(self.module.rule) == "rwkv7"
        if own or _calls(self.module, "chunk_rwkv7", "chunk_dplr_delta_rule"):
            return 2
        return int(getattr(self.module, "num_householder", 1))


def _calls(module: Module, *functions: str) -> bool:
    kind: type = type(module)
    return not names_used(kind).isdisjoint(functions)


def patch_for(module: Module) -> Callable[[], Patch] | None:
    """What makes another library's layer run on qdelta."""
    if _calls(module, *(name for name, found in RECURRENCES.items() if found.recordable)):
        return patch_transformers
    return patch_fla if "fla" in sys.modules and _calls(module, *fla.__all__) else None


def _attribute(module: Module, *names: str) -> int:
    for name in names:
        if isinstance(value := getattr(module, name, None), int):
            return value
    raise bad("model", f"layers that have {' or '.join(names)}", type(module).__name__)


def _patched_layer(module: Module) -> Layer:
    if getattr(module, "do_feature_map_norm", False):
        raise bad("model", "layers whose output is a sum of writes", "do_feature_map_norm=True")
    convolutions = [child for child in module.modules() if isinstance(child, Conv1d)]
    widths = [(c.kernel_size[0] - 1) * c.dilation[0] + 1 for c in convolutions]
    widths += [2] if _calls(module, "token_shift") else []
    return Layer(module, _attribute(module, "num_v_heads", "num_heads"), max(widths, default=1))


def layers(model: Module) -> dict[int, Layer]:
    """The recurrent layers, by their `layer_idx` in transformers and FLA, and else in order."""
    if not isinstance(model, Module):
        raise bad("model", "a torch module", type(model).__name__)
    found: dict[int, Layer] = {}
    for module in model.modules():
        if isinstance(module, QDelta):
            number, layer = len(found), Layer(module, module.num_v_heads, max(module.conv_size, 1))
        elif patch_for(module):
            unnumbered = getattr(module, "layer_idx", None) is None
            number = len(found) if unnumbered else _attribute(module, "layer_idx")
            layer = _patched_layer(module)
        else:
            continue
        if found.setdefault(number, layer) is not layer:
            raise bad("model", "one stack of layers", f"two with the index {number}")
    if not found:
        expected = "layers of qdelta.nn, or ones that patch_transformers or patch_fla covers"
        raise bad("model", expected, f"a {type(model).__name__} without any")
    return found


def require_layer(found: dict[int, Layer], layer: int | None) -> int:
    if layer is None or layer not in found:
        raise bad("layer", f"one of the recurrent layers {list(found)}", layer)
    return layer
