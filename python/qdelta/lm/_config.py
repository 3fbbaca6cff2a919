"""The language model's sizes and rule."""

from typing import Any, Literal

from transformers import PreTrainedConfig

from qdelta._call import Variant, bad

Rule = Literal["qdelta", "gdn", "deltanet", "linear", "rwkv7", "mamba"]


class QDeltaConfig(PreTrainedConfig):  # type: ignore[misc]
    """By default the paper's smaller model. Values are checked when a model is built."""

    # "qdelta" is taken by the authors' checkpoints, whose weights have other names.
    model_type = "qdelta_lm"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    vocab_size: int = 32000
    hidden_size: int = 1024
    num_hidden_layers: int = 21
    intermediate_size: int | None = None  #: 8/3 of hidden_size, rounded up to a multiple of 256
    norm_eps: float = 1e-6
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False

    # As in qdelta.nn.QDelta.
    num_heads: int = 6
    head_dim: int = 128
    expand_v: float = 2.0
    num_v_heads: int | None = None
    rule: Rule = "qdelta"
    decay: Literal["head", "key", "none", "fixed"] | None = None  #: "fixed" is RetNet's
    lam: float | None = None
    conv_size: int = 4
    allow_neg_eigval: bool = False

    output_gate: Literal["silu", "sigmoid", "none"] = "silu"
    lam_bias: float | None = None  #: a constant b in λ = σ(W h + b), instead of a learned one
    lam_max: float = 1.0  #: multiplies a learned λ
    lam_gate: bool = False  #: multiply a learned λ by tanh(s), with s learned per head from 0
    variant: Variant = "none"  #: "transposed-gram" is the K Xᵀ formula of the authors' kernel

    attention_layers: list[int] | None = None  #: the layers that have softmax attention instead
    num_attention_heads: int = 16
    num_key_value_heads: int | None = None
    attention_bias: bool = False  #: on q, k and v
    attention_window: int | None = None  #: how many tokens a query sees, its own included
    rope_theta: float = 10000.0

    max_position_embeddings: int = 2048  #: the context that tools assume; the model has no limit
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    def __post_init__(self, **kwargs: Any) -> None:
        # transformers would only warn, and then draw every weight whose name it does not find.
        if kwargs.get("model_type", self.model_type) != self.model_type:
            expected = f"{self.model_type} (qdelta.lm.from_fla reads FLA's and the authors' models)"
            raise bad("model_type", expected, kwargs["model_type"])
        super().__post_init__(**kwargs)


def mlp_width(hidden_size: int, hidden_ratio: float = 4) -> int:
    """With which SwiGLU has about the parameters of a plain MLP of width ratio × hidden_size."""
    return -(-int(hidden_size * hidden_ratio * 2 / 3) // 256) * 256


def attention_layers(config: QDeltaConfig) -> list[int]:
    layers = list(config.attention_layers or ())
    if not set(layers) <= set(range(config.num_hidden_layers)):
        raise bad("attention_layers", f"indices from 0 to {config.num_hidden_layers - 1}", layers)
    return layers
