"""Draw the tutorial's plots from what the example programs print.

usage: python docs/plots.py [BUILD]

It builds the examples that it needs in BUILD (by default `build`), and needs matplotlib.
"""

import argparse
import re
import subprocess
from pathlib import Path

import numpy as np
from matplotlib import rc
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#666666"
PALE_BLUE, PALE_ORANGE, PALE_GREEN, PALE_GREY = "#cfe6f5", "#fbdcc4", "#c9ede2", "#e8e8e8"

Table = dict[str, list[float]]
Matrix = NDArray[np.float64]
Cells = list[list[str]]


def table_in(output: str, first_column: str) -> Table:
    """The columns under the heading that starts with `first_column`."""
    lines = [line.split() for line in output.splitlines() if line and not line.startswith("#")]
    start = next(at for at, words in enumerate(lines) if words[0] == first_column)
    columns = zip(*lines[start + 1 :], strict=True)
    return {
        name: [float(word) for word in column]
        for name, column in zip(lines[start], columns, strict=True)
    }


def matrices_in(output: str) -> dict[str, Matrix]:
    """Those that `lesson::show` printed, with a name in the first ten columns of the first row."""
    found = re.findall(r"^(\S.{9})((?:[- .\d]+\n)+)", output, re.M)
    return {name.strip(): np.loadtxt(rows.splitlines(), ndmin=2) for name, rows in found}


def four_rules(figure: Figure, output: str) -> None:
    table = table_in(output, "age")
    axes = figure.add_subplot()
    for column, label, colour, marker in [
        ("linear", "linear attention: no gates", GREY, "o"),
        ("deltanet", "DeltaNet: β = ½", GREEN, "s"),
        ("gdn", "Gated DeltaNet: β = ½, α = 0.95", BLUE, "^"),
        ("qdelta", "Q-Delta: β = ½, α = 0.95, λ = ½", ORANGE, "v"),
    ]:
        axes.plot(table["age"], table[column], marker=marker, ms=4, color=colour, label=label)
    axes.set_xscale("symlog", linthresh=2, linscale=0.3)
    ticks = [0, 2, 4, 8, 16, 32, 64, 128]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set(
        title="Recall of 256 pairs from a 32 × 32 state",
        xlabel="age of a pair: how many were stored after it",
        ylabel="cosine of answer and value",
        xlim=(-0.3, 220),
    )
    axes.legend(loc="lower left")


def misprints(figure: Figure, output: str) -> None:
    table = table_in(output, "lambda")
    axes = figure.add_subplot()
    for column, label, colour, marker in [
        ("missing_ratios", "Eq. 26 as printed: P without the decays H", BLUE, "^"),
        ("transposed_gram", "Appendix D.2 as printed: A with kᵢ·xⱼ for xᵢ·kⱼ", ORANGE, "s"),
        ("corrected", "both corrected", GREEN, "o"),
    ]:
        percent = [100 * error for error in table[column]]
        axes.plot(table["lambda"], percent, marker=marker, ms=4, color=colour, label=label)
    axes.set(
        title="The paper's chunk formulas against its own recurrence\n"
        "(random tokens, chunks of 64, β = ½, α = 0.95)",
        xlabel="λ",
        ylabel="relative error of the output, %",
    )
    axes.legend(loc="center left")


def tracking(figure: Figure, output: str) -> None:
    table = table_in(output, "token")
    tokens = table["token"]
    above, below = figure.subplots(2, sharex=True, height_ratios=[1, 3])
    above.plot(tokens, table["value"], color="black")
    above.set(title="A value that rests, climbs, rests and swings", ylabel="value")
    below.bar(tokens, table["drift"], color="#dddddd", label="drift ‖r‖")
    below.plot(tokens, table["closed_bound"], "--", color=GREY, label="closed bound")
    below.plot(tokens, table["running_bound"], color=BLUE, label="running bound")
    below.plot(tokens, table["error"], "o", ms=3, color=ORANGE, label="error ‖e‖")
    below.set(xlabel="token", ylabel="error after the write")
    below.legend(ncols=2)


def divergence(figure: Figure, output: str) -> None:
    table = table_in(output, "token")
    axes = figure.add_subplot()
    for alpha, fate, colour, style in [
        ("1", "grows by 25% a token", ORANGE, "-"),
        ("0.81", "still grows", BLUE, "--"),
        ("0.79", "stays bounded", GREEN, "-."),
    ]:
        norms = table[f"alpha={alpha}"]
        axes.semilogy(table["token"], norms, style, color=colour, label=f"α = {alpha}: {fate}")
    axes.set(
        title="The state can grow although every write leaves no error",
        xlabel="token",
        ylabel="norm of the state",
        ylim=(0.5, 1e4),
    )
    axes.legend()


def cells_of(matrix: Matrix, *, triangular: bool = False) -> Cells:
    return [
        [
            "" if triangular and j > i else f"{entry:g}".replace("-", "−")
            for j, entry in enumerate(row)
        ]
        for i, row in enumerate(matrix)
    ]


def draw_matrix(axes: Axes, left: float, name: str, shape: str, cells: Cells, colour: str) -> None:
    """With cells of 1 × 1, centred on y = 0. An empty cell stays white."""
    top = len(cells) / 2
    for i, row in enumerate(cells):
        for j, text in enumerate(row):
            face = colour if text else "white"
            axes.add_patch(Rectangle((left + j, top - i - 1), 1, 1, fc=face, ec=GREY, lw=0.6))
            axes.text(left + j + 0.5, top - i - 0.5, text, ha="center", va="center", size=9)
    middle = left + len(cells[0]) / 2
    axes.text(middle, top + 0.15, name, ha="center", va="bottom", size=12)
    axes.text(middle, -top - 0.15, shape, ha="center", va="top", size=9, color=GREY)


def one_chunk(figure: Figure, output: str) -> None:
    printed = matrices_in(output)
    identity = np.eye(len(printed["A"]))
    unknowns = [["z₁"], ["z₂"], ["z₃"]]
    x_bar, q_bar, k_hat = r"$\mathrm{\bar X}$", r"$\mathrm{\bar Q}$", r"$\mathrm{\hat K^T}$"
    matrices = {
        "I + A": ("C × C", cells_of(identity + printed["A"], triangular=True), PALE_ORANGE),
        "P": ("C × C", cells_of(printed["P"], triangular=True), PALE_ORANGE),
        "Z": ("C × dᵥ", unknowns, PALE_GREEN),
        "V": ("C × dᵥ", cells_of(printed["V"]), PALE_GREY),
        "O": ("C × dᵥ", cells_of(printed["O"]), PALE_GREY),
        x_bar: ("C × dₖ", cells_of(printed["X bar"]), PALE_GREY),
        q_bar: ("C × dₖ", cells_of(printed["Q bar"]), PALE_GREY),
        k_hat: ("dₖ × C", cells_of(printed["K hat"].T), PALE_GREY),
        "S": ("dₖ × dᵥ", cells_of(printed["S in"]), PALE_BLUE),
        "new S": ("dₖ × dᵥ", cells_of(printed["S out"]), PALE_BLUE),
    }
    equations = {
        "Solve for the corrections (every β is ½)": (
            ["I + A", "Z", "=", "½ (", "V", "−", x_bar, "S", ")"]
        ),
        "Read the outputs": ["O", "=", q_bar, "S", "+", "P", "Z"],
        "Update the state": (["new S", "=", f"{printed['gamma'][-1, 0]:g}", "S", "+", k_hat, "Z"]),
    }
    figure.set_size_inches(7.4, 6.2)
    for axes, (title, terms) in zip(figure.subplots(3), equations.items(), strict=True):
        left = 0.1
        for term in terms:
            width = 0.3 + 0.15 * len(term)
            if term in matrices:
                shape, cells, colour = matrices[term]
                draw_matrix(axes, left, term, shape, cells, colour)
                width = len(cells[0])
            else:
                axes.text(left + width / 2, 0, term, ha="center", va="center", size=14)
            left += width + 0.2
        axes.set(xlim=(0, 12), ylim=(-2.4, 2.4))
        axes.set_title(title, loc="left", size=11, weight="bold")
        axes.axis("off")


PLOTS = [four_rules, tracking, divergence, one_chunk, misprints]


def draw(programs: Path) -> None:
    rc("axes.spines", top=False, right=False)
    rc("legend", frameon=False)
    for plot in PLOTS:
        image = ROOT / "docs" / "images" / f"{plot.__name__}.png"
        figure = Figure(figsize=(6.8, 4), layout="constrained")
        plot(figure, subprocess.check_output([programs / plot.__name__], text=True))
        figure.savefig(image, dpi=110, metadata={"Software": None})
        print(image)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the tutorial's plots into docs/images.")
    parser.add_argument("build", nargs="?", type=Path, default=ROOT / "build")
    build = parser.parse_args().build.resolve()
    targets = [f"example_{plot.__name__}" for plot in PLOTS]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, "-DQDELTA_EXAMPLES=ON"], check=True)
    subprocess.run(["cmake", "--build", build, "--target", *targets], check=True)
    draw(build / "examples")


if __name__ == "__main__":
    main()
