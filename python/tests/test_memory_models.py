"""Recording and intervening in models."""

import copy

import pytest
import torch
from small_models import DELTA_RULES, SETTINGS, build
from support import assert_near

import qdelta
from qdelta import memory
from qdelta.nn import Cache, QDelta


def stack(**keywords):
    return torch.nn.Sequential(*(QDelta(16, 2, **keywords) for _ in range(2))).double()


def hidden(*shape):
    return torch.randn(*shape, 16, dtype=torch.float64)


@pytest.mark.parametrize("name", DELTA_RULES)
@torch.no_grad()
def test_transformers_models_are_recorded_and_changed_by_layer(name):
    model, ids = build(name), torch.randint(1, 64, (2, 20))
    stock = model(ids).logits
    with memory.record(model) as recording:
        clean = model(ids)
    assert_near(clean.logits, stock, 2e-5)
    assert list(recording) == [0, 2]
    assert memory.layers(model)[2][1:] == (recording[2].heads, 4)
    assert_near(recording[2].states(), clean.past_key_values.layers[2].recurrent_states[0], 1e-5)
    with memory.intervene(model, memory.Block(range(0), "value", layer=0)):
        assert torch.equal(model(ids).logits, clean.logits)
    with memory.intervene(model, memory.SetState(12, layer=2, head=1, sequence=1)):
        changed = (model(ids).logits != clean.logits).any(-1)
    assert changed.nonzero().tolist() == [[1, t] for t in range(12, 20)]
    assert torch.equal(model(ids).logits, stock)


def test_a_span_takes_in_the_writes_that_the_convolution_reaches():
    layer, recipient = QDelta(16, 2, rule="deltanet").double(), hidden(1, 12)
    donor = recipient.clone()
    donor[:, 4] = hidden(1)
    with memory.record(layer) as donated:
        wanted = layer(donor)
    for spread in (True, False):
        with memory.intervene(layer, memory.ReplaceWrite(4, donated, layer=0, spread=spread)):
            assert torch.allclose(layer(recipient)[:, 8:], wanted[:, 8:], atol=1e-10) == spread


def test_an_edit_of_several_spans_is_an_edit_of_each():
    layer, tokens, outputs = QDelta(16, 2).double(), hidden(1, 20), torch.randn(3, 16)
    with memory.record(layer) as donor:
        layer(hidden(1, 20))
    toward, at = torch.randn(8), {"layer": 0}

    def run(*edits):
        with memory.intervene(layer, *edits):
            return layer(tokens)

    # The convolution spreads 2 and 4 into one span, whose keys must turn only once.
    assert torch.equal(
        run(memory.TurnKey([12, 2, 4], toward, 0.5, **at)),
        run(memory.TurnKey(range(2, 5), toward, 0.5, **at), memory.TurnKey(12, toward, 0.5, **at)),
    )
    assert torch.equal(
        run(memory.ReplaceWrite((2, 12), donor, 3, **at)),
        run(memory.ReplaceWrite(2, donor, 3, **at), memory.ReplaceWrite(12, donor, 13, **at)),
    )
    assert torch.equal(
        run(memory.PatchOutput((2, 3, 12), outputs, **at)),
        run(
            memory.PatchOutput(range(2, 4), outputs[:2], **at),
            memory.PatchOutput(12, outputs[2], **at),
        ),
    )


@pytest.mark.parametrize("packed", [False, True])
def test_a_prompt_and_its_decode_steps_are_one_run(packed):
    layer, tokens = QDelta(16, 2).double(), hidden(2, 14)
    with memory.record(layer) as donor:
        layer(hidden(2, 14))
    edits = [
        memory.Block(4, "residual", layer=0, head=0),
        memory.AddToState(6, torch.randn(8, 16), layer=0),
        memory.ReplaceWrite(8, donor, layer=0, head=1),
        memory.PatchOutput(12, donor, layer=0, sequence=1),
    ]
    with memory.intervene(layer, *edits) as whole:
        wanted = layer(tokens)
    with memory.intervene(layer, *edits) as stepped:
        cache, prompt = Cache(), tokens[:, :6]
        if packed:
            padded = torch.cat([prompt.reshape(1, 12, 16), hidden(1, 3)], 1)
            first = layer(padded, cache, cu_seqlens=torch.tensor([0, 6, 12]))[:, :12]
        else:
            first = layer(prompt, cache)
        steps = [layer(tokens[:, t : t + 1], cache) for t in range(6, 14)]
    assert_near(torch.cat([first.view(2, 6, 16), *steps], 1), wanted, 1e-12)
    assert_near(stepped[0].head(1, 1).access_map(), whole[0].head(1, 1).access_map(), 1e-12)
    assert_near(cache.state, whole[0].states(), 1e-12)


@pytest.mark.parametrize("name", SETTINGS)
def test_generation_is_followed(name):
    model, ids = build(name), torch.randint(1, 64, (1, 9))
    edit = memory.Block(range(8, 11), "value", layer=0)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with memory.intervene(model, edit) as recording:
        made = model.generate(ids, max_new_tokens=5, eos_token_id=None, **options)
    with memory.intervene(model, edit):
        assert_near(torch.stack(made.logits, 1), model(made.sequences).logits[:, 8:13], 2e-5)
    assert len(recording[0].head(0)) == 13


def test_recording_leaves_gradients_alone():
    model, tokens = stack(), hidden(1, 9).requires_grad_()
    with memory.record(model, [1]) as recording:
        (got,) = torch.autograd.grad(model(tokens).sum(), tokens)
    assert torch.equal(got, torch.autograd.grad(model(tokens).sum(), tokens)[0])
    assert recording[1].trace().beta_a.shape == (1, 9, 2)
    with pytest.raises(KeyError, match=r"one of those recorded, \[1\], got 0"):
        recording[0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (memory.SetState(1), r"layer: expected one of the recurrent layers \[0, 1\], got None"),
        (memory.SetState(1, layer=2), "layer: .* got 2"),
        (memory.SetState(1, layer=0, head=2), "head: expected 0 to 1, got 2"),
        (memory.SetState(1, layer=0, sequence=1), "sequence: expected 0 to 0, got 1"),
        (memory.Block(9, "value", layer=1), "tokens: expected a place within the 9 tokens"),
        (memory.SetState(1, {}, layer=1), "donor: expected a recording of layer 1"),
    ],
)
def test_an_index_out_of_range_is_named_and_leaves_no_hook(edit, message):
    model, tokens = stack(), hidden(1, 9)
    clean = model(tokens)
    with pytest.raises(qdelta.Error, match=message), memory.intervene(model, edit):
        model(tokens)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model)
    with memory.record(model):
        assert torch.equal(model(tokens), clean)


def test_what_cannot_be_followed_is_refused():
    layer, cache = QDelta(16, 2).double(), Cache()
    with pytest.raises(qdelta.Error, match="a Linear without any"):
        memory.layers(torch.nn.Linear(2, 2))
    idle = memory.intervene(layer, memory.SetState(0, layer=0))
    with pytest.raises(qdelta.Error, match="one that runs"), idle:
        pass
    with memory.record(layer):
        with pytest.raises(qdelta.Error, match="one inside another"), memory.record(layer):
            pass
        layer(hidden(2, 5), cache)
        cache.state = cache.state.flip(0)
        with pytest.raises(qdelta.Error, match="beam search"):
            layer(hidden(2, 1), cache)


@pytest.mark.parametrize("name", DELTA_RULES)
@torch.no_grad()
def test_carriers_are_what_swapping_the_real_caches_gives(name):
    # Qwen4's n-grams keep their history in the recurrent layer's cache, and are no part of it.
    model, recipient, question = build(name, ple_layer_ids=[]), list(range(1, 13)), [20, 21]
    donor = [*recipient[:9], 30, *recipient[10:]]
    own, given = (model(torch.tensor([ids])).past_key_values for ids in (recipient, donor))

    def margin(swapped):
        cache = copy.deepcopy(own)
        for layer in swapped:
            cache.layers[layer] = copy.deepcopy(given.layers[layer])
        logits = model(torch.tensor([question]), past_key_values=cache).logits[0, -1]
        return float(logits[30] - logits[10])

    state, kv, both = (margin(swapped) - margin([]) for swapped in ([0, 2], [1], [0, 1, 2]))
    source = memory.Source(recipient, donor, memory.Question(question, 10), 30)
    found = [estimate.mean for estimate in memory.Study(model).carriers([source])]
    assert found == pytest.approx([state, kv, both, state / both, kv / both], rel=2e-3, abs=1e-4)


class Hybrid(torch.nn.Module):
    """A recurrent layer beside one of torch's attention layers, so that their effects add."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(16, 16)
        self.recurrent, self.attention = QDelta(16, 2), torch.nn.MultiheadAttention(16, 2)

    def forward(self, ids):
        inputs = self.embedding(ids)
        turned, later = inputs.transpose(0, 1), torch.ones(ids.shape[1], ids.shape[1]).triu(1) > 0
        attended, _ = self.attention(turned, turned, turned, attn_mask=later)
        return self.recurrent(inputs) + attended.transpose(0, 1)


@torch.no_grad()
def test_carriers_serve_a_hybrid_of_plain_modules():
    model, ids = Hybrid().double().eval(), torch.tensor([[1, 2, 3, 4], [1, 5, 3, 4]])
    own, given = model.recurrent(model.embedding(ids))[:, -1]
    source = memory.Source(ids[0, :3], ids[1, :3], memory.Question([4], 2), 5)
    found = memory.Study(model).carriers([source])
    assert found.recurrent.mean == pytest.approx(float((given - own)[5] - (given - own)[2]))
    assert found.recurrent_share.mean + found.kv_share.mean == pytest.approx(1)
