"""What the experiments' commands share: flags, files and Markdown tables."""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from qdelta.memory._statistics import over_seeds


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def show(report: str) -> None:
    """Standard output may be unable to encode λ or ±."""
    encoding = sys.stdout.encoding or "utf-8"
    print(report.encode(encoding, "replace").decode(encoding))


@contextlib.contextmanager
def whole(path: Path) -> Iterator[Path]:
    """A place to write, so that an interruption leaves no half of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    yield partial
    partial.replace(path)


def cell(values: Iterable[float], unit: float = 100, digits: int = 1) -> str:
    """The mean over seeds ± half of its interval."""
    mean, _, high = over_seeds(values)
    spread = "" if math.isnan(high) else f" ± {unit * (high - mean):.{digits}f}"
    return "–" if math.isnan(mean) else f"{unit * mean:z.{digits}f}{spread}".replace("-", "−")


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
