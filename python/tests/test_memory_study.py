"""The protocol, on a model whose memory is known; the plots; and the experiment's command."""

import dataclasses
import json
import math
import runpy
import sys

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from support import make_case

import qdelta
from qdelta import memory
from qdelta.memory import _statistics, _study, plots
from qdelta.memory.experiment import _model, _runs, _task
from qdelta.nn import QDelta

KEYS = VALUES = 4
FILLER = KEYS + VALUES


class Lookup(torch.nn.Module):
    """Head 1 stores each value under the key before it. Head 0 writes nothing."""

    def __init__(self):
        super().__init__()
        self.layer = QDelta(9, 2, 4, expand_v=1, rule="linear", conv_size=2).requires_grad_(False)
        for parameter in (self.layer.qkv_proj.weight, self.layer.out_proj.weight):
            parameter.zero_()
        q, k, v = self.layer.qkv_proj.weight.view(3, 2, 4, 9)[:, 1]
        q[:, VALUES:FILLER] = k[:, VALUES:FILLER] = v[:, :VALUES] = torch.eye(4)
        taps = self.layer.conv_weight.view(3, 8, 2)
        taps[:], taps[1] = torch.tensor([0.0, 1]), torch.tensor([1.0, 0])
        self.layer.gate_proj.weight.fill_(1)
        self.layer.out_proj.weight[:VALUES, 4:] = torch.eye(4)
        self.eval()

    def forward(self, ids):
        # Without a memory, the answer is filler.
        prior = 0.1 * (torch.arange(9) == FILLER)
        return self.layer(torch.nn.functional.one_hot(ids, 9).float()) + prior


def source(value, filler=1):
    def context(*first):
        return [*first, *[FILLER] * filler, 5, 3, FILLER]

    return memory.Source(
        context(4, value),
        context(4, (value + 1) % 4),
        memory.Question([4], value),
        (value + 1) % 4,
        others=[memory.Question([FILLER, 5], 3)],
        neutral=context(FILLER, FILLER),
    )


SOURCES = [source(value, filler) for value in range(4) for filler in (1, 2, 3)]


def test_the_protocol_finds_the_head_that_remembers():
    study = memory.Study(Lookup(), batch_size=5)
    development, confirmation = memory.hold_out(SOURCES, 2)
    screen = study.screen(development)
    assert screen.ranked() == [(0, 1), (0, 0)]
    # RMS norm makes the one-hot read a 2, the gate is silu(1), and both logits move.
    shift = 4 * float(torch.nn.functional.silu(torch.tensor(1.0)))
    assert screen.scores[0, 1].mean == pytest.approx(shift, rel=1e-3)
    assert screen.scores[0, 0] == (0, 0, 0)
    effects = study.confirm(confirmation, screen)
    del effects["random edit"]
    assert {name: (e.recall.mean, e.edit_strength.mean) for name, e in effects.items()} == {
        "clean": (1, 0),
        "block value": (0, 0),
        "block residual": (0, 0),
        "donor write": (0, 1),
        "donor state": (0, 1),
        "donor output": (0, 1),
        "donor state, clean output": (1, 0),
        "neutral state": (0, 0),
    }
    assert all(effect.break_rate.mean == 0 for effect in effects.values())
    with pytest.raises(qdelta.Error, match="no context of the development set"):
        study.confirm(SOURCES, screen)


def test_the_break_rate_counts_only_answers_that_were_right():
    def pair(other_answer):
        # The donor differs in both facts, so blocking the span breaks the second.
        others = [memory.Question([5], other_answer)]
        return memory.Source([4, 0, 5, 3], [4, 1, 5, 2], memory.Question([4], 0), 1, others)

    sources = [pair(3), pair(0), source(1), source(2), source(3)]
    effects = memory.Study(Lookup()).effects(sources, [(0, 1)], ["block value"])
    assert effects["block value"].break_rate.mean == 1 / 4


def test_choices_limit_the_answers():
    chosen = [dataclasses.replace(source(0), choices=[0, 1, 3])]
    effects = memory.Study(Lookup()).effects(chosen, [(0, 1)], ["block value"])
    assert effects["block value"].recall.mean == 1  # The first of a tie, as filler cannot win.


def test_a_fact_that_is_stated_twice_leaves_the_one_between_alone():
    def context(value):
        return [4, value, FILLER, FILLER, 5, 3, FILLER, 4, value, FILLER]

    question, other = memory.Question([4], 0), memory.Question([FILLER, 5], 3)
    twice = memory.Source(context(0), context(1), question, 1, others=[other])
    assert twice.fact == (1, 8)
    effects = memory.Study(Lookup()).effects([twice], [(0, 1)], ["block value", "donor write"])
    assert (effects["block value"].recall.mean, effects["block value"].break_rate.mean) == (0, 0)
    assert effects["donor write"].edit_strength.mean == 1
    first = dataclasses.replace(twice, fact_positions=[0, 1])
    assert first.fact == range(2)
    assert memory.Study(Lookup()).effects([first], [(0, 1)])["block value"].recall.mean == 1
    with pytest.raises(qdelta.Error, match="fact_positions: expected 0 to 9, got 10"):
        dataclasses.replace(twice, fact_positions=[10])


def test_a_long_sweep_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(_study, "_QUIET_SECONDS", 0)
    for shown in (True, False):
        study = memory.Study(Lookup(), progress=shown)
        grid = study.load_and_distance(lambda _, far: [source(0, far)], [2], [1, 5])
        assert grid == {(2, 1): (1, 1, 1), (2, 5): (1, 1, 1)}
        assert ("recall: 100%" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda s: s.recall([]), "sources: expected one Source or more"),
        (lambda s: s.effects(SOURCES, [(1, 0)]), "layer: expected one of"),
        (lambda s: s.effects(SOURCES, [(0, 2)]), "head: expected 0 to 1, got 2"),
        (lambda s: s.effects(SOURCES, (0, 1)), "pairs of layer and head"),
        (lambda s: s.screen(SOURCES, "erase"), "condition: expected one of"),
        (lambda s: s.carriers(SOURCES), "a hybrid"),
        (lambda s: s.recall([dataclasses.replace(source(0), donor_answer=9)]), "below 9"),
        (lambda _: dataclasses.replace(source(0), donor=[1]), "donor: expected 6 tokens"),
        (lambda _: memory.Study(Lookup().train()), "eval mode"),
    ],
)
def test_bad_studies_are_refused(fault, message):
    with pytest.raises(qdelta.Error, match=message):
        fault(memory.Study(Lookup()))


def test_intervals_have_their_textbook_widths():
    mean, low, high = memory.bootstrap(np.arange(400) % 2)
    assert (mean, low, high) == pytest.approx((0.5, 0.451, 0.549), abs=0.006)
    assert f"{memory.bootstrap([1, 2], [2, 4]):.0%}" == "50% [50%, 50%]"
    assert math.isnan(memory.bootstrap([0], [0]).mean)
    half = 4.3027 / math.sqrt(3)
    assert _statistics.over_seeds([1, 2, 3]) == pytest.approx((2, 2 - half, 2 + half), abs=1e-3)


def test_plots_draw_the_numbers_that_they_are_given():
    head = memory.Run(**make_case()).head(0)
    first, second, third, fourth = Figure().subplots(1, 4)
    drawn = plots.access_map(head, ax=first).images[0].get_array()
    size = head.scale * np.linalg.norm(head.contents()[2])
    assert drawn[9, 2] == pytest.approx(head.access(9).weights[2] * size)
    assert np.array_equal(
        plots.retention(head, [3], ax=second).lines[0].get_ydata(), head.fading(3)[3:]
    )
    score = memory.Estimate(0.5, 0.4, 0.6)
    grid = plots.head_scores(memory.Screen({(0, 0): score, (2, 1): score}), ax=third).images[0]
    assert grid.get_array().tolist() == [[0.5, None], [None, 0.5]]
    assert plots.recall({"a": {4: score}}, ax=fourth).lines[0].get_xydata().tolist() == [[4, 0.5]]
    bars = plots.recall({"a": {4: score}, "b": {4: score}}, ax=Figure().subplots()).collections
    (left, _), (right, top) = bars[0].get_segments()[0][0], bars[1].get_segments()[0][1]
    assert (left < 4 < right, top) == (True, 0.6)
    with pytest.raises(qdelta.Error, match="tokens: expected 0 to 20, got 21"):
        plots.retention(head, [21])


def test_the_task_asks_for_what_the_context_holds():
    rng = np.random.default_rng(0)
    for tokens, answers in zip(*(t.tolist() for t in _task.batch(rng, 8, 6, 15)), strict=True):
        assert [tokens[tokens.index(key) + 1] for key in tokens[15:]] == answers
    for made in _task.sources(rng, 8, load=5, distance=20, gap=3):
        assert len(made.recipient) - made.fact.stop == 20
        assert made.question.tokens[0] not in made.neutral
        for (key,), answer in (made.question, *made.others):
            assert made.recipient[made.recipient.index(key) + 1] == answer


def test_the_models_are_of_one_size():
    sizes = [_model.parameter_count(_model.RecallModel(name)) for name in _model.VARIANTS]
    assert max(sizes) < 1.005 * min(sizes)


def test_the_experiment_runs_from_training_to_report(tmp_path, monkeypatch, capsys):
    # In this process, to spare the imports. Its threads and denormals stay as they are.
    monkeypatch.setattr(_runs, "_use_one_thread", lambda: None)
    flags = ["--steps=3", "--seeds=2", "--sources=2", "--jobs=1", "--variants", "gla", "qdelta"]
    monkeypatch.setattr(sys, "argv", ["experiment", str(tmp_path), *flags])
    runpy.run_module("qdelta.memory.experiment", run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.strip() == (tmp_path / "report.md").read_text("utf-8").strip()
    assert printed.count("| GLA |") == 7
    assert "need more steps:** gla with seed 0" in printed
    paths = sorted((tmp_path / "results").glob("qdelta-*.json"))
    recalls = [json.loads(path.read_text())["recall"]["48"] for path in paths]
    assert f"| {50 * sum(recalls):.1f} ± " in printed
    for name in ("recall.png", "recall-head.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
