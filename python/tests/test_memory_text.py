"""The protocol on text, with language models."""

import dataclasses
import re

import numpy as np
import pytest
import torch
from small_models import build
from support import assert_near
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import qdelta
from qdelta import lm, memory

FILLER = " ".join(f"w{number}" for number in range(900))
HOMES = memory.Template(
    entities=["Ann", "Bo", "Cyril", "Dee"], values=["Oslo", "Osaka", "Rio de Janeiro", "Ulm"]
)


@pytest.fixture(scope="module")
def tokenizer():
    """Of few merges, so that most words take several tokens."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([" moves to lives in Ulm" * 2], 300, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer)


@pytest.fixture(scope="module")
def text(tokenizer):
    return memory.TextSources(tokenizer, FILLER, [HOMES])


def own_model(**changes):
    sizes = {"hidden_size": 16, "num_heads": 2, "head_dim": 8, "intermediate_size": 16}
    sizes |= {"vocab_size": 300, "num_hidden_layers": 2, "initializer_range": 0.3}
    model = lm.QDeltaForCausalLM(lm.QDeltaConfig(**sizes | changes))
    for name, parameter in model.named_parameters():
        if name.endswith("log_rate_bias"):  # Slow decay, so that the facts last.
            parameter.data.fill_(-3)
    return model.double().eval()


def fla_model(kind, **changes):
    models = pytest.importorskip("fla.models")
    sizes = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 2}
    config = getattr(models, f"{kind}Config")(**sizes | changes, initializer_range=0.2)
    model = getattr(models, f"{kind}ForCausalLM")(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-3)
        elif not parameter.any():
            parameter.data.normal_(std=0.2)
    return model


MODELS = {
    "qdelta.lm": own_model,
    "transformers": lambda: build("qwen3_5_text", vocab_size=300),
    "FLA's GDN": lambda: fla_model("GatedDeltaNet", head_dim=8),
    "FLA's GLA": lambda: fla_model("GLA"),
    "FLA's RWKV-7": lambda: fla_model("RWKV7", head_dim=16, hidden_act="relu"),
    "FLA's DeltaProduct": lambda: fla_model("GatedDeltaProduct", head_dim=8, num_householder=3),
}


def score(model, source, context, answer, *edits):
    """The log probability of an answer, from a prompt of its own."""
    answer = np.atleast_1d(answer).tolist()
    ids = torch.tensor([[*getattr(source, context), *source.question.tokens, *answer]])
    with memory.intervene(model, *edits):
        scores = model(ids).logits[0, -len(answer) - 1 : -1].double().log_softmax(-1)
    return float(scores[range(len(answer)), answer].sum())


def margin(model, source, context="recipient", *edits):
    answers = source.donor_answer, source.question.answer
    return np.subtract(*(score(model, source, context, answer, *edits) for answer in answers))


def said(tokenizer, context):
    return re.findall(r" (\w+) moves to ([\w ]+)\.", tokenizer.decode(list(context)))


@pytest.mark.parametrize(("updates", "mentions"), [(0, 1), (0, 3), (3, 1)])
def test_sources_ask_for_what_their_contexts_say(tokenizer, text, updates, mentions):
    sources = text.make(12, 3, 130, updates=updates, mentions=mentions)
    assert len({len(source.recipient) for source in sources}) > 1
    assert any(np.size(s.question.answer) != np.size(s.donor_answer) for s in sources)
    for source in sources:
        facts, donated = said(tokenizer, source.recipient), said(tokenizer, source.donor)
        target = facts[0][0]
        assert len(facts) == 2 + updates + mentions
        assert len(source.others) == 2
        for tokens, answer in (source.question, *source.others):
            entity = tokenizer.decode(list(tokens)).split()[0]
            assert tokenizer.decode(answer) == f" {dict(facts)[entity]}"
        assert tokenizer.decode(source.donor_answer) == f" {dict(donated)[target]}"
        assert [f for f in facts if f[0] != target] == [f for f in donated if f[0] != target]
        assert said(tokenizer, source.neutral) == [
            fact for n, fact in enumerate(facts) if fact[0] != target or n < updates
        ]
        changed = zip(facts, said(tokenizer, source.neighbour), strict=True)
        assert [n for n, (a, b) in enumerate(changed) if a != b] == [updates + 1]
        if updates:
            assert donated[updates] == donated[updates - 1]
            assert all(facts[n] != facts[n + 1] for n in range(updates))
        # Without the fact and the writes that a convolution spreads it over, the others are whole.
        spread = {position + step for position in source.fact for step in range(4)}
        left = [token for n, token in enumerate(source.recipient) if n not in spread]
        assert all(f"{e} moves to {v}." in tokenizer.decode(left) for e, v in facts if e != target)
        assert set(np.flatnonzero(np.not_equal(source.recipient, source.donor))) <= {*source.fact}
        assert mentions > 1 or len(source.recipient) - source.fact.stop == 130


def test_sources_have_passages_of_their_own_if_the_filler_is_long_enough(tokenizer, text):
    words = [re.findall(r" w\d+ ", tokenizer.decode(s.neutral)) for s in text.make(20, 1, 100)]
    assert len({word for some in words for word in some}) == sum(map(len, words)) > 100


def test_answers_of_several_tokens_are_scored_whole(text):
    model, sources = own_model(), text.make(8, 2, 50)
    study = memory.Study(model, batch_size=3)
    best = [max(s.choices, key=lambda c, s=s: score(model, s, "recipient", c)) for s in sources]
    right = np.mean([b == s.question.answer for b, s in zip(best, sources, strict=True)])
    assert 0 < right < 1
    assert study.recall(sources).mean == right

    # Without choices, an answer is right if greedy decoding gives all of it.
    source = dataclasses.replace(sources[0], choices=None)
    prompt = torch.tensor([[*source.recipient, *source.question.tokens]])
    greedy = model.generate(prompt, max_new_tokens=3, eos_token_id=None)[0, -3:]
    for answer, recall in ((greedy, 1), (greedy + torch.tensor([0, 0, 1]), 0)):
        question = memory.Question(source.question.tokens, answer)
        assert study.recall([dataclasses.replace(source, question=question)]).mean == recall


@pytest.mark.parametrize("name", MODELS)
def test_conditions_are_the_edits_that_they_name(name, text):
    model, sources = MODELS[name](), text.make(2, 2, 50)
    study, conditions = memory.Study(model), ["block value", "donor write", "donor state"]
    conditions += ["donor state, clean output", "cross-fact edit"]
    last = max(memory.layers(model))
    found = study.effects(sources, [(last, 1)], conditions)
    at, steps, shifts = {"layer": last, "head": 1}, memory.layers(model)[last].steps, []
    for source in sources:
        runs, end = {}, len(source.recipient)
        for context in ("recipient", "donor", "neighbour"):
            with torch.no_grad(), memory.record(model) as runs[context]:
                model(torch.tensor([getattr(source, context)]))
        states = {context: run[last].head(1).state() for context, run in runs.items()}
        assert len(runs["donor"][last].head(1)) == steps * end
        edits = [
            memory.Block(source.fact, "value", **at),
            memory.ReplaceWrite(source.fact, runs["donor"], **at),
            memory.SetState(end, states["donor"], **at),
            memory.AddToState(end, states["neighbour"] - states["recipient"], **at),
        ]
        clean = margin(model, source)
        shifts.append([margin(model, source, "recipient", edit) - clean for edit in edits])
    restored = found.pop("donor state, clean output").margin_shift.mean
    got, want = [e.margin_shift.mean for e in found.values()][1:], np.mean(shifts, 0)
    assert abs(restored) < 1e-4 < min(abs(want[1:3]))
    assert got == pytest.approx(want, rel=1e-3, abs=3e-5)


@pytest.mark.parametrize("name", [name for name in MODELS if "FLA" in name])
@torch.no_grad()
def test_edits_of_fla_models_count_tokens_and_follow_the_cache(name):
    model, ids = MODELS[name](), torch.randint(300, (1, 12))
    donor = ids.clone()
    donor[0, 3] += 1
    with memory.record(model) as donated:
        model(donor)
    with memory.record(model) as own:
        clean = model(ids).logits
    at, (keys, values) = {"layer": 0, "head": 1}, own[0].states().shape[2:]
    for edit in (
        memory.Block(3, "residual", **at),
        memory.ReplaceWrite(3, donated, 4, **at),
        memory.TurnKey(3, 1, **at),
        memory.AddToState(3, torch.randn(keys, values), **at),
        memory.PatchOutput([3, 9], torch.randn(2, values), **at),
    ):
        with memory.intervene(model, edit):
            whole = model(ids).logits
        assert (whole != clean).any(-1)[0].tolist() == [False] * 3 + [True] * 9
        with memory.intervene(model, edit):
            cache = model(ids[:, :8], use_cache=True).past_key_values
            assert_near(model(ids[:, 8:], past_key_values=cache).logits, whole[:, 8:], 2e-5)
    # The first layer's writes differ only as far as the convolution or the token shift reaches.
    with memory.intervene(model, memory.ReplaceWrite(3, donated, layer=0)) as changed:
        model(ids)
    assert_near(changed[0].head(1).contents(), donated[0].head(1).contents())


def test_a_normalised_fla_layer_is_refused():
    layer = pytest.importorskip("fla.layers").LinearAttention
    assert list(memory.layers(layer(hidden_size=16, num_heads=2))) == [0]
    with pytest.raises(qdelta.Error, match="sum of writes, got do_feature_map_norm"):
        memory.layers(layer(hidden_size=16, num_heads=2, do_feature_map_norm=True))


def test_the_cross_fact_parts_and_the_aligned_key(text):
    model, (source,) = own_model(), text.make(1, 2, 50)
    states = {}
    for context in ("recipient", "donor", "neighbour"):
        with memory.record(model) as recording:
            model(torch.tensor([[*getattr(source, context), *source.question.tokens]]))
        head = recording[1].head(0)
        states[context] = head.state(len(source.recipient))
        if context == "recipient":
            read = abs(head.access(len(head) - 1).weights) * np.linalg.norm(head.contents(), axis=1)
            strongest = source.fact[read[source.fact].argmax()]
    own, other = (states[name] - states["recipient"] for name in ("donor", "neighbour"))
    parallel = own * (own * other).sum() / (own * own).sum()
    later = np.flatnonzero(np.not_equal(source.recipient, source.neighbour)).tolist()
    at, end = {"layer": 1, "head": 0}, len(source.recipient)
    edits = {
        "cross-fact parallel": memory.AddToState(end, parallel, **at),
        "cross-fact orthogonal": memory.AddToState(end, other - parallel, **at),
        "aligned key": memory.TurnKey(later, strongest, **at),
    }
    found = memory.Study(model).effects([source], [(1, 0)])
    assert len({effect.margin_shift.mean for effect in found.values()}) >= 13
    for name, edit in edits.items():
        want = margin(model, source, "recipient", edit) - margin(model, source)
        assert found[name].margin_shift.mean == pytest.approx(want, rel=1e-6)


def test_top_heads_and_conditions_of_ones_own(text):
    def halfway(trial):
        change = trial.state("donor") - trial.state("recipient")
        return [memory.AddToState(trial.asked.start, change / 2)] * 2

    study = memory.Study(own_model(), conditions={"twice halfway": halfway})
    development, confirmation = memory.hold_out(text.make(4, 1, 20), 2)
    screen = study.screen(development, "twice halfway")
    assert screen.ranked() == study.screen(development, "donor state").ranked()
    found = study.top_heads(confirmation, screen, [1, 2])
    assert list(found) == [1, 2, 4]
    effect = study.confirm(confirmation, screen, 2)["donor write"]
    assert found[2].effect.margin_shift == pytest.approx(effect.margin_shift)
    everything = found[4].effect.margin_shift.mean
    assert found[2].share.mean == pytest.approx(effect.margin_shift.mean / everything)
    one = study.confirm(confirmation, screen)
    assert one["twice halfway"].margin_shift == pytest.approx(one["donor state"].margin_shift)


@pytest.mark.parametrize("name", ["qdelta.lm", "transformers", "FLA's GDN"])
def test_the_logit_lens_reads_each_block_through_the_final_norm(name, text):
    model, sources = MODELS[name](), text.make(2, 1, 20)
    lens = memory.Study(model).logit_lens(sources)
    assert len(lens) == len(model.model.layers)
    for readout in reversed(lens):
        want = np.mean([margin(model, source) for source in sources])
        assert readout.margin.mean == pytest.approx(want, rel=1e-4)
        del model.model.layers[-1]


def test_carriers_serve_a_hybrid_language_model(text):
    model, sources = own_model(attention_layers=[1], num_attention_heads=2), text.make(3, 2, 50)
    shift = np.mean([margin(model, s, "donor") - margin(model, s) for s in sources])
    found = memory.Study(model).carriers(sources)
    assert found.both.mean == pytest.approx(shift, rel=1e-5)
    assert found.kv.mean != pytest.approx(shift, rel=1e-3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda t: t.make(1, 5), "entities: expected 5 or more in the template, got 4"),
        (lambda t: t.make(1, choices=5), "values: expected 5 or more in the template, got 4"),
        (lambda t: t.make(1, 4, 10), r"distance: expected \d+ or more, to hold the other"),
        (lambda t: t.make(1, 1, 10**5), r"filler: expected a text of \d+ tokens or more"),
        (lambda _: memory.Template("{entity} is here."), "statement: expected a string with"),
        (lambda _: memory.Template(values="Oslo"), "values: expected a list of different"),
        (lambda _: memory.Source([0], [1], memory.Question([2], 3), [3, 4]), "begins another"),
        (lambda _: memory.Study(own_model(), conditions={"clean": print}), "does not use"),
        (
            lambda t: memory.Study(own_model()).screen(t.make(1, 1), "aligned key"),
            "a neighbour context in each",
        ),
        (
            lambda t: memory.Study(own_model(), conditions={"x": id}).screen(t.make(1, 1), "x"),
            "edits: expected such as Block",
        ),
    ],
)
def test_bad_requests_are_refused(text, fault, message):
    with pytest.raises(qdelta.Error, match=message):
        fault(text)
