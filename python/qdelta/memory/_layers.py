"""Finds the recurrent layers of a model."""

from typing import NamedTuple

from torch.nn import Conv1d, Module

from qdelta._call import bad
from qdelta._patch._discovery import names_used
from qdelta._patch._recurrences import RECURRENCES
from qdelta.nn import QDelta


class Layer(NamedTuple):
    module: Module
    heads: int  #: value heads
    conv_size: int  #: a token enters this many writes


def _attribute(module: Module, *names: str) -> int:
    for name in names:
        if isinstance(value := getattr(module, name, None), int):
            return value
    raise bad("model", f"layers that have {' or '.join(names)}", type(module).__name__)


def _transformers_layer(module: Module) -> Layer:
    convolutions = [child for child in module.modules() if isinstance(child, Conv1d)]
    widths = [(c.kernel_size[0] - 1) * c.dilation[0] + 1 for c in convolutions]
    return Layer(module, _attribute(module, "num_v_heads", "num_heads"), max(widths, default=1))


def layers(model: Module) -> dict[int, Layer]:
    """The recurrent layers, by transformers' layer index, or by their order for `qdelta.nn`."""
    if not isinstance(model, Module):
        raise bad("model", "a torch module", type(model).__name__)
    found: dict[int, Layer] = {}
    for module in model.modules():
        kind: type = type(module)
        if isinstance(module, QDelta):
            number, layer = len(found), Layer(module, module.num_v_heads, max(module.conv_size, 1))
        elif not names_used(kind).isdisjoint(RECURRENCES):
            number, layer = _attribute(module, "layer_idx"), _transformers_layer(module)
        else:
            continue
        if found.setdefault(number, layer) is not layer:
            raise bad("model", "one stack of layers", f"two with the index {number}")
    if not found:
        expected = "layers of qdelta.nn, or of a model that patch_transformers covers"
        raise bad("model", expected, f"a {type(model).__name__} without any")
    return found


def require_layer(found: dict[int, Layer], layer: int | None) -> int:
    if layer is None or layer not in found:
        raise bad("layer", f"one of the recurrent layers {list(found)}", layer)
    return layer
