"""`qdelta.patch_transformers`, on small models built from their configs."""

import math
import sys
import types

import pytest
import torch
import transformers
from support import assert_near, make_case, oracle, single
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import qdelta
from qdelta._layer_kernel import intercept
from qdelta._patch import plain_torch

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
SETTINGS = {
    "qwen3_5_text": GATED_DELTA,
    "qwen3_5_moe_text": GATED_DELTA | EXPERTS,
    "qwen3_next": GATED_DELTA | EXPERTS,
    "olmo_hybrid": GATED_DELTA,
    "kimi_linear": EXPERTS
    | {"linear_head_dim": 8, "linear_num_heads": 2, "kv_lora_rank": 8, "v_head_dim": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
}
EVERY_MODEL = pytest.mark.parametrize("name", SETTINGS)


def build(name, **changes):
    config = transformers.AutoConfig.for_model(name, **COMMON | SETTINGS[name] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # Slow decay, so that a wrong state shows.
            parameter.data.fill_(-3)
    return model


def padded_batch():
    mask = torch.arange(70) >= torch.tensor([[0], [9], [67]])
    return {"input_ids": torch.randint(1, 64, (3, 70)) * mask, "attention_mask": mask.long()}


def generate(model, batch):
    result = model.generate(
        **batch, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return result.sequences, torch.stack(result.logits)


@EVERY_MODEL
@torch.no_grad()
def test_logits_and_greedy_tokens_match(name):
    model, batch, lengths = build(name), padded_batch(), []
    real = batch["attention_mask"].bool()
    logits, (tokens, steps) = model(**batch).logits, generate(model, batch)

    def count(call, proceed):
        lengths.append(call.q.shape[1])
        return proceed(call)

    with qdelta.patch_transformers():
        assert_near(model(**batch).logits[real], logits[real], 2e-5)
        with intercept(count):
            our_tokens, our_steps = generate(model, batch)
    assert lengths == [70] * 2 + [1] * 10
    assert torch.equal(our_tokens, tokens)
    assert_near(our_steps, steps, 2e-5)


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear"])
def test_gradients_match(name):
    model, ids = build(name).train(), torch.randint(64, (2, 20))

    def gradient():
        found = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
        return torch.cat([part.flatten() for part in found])

    want = gradient()
    with qdelta.patch_transformers():
        assert_near(gradient(), want, 1e-4)


@torch.no_grad()
def test_bf16_and_compile():
    model, ids = build("qwen3_5_text"), torch.randint(64, (2, 20))
    want = model(ids).logits
    with qdelta.patch_transformers():
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_near(compiled(ids, use_cache=False).logits, want, 2e-5)
        ours = model.bfloat16()(ids).logits
    assert_near(ours, model(ids).logits, 2e-2)


@EVERY_MODEL
@torch.no_grad()
def test_packed_sequences_do_not_leak(name):
    model, parts = build(name), torch.randint(64, (1, 30)).split([11, 2, 17], 1)
    want = torch.cat([model(part).logits for part in parts], 1)
    packed = {
        "input_ids": torch.cat(parts, 1),
        "position_ids": torch.cat([torch.arange(part.shape[1]) for part in parts])[None],
        "cu_seq_lens_q": torch.tensor([0, 11, 13, 30], dtype=torch.int32),
        "use_cache": False,
    }
    with qdelta.patch_transformers():
        assert_near(model(**packed).logits, want, 2e-5)


@pytest.mark.parametrize(
    ("module", "function", "rule"),
    [(qwen, "torch_chunk_gated_delta_rule", "gdn"), (kimi, "chunk_kimi_delta_attention", "kda")],
)
def test_a_gate_of_minus_infinity(module, function, rule):
    case = single(make_case(rule))
    case["g"][:, 7] = -math.inf
    want, (q, k, v) = oracle(**case), (case.pop(name) for name in "qkv")
    with qdelta.patch_transformers():
        assert_near(getattr(module, function)(q, k, v, **case, output_final_state=True), want)


def test_arguments_by_position():
    case = single(make_case("gdn"))
    *tensors, state = case.values()
    want = oracle(**case, l2norm=True)
    with qdelta.patch_transformers():
        assert_near(qwen.torch_chunk_gated_delta_rule(*tensors, 64, state, True, True), want)
        assert_near(qwen.torch_recurrent_gated_delta_rule(*tensors, state, True, True), want)


def as_module(function):
    """As the package `kernels` leaves a function."""

    class Wrapper(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return function(*args, **kwargs)

    return Wrapper()


def install_gpu_packages(monkeypatch, wrap):
    """Has transformers pick functions that, like FLA's and causal-conv1d's, need a GPU."""

    def needs_a_gpu(*args, **kwargs):
        raise RuntimeError("0 active drivers")

    for ours, theirs, package in [
        ("torch_chunk_gated_delta_rule", "chunk_gated_delta_rule", "fla"),
        ("torch_recurrent_gated_delta_rule", "fused_recurrent_gated_delta_rule", "fla"),
        ("causal_conv1d_fn", "causal_conv1d_fn", "causal_conv1d"),
        ("causal_conv1d_update", "causal_conv1d_update", "causal_conv1d"),
    ]:
        functions = types.SimpleNamespace(**{theirs: needs_a_gpu})
        functions.ops = functions.gated_delta_rule = functions
        monkeypatch.setitem(sys.modules, package, functions)
        choose = use_kernel_func_from_hub_with_fallback(theirs, package)
        monkeypatch.setattr(qwen, ours, wrap(choose(plain_torch(getattr(qwen, ours)))))


@pytest.mark.parametrize("wrap", [lambda function: function, as_module], ids=["bare", "kernels"])
def test_it_cures_the_crash_that_gpu_packages_cause(monkeypatch, wrap):
    model, batch = build("qwen3_5_text"), padded_batch()
    tokens, _ = generate(model, batch)
    install_gpu_packages(monkeypatch, wrap)
    with pytest.raises(RuntimeError, match="0 active drivers"):
        generate(model, batch)
    with qdelta.patch_transformers():
        assert torch.equal(generate(model, batch)[0], tokens)
        elsewhere = [tensor.to("meta") for tensor in make_case("gdn", state=False).values()]
        with pytest.raises(RuntimeError, match="0 active drivers"):
            qwen.torch_chunk_gated_delta_rule(*elsewhere)


def test_patches_nest_and_undo():
    stock = dict(vars(qwen))
    outer = qdelta.patch_transformers()
    with pytest.raises(ZeroDivisionError), qdelta.patch_transformers() as inner:
        _ = 1 / 0
    inner.undo()
    assert vars(qwen) != stock
    outer.undo()
    assert vars(qwen) == stock
    qdelta.patch_transformers()
    qdelta.unpatch_transformers()
    assert vars(qwen) == stock


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("chunk_kimi_delta_attention", None, "has no function chunk_kimi"),
        ("chunk_kimi_delta_attention", lambda q, k, v, beta, g: None, "takes q, k, v, beta, g"),
        ("KimiLinearDeltaAttention", None, "no layer in .* looks up"),
    ],
)
def test_an_unknown_layout_patches_nothing(monkeypatch, name, value, message):
    stock = dict(vars(qwen))
    monkeypatch.setattr(kimi, name, value)
    with pytest.raises(RuntimeError, match=f"does not know the layout .*{message}"):
        qdelta.patch_transformers()
    assert vars(qwen) == stock
