"""Time, memory and error. Graphs need a current stream that is not the default one."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

Work = Callable[[], object]


@functools.cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """No graph's results are read, so all of them can share this one's memory."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(1, device="cuda")
    return graph


class Graph:
    """A CUDA graph that does the work as often as it takes to hide the cost of its launch."""

    def __init__(self, work: Work) -> None:
        self._work = work  # which keeps the inputs alive
        work()
        self._capture(1)
        self.estimate = self.seconds(1)[0]
        if self.estimate < 250e-6:
            self._capture(min(32, round(600e-6 / self.estimate)))

    def _capture(self, calls: int) -> None:
        self._graph, self._calls = torch.cuda.CUDAGraph(), calls
        self._graph.capture_begin(_pool_owner().pool())
        try:
            for _ in range(calls):
                self._work()
        finally:
            self._graph.capture_end()

    def seconds(self, replays: int) -> list[float]:
        """Of one call, in each replay after a first that is not timed."""
        marks = [torch.Event("cuda", enable_timing=True) for _ in range(replays + 1)]
        for mark in marks:
            self._graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return [1e-3 * marks[i].elapsed_time(marks[i + 1]) / self._calls for i in range(replays)]


def seconds_in_turn(*graphs: Graph) -> list[float]:
    """Medians. The graphs take turns, so that a GPU that slows under load favours none."""
    samples = [[graph.estimate] if graph.estimate > 20e-3 else [] for graph in graphs]
    repeated = [(graph, taken) for graph, taken in zip(graphs, samples, strict=True) if not taken]
    for _ in range(3):
        for graph, taken in repeated:
            taken += graph.seconds(3 if graph.estimate < 2e-3 else 1)
    return [statistics.median(taken) for taken in samples]


def seconds(*works: Work) -> list[float]:
    return seconds_in_turn(*map(Graph, works))


def eager_seconds(work: Work, calls: int = 30, rounds: int = 7) -> tuple[float, float]:
    """Medians for one of many calls in a row: until the GPU is done, and until the host is."""
    done, queued = [], []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        queued.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        done.append(time.perf_counter() - start)
    return statistics.median(done) / calls, statistics.median(queued) / calls


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written in a second, by a copy of 1 GiB."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    times = seconds(lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    return 2 * source.nbytes / min(times)


def peak_bytes(work: Work) -> int:
    """The most that torch has allocated during a call, beyond what it had before."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


def distance(got: Tensor, want: Tensor) -> float:
    """The relative error in the Frobenius norm."""
    want = want.to(torch.promote_types(want.dtype, torch.float32))
    return float((got - want).norm() / want.norm())
