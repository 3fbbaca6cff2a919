"""Times qdelta beside ONNX Runtime and ggml, once they are seen to compute the same thing."""

import argparse
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

try:
    import numpy as np
    from with_ggml import Ggml
    from with_onnxruntime import GatedDeltaNet, LinearAttention
    from with_qdelta import Qdelta, describe_library
    from workload import CannotRunError, Contender, Shape, Workload, draw

    PEER_VERSIONS = {name: version(name) for name in ("onnxruntime", "llama-cpp-python")}
except ImportError as error:
    sys.exit(f"{error}. Run: pip install -r {Path(__file__).with_name('requirements.txt')}")

SHAPES = (
    Shape("prefill", 1, 2048, 16, 32, 128, 128),
    Shape("prefill", 1, 2048, 6, 6, 128, 256),
    Shape("prefill", 1, 2048, 6, 6, 256, 512),
    Shape("per-key", 1, 2048, 32, 32, 128, 128),
    Shape("decode", 1, 1, 16, 32, 128, 128),
    Shape("decode", 32, 1, 16, 32, 128, 128),
)
TOLERANCE = 1e-5
TURN_SECONDS = 0.15
PAUSE_SECONDS = 0.05  # lets the threads of the last contender stop spinning

Makers = dict[str, Callable[[Workload, int], Contender]]


def agreeing_contenders(makers: Makers, work: Workload, threads: int) -> dict[str, Contender]:
    """Those that can run the shape. One that differs from the first ends the comparison."""
    contenders = {}
    for name, make in makers.items():
        try:
            contenders[name] = make(work, threads)
        except CannotRunError as reason:
            print(f"{name} cannot run {work.shape}: {reason}", file=sys.stderr)
            continue
        contenders[name].run()
    ours = next(iter(contenders.values())).results()
    for name, contender in contenders.items():
        for what, got, want in zip(("output", "state"), contender.results(), ours, strict=True):
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            if not error <= TOLERANCE:
                sys.exit(f"{name} and qdelta differ by {error:.1e} in the {what} of {work.shape}")
    return contenders


def fastest_times(contenders: dict[str, Contender], rounds: int) -> dict[str, float]:
    """They take turns, so that a busy spell of the machine falls on all alike."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(PAUSE_SECONDS)
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                contender.run()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"), help="the build folder")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--filter", default="", help="only shapes whose name holds this")
    options = parser.parse_args()
    library = options.build.resolve() / "lib" / "libqdelta.so"
    if not library.exists():
        parser.error(f"there is no {library}: run make bench-peers")
    if min(options.rounds, *options.threads) < 1:
        parser.error("--rounds and --threads take 1 or more")

    makers: Makers = {
        "qdelta": partial(Qdelta, library),
        "ORT LinearAttention": LinearAttention,
        "ORT GatedDeltaNet": GatedDeltaNet,
        "ggml": Ggml,
    }
    versions = {"qdelta": describe_library(library), **PEER_VERSIONS}
    print(", ".join(f"{name} {number}" for name, number in versions.items()))
    print(f"GDN in f32, fastest call in ms. Each row's results agree within {TOLERANCE}.\n")
    print_row("kind/BxT/Hk:Hv/KxV", "threads", *makers, "fastest peer / qdelta")
    print_row(*["---"] * (len(makers) + 3))
    for shape in (shape for shape in SHAPES if options.filter in str(shape)):
        work = draw(shape)
        for threads in options.threads:
            times = fastest_times(agreeing_contenders(makers, work, threads), options.rounds)
            cells = [f"{1e3 * times[name]:.4g}" if name in times else "-" for name in makers]
            ours = times.pop("qdelta")
            print_row(shape, threads, *cells, f"{min(times.values(), default=math.nan) / ours:.2f}")


if __name__ == "__main__":
    main()
