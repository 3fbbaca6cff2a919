"""Softmax attention with rotary embeddings, for the other layers of a hybrid."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, functional

from qdelta._call import bad
from qdelta._raw_gates import widen
from qdelta.lm._config import QDeltaConfig
from qdelta.lm._layout import Layout


class Attention(Module):
    def __init__(self, config: QDeltaConfig) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        key_heads = heads if config.num_key_value_heads is None else config.num_key_value_heads
        if heads < 1 or width % (2 * heads):
            raise bad("num_attention_heads", f"to cut {width} into heads of even size", heads)
        if key_heads < 1 or heads % key_heads:
            raise bad("num_key_value_heads", f"a divisor of {heads}", key_heads)
        if config.attention_window is not None and config.attention_window < 1:
            raise bad("attention_window", "none, or 1 or more", config.attention_window)
        if not config.rope_theta > 0:
            raise bad("rope_theta", "a positive number", config.rope_theta)
        self.head_dim = width // heads
        self.window = config.attention_window
        self.rope_theta = config.rope_theta
        self.q_proj = Linear(width, width, config.attention_bias)
        self.k_proj = Linear(width, key_heads * self.head_dim, config.attention_bias)
        self.v_proj = Linear(width, key_heads * self.head_dim, config.attention_bias)
        self.out_proj = Linear(width, width, bias=False)

    def forward(self, hidden: Tensor, cache: Any, layout: Layout) -> Tensor:
        """`cache` is None or transformers' DynamicLayer."""
        q, k, v = (
            project(hidden).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        index = torch.arange(layout.past + hidden.shape[1], device=hidden.device)
        # Only differences of positions matter, so packed sequences need not start from 0.
        positions = index[None] if layout.kept is None else layout.kept.cumsum(1) - 1
        q, k = self._rotate(q, k, positions[:, layout.past :])
        if cache is not None:
            k, v = cache.update(k, v)
        visible = self._visible(index, positions, layout)
        out = functional.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, enable_gqa=k.shape[1] != q.shape[1]
        )
        mixed: Tensor = self.out_proj(out.transpose(1, 2).flatten(2))
        return mixed

    def _rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Turns entries i and i + K/2 by the angle position · θ^(−2i/K)."""
        steps = torch.arange(0, self.head_dim, 2, device=q.device, dtype=torch.float64)
        angles = positions[:, None, :, None] * self.rope_theta ** (-steps / self.head_dim)

        def turned(tensor: Tensor) -> Tensor:
            a, b = widen(tensor).chunk(2, -1)
            cos, sin = angles.cos().to(a.dtype), angles.sin().to(a.dtype)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(tensor.dtype)

        return turned(q), turned(k)

    def _visible(self, index: Tensor, positions: Tensor, layout: Layout) -> Tensor | None:
        """[B, 1, T, past + T]: the keys that each query sees. None stands for the causal mask."""
        past, kept, starts, _ = layout
        if not past and kept is None and starts is None and self.window is None:
            return None
        visible = (index <= index[past:, None])[None]
        if self.window is not None:
            visible = visible & (positions[:, past:, None] - positions[:, None] < self.window)
        if starts is not None:
            sequence = starts.cumsum(1)
            visible = visible & (sequence[:, :, None] == sequence[:, None])
        if kept is not None:  # Padding sees itself, so that no softmax is empty.
            visible = visible & kept[:, None] | (index == index[past:, None])
        return visible[:, None]
