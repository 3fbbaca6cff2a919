"""Times qdelta's CUDA kernels beside those of FLA and FlashQLA, and prints Markdown tables.

python bench/cuda/beside_fla.py build/lib/libqdelta_bench_cuda.so [TABLE...]
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import torch
from contenders import FLA, FLASHQLA, Peer, Qdelta, copy_bandwidth, peak_bytes, seconds
from serving import Rows, prefill_options, speculation
from workloads import (
    DECODE,
    F32,
    PER_KEY,
    PREFILL,
    Inputs,
    Shape,
    distance,
    draw,
    exact,
    exact_gradients,
)

AGREEMENT = 1e-2
PACKAGES = ("fla-core", "flash-qla", "tilelang", "triton", "torch")


def hard_inputs(per_key: bool) -> Iterator[tuple[str, Inputs]]:
    x = draw(Shape(1, 1024, 32 if per_key else 16, 32), per_key=per_key)
    rare = torch.rand_like(x.g) < 0.06
    repeated = replace(x, k=x.k[:, :1].expand_as(x.k).contiguous(), g=x.g * 1e-5)
    yield "ordinary", x
    yield "g near −1e-6", replace(x, g=repeated.g)
    yield "6% of g = −1e6", replace(x, g=x.g.masked_fill(rare, -1e6))
    yield "6% of g = −∞", replace(x, g=x.g.masked_fill(rare, -math.inf))
    yield "identical keys, β near 1", replace(repeated, beta=0.9 + 0.1 * x.beta)
    yield "identical keys, β = 1.99", replace(repeated, beta=torch.full_like(x.beta, 1.99))


@dataclass
class Comparison:
    ours: Qdelta
    bandwidth: float
    peer: Peer = FLA

    def both(self) -> tuple[Peer, Qdelta]:
        return self.peer, self.ours

    def race(self, x: Inputs, calls: int = 4) -> tuple[float, float, float, str]:
        """Seconds for the memory floor, the peer and us, and how far apart the results are."""
        apart = max(map(distance, self.ours.forward(x), self.peer.forward(x)))
        if not apart < AGREEMENT:
            raise SystemExit(f"the results for q of {list(x.q.shape)} differ by {apart:.1e}")
        theirs, mine = (seconds(partial(who.forward, x), calls) for who in self.both())
        return x.least_bytes() / self.bandwidth, theirs, mine, f"{apart:.1e}"

    def chunked(self, shapes: list[Shape], per_key: bool) -> Rows:
        yield [
            "B, T, Hk/Hv, K×V",
            "Floor, ms",
            self.peer.name,
            "qdelta",
            "Q-Delta",
            "Speed-up",
            "Apart",
        ]
        ratios = []
        for shape in shapes:
            x = draw(shape, per_key=per_key)
            floor, theirs, mine, apart = self.race(x)
            mixed = seconds(partial(self.ours.forward, replace(x, lam=torch.rand_like(x.beta))))
            ratios.append(theirs / mine)
            times = (f"{1e3 * time:.3f}" for time in (floor, theirs, mine, mixed))
            yield [str(shape), *times, f"{ratios[-1]:.2f}", apart]
        yield ["geometric mean", "", "", "", "", f"{statistics.geometric_mean(ratios):.2f}", ""]

    def training(self, shapes: list[Shape], per_key: bool = False, l2norm: bool = False) -> Rows:
        """Forward plus backward. Memory counts results, gradients and our workspace."""
        memory = f"{self.peer.name}, MiB", "qdelta, MiB"
        yield [
            "B, T, Hk/Hv, K×V",
            f"{self.peer.name}, ms",
            "qdelta",
            "Q-Delta",
            "Speed-up",
            *memory,
            "Apart",
        ]
        ratios = []
        for shape in shapes:
            x = replace(draw(shape, per_key=per_key), l2norm=l2norm)
            d_out = torch.randn_like(x.v)
            steps = [partial(who.train, x, d_out) for who in self.both()]
            apart = max(map(distance, steps[1](), steps[0]()))
            if not apart < 2 * AGREEMENT:
                raise SystemExit(f"the gradients for {shape} differ by {apart:.1e}")
            self.ours.free_workspaces()
            peaks = peak_bytes(steps[0]), peak_bytes(steps[1]) + self.ours.free_workspaces()
            mixed = partial(self.ours.train, replace(x, lam=torch.rand_like(x.beta)), d_out)
            times = [seconds(step, calls=2) for step in (*steps, mixed)]
            ratios.append(times[0] / times[1])
            figures = [f"{1e3 * time:.3f}" for time in times] + [f"{ratios[-1]:.2f}"]
            yield [str(shape), *figures, *(str(peak >> 20) for peak in peaks), f"{apart:.1e}"]
        yield ["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}", "", "", ""]

    def single_precision(self) -> Rows:
        """FLA multiplies f32 in TF32, and we do not."""
        yield ["B, T, Hk/Hv, K×V", "FLA, ms", "qdelta", "Its token loop", "FLA's error", "Ours"]
        x = draw(F32)
        x = replace(x, q=x.q.float(), k=x.k.float(), v=x.v.float())
        recurrent = partial(self.ours.run, x, out=torch.empty_like(x.v), method=1)
        times = *(seconds(partial(who.forward, x)) for who in self.both()), seconds(recurrent)
        errors = (distance(who.forward(x)[0], exact(x)) for who in self.both())
        yield [str(F32), *(f"{1e3 * time:.3f}" for time in times), *(f"{e:.1e}" for e in errors)]

    def gradient_accuracy(self, per_key: bool) -> Rows:
        """Each cell has FLA's error, and then ours."""
        yield ["Input", "dq", "dk", "dv", "dg", "dβ"]
        for name, x in hard_inputs(per_key):
            d_out = torch.randn_like(x.v)
            want = exact_gradients(x, d_out)
            errors = (map(distance, who.train(x, d_out), want) for who in self.both())
            yield [name, *(f"{a:.1e}, {b:.1e}" for a, b in list(zip(*errors, strict=True))[1:])]

    def decode(self, per_key: bool = False) -> Rows:
        yield ["B", "State", "Floor, µs", "FLA", "qdelta", "Speed-up", "Of copy rate", "Apart"]
        for shape in DECODE:
            for layout in ("kv", "vk"):
                drawn = draw(
                    replace(shape, key_heads=32) if per_key else shape,
                    per_key=per_key,
                    initial=True,
                )
                x = replace(drawn, value_first=layout == "vk")
                floor, theirs, mine, apart = self.race(x, calls=32)
                times = (f"{1e6 * time:.1f}" for time in (floor, theirs, mine))
                ratios = f"{theirs / mine:.2f}", f"{floor / mine:.0%}"
                yield [str(shape.batch), layout, *times, *ratios, apart]

    def accuracy(self) -> Rows:
        yield ["Input", "Decay", "FLA", "qdelta"]
        for decay in ("per head", "per key"):
            for name, x in hard_inputs(decay == "per key"):
                want = exact(x)
                errors = (f"{distance(who.forward(x)[0], want):.1e}" for who in self.both())
                yield [name, decay, *errors]


def print_table(title: str, rows: Rows) -> None:
    header = next(rows)
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="the built libqdelta_bench_cuda.so")
    parser.add_argument("tables", nargs="*", help="which to print; all by default")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    comparison = Comparison(Qdelta(arguments.library), copy_bandwidth())
    flashqla = replace(comparison, peer=FLASHQLA)
    square = [shape for shape in PREFILL if shape.key_dim == shape.value_dim]  # all that it takes
    tables = {
        "prefill": comparison.chunked(PREFILL, per_key=False),
        "per-key": comparison.chunked(PER_KEY, per_key=True),
        "f32": comparison.single_precision(),
        "decode": comparison.decode(),
        "decode-per-key": comparison.decode(per_key=True),
        "speculation": speculation(comparison.ours),
        "options": prefill_options(comparison.ours),
        "accuracy": comparison.accuracy(),
        "training": comparison.training(PREFILL),
        "training-l2norm": comparison.training(PREFILL, l2norm=True),
        "training-per-key": comparison.training(PER_KEY, per_key=True),
        "gradients": comparison.gradient_accuracy(per_key=False),
        "gradients-per-key": comparison.gradient_accuracy(per_key=True),
        "flashqla": flashqla.chunked(square, per_key=False),
        "flashqla-training": flashqla.training(square),
    }
    if unknown := set(arguments.tables) - set(tables):
        parser.error(f"no table {', '.join(sorted(unknown))}; there are {', '.join(tables)}")
    print(
        f"{torch.cuda.get_device_name()}, copying {comparison.bandwidth / 1e12:.2f} TB/s; "
        + ", ".join(f"{d.name} {d.version}" for name in PACKAGES for d in distributions(name=name))
    )
    with torch.no_grad():
        for title in arguments.tables or tables:
            print_table(title, tables[title])


if __name__ == "__main__":
    main()
