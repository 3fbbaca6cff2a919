"""Times qdelta's CUDA kernels beside FLA, FlashInfer, cuDNN and FlashQLA, in Markdown tables.

A peer that is not installed is left out. The exit status is 1 if a peer's results differ from ours.
"""

import argparse
import warnings
from dataclasses import replace

import accuracy
import cliffs
import serving
import torch
from beside_peers import DECODE, ENGINES, OTHER_CALLS, WITHOUT_ERASING, Comparison
from contenders import PEERS
from table import Rows, print_table
from timing import copy_bandwidth
from workloads import TrainedGates, Workload

import qdelta


def tables(comparison: Comparison, trained: TrainedGates | None) -> dict[str, Rows]:
    """Nothing runs until a table is printed."""
    one, many = Workload("GDN", 1, 4096, 32, 32), Workload("GDN", 8, 4096, 16, 32)
    few_heads, middle = Workload("GDN", 1, 32768, 2, 8), Workload("GDN", 4, 2048, 16, 32)
    sizes = [one, many, few_heads, replace(many, training=True)]
    passes = [middle, replace(middle, training=True), replace(middle, batch=64, tokens=1)]
    return ({"trained-gates": comparison.times(ENGINES, trained)} if trained else {}) | {
        "random-gates": comparison.times(ENGINES),
        "other-calls": comparison.times(OTHER_CALLS),
        "without-erasing": comparison.times(WITHOUT_ERASING),
        "decode": comparison.times(DECODE),
        "memory": comparison.memory([w for w in ENGINES if w.training]),
        "eager": serving.eager(),
        "speculation": serving.speculation(),
        "options": cliffs.costs(sizes, cliffs.OPTIONS, report=False),
        "accuracy": accuracy.errors(Workload("GDN", 1, 1024, 16, 32), comparison.peers),
        "accuracy-per-key": accuracy.errors(Workload("KDA", 1, 1024, 32, 32), comparison.peers),
        "cliffs": cliffs.costs(passes, cliffs.EVERYTHING, report=True),
    }


def main() -> None:
    names = [peer.name for peer in PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="which to print; all by default")
    parser.add_argument("--gates", help="a safetensors file with g and beta of [B, T, H]")
    parser.add_argument("--peers", nargs="*", choices=names, default=names)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if not qdelta.has_cuda:
        parser.error("this qdelta was built without QDELTA_CUDA=ON")
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    warnings.simplefilter("ignore", qdelta.SlowKernelWarning)
    try:
        trained = TrainedGates.load(arguments.gates) if arguments.gates else None
    except (OSError, ValueError) as error:
        parser.error(str(error))

    wanted = [peer for peer in PEERS if peer.name in arguments.peers]
    comparison = Comparison([peer for peer in wanted if peer.version])
    every = tables(comparison, trained)
    if unknown := [name for name in arguments.tables if name not in every]:
        hint = "" if trained else ", and trained-gates with --gates"
        parser.error(f"no table {', '.join(unknown)}; there are {', '.join(every)}{hint}")
    print(f"{torch.cuda.get_device_name()}, which copies {copy_bandwidth() / 1e12:.2f} TB/s.")
    print(f"qdelta {qdelta.__version__}, torch {torch.__version__}.")
    for peer in wanted:
        print(f"{peer.name}: {peer.package} {peer.version or 'is not installed'}.")
    for name in arguments.tables or every:
        print_table(name, every[name])
    if comparison.disagreements:
        raise SystemExit("Some results disagree: see the notes under the tables.")


if __name__ == "__main__":
    main()
