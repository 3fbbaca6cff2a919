"""Times qdelta beside other libraries, once they are seen to compute the same thing."""

import argparse
import math
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

INSTALL = f"Run: pip install -r {Path(__file__).with_name('requirements.txt')}"
try:
    import numpy as np
    from with_qdelta import PRECISION_BF16, Qdelta, describe_library
    from workload import CannotRunError, Contender, Shape, Workload, draw
except ImportError as error:
    sys.exit(f"{error}. {INSTALL}")


class Peer(NamedTuple):
    module: str
    contender: str
    package: str
    in_bf16: bool = False


PEERS = {
    "onnxruntime": Peer("with_onnxruntime", "LinearAttention", "onnxruntime"),
    "onnxruntime-gdn": Peer("with_onnxruntime", "GatedDeltaNet", "onnxruntime"),
    "ggml": Peer("with_ggml", "Ggml", "llama-cpp-python"),
    "sglang": Peer("with_torch_operators", "SGLang", "torch", in_bf16=True),
    "zentorch": Peer("with_torch_operators", "Zentorch", "torch", in_bf16=True),
}
SHAPES = (
    Shape("prefill", 1, 2048, 16, 32, 128, 128),
    Shape("prefill", 1, 2048, 6, 6, 128, 256),
    Shape("prefill", 1, 2048, 6, 6, 256, 512),
    Shape("prefill", 1, 16384, 1, 1, 128, 128),
    Shape("per-key", 1, 2048, 32, 32, 128, 128),
    Shape("decode", 1, 1, 16, 32, 128, 128),
    Shape("decode", 4, 1, 16, 32, 128, 128),
    Shape("decode", 32, 1, 16, 32, 128, 128),
)
BF16_SHAPES = (Shape("bf16", 1, 2048, 16, 32, 128, 128), Shape("bf16", 1, 16384, 1, 1, 128, 128))
TURN_SECONDS = 0.15
PAUSE_SECONDS = 0.01
MOST_PAUSES = 50

Makers = dict[str, Callable[[Workload, int], Contender]]


def agreeing_contenders(
    makers: Makers, work: Workload, threads: int, tolerance: float
) -> dict[str, Contender]:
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
            if not error <= tolerance:
                sys.exit(f"{name} and qdelta differ by {error:.1e} in the {what} of {work.shape}")
    return contenders


def wait_for_idle_threads() -> None:
    """Those of the last contender spin for a while, and would take cores from the next."""
    for _ in range(MOST_PAUSES):
        before = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - before < PAUSE_SECONDS / 10:
            return


def fastest_times(contenders: dict[str, Contender], rounds: int) -> dict[str, float]:
    """They take turns, so that a busy spell of the machine falls on all alike."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, contender in contenders.items():
            wait_for_idle_threads()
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
    parser.add_argument("--filter", default="", help="only shapes whose name matches this")
    in_f32 = [name for name, peer in PEERS.items() if not peer.in_bf16]
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=in_f32)
    options = parser.parse_args()
    library = options.build.resolve() / "lib" / "libqdelta.so"
    if not library.exists():
        parser.error(f"there is no {library}: run make bench-peers")
    if min(options.rounds, *options.threads) < 1:
        parser.error("--rounds and --threads take 1 or more")

    peers = {name: PEERS[name] for name in options.peers}
    in_bf16 = any(peer.in_bf16 for peer in peers.values())
    if in_bf16 and set(peers) & set(in_f32):
        parser.error(
            "sglang and zentorch take bf16 inputs, so time them apart from the other peers"
        )

    makers: Makers = {"qdelta": partial(Qdelta, library)}
    if in_bf16:
        makers = {
            "qdelta": partial(Qdelta, library, precision=PRECISION_BF16),
            "qdelta, f32 products": makers["qdelta"],
        }
    versions = {"qdelta": describe_library(library)}
    try:
        for name, peer in peers.items():
            makers[name] = getattr(import_module(peer.module), peer.contender)
            versions[peer.package] = version(peer.package)
    except ImportError as error:
        sys.exit(f"{error}. {INSTALL}")
    shapes, dtype, tolerance = (BF16_SHAPES, "bf16", 1e-2) if in_bf16 else (SHAPES, "f32", 1e-5)
    print(", ".join(f"{name} {number}" for name, number in versions.items()))
    print(f"GDN in {dtype}, fastest call in ms. Each row's results agree within {tolerance}.\n")
    print_row("kind/BxT/Hk:Hv/KxV", "threads", *makers, "fastest peer / qdelta")
    print_row(*["---"] * (len(makers) + 3))
    for shape in (shape for shape in shapes if re.search(options.filter, str(shape))):
        work = draw(shape)
        for threads in options.threads:
            contenders = agreeing_contenders(makers, work, threads, tolerance)
            times = fastest_times(contenders, options.rounds)
            cells = [f"{1e3 * times[name]:.4g}" if name in times else "-" for name in makers]
            best = min((times[name] for name in peers if name in times), default=math.nan)
            print_row(shape, threads, *cells, f"{best / times['qdelta']:.2f}")


if __name__ == "__main__":
    main()
