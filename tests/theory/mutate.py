"""Break the kernels in plausible ways, one at a time, and show which theory test catches each.

usage: python tests/theory/mutate.py

It writes every mutation into a temporary copy of the headers, behind a switch that is read at run
time, so that one build serves them all. It exits with 1 if a mutation goes uncaught.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
SWITCH = """#include <cstdlib>
inline const int chosen_mutation = std::atoi(std::getenv("MUTATION"));
"""


class Mutation(NamedTuple):
    """`code` stands once in the header. `switched` is the same, unless MUTANT is true."""

    header: str
    description: str
    code: str
    switched: str


def swap(header: str, description: str, right: str, wrong: str) -> Mutation:
    """One expression for another of the same type."""
    return Mutation(header, description, right, f"(MUTANT ? {wrong} : {right})")


MUTATIONS = [
    Mutation(
        "reference/recurrence.hpp",
        "write along x",
        "+= head.k.row(t)",
        "+= (MUTANT ? head.x : head.k).row(t)",
    ),
    Mutation(
        "reference/recurrence.hpp",
        "β on the value only",
        "head.x.row(t) * state)",
        "head.x.row(t) * state / (MUTANT ? head.beta(t) : Scalar(1)))",
    ),
    Mutation(
        "reference/gather.hpp",
        "x = k − λq",
        ".asDiagonal() * h.q",
        ".asDiagonal() * (Real(MUTANT ? -1 : 1) * h.q)",
    ),
    swap(
        "reference/chunk.hpp",
        "K Xᵀ for X Kᵀ",
        "head.x.row(i).dot(c.k_hat.row(j))",
        "head.k.row(i).dot(head.x.row(j)) * c.gamma(0) / head.alpha.col(0).head(j + 1).prod()",
    ),
    swap(
        "reference/chunk.hpp",
        "no decay ratios in P",
        "head.q.row(i).dot(c.k_hat.row(j))",
        "head.q.row(i).dot(head.k.row(j))",
    ),
    Mutation(
        "reference/chunk.hpp",
        "read before the write",
        "j <= i; ++j) out",
        "j <= i - MUTANT; ++j) out",
    ),
    Mutation(
        "reference/paper.hpp",
        "Ũ without H",
        "c.h.cwiseProduct(c.gram)",
        "(MUTANT ? mask : c.h).cwiseProduct(c.gram)",
    ),
    swap("theory/bounds.hpp", "contraction up to βa = 2", "beta_a < 2", "beta_a <= 2"),
    swap(
        "theory/bounds.hpp",
        "a looser closed bound",
        "rho * std::expm1(exponent)",
        "std::expm1(exponent)",
    ),
    swap(
        "theory/tracer.hpp",
        "the paper's drift under decay",
        "(drift + faded).norm()",
        "drift.norm()",
    ),
    swap(
        "cpu/recurrent.hpp",
        "predict from the undecayed state",
        "entry * S::load(decay_.whole + d)",
        "entry",
    ),
    Mutation(
        "cpu/recurrent.hpp",
        "the scale inside x",
        "fma(lambda,",
        "fma(lambda * Vec(MUTANT ? token_.scale : Real(1)),",
    ),
    swap(
        "cpu/step.hpp",
        "decay after the write",
        "kSplit ? S::fma(excess, s, k * z) : k * z",
        "factor * k * z",
    ),
    swap("cpu/chunk.hpp", "solve with I − A", "-(ratio * erasing)", "ratio * erasing"),
    swap("cpu/chunk.hpp", "no decay ratios in P", "ratio * reading", "reading"),
    swap(
        "cpu/chunk.hpp",
        "a write decays by its own gate",
        "token < Vec(Real(i))",
        "token <= Vec(Real(i))",
    ),
    swap("cpu/panel.hpp", "λ left out of X S", "c.lambda != nullptr", "false"),
]


def copy_with_mutations(source: Path) -> None:
    for name in ["cmake", "include", "src", "tests"]:
        shutil.copytree(ROOT / name, source / name)
    shutil.copy(ROOT / "CMakeLists.txt", source)
    headers = source / "include" / "qdelta"
    with (headers / "core" / "config.hpp").open("a") as config:
        config.write(SWITCH)
    for number, mutation in enumerate(MUTATIONS, start=1):
        header = headers / mutation.header
        text = header.read_text()
        if (count := text.count(mutation.code)) != 1:
            sys.exit(f"{mutation.header}: expected {mutation.code!r} once, got it {count} times")
        switched = mutation.switched.replace("MUTANT", f"(chosen_mutation == {number})")
        header.write_text(text.replace(mutation.code, switched))


def cmake(*arguments: str | Path) -> None:
    done = subprocess.run(["cmake", *arguments], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)


def build_tests(source: Path, build: Path) -> Path:
    options = [f"-DQDELTA_{option}" for option in ["ONLY=theory", "EXAMPLES=OFF", "INSTALL=OFF"]]
    cmake("-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=None", *options)
    jobs = os.environ.get("JOBS", str(os.cpu_count()))
    cmake("--build", build, "--target", "test_theory", "--parallel", jobs)
    return build / "tests" / "theory" / "test_theory"


def failing_tests(program: Path, mutation: int) -> list[str]:
    report = program.with_suffix(".xml")
    environment = {**os.environ, "MUTATION": str(mutation)}
    subprocess.run(
        [program, "-r", "xml", "-o", report], env=environment, capture_output=True, check=False
    )
    return [
        test.attrib["name"]
        for test in ElementTree.parse(report).iter("TestCase")
        if test.find("OverallResult[@success='false']") is not None
    ]


def main() -> int:
    caught = 0
    with tempfile.TemporaryDirectory() as folder:
        copy_with_mutations(Path(folder, "source"))
        program = build_tests(Path(folder, "source"), Path(folder, "build"))
        if failing := failing_tests(program, 0):
            sys.exit(f"these fail before any mutation: {failing}")
        for number, mutation in enumerate(MUTATIONS, start=1):
            failing = failing_tests(program, number)
            verdict = f"caught by {len(failing)}, first: {failing[0]}" if failing else "NOT CAUGHT"
            print(f"{mutation.header}: {mutation.description}\n    {verdict}", flush=True)
            caught += bool(failing)
    print(f"{caught} of {len(MUTATIONS)} caught")
    return int(caught < len(MUTATIONS))


if __name__ == "__main__":
    sys.exit(main())
