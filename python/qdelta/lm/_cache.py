"""The layers' caches, in the form that transformers' `generate` handles."""

from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor

from qdelta._call import bad
from qdelta.lm._config import QDeltaConfig, attention_layers
from qdelta.nn import Cache


class _MixerCache(Cache):
    is_compileable = is_croppable = supports_early_init = False

    def reorder_cache(self, indices: Tensor) -> None:
        self.reorder(indices)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.state is not None:
            self.reorder(torch.arange(len(self.state), device=self.state.device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.state is not None:
            self.reorder(torch.arange(len(self.state)).repeat_interleave(repeats))

    def get_max_length(self) -> int:
        return -1


class QDeltaCache(transformers.Cache):  # type: ignore[misc]
    """`layers[i]` is a `qdelta.nn.Cache`, or holds the keys and values of an attention layer."""

    def __init__(self, config: QDeltaConfig) -> None:
        attention = attention_layers(config)
        layers = [
            transformers.DynamicLayer() if index in attention else _MixerCache()
            for index in range(config.num_hidden_layers)
        ]
        super().__init__(layers=layers)
        self.tokens = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.tokens

    def reset(self) -> None:
        self.layers: list[Any] = [type(layer)() for layer in self.layers]
        self.tokens = 0

    def crop(self, tokens_to_remove: int) -> NoReturn:
        self.activate_past_recording()

    def activate_past_recording(self, **options: Any) -> NoReturn:
        expected = "one that can take tokens back, as assisted generation needs"
        raise bad("cache", expected, "a QDeltaCache")
