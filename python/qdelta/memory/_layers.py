"""Finds the recurrent layers of a model."""

from typing import NamedTuple

from torch.nn import Module

from qdelta._call import bad
from qdelta.nn import QDelta

# transformers' layers, and the attribute of each that counts its states.
_TRANSFORMERS = {
    "Qwen3_5GatedDeltaNet": "num_v_heads",
    "Qwen3_5MoeGatedDeltaNet": "num_v_heads",
    "Qwen3NextGatedDeltaNet": "num_v_heads",
    "OlmoHybridGatedDeltaNet": "num_v_heads",
    "KimiLinearDeltaAttention": "num_heads",
}


class Layer(NamedTuple):
    module: Module
    heads: int  #: value heads
    conv_size: int  #: a token enters this many writes


def layers(model: Module) -> dict[int, Layer]:
    """The recurrent layers, by transformers' layer index, or by their order for `qdelta.nn`."""
    if not isinstance(model, Module):
        raise bad("model", "a torch module", type(model).__name__)
    found: dict[int, Layer] = {}
    for module in model.modules():
        known = [kind.__name__ for kind in type(module).__mro__ if kind.__name__ in _TRANSFORMERS]
        if isinstance(module, QDelta):
            number, layer = len(found), Layer(module, module.num_v_heads, max(module.conv_size, 1))
        elif known:
            fields = vars(module)
            number = fields["layer_idx"]
            layer = Layer(module, fields[_TRANSFORMERS[known[0]]], fields["conv_kernel_size"])
        else:
            continue
        if found.setdefault(number, layer) is not layer:
            raise bad("model", "one stack of layers", f"two with the index {number}")
    if not found:
        expected = "layers of qdelta.nn, Qwen3.5, Qwen3-Next, OLMo-Hybrid or Kimi-Linear"
        raise bad("model", expected, f"a {type(model).__name__} without any")
    return found


def require_layer(found: dict[int, Layer], layer: int | None) -> int:
    if layer is None or layer not in found:
        raise bad("layer", f"one of the recurrent layers {list(found)}", layer)
    return layer
