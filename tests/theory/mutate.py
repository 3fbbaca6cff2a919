"""Break the kernels in plausible ways, one at a time, and show which theory test catches each.

usage: python tests/theory/mutate.py [WORD]

It works on a temporary copy of the sources, and takes a few minutes. With a WORD, it applies only
the mutations whose file or description has it. It exits with 1 if a mutation goes uncaught.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]


class Mutation(NamedTuple):
    header: str
    description: str
    right: str
    wrong: str


# Those of one header stand together, so that each rebuilds as little as it can.
MUTATIONS = [
    Mutation("reference/recurrence.hpp", "write along x", "+= head.k.row(t)", "+= head.x.row(t)"),
    Mutation(
        "reference/recurrence.hpp",
        "β on the value only",
        "head.beta(t) * (head.v.row(t) - head.x.row(t) * state)",
        "head.beta(t) * head.v.row(t) - head.x.row(t) * state",
    ),
    Mutation("reference/gather.hpp", "x = k − λq", "h.x = h.k + ", "h.x = h.k - "),
    Mutation(
        "reference/chunk.hpp",
        "K Xᵀ for X Kᵀ",
        "head.x.row(i).dot(c.k_hat.row(j))",
        "head.k.row(i).dot(head.x.row(j)) * c.gamma(0) / head.alpha.col(0).head(j + 1).prod()",
    ),
    Mutation(
        "reference/chunk.hpp",
        "no decay ratios in P",
        "head.q.row(i).dot(c.k_hat.row(j))",
        "head.q.row(i).dot(head.k.row(j))",
    ),
    Mutation(
        "reference/chunk.hpp", "P without its diagonal", "j <= i; ++j) out", "j < i; ++j) out"
    ),
    Mutation("reference/paper.hpp", "Ũ without H", "c.h.cwiseProduct(c.gram)", "c.gram"),
    Mutation("theory/bounds.hpp", "contraction up to βa = 2", "beta_a < 2", "beta_a <= 2"),
    Mutation("theory/bounds.hpp", "a looser closed bound", "- rho * std::expm1", "- std::expm1"),
    Mutation(
        "theory/tracer.hpp",
        "the paper's drift under decay",
        "(drift + faded).norm()",
        "drift.norm()",
    ),
    Mutation(
        "cpu/recurrent.hpp",
        "predict from the undecayed state",
        "entry * S::load(token_.alpha + d)",
        "entry",
    ),
    Mutation(
        "cpu/recurrent.hpp", "the scale inside x", "fma(lambda,", "fma(lambda * token_.scale,"
    ),
    Mutation(
        "cpu/step.hpp",
        "decay after the write",
        "k * z.at[0][j]",
        "alpha * k * z.at[0][j]",
    ),
    Mutation("cpu/chunk.hpp", "solve with I − A", "-(ratio * erasing)", "ratio * erasing"),
    Mutation("cpu/chunk.hpp", "no decay ratios in P", "ratio * reading", "reading"),
    Mutation(
        "cpu/chunk.hpp",
        "a write decays by its own gate",
        "token < Vec(Real(i))",
        "token <= Vec(Real(i))",
    ),
    Mutation(
        "cpu/panel.hpp",
        "λ left out of X S",
        "if (c.lambda != nullptr) tile.add_row",
        "if (false) tile.add_row",
    ),
]


class Workshop:
    """A copy of the sources, and a build of the theory tests from it."""

    def __init__(self, folder: Path) -> None:
        self.source, self.build = folder / "source", folder / "build"
        for name in ["cmake", "include", "src", "tests"]:
            shutil.copytree(ROOT / name, self.source / name)
        shutil.copy(ROOT / "CMakeLists.txt", self.source)
        options = ["ONLY=theory", "EXAMPLES=OFF", "INSTALL=OFF"]
        flags = ["-DCMAKE_BUILD_TYPE=None", *(f"-DQDELTA_{option}" for option in options)]
        self.cmake("-S", str(self.source), "-B", str(self.build), *flags)

    @staticmethod
    def cmake(*arguments: str) -> None:
        done = subprocess.run(["cmake", *arguments], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(done.stdout + done.stderr)

    def failing_tests(self) -> list[str]:
        jobs = os.environ.get("JOBS", str(os.cpu_count()))
        self.cmake("--build", str(self.build), "--target", "test_theory", "--parallel", jobs)
        report = self.build / "report.xml"
        program = self.build / "tests" / "theory" / "test_theory"
        subprocess.run([program, "-r", "xml", "-o", report], capture_output=True, check=False)
        return [
            test.attrib["name"]
            for test in ElementTree.parse(report).iter("TestCase")
            if test.find("OverallResult[@success='false']") is not None
        ]

    def tests_that_catch(self, mutation: Mutation) -> list[str]:
        header = self.source / "include" / "qdelta" / mutation.header
        original = header.read_text()
        header.write_text(original.replace(mutation.right, mutation.wrong))
        failing = self.failing_tests()
        header.write_text(original)
        return failing


def main() -> int:
    parser = argparse.ArgumentParser(description="Show that the theory tests can fail.")
    parser.add_argument("word", nargs="?", default="")
    word = parser.parse_args().word
    chosen = [each for each in MUTATIONS if word in each.header or word in each.description]
    if not chosen:
        sys.exit(f"no mutation has {word!r} in its file or description")
    for mutation in chosen:
        count = (ROOT / "include" / "qdelta" / mutation.header).read_text().count(mutation.right)
        if count != 1:
            sys.exit(f"{mutation.header}: expected {mutation.right!r} once, got it {count} times")
    caught = 0
    with tempfile.TemporaryDirectory() as folder:
        workshop = Workshop(Path(folder))
        if failing := workshop.failing_tests():
            sys.exit(f"these fail before any mutation: {failing}")
        for mutation in chosen:
            failing = workshop.tests_that_catch(mutation)
            verdict = f"caught by {len(failing)}, first: {failing[0]}" if failing else "NOT CAUGHT"
            print(f"{mutation.header}: {mutation.description}\n    {verdict}", flush=True)
            caught += bool(failing)
    print(f"{caught} of {len(chosen)} caught")
    return int(caught < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
