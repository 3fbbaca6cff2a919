"""Blocks of a token mixer and a SwiGLU MLP, each after an RMSNorm and with a residual."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module, ModuleList, RMSNorm, functional
from transformers import GenerationMixin, GradientCheckpointingLayer, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from qdelta._call import bad
from qdelta.lm._attention import Attention
from qdelta.lm._cache import QDeltaCache
from qdelta.lm._config import QDeltaConfig, attention_layers, mlp_width
from qdelta.lm._layout import Layout, read_layout
from qdelta.lm._rules import new_mixer

# What this version of transformers calls the cache: past_key_values in 5.17, and cache in 5.27.
_CACHE = dataclasses.fields(BaseModelOutputWithPast)[1].name


class SwiGLU(Module):
    def __init__(self, config: QDeltaConfig) -> None:
        super().__init__()
        outer, inner = config.hidden_size, config.intermediate_size
        inner = mlp_width(outer) if inner is None else inner
        self.gate_proj = Linear(outer, inner, bias=False)
        self.up_proj = Linear(outer, inner, bias=False)
        self.down_proj = Linear(inner, outer, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        out: Tensor = self.down_proj(functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))
        return out


class QDeltaBlock(GradientCheckpointingLayer):  # type: ignore[misc]
    def __init__(self, config: QDeltaConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.mixer_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mixer = Attention(config) if index in attention_layers(config) else new_mixer(config)
        self.mlp_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = SwiGLU(config)

    def forward(self, hidden: Tensor, cache: QDeltaCache | None, layout: Layout) -> Tensor:
        # It takes the whole model's cache, because FSDP would hand it a copy of a layer's.
        layer_cache = None if cache is None else cache.layers[self.index]
        hidden = hidden + self._mix(self.mixer_norm(hidden), layer_cache, layout)
        out: Tensor = hidden + self.mlp(self.mlp_norm(hidden))
        return out

    def _mix(self, hidden: Tensor, cache: Any, layout: Layout) -> Any:
        if isinstance(self.mixer, Attention):
            return self.mixer(hidden, cache, layout)
        kept = None if layout.kept is None else layout.kept[:, layout.past :]
        if layout.cu_seqlens is None:
            return self.mixer(hidden, cache, mask=kept)
        if kept is None:
            packed = hidden.flatten(0, 1)[None]
            return self.mixer(packed, cu_seqlens=layout.cu_seqlens).view_as(hidden)
        out = self.mixer(hidden[kept][None], cu_seqlens=layout.cu_seqlens)
        return out.new_zeros(hidden.shape).masked_scatter(kept[..., None], out)


class _QDeltaPreTrainedModel(PreTrainedModel):  # type: ignore[misc]
    config: QDeltaConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["QDeltaBlock"]
    _supports_sdpa = True
    _is_stateful = True


class QDeltaModel(_QDeltaPreTrainedModel):
    """From tokens to the last hidden states."""

    def __init__(self, config: QDeltaConfig) -> None:
        super().__init__(config)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = ModuleList(QDeltaBlock(config, i) for i in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple  # type: ignore[untyped-decorator]
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: QDeltaCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        past_key_values: QDeltaCache | None = None,
        cu_seqlens: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        seq_idx: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """The arguments are those of transformers' own models.

        Args:
            position_ids: only mark packed sequences, each of which starts at 0.
            past_key_values, cu_seq_lens_q: other names for `cache` and `cu_seqlens`.
        """
        if (input_ids is None) == (inputs_embeds is None):
            got = "neither" if input_ids is None else "both"
            raise bad("input_ids", "either these or inputs_embeds", got)
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if hidden.ndim != 3 or hidden.shape[1] == 0:
            raise bad("input_ids", "[B, T] with a token or more", list(hidden.shape[:-1]))
        cache = past_key_values if cache is None else cache
        if cache is not None and not isinstance(cache, QDeltaCache):
            raise bad("cache", "a QDeltaCache", f"a {type(cache).__name__}")
        past = 0 if cache is None else cache.tokens
        bounds = cu_seq_lens_q if cu_seqlens is None else cu_seqlens
        layout = read_layout(hidden, past, attention_mask, position_ids, bounds, seq_idx)
        cache = self._cache_for_call(cache, use_cache, layout)

        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        inputs = []
        for block in self.layers:
            if output_hidden_states:
                inputs.append(hidden)
            hidden = block(hidden, cache, layout)
        hidden = self.norm(hidden)
        if cache is not None:
            cache.tokens += hidden.shape[1]
        return BaseModelOutputWithPast(
            last_hidden_state=hidden,
            hidden_states=(*inputs, hidden) if output_hidden_states else None,
            **{_CACHE: cache},
        )

    def _cache_for_call(
        self, given: QDeltaCache | None, use_cache: bool | None, layout: Layout
    ) -> QDeltaCache | None:
        recomputed = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if recomputed or layout.starts is not None:
            if given is not None:
                reason = "under gradient checkpointing" if recomputed else "with packed sequences"
                raise bad("cache", f"none {reason}", "a QDeltaCache")
            return None
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        return QDeltaCache(self.config) if given is None and use_cache else given


class QDeltaForCausalLM(_QDeltaPreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """From tokens to the logits of each next one."""

    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: QDeltaConfig) -> None:
        super().__init__(config)
        self.model = QDeltaModel(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple  # type: ignore[untyped-decorator]
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: QDeltaCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        past_key_values: QDeltaCache | None = None,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """See `QDeltaModel.forward`. Trainer keeps only the columns that are named here."""
        body = self.model(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache,
            past_key_values=past_key_values, cu_seqlens=cu_seqlens, seq_idx=seq_idx,
            return_dict=True, **kwargs,
        )  # fmt: skip
        last = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(body.last_hidden_state[:, last])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=body.hidden_states, **{_CACHE: body.get(_CACHE)}
        )

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise bad("cache_implementation", "dynamic", generation_config.cache_implementation)
        given = [model_kwargs.pop(name, None) for name in ("cache", "past_key_values")]
        cache = next((cache for cache in given if cache is not None), None)
        if cache is not None or generation_config.use_cache:
            model_kwargs[_CACHE] = QDeltaCache(self.config) if cache is None else cache
