"""Each family of transformers gives the same results with `qdelta.patch_transformers`."""

import pytest
import torch
from small_models import MAMBA, SETTINGS, TRANSFORMERS, build, token_ids
from support import assert_near
from transformers import DataCollatorWithFlattening

import qdelta

EVERY_MODEL = pytest.mark.parametrize("name", SETTINGS)


def stock_and_patched(work):
    want = work()
    with qdelta.patch_transformers() as patch:
        got = work()
    assert patch.calls > 0
    assert patch.skipped == {}
    return want, got


def padded_batch():
    mask = torch.arange(70) >= torch.tensor([[0], [9], [67]])
    return {"input_ids": token_ids(3, 70) * mask, "attention_mask": mask.long()}


def generate(model, batch, **options):
    result = model.generate(
        **batch,
        **{"max_new_tokens": 5, "do_sample": False, "eos_token_id": None} | options,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences, torch.stack(result.logits)


def assert_same_generation(want, got):
    assert torch.equal(got[0], want[0])
    assert_near(got[1], want[1], 2e-5)


@EVERY_MODEL
@torch.no_grad()
def test_a_padded_batch_and_greedy_decoding(name):
    model, batch = build(name), padded_batch()
    real = batch["attention_mask"].bool()
    assert_near(*stock_and_patched(lambda: model(**batch).logits[real]), 2e-5)
    want = generate(model, batch)
    with qdelta.patch_transformers() as patch:
        assert_same_generation(want, generate(model, batch))
    assert patch.calls == 2 * 5  # layers times steps
    assert name.removesuffix("_text") in patch.models


@EVERY_MODEL
def test_beam_search(name):
    model, batch = build(name), {"input_ids": token_ids(2, 7)}
    assert_same_generation(*stock_and_patched(lambda: generate(model, batch, num_beams=3)))


@pytest.mark.skipif(TRANSFORMERS < (5, 27), reason="transformers cannot take back a draft")
@pytest.mark.parametrize("drafts", ["assistant", "prompt lookup"])
@EVERY_MODEL
def test_decoding_with_drafts(name, drafts):
    """Rejected drafts roll the cache back, and the chunked form gets calls without tokens."""
    model = build(name)
    # Every token has been seen, so there is always something to look up.
    batch = {"input_ids": torch.randperm(64)[None].repeat(1, 2)[:, :70]}
    options = {"prompt_lookup_num_tokens": 3}
    if drafts == "assistant":
        options = {"assistant_model": build(name)}
    want = generate(model, batch)
    with qdelta.patch_transformers() as patch:
        assert_same_generation(want, generate(model, batch, **options))
    assert patch.calls > 2 * 5


@EVERY_MODEL
@torch.no_grad()
def test_a_continued_cache(name):
    model, ids = build(name), token_ids(2, 20)

    def in_pieces():
        logits, cache = [], {}
        for positions in torch.arange(20).split([9, 1, 10]):
            given = {"position_ids": positions.expand(2, -1), "use_cache": True}
            result = model(ids[:, positions], **given, **cache)
            cache = {key: value for key, value in result.items() if key != "logits"}
            cache.pop("rope_deltas", None)
            logits.append(result.logits)
        return torch.cat(logits, 1)

    want, got = stock_and_patched(in_pieces)
    assert_near(got, want, 2e-5)
    assert_near(got, model(ids).logits, 2e-5)


@EVERY_MODEL
def test_training(name):
    model, ids = build(name).train(), token_ids(2, 20)
    model.gradient_checkpointing_enable()

    def gradient():
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    assert_near(*stock_and_patched(gradient), 1e-4)


@pytest.mark.parametrize("name", MAMBA)
def test_mamba(name):
    model, batch, ids = build(name), padded_batch(), token_ids(2, 20)
    assert_same_generation(*stock_and_patched(lambda: generate(model, batch, max_new_tokens=3)))
    model.train()

    def gradient():
        loss = model(ids, labels=ids, use_cache=False).loss
        parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    assert_near(*stock_and_patched(gradient), 1e-4)


@pytest.mark.parametrize("name", MAMBA)
@torch.no_grad()
def test_mamba_in_bf16_is_as_accurate_as_the_stock_code(name):
    model, ids = build(name).bfloat16(), token_ids(4, 40)
    both = stock_and_patched(lambda: model(ids).logits)
    exact = model.float()(ids).logits
    stock, patched = (float((logits - exact).norm() / exact.norm()) for logits in both)
    assert patched < 1.2 * stock < 0.1


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "mamba2"])
@torch.no_grad()
def test_bf16_and_compile(name):
    dense = {"mlp_layer_types": ["dense"] * 3} if name == "kimi_linear" else {}
    model, ids = build(name, **dense), token_ids(2, 20)
    want = model(ids).logits
    with qdelta.patch_transformers() as patch:
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_near(compiled(ids, use_cache=False).logits, want, 2e-5)
        assert patch.calls == 2
        ours = model.bfloat16()(ids).logits
    assert_near(ours, model(ids).logits, 2e-2)


@pytest.mark.parametrize(
    "marks", [["cu_seq_lens_q"], ["seq_idx"], ["cu_seq_lens_q", "seq_idx"]], ids="+".join
)
@EVERY_MODEL
@torch.no_grad()
def test_packed_sequences_do_not_leak(name, marks):
    if name in ("mamba2", "granitemoehybrid") and TRANSFORMERS < (5, 27):
        pytest.skip("the model does not pass the bounds on to all its layers")
    # Keeping sequences apart in attention is transformers' own business. Indexed attention fails.
    changes = (
        {"layer_types": ["linear_attention"] * 3}
        if "indexer_budget" in SETTINGS[name] or name == "glm5_next_text"
        else {}
    )
    if "ple_layer_ids" in SETTINGS[name] and ("seq_idx" not in marks or TRANSFORMERS < (5, 27)):
        changes["ple_layer_ids"] = []  # Qwen4's n-grams know only seq_idx.
    model, lengths = build(name, **changes), [11, 2, 17]
    parts = token_ids(1, 30).split(lengths, 1)
    want = torch.cat([model(part, use_cache=False).logits for part in parts], 1)
    given = {
        "cu_seq_lens_q": torch.tensor([0, 11, 13, 30], dtype=torch.int32),
        "seq_idx": torch.repeat_interleave(torch.tensor(lengths)).int()[None],
    }
    packed = {mark: given[mark] for mark in marks} | {
        "input_ids": torch.cat(parts, 1),
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "use_cache": False,
    }
    with qdelta.patch_transformers():
        assert_near(model(**packed).logits, want, 2e-5)


@torch.no_grad()
def test_a_hybrid_takes_what_the_data_collator_packs():
    model, parts = build("qwen3_5_text"), token_ids(30).split([11, 2, 17])
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    packed = collate([{"input_ids": part.tolist()} for part in parts])
    want = torch.cat([model(part[None]).logits for part in parts], 1)
    with qdelta.patch_transformers():
        assert_near(model(**packed, use_cache=False).logits, want, 2e-5)
        packed["cu_seq_lens_q"][-1] = 29
        with pytest.raises(qdelta.Error, match="bounds that end at T = 30"):
            model(**packed, use_cache=False)
