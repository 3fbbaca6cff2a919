"""Draw the tutorial's plots from what the example programs print.

usage: python docs/plots.py [BUILD]

It builds the examples that it needs in BUILD (by default `build`), and needs matplotlib.
"""

import argparse
import subprocess
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#666666"

Table = dict[str, list[float]]


def table_in(output: str, first_column: str) -> Table:
    """The columns under the heading that starts with `first_column`."""
    lines = [line.split() for line in output.splitlines() if line and not line.startswith("#")]
    start = next(at for at, words in enumerate(lines) if words[0] == first_column)
    columns = zip(*lines[start + 1 :], strict=True)
    return {
        name: [float(word) for word in column]
        for name, column in zip(lines[start], columns, strict=True)
    }


def four_rules(axes: Axes, output: str) -> None:
    table = table_in(output, "age")
    for column, label, colour in [
        ("linear", "linear attention", GREY),
        ("deltanet", "DeltaNet, β = ½", GREEN),
        ("gdn", "Gated DeltaNet, α = 0.95", BLUE),
        ("qdelta", "Q-Delta, λ = ½", ORANGE),
    ]:
        axes.plot(table["age"], table[column], "o-", color=colour, label=label, markersize=3)
    axes.set_xscale("symlog", linthresh=2, linscale=0.3)
    ticks = [0, 2, 4, 8, 16, 32, 64, 128]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set(
        title="Recall of 256 pairs from a 32 × 32 state",
        xlabel="pairs stored since",
        ylabel="cosine of answer and value",
        xlim=(-0.3, 220),
    )


def misprints(axes: Axes, output: str) -> None:
    table = table_in(output, "lambda")
    for column, label, colour in [
        ("missing_ratios", "Eq. 26 without the decay ratios", BLUE),
        ("transposed_gram", "Appendix D.2 with K Xᵀ", ORANGE),
        ("corrected", "corrected", GREEN),
    ]:
        percent = [100 * error for error in table[column]]
        axes.plot(table["lambda"], percent, "o-", color=colour, label=label, markersize=3)
    axes.set(
        title="The chunk formulas as printed (K = 64, chunks of 64, α = 0.95)",
        xlabel="λ",
        ylabel="distance from the recurrence, %",
    )


def tracking(axes: Axes, output: str) -> None:
    table = table_in(output, "token")
    tokens = table["token"]
    axes.bar(tokens, table["drift"], color="#dddddd", label="drift of the value")
    axes.plot(tokens, table["closed_bound"], "--", color=GREY, label="closed bound")
    axes.plot(tokens, table["running_bound"], color=BLUE, label="running bound")
    axes.plot(tokens, table["error"], "o", color=ORANGE, label="error", markersize=3)
    axes.set(title="A value that rests, climbs, rests and swings", xlabel="token", ylabel="norm")


def divergence(axes: Axes, output: str) -> None:
    table = table_in(output, "token")
    for alpha, colour in [("1", ORANGE), ("0.81", BLUE), ("0.79", GREEN)]:
        axes.semilogy(table["token"], table[f"alpha={alpha}"], color=colour, label=f"α = {alpha}")
    axes.set(
        title="The state, while every write leaves no error",
        xlabel="token",
        ylabel="‖S‖",
        ylim=(0.5, 1e4),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the tutorial's plots into docs/images.")
    parser.add_argument("build", nargs="?", type=Path, default=ROOT / "build")
    build = parser.parse_args().build.resolve()
    plots: list[Callable[[Axes, str], None]] = [four_rules, misprints, tracking, divergence]
    targets = [f"example_{plot.__name__}" for plot in plots]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, "-DQDELTA_EXAMPLES=ON"], check=True)
    subprocess.run(["cmake", "--build", build, "--target", *targets], check=True)
    for plot in plots:
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.add_subplot()
        plot(axes, subprocess.check_output([build / "examples" / plot.__name__], text=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        image = ROOT / "docs" / "images" / f"{plot.__name__}.png"
        figure.savefig(image, dpi=110, metadata={"Software": None})
        print(image)


if __name__ == "__main__":
    main()
