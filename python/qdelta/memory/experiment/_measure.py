"""What is measured on one trained model. Every model meets the same prompts."""

from typing import Any

import numpy as np
import torch

from qdelta import memory
from qdelta.memory.experiment import _task
from qdelta.memory.experiment._model import RecallModel, parameter_count

LENGTH = 128
LOADS = (4, 8, 16, 32, 48)
GRID_LOADS, GRID_DISTANCES = (2, 8, 32), (64, 128, 256)
PROTOCOL_LOAD, PROTOCOL_DISTANCE = 8, 64
THEORY_LOAD = 16

Result = dict[str, Any]


def _rng(*purpose: int) -> np.random.Generator:
    """A stream apart from those of training."""
    return np.random.default_rng(np.random.SeedSequence(0, spawn_key=purpose))


def _recall(model: RecallModel, load: int, count: int) -> float:
    tokens, answers = _task.batch(_rng(0, load), count, load, LENGTH)
    given = torch.cat([model(part)[:, -load:].argmax(-1) for part in torch.split(tokens, 32)])
    return float((given == answers).double().mean())


def _theory(model: RecallModel, count: int) -> dict[str, float]:
    """Over every token, layer and head."""
    with memory.record(model) as recording:
        model(_task.batch(_rng(1), count, THEORY_LOAD, LENGTH)[0])
    traces = [run.trace() for run in recording.values()]

    def every(name: str) -> Any:
        return np.stack([getattr(trace, name) for trace in traces])

    return {
        "beta_a": every("beta_a").mean(),
        "contracts": every("contracts").mean(),
        "drift": every("drift").mean(),
        "cosine": np.nanmean(every("cosine")),
        "may_grow": (every("growth") > 1 + 1e-9).mean(),
        "max_growth": every("growth").max(),
        "max_state_norm": every("state_norm").max(),
    }


def _protocol(study: memory.Study, count: int) -> Result:
    # The gap keeps the next fact out of the writes that the convolution spreads the first over.
    development = max(count // 8, 1)
    sources = _task.sources(_rng(2), development + count, PROTOCOL_LOAD, PROTOCOL_DISTANCE, gap=3)
    first, rest = memory.hold_out(sources, development)
    screen = study.screen(first)
    layer = screen.ranked()[0][0]
    whole_layer = [place for place in screen.scores if place[0] == layer]
    found = {
        "best_head": study.confirm(rest, screen),
        "best_layer": study.effects(
            rest, whole_layer, ["block value", "block residual", "donor write"]
        ),
    }
    return {"screen": [[*place, *score] for place, score in screen.scores.items()]} | {
        scope: {name: effect._asdict() for name, effect in effects.items()}
        for scope, effects in found.items()
    }


def _load_and_distance(study: memory.Study, count: int) -> Result:
    grid = study.load_and_distance(
        lambda load, distance: _task.sources(_rng(3, load, distance), count, load, distance),
        GRID_LOADS,
        GRID_DISTANCES,
    )
    return {f"{load} at {distance}": recall for (load, distance), recall in grid.items()}


@torch.no_grad()
def measure(model: RecallModel, count: int) -> Result:
    """On `count` prompts for each figure. An estimate is a list of its mean, low and high."""
    study = memory.Study(model, batch_size=64, progress=False)
    return {
        "parameters": parameter_count(model),
        "recall": {str(load): _recall(model, load, count) for load in LOADS},
        "theory": _theory(model, max(count // 8, 1)),
        "grid": _load_and_distance(study, count),
    } | _protocol(study, count)
