"""Trains and measures each model once. What is in the folder already is used again."""

import contextlib
import json
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import torch

from qdelta.memory._progress import Progress
from qdelta.memory.experiment._measure import Result, measure
from qdelta.memory.experiment._model import RecallModel, train


@contextlib.contextmanager
def _whole(path: Path) -> Iterator[Path]:
    """A place to write, so that an interruption leaves no half of `path`."""
    partial = path.with_suffix(".partial")
    yield partial
    partial.replace(path)


class Job(NamedTuple):
    folder: Path
    variant: str
    seed: int
    steps: int
    sources: int

    @property
    def _name(self) -> str:
        return f"{self.variant}-seed{self.seed}-steps{self.steps}"

    def model(self) -> RecallModel:
        path = self.folder / "models" / f"{self._name}.pt"
        if not path.exists():
            with _whole(path) as partial:
                torch.save(train(self.variant, self.seed, self.steps).state_dict(), partial)
        model = RecallModel(self.variant).eval()
        model.load_state_dict(torch.load(path, weights_only=True))
        return model

    def result(self) -> Result:
        path = self.folder / "results" / f"{self._name}-sources{self.sources}.json"
        if not path.exists():
            with _whole(path) as partial:
                partial.write_text(json.dumps(measure(self.model(), self.sources)))
        result: Result = json.loads(path.read_text())
        return result


def _use_one_thread() -> None:
    """Models this small gain nothing from more."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


def complete(jobs: list[Job], processes: int) -> None:
    progress = Progress("models", len(jobs))
    _use_one_thread()
    if processes == 1:
        for job in jobs:
            job.result()
            progress.advance()
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _use_one_thread)
    try:
        for future in as_completed([pool.submit(job.result) for job in jobs]):
            future.result()
            progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)
