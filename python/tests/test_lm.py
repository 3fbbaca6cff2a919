"""`qdelta.lm` as a transformers model, and beside the models whose checkpoints it reads."""

import copy
import dataclasses
import json
import math

import pytest
import torch
import transformers
from support import assert_near, gradients, make_case
from torch.nn.functional import normalize, scaled_dot_product_attention, silu, softplus

import qdelta
from qdelta import lm, memory
from qdelta._call import Call
from qdelta.lm._transposed_gram import transposed_gram

SIZES = {
    "vocab_size": 48, "hidden_size": 16, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 8,
    "intermediate_size": 24, "initializer_range": 0.3, "eos_token_id": None, "pad_token_id": 0,
}  # fmt: skip
HYBRID = {"attention_layers": [0], "num_attention_heads": 4, "num_key_value_heads": 2}
AUTHORS = {"lam_bias": -0.9, "lam_max": 2.0, "variant": "transposed-gram"}
MODELS = {
    "qdelta": {},
    "kda": {"rule": "gdn", "decay": "key", "num_v_heads": 4, "tie_word_embeddings": True},
    "deltanet": {"rule": "deltanet", "output_gate": "none", "conv_size": 0},
    "mamba2": {"rule": "linear", "decay": "head"},
    "retnet": {"rule": "linear", "decay": "fixed"},
    "rwkv7": {"rule": "rwkv7", "num_v_heads": 4},
    "mamba": {"rule": "mamba", "num_v_heads": 4},
    "hybrid": HYBRID,
    "window": HYBRID | {"attention_layers": [1], "attention_window": 3},
}
EVERY_MODEL = MODELS | {"authors": AUTHORS}


def build(**settings):
    return lm.QDeltaForCausalLM(lm.QDeltaConfig(**SIZES | settings)).eval()


def tokens(*shape):
    return torch.randint(1, 48, shape)


def assert_same(got, want):
    assert_near(got, want, 3e-5)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_the_auto_classes_load_what_was_saved(name, tmp_path):
    model, ids = build(**EVERY_MODEL[name]), tokens(2, 9)
    model.save_pretrained(tmp_path)
    # Weights that are mapped from a file may be unaligned, and BLAS then sums in another order.
    loaded = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    want = model(ids, output_hidden_states=True)
    assert torch.equal(loaded(ids).logits, want.logits)
    body = copy.deepcopy(transformers.AutoModel.from_pretrained(tmp_path))
    assert torch.equal(body(ids, return_dict=False)[0], want.hidden_states[2])


def test_the_cache_survives_a_wrapper_that_copies_dataclasses():
    def as_fsdp_does(block, arguments):
        return tuple(
            dataclasses.replace(a) if dataclasses.is_dataclass(a) else a for a in arguments
        )

    model, ids = build(), tokens(2, 6)
    want, cache = model(ids).logits, lm.QDeltaCache(model.config)
    for block in model.model.layers:
        block.register_forward_pre_hook(as_fsdp_does)
    assert_same(torch.cat([model(part, cache=cache).logits for part in ids.split(3, 1)], 1), want)


@pytest.mark.parametrize("name", MODELS)
def test_the_cache_changes_no_generated_token(name):
    model, ids = build(**MODELS[name]), tokens(2, 6)
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    for beams in (1, 3):
        options = {"num_beams": beams, "max_new_tokens": 5}
        got = model.generate(ids, attention_mask=mask, **options)
        assert torch.equal(
            got, model.generate(ids, attention_mask=mask, use_cache=False, **options)
        )
        assert torch.equal(got[1:, 2:], model.generate(ids[1:, 2:], **options))


@torch.no_grad()
def test_a_cache_continues_and_its_rows_can_be_chosen():
    model, ids = build(**HYBRID), tokens(2, 9)
    cache = lm.QDeltaCache(model.config)
    model(ids[:, :4], past_key_values=cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([2, 0]))
    ids = ids.flip(0)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3}
    continued = model.generate(ids, past_key_values=copy.deepcopy(cache), **options)
    assert torch.equal(continued, model.generate(ids, **options))
    assert_same(model(ids[:, 4:], cache=cache).logits, model(ids).logits[:, 4:])
    cache.reset()
    assert_same(model(ids, cache=cache).logits, model(ids).logits)


@pytest.mark.parametrize("name", EVERY_MODEL)
@torch.no_grad()
def test_packing_and_padding_change_no_logit(name):
    model, parts = build(**EVERY_MODEL[name]), [tokens(n) for n in (5, 70, 1, 4)]
    want = torch.cat([model(part[None]).logits[0] for part in parts])
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    batch = collate([{"input_ids": part.tolist()} for part in parts])
    ids = batch["input_ids"]
    for key in ("position_ids", "cu_seq_lens_q", "seq_idx"):
        assert_same(model(ids, **{key: batch[key]}).logits[0], want)

    # Two rows, of which the first is packed, with padding before, within and after.
    kept = torch.zeros(2, 90, dtype=torch.bool)
    kept[0, 3:20] = kept[0, 22:81] = kept[1, :4] = True
    padded, positions = (
        torch.zeros(2, 90, dtype=torch.long).masked_scatter(kept, values)
        for values in (ids, batch["position_ids"])
    )
    assert_same(model(padded, kept, positions).logits[kept], want)
    assert_same(model(padded, kept).logits[0, kept[0]], model(ids[:, :76]).logits[0])


@pytest.mark.parametrize("settings", [HYBRID, AUTHORS], ids=["hybrid", "authors"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(settings, reentrant):
    model, ids = build(**settings).train(), tokens(1, 12)

    def grads():
        model.zero_grad()
        model(ids, labels=ids, cu_seqlens=torch.tensor([0, 5, 12]), use_cache=True).loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    want, calls = grads(), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[1].mixer.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_near(grads(), want, 1e-6)
    assert len(calls) == 2
    assert all(grad.any() for grad in want.values())


def test_trainer_learns_and_decays_only_matrices(tmp_path):
    model = build(**HYBRID, lam_gate=True, initializer_range=0.05)
    data = [{"input_ids": list(range(n, n + 6 + n % 3))} for n in range(1, 9)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=12, learning_rate=0.03, weight_decay=0.1, use_cpu=True,
        gradient_checkpointing=True, save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    collate = transformers.DataCollatorWithFlattening()
    trainer = transformers.Trainer(model, arguments, collate, data, data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before / 2
    groups = trainer.optimizer.param_groups
    ranks = {group["weight_decay"]: {p.ndim for p in group["params"]} for group in groups}
    assert ranks == {0.1: {2}, 0.0: {1}}


@pytest.mark.parametrize("name", ["qdelta", "hybrid", "authors", "rwkv7", "mamba"])
def test_half_precision_stays_near_single(name):
    model, ids = build(**EVERY_MODEL[name], initializer_range=0.05), tokens(2, 9)
    want = model(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(model(ids).logits.float(), want, 0.05)
    assert_near(model.bfloat16()(ids).logits.float(), want, 0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize(
    "settings",
    [HYBRID, HYBRID | AUTHORS, HYBRID | MODELS["rwkv7"], HYBRID | MODELS["mamba"]],
    ids=["qdelta", "authors", "rwkv7", "mamba"],
)
def test_a_gpu_agrees_with_the_cpu(settings):
    if "variant" not in settings and not qdelta.has_cuda:
        pytest.skip("no CUDA backend")
    model, ids = build(**settings, initializer_range=0.1), tokens(2, 80)
    mask = torch.arange(80) >= torch.tensor([[0], [7]])
    positions = torch.arange(80)[None] % 70

    def results(device):
        moved, batch = copy.deepcopy(model).to(device), (ids.to(device), mask.to(device))
        out = moved(*batch, positions.to(device), labels=batch[0].masked_fill(~batch[1], -100))
        out.loss.backward()
        found = {name: parameter.grad for name, parameter in moved.named_parameters()}
        text = moved.generate(batch[0], attention_mask=batch[1], max_new_tokens=4, num_beams=2)
        return found | {"logits": out.logits, "text": text}

    want = results("cpu")
    assert_near(results("cuda"), want, 1e-4)
    with torch.autocast("cuda", torch.bfloat16):
        got = model.cuda()(ids.cuda(), mask.cuda(), positions.cuda()).logits
    assert_near(got, want["logits"], 0.05)


def test_the_fixed_decay_is_retnets():
    model = build(**MODELS["retnet"])
    g, _, _ = model.model.layers[0].mixer._gates(torch.zeros(1, 1, 16))
    assert_same(g.exp().flatten(), torch.tensor([31 / 32, 63 / 64]))


def rwkv7_step(mixer, state, hidden, k, v):
    xi, mu = (1 + bias.view(4, 8) for bias in (mixer.removal_bias, mixer.replacement_bias))
    rate, removed = mixer.rate_proj(hidden).view(4, 8).sigmoid(), normalize(xi * k, dim=1)
    g = -math.exp(-0.5) * (mixer.a_proj(hidden).view(4, 8) + mixer.dt_bias).sigmoid()
    transition = g.exp().diag_embed() - (rate * removed)[:, :, None] * removed[:, None]
    return transition @ state + (k * (1 - mu + mu * rate))[:, :, None] * v[:, None]


def mamba_step(mixer, state, hidden, k, v):
    step = softplus(mixer.step_proj(hidden) + mixer.step_bias).view(4, 1, 16)
    rates = mixer.log_rates_bias.exp().view(4, 16, 8).mT
    return (-step * rates).exp() * state + step * k[:, :, None] * v[:, None]


@pytest.mark.parametrize(("name", "step"), [("rwkv7", rwkv7_step), ("mamba", mamba_step)])
def test_a_mixer_follows_its_rules_equation(name, step):
    mixer = build(**MODELS[name], conv_size=0).model.layers[0].mixer.double()
    for parameter in mixer.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    hidden, state, outs = torch.randn(1, 20, 16).double(), torch.zeros(4, 8, 16).double(), []
    for token in hidden[0]:
        q, k, v = silu(mixer.qkv_proj(token)).split([16, 16, 64])
        q, k = (normalize(keys.view(2, 8), dim=1).repeat_interleave(2, 0) for keys in (q, k))
        state = step(mixer, state, token, k, v.view(4, 16))
        outs.append((q[:, None] @ state)[:, 0] / 8**0.5)
    both = mixer(hidden), mixer._gated_output(torch.stack(outs)[None], hidden)
    assert_same(*((out, *torch.autograd.grad(out.sum(), list(mixer.parameters()))) for out in both))


@pytest.mark.parametrize("name", ["rwkv7", "mamba"])
def test_a_rules_own_parameters_are_initialised_when_a_checkpoint_lacks_them(name, tmp_path):
    build(rule="linear").save_pretrained(tmp_path)
    mixer = lm.QDeltaForCausalLM.from_pretrained(tmp_path, rule=name).model.layers[0].mixer
    if name == "mamba":
        assert_same(mixer.log_rates_bias.exp(), torch.arange(1.0, 9).repeat(32))
        assert all(0.001 <= step <= 0.1 for step in softplus(mixer.step_bias))
    else:
        assert mixer.removal_bias.tolist() == mixer.replacement_bias.tolist() == [0] * 16


def test_memory_records_the_recurrent_layers():
    model = build(**HYBRID)
    with memory.record(model) as runs:
        model(tokens(1, 5))
    assert len(runs) == 1
    assert memory.layers(build(rule="rwkv7"))[0].steps == 2
    for model, cause in ((build(**AUTHORS), "variant"), (build(rule="mamba"), "rule")):
        with pytest.raises(qdelta.Error, match=f"^{cause}"), memory.record(model):
            model(tokens(1, 5))


@pytest.mark.parametrize("settings", [{"rule": "gdn"}, MODELS["kda"], MODELS["deltanet"] | HYBRID])
def test_a_converted_model_starts_the_same_and_learns_its_lam(settings, tmp_path):
    source, ids = build(**settings), tokens(2, 70)
    lm.to_qdelta(source).save_pretrained(tmp_path)
    model = lm.QDeltaForCausalLM.from_pretrained(tmp_path)
    assert_same(model(ids).logits, source(ids).logits)
    mixer = model.model.layers[1].mixer
    optimizer = torch.optim.SGD([mixer.lam_gate_bias], 1.0)
    for _ in range(2):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert mixer.lam_proj.weight.grad.abs().max() > 1e-6


def test_parameters_that_a_checkpoint_lacks_are_initialised(tmp_path):
    source = build(rule="linear", conv_size=0)
    source.save_pretrained(tmp_path)
    model = lm.QDeltaForCausalLM.from_pretrained(
        tmp_path, rule="qdelta", conv_size=4, lam_gate=True
    )
    mixer = model.model.layers[0].mixer
    assert torch.equal(mixer.qkv_proj.weight, source.model.layers[0].mixer.qkv_proj.weight)
    assert (mixer.lam_bias.item(), mixer.lam_gate_bias.tolist()) == (pytest.approx(-0.8), [0, 0])
    assert all(1 <= rate <= 16 for rate in mixer.A_log.exp())
    assert all(0.001 <= step <= 0.1 for step in softplus(mixer.dt_bias))
    assert 0.2 < mixer.lam_proj.weight.std() < 0.4
    assert 0.2 < mixer.conv_weight.std() < 0.4


@pytest.mark.parametrize("decay", ["mild", "total", "none"])
def test_the_authors_formula_is_that_of_the_reference(decay):
    case = make_case(tokens=150, heads=(2, 2, 4))
    if decay == "total":
        case["g"][:, 70] = -torch.inf
    elif decay == "none":
        del case["g"]
    want = qdelta.forward(**case, l2norm=True, variant="transposed-gram")
    assert_near(transposed_gram(Call(**case), None), want, 1e-11)
    found = gradients(lambda **case: transposed_gram(Call(**case), None), case)
    assert all(grad.isfinite().all() for grad in found.values())


@torch.no_grad()
def test_the_authors_formula_decodes_as_the_recurrence():
    model, true, ids = build(**AUTHORS), build(**AUTHORS | {"variant": "none"}), tokens(2, 6)
    true.load_state_dict(model.state_dict())
    cache = lm.QDeltaCache(model.config)
    steps = [model(token, cache=cache).logits for token in ids.split(1, 1)]
    assert_same(torch.cat(steps, 1), true(ids).logits)


def test_the_gradient_of_the_authors_formula():
    case = make_case(batch=1, tokens=67, heads=(1, 1, 1), dims=(3, 2))

    def function(*tensors):
        return transposed_gram(Call(**dict(zip(case, tensors, strict=True))), None)

    assert torch.autograd.gradcheck(
        function, [tensor.requires_grad_() for tensor in case.values()], fast_mode=True
    )


def fla_model(kind, **settings):
    fla = pytest.importorskip("fla")
    sizes = {name: value for name, value in SIZES.items() if name != "intermediate_size"}
    config = getattr(fla.models, f"{kind}Config")(**sizes | settings)
    model = getattr(fla.models, f"{kind}ForCausalLM")(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "proj.bias" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model


def flash_attention(q, k, v, causal, window_size):
    """What FLA's attention layer asks of a package that needs a GPU."""
    visible = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril().triu(-window_size[0])
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(1, 2)


ATTN = {"layers": [0], "num_heads": 4, "num_kv_heads": 2, "qkv_bias": True, "window_size": 9}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("GatedDeltaNet", {}),
        ("GatedDeltaNet", {"num_v_heads": 4, "allow_neg_eigval": True, "use_gate": False}),
        ("GatedDeltaNet", {"output_gate_activation": "sigmoid", "tie_word_embeddings": True}),
        ("GatedDeltaNet", {"attn": ATTN | {"rope_theta": 50.0}, "intermediate_size": 8}),
        ("DeltaNet", {"expand_k": 0.5, "expand_v": 1.5, "hidden_ratio": 30}),
        ("DeltaNet", {"use_gate": True, "conv_size": 2}),
    ],
)
@torch.no_grad()
def test_flas_checkpoints_give_flas_logits(kind, settings, tmp_path, monkeypatch):
    fla = pytest.importorskip("fla")
    monkeypatch.setattr(fla.layers.attn, "flash_attn_func", flash_attention)
    theirs, ids = fla_model(kind, **settings), tokens(2, 70)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    with qdelta.patch_fla():
        want = theirs(ids, use_cache=False).logits
    assert_same(lm.from_fla(tmp_path)(ids).logits, want)


@pytest.mark.parametrize("doubled", [False, True])
@torch.no_grad()
def test_the_authors_checkpoints_give_the_logits_of_their_equations(doubled, tmp_path, monkeypatch):
    """Their model is FLA's Gated DeltaNet with one more projection and another kernel."""
    theirs, ids, lam = fla_model("GatedDeltaNet", allow_neg_eigval=doubled), tokens(2, 70), []

    def note_lam(layer, args, kwargs):
        lam.append((1 + doubled) * (layer.lamb_proj(kwargs["hidden_states"]) - 0.7).sigmoid())

    def kernel(q, k, v, g, beta, A_log, dt_bias, **_):
        return qdelta.forward(
            q, k, v, a=g, a_log=A_log, dt_bias=dt_bias, beta=(1 + doubled) * beta.sigmoid(),
            lam=lam.pop(), l2norm=True, variant="transposed-gram",
        )  # fmt: skip

    for block in theirs.model.layers:
        block.attn.lamb_proj = torch.nn.Linear(16, 2, bias=False)
        block.attn.register_forward_pre_hook(note_lam, with_kwargs=True)
    with qdelta.patch_fla(), monkeypatch.context() as patch:
        patch.setattr("fla.layers.gated_deltanet.chunk_gated_delta_rule", kernel)
        want = theirs(ids, use_cache=False).logits
    config = theirs.config.to_dict() | {"model_type": "qdelta", "lamb_bias": 0.7}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")

    model = lm.from_fla(tmp_path)
    assert_same(model(ids).logits, want)
    assert not any("lam_bias" in name for name, _ in model.named_parameters())
    assert (lm.from_fla(tmp_path, variant="none")(ids).logits - want).norm() > 0.01 * want.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "kda"}, "model_type.*kda"),
        ({"hidden_act": "powlu"}, "hidden_act"),
        ({"attn": [ATTN]}, "attn"),
        ({}, "missing lm_head.weight.*unexpected extra.*another shape model.norm.weight"),
    ],
)
def test_a_checkpoint_that_would_give_other_logits_is_refused(change, message, tmp_path):
    config = SIZES | {"model_type": "gated_deltanet"} | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = {"extra": torch.ones(1), "model.norm.weight": torch.ones(3)}
    torch.save(weights, tmp_path / "pytorch_model.bin")
    with pytest.raises(qdelta.Error, match=message):
        lm.from_fla(tmp_path)
    with pytest.raises(qdelta.Error, match="from_fla"):
        lm.QDeltaForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"rule": "hyena"},
        {"decay": "head", "rule": "mamba"},
        {"decay": "fixed"},
        {"output_gate": "relu"},
        {"variant": "transposed-gram", "rule": "gdn"},
        {"lam_bias": -0.9, "lam": 0.5},
        {"lam_max": float("nan")},
        {"attention_layers": [2]},
        {"num_attention_heads": 3, "attention_layers": [0]},
        {"attention_window": 0} | HYBRID,
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(qdelta.Error, match=next(iter(settings))):
        build(**settings)


def test_a_bad_call_is_named():
    model, ids = build(), tokens(1, 4)
    packed = {"cu_seqlens": torch.tensor([0, 2, 4])}
    for message, arguments in [
        ("attention_mask", {"attention_mask": torch.ones(1, 3)}),
        ("cu_seqlens", {"cu_seqlens": torch.tensor([0, 5])}),
        ("QDeltaCache", {"cache": transformers.DynamicCache()}),
        ("packed", packed | {"cache": lm.QDeltaCache(model.config)}),
    ]:
        with pytest.raises(qdelta.Error, match=message):
            model(ids, **arguments)
    with pytest.raises(qdelta.Error, match="cache_implementation"):
        model.generate(ids, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(ValueError, match="assisted generation"):
        model.generate(ids, max_new_tokens=2, prompt_lookup_num_tokens=2)
    with pytest.raises(qdelta.Error, match="gdn or deltanet"):
        lm.to_qdelta(model)
