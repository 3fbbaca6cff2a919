"""`qdelta.fla` beside the installed flash-linear-attention, and that package's layers on qdelta."""

import importlib
import inspect

import pytest
import torch
from support import assert_near, gradients, oracle
from torch.nn.functional import conv1d, logsigmoid, pad, rms_norm, silu, softplus

import qdelta

fla = pytest.importorskip("fla")

from qdelta._patch._fla import RULES  # noqa: E402

SIZES = {"hidden_size": 32, "num_heads": 2, "layer_idx": 0}
LAYERS = {
    "GatedDeltaNet": {"head_dim": 8, "num_v_heads": 4, "conv_bias": True},
    "KimiDeltaAttention": {"head_dim": 8, "safe_gate": True, "lower_bound": -5.0},
    "DeltaNet": {},
    "GatedLinearAttention": {"use_short_conv": True, "fuse_norm": False},
    "SimpleGatedLinearAttention": {},
    "LinearAttention": {"feature_map": "elu", "do_feature_map_norm": True},
    "MultiScaleRetention": {},
    "Comba": {"head_dim": 8},
    "GatedDeltaProduct": {"head_dim": 8},
    "GatedDeltaNet2": {"head_dim": 8},
    "RWKV7Attention": {"head_dim": 16, "num_hidden_layers": 2, "fuse_norm": True},
}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in found]


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in RULES for name in RULES[module]]
)
def test_signatures_are_those_of_the_installed_fla(module, name):
    theirs = getattr(importlib.import_module(module), name)
    assert parameters(getattr(qdelta.fla, name)) == parameters(theirs)


@pytest.mark.parametrize("centred", [False, True])
def test_norms_agree_with_the_references_that_fla_has(centred):
    norms = fla.modules.norm.layernorm
    x, residual, (weight, bias) = torch.randn(2, 3, 8), torch.randn(2, 3, 8), torch.randn(2, 8)
    options = {"residual": residual, "prenorm": True, "num_groups": 2, "is_rms_norm": not centred}
    with qdelta.patch_fla():
        got = norms.group_norm(x, weight, bias, **options)
    assert_near(got, norms.group_norm_ref(x, weight, bias, **options))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings_agree_with_the_reference_that_fla_has(interleaved):
    rotary, x, (cos, sin) = fla.modules.rotary.ops, torch.randn(2, 5, 2, 8), torch.randn(2, 9, 3)
    want = torch.cat(
        [
            rotary.rotary_embedding_ref(row[None], cos[n : n + 5], sin[n : n + 5], interleaved)
            for row, n in zip(x, (4, 1), strict=True)
        ]
    )
    options = {"interleaved": interleaved, "seqlen_offsets": torch.tensor([4, 1])}
    with qdelta.patch_fla():
        assert_near(rotary.rotary_embedding(x, cos, sin, **options), want)
        options["cu_seqlens"] = torch.tensor([0, 5, 10])
        packed = rotary.rotary_embedding(x.view(1, 10, 2, 8), cos, sin, **options)
    assert_near(packed.view_as(want), want)


def test_the_parts_of_rwkv7_agree_with_the_references_that_fla_has():
    naive, mix, key, output, shift, plain = (
        importlib.import_module(f"fla.{name}")
        for name in (
            "ops.rwkv7.naive",
            "ops.rwkv7.fused_addcmul",
            "ops.rwkv7.fused_k_update",
            "ops.rwkv7.gate_output_correction",
            "modules.token_shift",
            "modules.token_shift.naive",
        )
    )
    x, y, z, *shares = torch.randn(9, 1, 5, 8)
    r, k, v = torch.randn(3, 1, 5, 2, 4)
    gated = x, r, k, torch.randn(2, 4), v, y
    shifted = x, torch.tensor([0, 2, 5]), torch.randn(2, 8), True
    with qdelta.patch_fla():
        assert_near(mix.fused_addcmul_rwkv7(x, y, *shares), mix.naive_addcmul_rwkv7(x, y, *shares))
        assert_near(key.fused_k_rwkv7(x, y, z), key.k_update_ref(x, y, z))
        assert_near(
            output.gate_output_correction(*gated), naive.naive_gate_output_correction(*gated)
        )
        assert_near(shift.token_shift(*shifted), plain.naive_token_shift(*shifted))


@pytest.mark.parametrize(
    ("name", "function"), [("swish", silu), ("sigmoid", torch.sigmoid), ("logsigmoid", logsigmoid)]
)
def test_an_activation_that_a_layer_bound_before_the_patch(name, function):
    bound, case = fla.modules.activations.ACT2FN[name], {"x": torch.randn(3, 8)}
    with qdelta.patch_fla():
        assert_near(bound(case["x"]), function(case["x"]))
        got = gradients(lambda x: [bound(x)], case)
    assert_near(got, gradients(lambda x: [function(x)], case))


def make(name):
    module = "fla.layers.simple_gla" if name.startswith("Simple") else "fla.layers"
    layer = getattr(importlib.import_module(module), name)(**SIZES | LAYERS[name]).eval()
    for key, parameter in layer.named_parameters():
        if "norm" in key:
            parameter.data.uniform_(0.5, 1.5)
        elif not parameter.any():
            parameter.data.normal_(std=0.2)
    return layer


def gated_deltanet(layer, hidden):
    """The layer's equations, from its parameters."""

    def mixed(name, width):
        conv, x = getattr(layer, f"{name}_conv1d"), getattr(layer, f"{name}_proj")(hidden)
        x = conv1d(pad(x.mT, (3, 0)), conv.weight, conv.bias, groups=x.shape[2])
        return silu(x.mT).unflatten(2, (-1, width))

    g = -layer.A_log.exp() * softplus(layer.a_proj(hidden) + layer.dt_bias)
    beta = layer.b_proj(hidden).sigmoid()
    out, _ = oracle(mixed("q", 8), mixed("k", 8), mixed("v", 16), g, beta, l2norm=True)
    out = rms_norm(out.float(), [16], layer.o_norm.weight, layer.o_norm.eps)
    return (layer.o_proj(out.flatten(2) * silu(layer.g_proj(hidden))),)


def test_a_layer_computes_its_equations():
    layer, case = make("GatedDeltaNet"), {"hidden": torch.randn(2, 70, 32)}
    with qdelta.patch_fla() as patch:
        assert_near(layer(case["hidden"])[:1], gated_deltanet(layer, **case), 1e-5)
        got = gradients(lambda hidden: layer(hidden)[:1], case)
    assert_near(got, gradients(lambda hidden: gated_deltanet(layer, hidden), case), 1e-5)
    assert (patch.calls, patch.skipped) == (2, {})
    assert set(LAYERS) <= set(patch.models)


@pytest.mark.parametrize("name", LAYERS)
def test_steps_packing_and_gradients_agree_with_a_plain_call(name):
    layer, hidden = make(name), torch.randn(2, 70, 32)
    with qdelta.patch_fla(), torch.no_grad():
        want, cache = layer(hidden)[0], fla.models.cache_utils.Cache()
        steps = [
            layer(piece, past_key_values=cache, use_cache=True)[0]
            for piece in hidden.split([2, 1, 66, 1], 1)
        ]
        assert_near(torch.cat(steps, 1), want, 2e-5)
        packed = layer(hidden.view(1, 140, 32), cu_seqlens=torch.tensor([0, 70, 140]))[0]
        assert_near(packed.view_as(want), want, 2e-5)
    with qdelta.patch_fla():
        layer.double().train()
        short = hidden[:1, :5].double().requires_grad_()
        assert torch.autograd.gradcheck(lambda x: layer(x)[0], short, fast_mode=True)


def test_a_model_generates_from_a_padded_batch_and_trains():
    config = fla.models.GatedDeltaNetConfig(
        vocab_size=64, hidden_size=32, num_heads=2, head_dim=8, num_hidden_layers=2,
        initializer_range=0.2, fuse_cross_entropy=False, pad_token_id=0, eos_token_id=None,
    )  # fmt: skip
    model, ids = fla.models.GatedDeltaNetForCausalLM(config).eval(), torch.randint(1, 64, (2, 9))
    mask = (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    with qdelta.patch_fla():
        tokens = model.generate(ids * mask, attention_mask=mask, max_new_tokens=4, do_sample=False)
        assert torch.equal(model(tokens[1:, 4:-1]).logits[0, -4:].argmax(-1), tokens[1, -4:])
        model.train()(ids, labels=ids).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_the_patch_is_undone_and_refuses_what_is_not_implemented():
    module = fla.layers.gated_deltanet
    stock, ones = dict(vars(module)), torch.ones(1, 2, 1, 4)
    qdelta.patch_fla()
    qdelta.patch_fla()
    with pytest.raises(NotImplementedError, match="gv"):
        module.fused_recurrent_gated_delta_rule(ones, ones, ones, gv=ones)
    qdelta.unpatch_fla()
    assert vars(module) == stock


def test_a_function_that_cannot_be_inspected_disables_no_other(monkeypatch):
    monkeypatch.setattr("fla.ops.comba.chunk_comba", torch.add)
    with pytest.warns(RuntimeWarning, match="chunk_comba cannot be"):
        patch = qdelta.patch_fla()
    patch.undo()
    assert list(patch.skipped) == ["fla.ops.comba.chunk_comba"]
    assert "GatedDeltaNet" in patch.models
