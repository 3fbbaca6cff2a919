"""Draw the README's chart from the tables of the two performance pages.

usage: python docs/speed_chart.py

It measures nothing, and needs matplotlib. The image names its bars in its metadata, so that a test
can tell when the tables have changed.
"""

import re
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from plots import BLUE, GREY, ORANGE

DOCS = Path(__file__).resolve().parent


class Bar(NamedTuple):
    call: str
    peer: str
    ratio: float  #: the peer's time over ours


def table_after(page: str, pattern: str) -> list[dict[str, str]]:
    """The rows of the first table that starts at or after a pattern, with their cells by column."""
    text = (DOCS / "reference" / page).read_text("utf-8")
    found = re.search(rf"(?={pattern}).*?((?:^\|[^\n]*\n)+)", text, re.M | re.S)
    if not found:
        raise SystemExit(f"{page} has no table after {pattern}")
    header, _, *rows = (
        [cell.strip(" *") for cell in line.split("|")[1:-1]] for line in found[1].splitlines()
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def gpu_table() -> list[dict[str, str]]:
    return table_after("cuda-performance.md", r"^\| Call \|[^\n]*\| Ratio \|")


def gpu_bars() -> list[Bar]:
    """Every call of the table, whether we win it or lose it."""
    bars = []
    for row in gpu_table():
        columns = list(row)
        peers = columns[columns.index("qdelta") + 1 : columns.index("Ratio")]
        cells = {peer: row[peer].replace(",", "") for peer in peers}
        times = {peer: float(cell) for peer, cell in cells.items() if cell[:1].isdigit()}
        if times:
            bars.append(Bar(row["Call"], min(times, key=times.__getitem__), float(row["Ratio"])))
    return bars


def cpu_bars() -> list[Bar]:
    bars = []
    for row in table_after("performance.md", "^### On many cores"):
        work, *cells = row.values()
        for threads, cell in zip(("1 thread", "4 threads", "16 threads"), cells, strict=True):
            ratio = float(re.findall(r"([\d.]+)×", cell)[-1])
            bars.append(Bar(f"{work}, {threads}", "", ratio))
    return bars


def description() -> str:
    return "; ".join(f"{bar.call}: {bar.ratio:g}× {bar.peer}" for bar in gpu_bars() + cpu_bars())


def draw(axes: Axes, title: str, bars: list[Bar]) -> None:
    ratios = [bar.ratio for bar in bars]
    drawn = axes.barh(
        [bar.call for bar in bars], ratios, color=[BLUE if r >= 1 else ORANGE for r in ratios]
    )
    labels = [f"{bar.ratio:g}× {bar.peer}" for bar in bars]
    axes.bar_label(drawn, labels, padding=3, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color=GREY, linewidth=1, linestyle="--")
    axes.set(xlim=(0, 1.5 * max(ratios)), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xticks([1], ["the peer"])
    axes.tick_params(length=0)
    axes.set_title(title, loc="right", weight="bold", size=10)


def main() -> None:
    rc("axes.spines", top=False, right=False, bottom=False)
    rc("font", size=9)
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    gpu, cpu = figure.subplots(1, 2, width_ratios=(4, 3))
    draw(gpu, "Hopper GPU, bf16: speed over the fastest peer timed", gpu_bars())
    draw(cpu, "16-core Xeon, f32: speed over ONNX Runtime", cpu_bars())
    image = DOCS / "images" / "speed.png"
    figure.savefig(image, dpi=110, metadata={"Software": None, "Description": description()})
    print(image)


if __name__ == "__main__":
    main()
