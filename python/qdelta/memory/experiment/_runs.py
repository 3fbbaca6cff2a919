"""Trains and measures each model once. What is in the folder already is used again."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from qdelta.memory._command import whole
from qdelta.memory.experiment._measure import Result, measure
from qdelta.memory.experiment._model import RecallModel, train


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
            with whole(path) as partial:
                torch.save(train(self.variant, self.seed, self.steps).state_dict(), partial)
        model = RecallModel(self.variant).eval()
        model.load_state_dict(torch.load(path, weights_only=True))
        return model

    def result(self) -> Result:
        path = self.folder / "results" / f"{self._name}-sources{self.sources}.json"
        if not path.exists():
            with whole(path) as partial:
                partial.write_text(json.dumps(measure(self.model(), self.sources)))
        result: Result = json.loads(path.read_text())
        return result


def _use_one_thread() -> None:
    """Models this small gain nothing from more."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


def complete(jobs: list[Job], processes: int) -> None:
    _use_one_thread()
    if processes == 1:
        for job in tqdm(jobs, "models", delay=2):
            job.result()
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _use_one_thread)
    try:
        futures = [pool.submit(job.result) for job in jobs]
        for future in tqdm(as_completed(futures), "models", len(jobs), delay=2):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
