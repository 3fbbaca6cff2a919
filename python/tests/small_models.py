"""A small model of each family that transformers has, built from its config."""

import pytest
import torch
import transformers

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GATED_DELTA = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
QWEN4 = GATED_DELTA | {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 128,
    "indexer_compress_ratio": 4,
}
# These embeddings have a dilated convolution.
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
NGRAMS |= {"eos_token_id": 63}
KDA = {"kv_lora_rank": 8, "v_head_dim": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
KDA_HEADS = {"linear_head_dim": 8, "linear_num_heads": 2}
DELTA_RULES = {
    "qwen3_5_text": GATED_DELTA,
    "qwen3_5_moe_text": GATED_DELTA | SHARED_EXPERT,
    "qwen3_next": GATED_DELTA | SHARED_EXPERT,
    "olmo_hybrid": GATED_DELTA,
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4 | SHARED_EXPERT | NGRAMS,
    "qwen4_exp_text": QWEN4 | SHARED_EXPERT | NGRAMS,
    "lara_mini": GATED_DELTA | SHARED_EXPERT,
    "kimi_linear": KDA | KDA_HEADS | EXPERTS,
    "glm5_next_text": KDA
    | KDA_HEADS
    | {"qk_rope_head_dim": 0, "q_lora_rank": 8, "index_head_dim": 8, "index_n_heads": 2}
    | {"index_topk": 128, "index_kpool": 4, "hc_mult": 2, "hc_sinkhorn_iters": 2},
    "bailing_hybrid": KDA | {"head_dim": 8, "first_k_dense_replace": 3},
}
MIXER = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}
# A setting of None here is left to the config.
MAMBA2 = {
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16}
    | {"num_hidden_layers": 2, "layer_types": None},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2}
    | {"chunk_size": 16, "head_dim": 16, "num_hidden_layers": None, "layer_types": None}
    | {"layers_block_type": COMMON["layer_types"]},
    "bamba": MIXER | {"attn_layer_indices": [1], "layer_types": None},
    "falcon_h1": MIXER | {"mamba_d_ssm": 64, "num_hidden_layers": 2, "layer_types": None},
    "granitemoehybrid": MIXER | {"num_local_experts": 0, "shared_intermediate_size": 16},
    "zamba2": {"n_mamba_heads": 4, "mamba_d_state": 8, "chunk_size": 16, "num_hidden_layers": 2}
    | {"layers_block_type": ["linear_attention", "hybrid"], "layer_types": None}
    # transformers applies this limit to a prompt, and not to a decode step.
    | {"time_step_min": 1e-12},
}
SETTINGS = DELTA_RULES | MAMBA2
MAMBA = {
    "mamba": {"intermediate_size": None},
    "falcon_mamba": {"intermediate_size": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid", "hybrid"], "n_mamba_heads": 2},
}
GLM5_VISION = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8}
GLM5_VISION |= {"out_hidden_size": 32, "projection_intermediate_size": 8}

TRANSFORMERS = tuple(int(part) for part in transformers.__version__.split(".")[:2])


def build(name, **changes):
    """Skips the test if this version of transformers is older than the family."""
    if name not in transformers.CONFIG_MAPPING and TRANSFORMERS < (5, 27):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    settings = COMMON | (MAMBA[name] | {"layer_types": None} if name in MAMBA else SETTINGS[name])
    settings |= changes
    given = {key: value for key, value in settings.items() if value is not None or "token" in key}
    # Importing FLA registers its own class under these names.
    own = {"mamba": transformers.MambaConfig, "mamba2": transformers.Mamba2Config}
    config = own.get(name, transformers.CONFIG_MAPPING[name])(**given)
    if name == "glm5_next_text":  # It has no language model without its vision encoder.
        config = transformers.Glm5NextConfig(text_config=config, vision_config=GLM5_VISION)
        model = transformers.Glm5NextForConditionalGeneration(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        if key.endswith("A_log") and name not in MAMBA:  # Slow decay, so that a wrong state shows.
            parameter.data.fill_(-3)
        elif key.endswith("forget_gate.dt_bias"):
            parameter.data.fill_(-3 if name == "kimi_linear" else -80)
        elif key.endswith("dt_bias") and name in MAMBA2:
            parameter.data.uniform_(-2, 0)
        elif key.endswith("conv1d.weight"):  # Some start at zero.
            parameter.data.normal_(std=0.4)
    return model.eval()


def token_ids(*shape):
    return torch.randint(1, 63, shape)
