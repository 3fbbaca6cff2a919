"""Models from other layouts, and from other rules."""

import copy
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.modeling_utils import load_state_dict

from qdelta._call import bad
from qdelta.lm._config import QDeltaConfig, mlp_width
from qdelta.lm._model import QDeltaForCausalLM

# What each model_type means by a setting that its config.json leaves out.
_SHARED = {
    "vocab_size": 32000, "hidden_size": 2048, "norm_eps": 1e-6, "conv_size": 4,
    "allow_neg_eigval": False, "tie_word_embeddings": False, "initializer_range": 0.02,
    "max_position_embeddings": 2048, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_GATED = {"num_hidden_layers": 21, "num_heads": 6, "expand_v": 2.0}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "delta_net": _SHARED | {"num_hidden_layers": 24, "num_heads": 16, "expand_v": 1.0},
    "gated_deltanet": _SHARED | _GATED | {"head_dim": 256, "num_v_heads": None},
    "qdelta": _SHARED | _GATED | {"head_dim": 256, "num_v_heads": None},
}
# Settings that would change the function without changing the weights' names.
_REQUIRED = {
    "hidden_act": "swish",
    "qk_activation": "silu",
    "qk_norm": "l2",
    "attnres_block_size": None,
}
_NAMES = {
    "embeddings": "embed_tokens",
    "attn_norm": "mixer_norm",
    "attn": "mixer",
    "b_proj": "beta_proj",
    "lamb_proj": "lam_proj",
    "g_proj": "gate_proj",
    "o_proj": "out_proj",
    "A_log": "log_rate_bias",
    "o_norm.weight": "output_norm",
}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def from_fla(
    folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None, **settings: Any
) -> QDeltaForCausalLM:
    """Loads FLA's Gated DeltaNet or DeltaNet, or the Q-Delta authors' model, from a folder.

    Args:
        dtype: by default that of the embeddings.
        settings: replace those of the config, as `variant="none"` does the authors' formula.
    """
    folder = Path(folder)
    config = _config_of(json.loads((folder / "config.json").read_bytes()))
    for name, value in settings.items():
        if not hasattr(config, name):
            raise bad(name, "a setting of QDeltaConfig", "an unknown name")
        setattr(config, name, value)
    model, problems = _build(config, _renamed(_read_weights(folder), config), dtype)
    if problems:
        got = "; ".join(f"{kind} {', '.join(names[:4])}" for kind, names in problems.items())
        raise bad("folder", "the weights that its config describes", got)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def to_qdelta(model: QDeltaForCausalLM) -> QDeltaForCausalLM:
    """A Q-Delta copy of a Gated DeltaNet or DeltaNet, with the same logits until it is trained.

    Its λ is tanh(s) · σ(W h + b), with s = 0. A very negative b would also give λ ≈ 0, but then
    the sigmoid is flat and training would not move it.
    """
    if not isinstance(model, QDeltaForCausalLM):
        raise bad("model", "a QDeltaForCausalLM, such as from_fla returns", type(model).__name__)
    if model.config.rule not in ("gdn", "deltanet"):
        raise bad("model", "the rule gdn or deltanet", model.config.rule)
    config = copy.deepcopy(model.config)
    config.decay = config.decay or ("head" if config.rule == "gdn" else "none")
    config.rule, config.lam_gate = "qdelta", True
    with model.device:
        converted: QDeltaForCausalLM = AutoModelForCausalLM.from_config(config, dtype=model.dtype)
    converted.load_state_dict(converted.state_dict() | model.state_dict())
    converted.generation_config = copy.deepcopy(model.generation_config)
    converted.train(model.training)
    return converted


def _config_of(theirs: dict[str, Any]) -> QDeltaConfig:
    kind = theirs.get("model_type")
    if kind not in _DEFAULTS:
        raise bad("model_type", f"one of {', '.join(_DEFAULTS)}", kind)
    # In its other mode the authors' layer runs Gated DeltaNet, and leaves q and k unnormalised.
    for name, value in (_REQUIRED | ({"attn_mode": "chunk"} if kind == "qdelta" else {})).items():
        if theirs.get(name, value) != value:
            raise bad(name, repr(value), repr(theirs[name]))

    ours = {name: theirs.get(name, default) for name, default in _DEFAULTS[kind].items()}
    usual_width = mlp_width(ours["hidden_size"], theirs.get("hidden_ratio") or 4)
    ours["intermediate_size"] = theirs.get("intermediate_size") or usual_width
    if not theirs.get("use_short_conv", True):
        ours["conv_size"] = 0
    if not theirs.get("use_gate", kind != "delta_net"):
        ours["output_gate"] = "none"
    elif theirs.get("output_gate_activation") == "sigmoid":
        ours["output_gate"] = "sigmoid"

    if kind == "delta_net":  # Its two ratios are to hidden_size.
        expand_k = theirs.get("expand_k", 1.0)
        head_dim = int(ours["hidden_size"] * expand_k) // ours["num_heads"]
        ours |= {"rule": "deltanet", "head_dim": head_dim, "expand_v": ours["expand_v"] / expand_k}
    elif kind == "gated_deltanet":
        ours["rule"] = "gdn"
    else:
        ours["lam_bias"] = -theirs.get("lamb_bias", 0.9)
        ours["lam_max"] = 2.0 if ours["allow_neg_eigval"] else 1.0
        ours["variant"] = "transposed-gram"
    return QDeltaConfig(**ours, **_attention_of(theirs.get("attn")))


def _attention_of(attn: Any) -> dict[str, Any]:
    if not attn:
        return {}
    if not isinstance(attn, dict) or attn.get("rotary_dim") or attn.get("o_bias"):
        raise bad("attn", "one dictionary for all its layers, without rotary_dim or o_bias", attn)
    return {
        "attention_layers": attn["layers"],
        "num_attention_heads": attn["num_heads"],
        "num_key_value_heads": attn.get("num_kv_heads"),
        "attention_bias": attn.get("qkv_bias", False),
        "attention_window": attn.get("window_size"),
        "rope_theta": attn.get("rope_theta", 10000.0),
    }


def _read_weights(folder: Path) -> dict[str, Tensor]:
    for name in _WEIGHT_FILES:
        index = folder / f"{name}.index.json"
        if (folder / name).exists():
            files = {name}
        elif index.exists():
            files = set(json.loads(index.read_bytes())["weight_map"].values())
        else:
            continue
        return {k: v for file in files for k, v in load_state_dict(str(folder / file)).items()}
    raise bad("folder", f"{' or '.join(_WEIGHT_FILES)}, whole or in shards", f"neither in {folder}")


def _renamed(theirs: dict[str, Tensor], config: QDeltaConfig) -> dict[str, Tensor]:
    pattern = re.compile(rf"\b({'|'.join(map(re.escape, _NAMES))})\b")
    ours = {pattern.sub(lambda m: _NAMES[m[0]], name): value for name, value in theirs.items()}
    for index in set(range(config.num_hidden_layers)) - set(config.attention_layers or ()):
        mixer = f"model.layers.{index}.mixer"
        for whole, part in (("qkv_proj.weight", "proj"), ("conv_weight", "conv1d")):
            names = [f"{mixer}.{letter}_{part}.weight" for letter in "qkv"]
            if all(name in ours for name in names):
                ours[f"{mixer}.{whole}"] = torch.cat([ours.pop(name) for name in names]).flatten(1)
    return ours


def _build(
    config: QDeltaConfig, weights: dict[str, Tensor], dtype: torch.dtype | None
) -> tuple[QDeltaForCausalLM, dict[str, list[str]]]:
    """The model, and the names of the weights that are missing, unexpected or mismatched."""
    if dtype is None and "model.embed_tokens.weight" in weights:
        dtype = weights["model.embed_tokens.weight"].dtype
    model, info = QDeltaForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True,
        ignore_mismatched_sizes=True,
    )  # fmt: skip
    found = {kind: sorted(info[f"{kind}_keys"]) for kind in ("missing", "unexpected")}
    found["of another shape"] = sorted(name for name, *_ in info["mismatched_keys"])
    return model, {kind: names for kind, names in found.items() if names}
