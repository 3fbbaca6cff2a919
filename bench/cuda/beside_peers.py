"""Time and memory beside each peer that takes a call."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from contenders import PEERS, QDELTA, Contender, Results
from table import Rows, failure, microseconds, scientific
from timing import Graph, copy_bandwidth, distance, peak_bytes, seconds_in_turn
from workloads import Inputs, TrainedGates, Workload, draw

#: Two correct kernels in bf16 are about 5e-3 apart.
AGREEMENT = 2e-2

#: Qwen3.5's heads, whole and split over eight GPUs, and Kimi Linear's.
ENGINES = [
    Workload("GDN", 1, 512, 16, 32),
    Workload("GDN", 1, 2048, 16, 32),
    Workload("GDN", 1, 8192, 16, 32),
    Workload("GDN", 1, 8192, 16, 64),
    Workload("GDN", 4, 2048, 16, 32),
    Workload("GDN", 8, 4096, 16, 32),
    Workload("GDN", 8, 4096, 32, 32),
    Workload("GDN", 64, 128, 16, 32),
    Workload("GDN", 1, 16384, 16, 32, documents=True),
    Workload("GDN", 1, 32768, 2, 8),
    Workload("KDA", 8, 4096, 32, 32),
    Workload("GDN", 8, 4096, 16, 32, training=True),
    Workload("KDA", 8, 4096, 32, 32, training=True),
]
#: OLMo Hybrid's heads and the Q-Delta paper's come first.
OTHER_CALLS = [
    Workload("GDN", 1, 4096, 30, 30, 96, 192),
    Workload("GDN", 16, 2048, 6, 6, 128, 256),
    Workload("GDN", 8, 4096, 6, 6, 256, 512),
    Workload("KDA", 1, 4096, 32, 32),
    Workload("GDN", 1, 4096, 32, 32, time_innermost=True),
    Workload("GDN", 2, 2048, 16, 32, training=True),
    Workload("GDN", 1, 2048, 16, 32, dtype=torch.float32),
    Workload("GDN", 1, 2048, 16, 32, dtype=torch.float32, training=True),
    Workload("RWKV-7", 8, 4096, 16, 16, 64, 64),
    Workload("RWKV-7", 8, 4096, 16, 16, 64, 64, training=True),
]
#: Heads of 128×64 are Mamba-2's.
WITHOUT_ERASING = [
    Workload(*call, training=training)
    for training in (False, True)
    for call in (
        ("linear attention", 8, 2048, 16, 16, 128, 128),
        ("linear attention", 4, 2048, 64, 64, 128, 64),
        ("GLA", 8, 2048, 4, 4, 128, 256),
        ("simple GLA", 8, 2048, 16, 16, 128, 128),
        ("simple GLA", 4, 2048, 64, 64, 128, 64),
    )
]
DECODE = [
    Workload(rule, batch, 1, key_heads, 32, value_first=value_first)
    for rule, key_heads in (("GDN", 16), ("KDA", 32))
    for batch in (1, 64, 256)
    for value_first in (False, True)
]


def _floor(x: Inputs, results: Results) -> float:
    """Seconds to read every input and write every result once."""
    tensors = [t for t in (*x.values(), *results.values()) if isinstance(t, torch.Tensor)]
    return sum(tensor.nbytes for tensor in tensors) / copy_bandwidth()


@dataclass
class Comparison:
    peers: Sequence[Contender] = PEERS
    disagreements: list[str] = field(default_factory=list)

    def _peers_for(self, workloads: list[Workload]) -> list[Contender]:
        return [peer for peer in self.peers if any(map(peer.takes, workloads))]

    def _distance(self, who: str, w: Workload, theirs: Results, ours: Results) -> float:
        distances = {name: distance(theirs[name], ours[name]) for name in ours}
        self.disagreements += [
            f"{who} and qdelta are {scientific(apart)} apart in the {name} of {w}."
            for name, apart in distances.items()
            if not apart < AGREEMENT
        ]
        return float(torch.tensor(list(distances.values())).max())  # which keeps a NaN

    def times(self, workloads: list[Workload], trained: TrainedGates | None = None) -> Rows:
        """The ratio is the fastest peer's time over ours."""
        peers = self._peers_for(workloads)
        yield ["Call", "Floor, µs", "qdelta", *(peer.name for peer in peers), "Ratio", "Apart"]
        known, ratios = len(self.disagreements), []
        for w in workloads:
            x = draw(w, trained)
            d_out = torch.randn(x["v"].shape, dtype=w.dtype, device=x["v"].device)
            arguments = w.rule, x, d_out if w.training else None
            ours = QDELTA.results(*arguments)
            cells = dict.fromkeys(peers, "")
            graphs, apart = {}, []
            for peer in self._peers_for([w]):
                try:
                    apart.append(self._distance(peer.name, w, peer.results(*arguments), ours))
                    graphs[peer] = Graph(peer.work(*arguments))
                except Exception as error:
                    cells[peer] = "fails"
                    yield failure(peer.name, error)
            mine, *theirs = seconds_in_turn(Graph(QDELTA.work(*arguments)), *graphs.values())
            cells |= dict(zip(graphs, map(microseconds, theirs), strict=True))
            verdict = ["", ""]
            if theirs:
                ratios.append(min(theirs) / mine)
                verdict = [f"{ratios[-1]:.2f}", scientific(float(torch.tensor(apart).max()))]
            yield [str(w), *map(microseconds, (_floor(x, ours), mine)), *cells.values(), *verdict]
        if ratios:
            mean = f"{statistics.geometric_mean(ratios):.2f}"
            yield [f"Geometric mean of {len(ratios)}", *[""] * (len(peers) + 2), mean, ""]
        yield from self.disagreements[known:]

    def memory(self, workloads: list[Workload]) -> Rows:
        """The peak of the results, the gradients and any workspace."""
        peers = self._peers_for(workloads)
        yield ["Call", "qdelta, MiB", *(peer.name for peer in peers)]
        for w in workloads:
            x = draw(w)
            arguments = w.rule, x, torch.randn_like(x["v"])
            row = [str(w), f"{peak_bytes(QDELTA.work(*arguments)) >> 20:,}"]
            for peer in peers:
                try:
                    takes = peer.takes(w)
                    row.append(f"{peak_bytes(peer.work(*arguments)) >> 20:,}" if takes else "")
                except Exception as error:
                    row.append("fails")
                    yield failure(peer.name, error)
            yield row
