"""The experiments on language models, at a tiny size."""

import io
import json
import math
import re
import runpy
import shutil
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from small_models import build
from support import oracle
from transformers import AutoModelForCausalLM, AutoTokenizer

import qdelta
from qdelta import lm, memory
from qdelta.experiments import _compare_report, _corpus, _step, _tasks, _training
from qdelta.experiments._settings import RULES, Compare

TINY = "--width 16 --layers 2 --heads 2 --vocabulary 400 --context 96 --batch 2 --tokens 1920"
TINY += " --learning-rate 0.02 --fact-share 0.5 --prompts 3 --lengths 8 40"
TINY += " --load 4 --updates 2 --distances 90 --seeds 2"
PROTOCOL = "--development 1 --sources 2 --load 2 --distance 60 --loads 1 2 --distances 40"


needs_gpu = pytest.mark.skipif(not (qdelta.has_cuda and torch.cuda.is_available()), reason="no GPU")


def command(*arguments, flags="", device="cpu"):
    """In this process, to spare the imports."""
    words = ["", *map(str, arguments), *flags.split(), f"--device={device}"]
    with mock.patch.object(sys, "argv", words):
        runpy.run_module("qdelta.experiments", run_name="__main__")
    return (arguments[-1] / "report.md").read_text("utf-8")


def result(folder, name):
    return json.loads((folder / "results" / f"{name}.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("text") / "text.txt"
    words = ["the", "naïve", "cat", "sat", "on", "a", "mat", "and", "slept", "Ωmega"]
    path.write_text("".join(f"{' '.join(rng.choice(words, 9))}.\n" for _ in range(1800)), "utf-8")
    return path


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    command("compare", text, folder, flags=f"{TINY} --rules qdelta gdn authors")
    return folder


@pytest.fixture(scope="module")
def tokenizer(trained):
    return AutoTokenizer.from_pretrained(trained / "tokenizer")


def test_the_comparison_reports_the_saved_models_on_held_out_text(text, trained, tokenizer):
    held_out = (trained / "held-out.txt").read_text("utf-8")
    assert held_out == _corpus.split(text.read_text("utf-8"))[1]
    ids = torch.tensor(tokenizer.encode(held_out))
    ids = ids[: len(ids) // 96 * 96].view(-1, 96)
    model = AutoModelForCausalLM.from_pretrained(trained / "models" / "authors-seed1")
    assert model.config.variant == "transposed-gram"
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:])
    assert result(trained, "authors-seed1")["perplexity"] == pytest.approx(float(loss.exp()), 1e-5)
    assert loss.exp() < len(tokenizer) / 3
    first, second = (
        np.array([result(trained, f"{rule}-seed{n}")["perplexity"] for n in (0, 1)])
        for rule in ("qdelta", "gdn")
    )
    mean, half = (first - second).mean(), 12.7062 * abs(np.diff(first - second)[0]) / 2
    report = (trained / "report.md").read_text("utf-8").replace("−", "-")
    cell = re.search(r"\| Q-Delta less Gated DeltaNet \| (\S+) ± (\S+)", report)
    assert [float(number) for number in cell.groups()] == pytest.approx([mean, half], abs=0.02)
    assert 'the easiest case of "needle", so that task cannot rank' in report
    assert "| Q-Delta less RetNet | not run |" in report
    for image in ("comparison.png", "recall.png"):
        assert (trained / image).read_bytes().startswith(b"\x89PNG")


def test_lm_eval_scores_a_saved_model(trained, tokenizer, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    saved = trained / "models" / "qdelta-seed0"
    cases = [("the cat sat", " on a mat"), ("a naïve cat slept and the cat sat on", " the")]
    lines = (json.dumps({"context": context, "rest": rest}) for context, rest in cases)
    (tmp_path / "cases.jsonl").write_text("\n".join(lines))
    task = {
        "task": "continuations",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "cases.jsonl"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": "rest",
        "metric_list": [{"metric": "perplexity"}],
    }
    scores = lm_eval.simple_evaluate(
        "hf", {"pretrained": str(saved)}, [task], batch_size=2, device="cpu", bootstrap_iters=0
    )
    model, losses = AutoModelForCausalLM.from_pretrained(saved), []
    for context, rest in cases:
        ids, first = torch.tensor(tokenizer.encode(context + rest)), len(tokenizer.encode(context))
        logits = model(ids[None]).logits[0, first - 1 : -1].detach()
        losses.append(torch.nn.functional.cross_entropy(logits, ids[first:], reduction="sum"))
    found = scores["results"]["continuations"]["perplexity,none"]
    assert found == pytest.approx(math.exp(np.mean(losses)), 1e-4)


def test_what_is_held_out_is_spread_over_the_text_and_not_trained_on():
    training, held_out = _corpus.split("".join(map(chr, range(4001))))
    assert sorted(map(ord, training + held_out)) == list(range(4001))
    assert np.histogram(list(map(ord, held_out)), 3, (0, 4001))[0].min() >= 33


def test_a_step_weighs_the_answers_and_reports_each_kind_of_token(tokenizer):
    model = lm.QDeltaForCausalLM(_training.config("gdn", Compare(width=16, heads=2), tokenizer))
    ids, marks = torch.randint(400, (2, 9)), torch.randint(3, (2, 9))
    losses = torch.nn.functional.cross_entropy(
        model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none"
    )
    kinds = [marks[:, 1:] == kind for kind in range(3)]
    loss = (losses * torch.where(kinds[0], 1, 5)).sum() / 18
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    want = [norm, *(losses[kind].sum() for kind in kinds), *(kind.sum() for kind in kinds)]
    got = _step.Step(model, 5, "cpu")(torch.stack([ids, marks]), 0.01)
    torch.testing.assert_close(got, torch.stack(want))


@needs_gpu
@pytest.mark.parametrize("rule", ["qdelta", "hybrid", "rwkv7", "mamba"])
def test_the_graph_of_a_step_follows_the_batches_and_rates_as_the_cpu_does(rule):
    torch.compiler.reset()
    tokenizer = mock.MagicMock(eos_token_id=0, **{"__len__.return_value": 64})
    config = _training.config(rule, Compare(width=64, layers=2, heads=3), tokenizer)
    batches = [
        torch.stack([torch.randint(n, (2, 96)), torch.randint(3, (2, 96))]) for n in range(2, 9)
    ]

    def losses(device):
        torch.manual_seed(0)
        step = _step.Step(lm.QDeltaForCausalLM(config).to(device), 5, device)
        return torch.tensor([step(b, 0.001 * n)[1:].tolist() for n, b in enumerate(batches)])

    torch.testing.assert_close(losses("cuda"), losses("cpu"), rtol=0.02, atol=0)


@pytest.fixture
def taken(monkeypatch):
    """The numbers of the steps that were begun. The fifth is interrupted."""
    rate, numbers = _training.Trainer._rate, []

    def interrupted(self, number):
        numbers.append(number)
        if len(numbers) == 5:
            raise KeyboardInterrupt
        return rate(self, number)

    monkeypatch.setattr(_training, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(_training.Trainer, "_rate", interrupted)
    return numbers


@needs_gpu
def test_an_interrupted_run_on_a_gpu_ends_as_a_whole_one(text, tmp_path, taken):
    flags = f"{TINY} --width 64 --heads 3 --learning-rate 0.005 --rules qdelta --seeds 1"
    folders = tmp_path / "resumed", tmp_path / "whole"
    with torch.compiler.set_stance("force_eager"):  # The test of a step's graph compiles it.
        with pytest.raises(SystemExit, match="Stopped"):
            command("compare", text, folders[0], flags=flags, device="cuda")
        for folder in folders:
            command("compare", text, folder, flags=flags, device="cuda")
    assert taken == [*range(5), *range(4, 10), *range(10)]
    resumed, whole = (result(folder, "qdelta-seed0") for folder in folders)
    assert whole["curves"]["text"][-1] < 0.9 * whole["curves"]["text"][4]
    assert resumed["curves"]["text"] == pytest.approx(whole["curves"]["text"], 0.005)
    assert resumed["perplexity"] == pytest.approx(whole["perplexity"], 0.01)


def test_an_interrupted_run_ends_with_the_same_weights(text, trained, tmp_path, taken):
    # The same text, with a byte-order mark, Windows line endings and separate accents.
    again, folder = tmp_path / "text.txt", tmp_path / "out"
    again.write_text(text.read_text("utf-8").replace("ï", "i\u0308"), "utf-8-sig", newline="\r\n")
    with pytest.raises(SystemExit, match="Stopped"):
        command("compare", again, folder, flags=f"{TINY} --rules gdn")
    for _ in range(2):
        command("compare", again, folder, flags=f"{TINY} --rules gdn")
    assert taken == [*range(5), *range(4, 10), *range(10)]
    got, want = (load_file(f / "models/gdn-seed0/model.safetensors") for f in (folder, trained))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert str(result(folder, "gdn-seed0")) == str(result(trained, "gdn-seed0"))
    with pytest.raises(SystemExit, match=r"batch: expected 2 as in .*plan.json, or a new folder"):
        command("compare", again, folder, flags=f"{TINY} --batch 3")


def test_a_rule_that_diverges_is_reported_beside_the_others(text, trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path / "out")
    monkeypatch.setitem(RULES, "lam1", ("Huge λ", {"lam": 1e30}))
    report = command("compare", text, tmp_path / "out", flags=f"{TINY} --rules lam1")
    assert "**Huge λ diverged with seed 1:** the gradient of step 1 is not finite." in report
    assert "| Q-Delta less Huge λ | – | – | – |" in report
    assert re.search(r"\| Gated DeltaNet \| [\d,]+ \| \d", report)


def test_a_terminal_that_has_only_ascii_gets_the_report(text, trained, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert "λ = 0.5" in command("compare", text, trained, flags=f"{TINY} --rules gdn")
    assert b"? = 0.5" in sys.stdout.buffer.getvalue()


def test_the_endpoints_average_over_lengths_and_over_updates():
    cases = ["0 at 9", "1 at 9", "3 at 9"]

    def run(near, far, stale):
        recall = {
            "needle": {"8": near, "40": far},
            "overwritten": dict(zip(cases, (1, stale, 0), strict=True)),
        }
        return {"parameters": 1, "perplexity": 9} | recall

    results = {
        "qdelta": [run(1, 0.5, 0.5), run(0.5, 0.5, 1)],
        "gdn": [run(1, 0, 0), run(0, 0.5, 0.5)],
        "gla": [run(1, 0, 0.5)],
    }
    report = _compare_report.report(
        results, Compare(lengths=(8, 40), updates=(1, 3), distances=(9,))
    )
    assert "| Q-Delta less Gated DeltaNet | 0.00 ± 0.00 | 25.00 ± 0.00 | 25.00 ± 0.00 |" in report
    assert "| Q-Delta less GLA | 0.00 | 25.00 | 0.00 |" in report
    assert "cannot rank" not in report
    assert "| Q-Delta | 75.0 ± 317.7 | 50.0 ± 0.0 |" in report


def test_the_default_models_are_of_one_size():
    tokenizer = mock.MagicMock(eos_token_id=0, **{"__len__.return_value": 4096})
    with torch.device("meta"):
        sizes = [
            lm.QDeltaForCausalLM(_training.config(rule, Compare(), tokenizer)).num_parameters()
            for rule in RULES
        ]
    assert 15e6 < min(sizes) <= max(sizes) < 1.005 * min(sizes)


def test_the_hybrid_has_attention_in_its_middle_block(text, tmp_path):
    flags = f"{TINY} --rules hybrid --seeds 1 --layers"
    with pytest.raises(SystemExit, match=r"--layers.*without the hybrid"):
        command("compare", text, tmp_path, flags=f"{flags} 1")
    assert "| Q-Delta with attention |" in command("compare", text, tmp_path, flags=f"{flags} 3")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "models" / "hybrid-seed0")
    mixers = [type(block.mixer).__name__ for block in model.model.layers]
    assert mixers[0] == mixers[2] != mixers[1] == "Attention"
    assert result(tmp_path, "hybrid-seed0")["perplexity"] < model.config.vocab_size / 3


def test_questions_in_training_have_the_latest_answer(text, tokenizer):
    rng, seen = np.random.default_rng(0), Counter()
    pattern = r" (\w+) (moves to|picks the number|lives in|is) ([A-Z][a-z]+|\d\d-\d\d)"
    for row in _corpus.rows(tokenizer, text.read_text("utf-8"), 512, text)[:12]:
        (mixed, marks), values, answers = _tasks.Facts(tokenizer).among(rng, row, 1), {}, ""
        assert mixed.shape == marks.shape == row.shape
        words = tokenizer.decode(mixed)
        for entity, verb, value in re.findall(pattern, words):
            if verb in ("lives in", "is"):
                assert value.startswith(values[entity][-1])
                seen[verb, len(values[entity]) > 1] += 1
                answers += f" {values[entity][-1]}"
            else:
                values.setdefault(entity, []).append(value)
        assert tokenizer.decode(mixed[marks == (2 if " moves to " in words else 1)]) == answers
    assert len(seen) == 4


def test_the_protocol_reports_what_a_study_finds(trained, tokenizer, tmp_path, monkeypatch):
    model = build("qwen3_5_text", vocab_size=len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    doors = {"statement": "{entity}: {value}.", "values": ["red", "tan", "sky blue", "cat"]}
    (tmp_path / "doors.json").write_text(json.dumps([doors]))
    arguments = "protocol", tmp_path / "model", trained / "held-out.txt", tmp_path / "out"
    flags = f"{PROTOCOL} --templates {tmp_path / 'doors.json'}"
    report = command(*arguments, flags=flags)
    for row in ("aligned key", "cross-fact parallel", "top 8", "3 updates: clean", "block 2"):
        assert f"\n| {row} |" in report
    assert "Carriers in the hybrid" in report
    for image in ("heads.png", "load.png"):
        assert (tmp_path / "out" / image).read_bytes().startswith(b"\x89PNG")

    filler = (trained / "held-out.txt").read_text("utf-8")
    made = memory.TextSources(tokenizer, filler, [memory.Template(**doors)]).make(3, 2, 60)
    study, (development, sources) = memory.Study(model), memory.hold_out(made, 1)
    effect = study.confirm(sources, study.screen(development), 1, ["donor write"])["donor write"]
    found = result(tmp_path / "out", "the-best-head")["donor write"]["margin_shift"]
    assert found == pytest.approx(effect.margin_shift, rel=1e-4)
    assert ("so the interventions mean little" in report) == (study.recall(sources).mean < 0.8)
    monkeypatch.setattr("qdelta.memory._batch.Batch.ask", None)
    assert command(*arguments, flags=flags) == report


def test_dynamics_are_those_of_the_models_tensors(text, trained, tokenizer, tmp_path):
    saved = trained / "models" / "qdelta-seed0"
    report = command("dynamics", saved, text, tmp_path, flags="--passages 2 --context 70")
    model = AutoModelForCausalLM.from_pretrained(saved)
    with torch.no_grad(), memory.record(model) as recording:
        model(torch.tensor([tokenizer.encode(text.read_text("utf-8"))[70:140]]))
    call, found = recording[1]._call, result(tmp_path, "passage1")["1"]
    q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (call.q, call.k))
    beta_a = call.beta * (k * (k + call.lam[..., None] * q)).sum(-1)
    assert found["theory"]["βa"] == pytest.approx(float(beta_a.mean()), rel=1e-5)
    # Heads this small multiply in f32, so the kernel's error is the rounding of its output.
    rounded = [t.bfloat16() for t in (call.q, call.k, call.v)]
    out, _ = oracle(*rounded, call.g, call.beta, call.lam, l2norm=True)
    rounding = 100 * float((out.bfloat16() - out).norm() / out.norm())
    errors = found["errors"]
    assert errors["output"] == pytest.approx(rounding, rel=0.01)
    assert errors["output"] < min(errors["max output of a head"], 1)
    assert 0 < errors["state"] < 1e-3 < errors["state, with the inputs' rounding"] < 2
    mean = np.mean([result(tmp_path, f"passage{n}")["1"]["theory"]["βa"] for n in (0, 1)])
    assert f"| layer 1 | {mean:.3g} [" in report
    with pytest.raises(SystemExit, match="model: expected SHA-256"):
        command(
            "dynamics",
            saved.with_name("gdn-seed0"),
            text,
            tmp_path,
            flags="--passages 2 --context 70",
        )


def test_a_model_of_fla_is_measured(text, tokenizer, tmp_path):
    models = pytest.importorskip("fla.models")
    sizes = {"hidden_size": 32, "num_heads": 2, "head_dim": 8, "num_hidden_layers": 1}
    model = models.GatedDeltaNetForCausalLM(models.GatedDeltaNetConfig(vocab_size=400, **sizes))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    command("dynamics", tmp_path / "model", text, tmp_path, flags="--fla --passages 1 --context 70")
    found = result(tmp_path, "passage0")["0"]
    assert found["theory"]["0 < βa < 2 (%)"] == 100
    assert math.isclose(found["theory"]["βa"], 0.5, abs_tol=0.05)
    assert 0.1 < found["errors"]["output"] < 0.25


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("naïve".encode("cp1252"), "", r"bad.txt is not UTF-8.* position 2"),
        ("plain".encode("utf-16-le"), "", "bad.txt has NUL bytes"),
        (
            b"",
            "",
            r"held-out fortieth of .*bad.txt: expected 96 tokens or more, for --context, got 0",
        ),
        (None, "--lengths 99999", r"expected a text of \d+ tokens or more"),
        (None, "--distances 9", r"distance: expected \d+ or more"),
        (None, "--heads 5", "--heads: expected a divisor of 3/4 of the width, 12, got 5"),
        (None, "--answer-weight nan", "--answer-weight: expected 0 or more"),
        (None, "--fact-share 2", "--fact-share: expected 0 to 1"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(text, tmp_path, content, flags, message):
    (tmp_path / "bad.txt").write_bytes(text.read_bytes() if content is None else content)
    with pytest.raises(SystemExit, match=message):
        command("compare", tmp_path / "bad.txt", tmp_path / "out", flags=f"{TINY} {flags}")
    assert not (tmp_path / "out").exists()
