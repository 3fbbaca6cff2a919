"""Measures the checker on right kernels and on mutants, and exits with 1 if it misses a target."""

import argparse
import dataclasses
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from kernels import RIGHT, Array, Design
from mutants import MISTAKES, Mistake

import qdelta

TYPES: dict[str, Any] = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}
NAMELESS = (None, "unknown", "non-finite")
VISIBLE = 10  # times the noise: the error of the unmutated kernel or of a token loop, if larger

Case = dict[str, Array]


def draw_case(random: np.random.Generator, dtype: str, with_lambda: bool) -> Case:
    """Unit q and k, mild decay, and a last chunk that is partial, of 6 tokens or more."""
    tokens = random.choice([74, 88, 107, 125, 139])
    key_dim, value_dim = random.choice([16, 24, 32], 2)
    q, k = random.standard_normal((2, 1, tokens, 1, key_dim))
    gates = (1, tokens, 1)
    per_key = (key_dim,) if random.random() < 0.25 else ()
    vectors = {
        "q": q / np.linalg.norm(q, axis=-1, keepdims=True),
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": random.standard_normal((*gates, value_dim)),
    }
    rest = {
        "g": -0.2 * random.random(gates + per_key) * random.random(gates + per_key),
        "beta": random.uniform(0.05, 1, gates),
        "initial_state": random.standard_normal((1, 1, key_dim, value_dim)),
    } | ({"lam": random.uniform(0, 0.9, gates)} if with_lambda else {})
    wide = np.float64 if dtype == "float64" else np.float32
    return {name: array.astype(TYPES[dtype]) for name, array in vectors.items()} | {
        name: array.astype(wide) for name, array in rest.items()
    }


def generated_cases(dtype: str, seed: int) -> list[Case]:
    """The checker's own, of every kind."""
    cases = []

    def recording(q: Array, k: Array, v: Array, **keywords: Any) -> Any:
        cases.append({"q": q, "k": k, "v": v} | keywords)
        return qdelta.forward(q, k, v, **keywords)

    qdelta.check(recording, rules=["qdelta"], dtypes=[dtype], seed=seed, cases=30)
    return cases[6:]


def error_of(kernel: Design, case: Case) -> float:
    """The larger relative error of the two results."""
    wide: dict[str, Any] = {name: array.astype(np.float64) for name, array in case.items()}
    pairs = zip(kernel(**case), qdelta.forward(**wide, method="reference"), strict=True)
    with np.errstate(all="ignore"):
        errors = [np.linalg.norm(a.astype(float) - b) / np.linalg.norm(b) for a, b in pairs]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def judged(kernel: Design, case: dict[str, Any]) -> tuple[qdelta.Report, bool]:
    """The report, and whether the mistake is well above the noise."""
    out, state = kernel(**case)
    report = qdelta.check_results(**case, out=out, final_state=state, progress=False)
    right = (dataclasses.replace(kernel, changes={}), RIGHT["token loop with a fast exp"])
    noise = max(error_of(design, case) for design in right)
    return report, error_of(kernel, case) >= VISIBLE * noise


def mutants(random: np.random.Generator) -> Iterator[tuple[Mistake, Design, str]]:
    for mistake in MISTAKES:
        for last in (False, True):
            size = int(random.choice([16, 32, 64]))
            design = Design(size, changes=mistake.changes, last_chunk_only=last)
            yield mistake, design, mistake.name_for(last)


def measure_mutants(dtype: str, seed: int, share: float) -> Counter[str]:
    random = np.random.default_rng([seed, list(TYPES).index(dtype)])
    hard = generated_cases(dtype, seed)
    counts: Counter[str] = Counter()
    for mistake, kernel, name in mutants(random):
        if random.random() >= share:
            continue
        case = draw_case(random, dtype, mistake.needs_lambda or random.random() < 0.5)
        report, visible = judged(kernel, case)
        misnamed = report.diagnosis not in (name, *NAMELESS)
        named = report.diagnosis == name
        counts.update(mutants=1, visible=visible, named=visible and named, misnamed=misnamed)
        counts.update(passed=visible and report.ok, faint=not visible and named)
        if misnamed or (visible and not named):
            got = report.diagnosis or report.verdict
            print(f"  {dtype}, chunks of {kernel.chunk}: {name} gets {got}")
        if random.random() < 0.25:  # On other kinds of input, only the verdict counts.
            report, visible = judged(kernel, hard[random.integers(len(hard))])
            counts.update(hard=visible, passed=visible and report.ok)
            if visible and report.ok:
                print(f"  {dtype}, chunks of {kernel.chunk}: {name} agrees, with {report.errors}")
    return counts


def measure_pairs(dtype: str, seed: int, count: int) -> Counter[str]:
    random = np.random.default_rng([seed, list(TYPES).index(dtype), 2])
    counts: Counter[str] = Counter()
    while counts["pairs"] < count:
        first, second = (MISTAKES[i] for i in random.choice(len(MISTAKES), 2))
        if {site.split()[0] for site in first.changes} & {s.split()[0] for s in second.changes}:
            continue
        kernel = Design(
            int(random.choice([16, 32, 64])), changes={**first.changes, **second.changes}
        )
        report, _ = judged(kernel, draw_case(random, dtype, True))
        names = set((report.diagnosis or "").split("+"))
        counts.update(pairs=1, both=names == {first.name_for(False), second.name_for(False)})
    return counts


def measure_right(dtype: str, seed: int, cases: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name, design in RIGHT.items():
        # The papers' W is solved without the decay. It holds only for one decay per head, and it
        # overflows float16 on long keys, which is a fault.
        ungated = design.solve == "ungated"
        report = qdelta.check(
            design,
            rules=["gdn", "qdelta"],
            decays=["head"] if ungated else ["head", "head", "key"],
            dtypes=[dtype],
            initial_state=True,
            skip=["long-keys"] if ungated and dtype == "float16" else [],
            seed=seed,
            cases=cases,
        )
        counts.update(right=1, blamed=report.verdict == "disagrees", agreed=report.ok)
        if not report:
            print(f"  {dtype}, {name}: {report}")
    return counts


COLUMNS = {
    "right": "right kernels",
    "agreed": "  that agree",
    "blamed": "  that are blamed",
    "mutants": "mutants",
    "visible": f"  at least {VISIBLE} times the noise",
    "named": "    and named",
    "faint": "  fainter, and named",
    "misnamed": "  misnamed",
    "hard": f"runs on other kinds, {VISIBLE} times the noise",
    "passed": f"runs that agree at {VISIBLE} times the noise",
    "pairs": "pairs of mistakes",
    "both": "  with both named",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=1.0, help="of the work to do")
    options = parser.parse_args()
    counts = {}
    for dtype in options.types:
        counts[dtype] = measure_right(dtype, options.seed, max(1, round(60 * options.share)))
        counts[dtype].update(measure_mutants(dtype, options.seed, options.share))
        counts[dtype].update(measure_pairs(dtype, options.seed, round(20 * options.share)))
    total = sum(counts.values(), Counter[str]())
    print(f"{'':42}" + "".join(f"{name:>10}" for name in [*counts, "all"]))
    for key, title in COLUMNS.items():
        print(f"{title:42}" + "".join(f"{row[key]:10}" for row in [*counts.values(), total]))
    targets = {
        "no right kernel is blamed": total["blamed"] == 0,
        f"no mutant at {VISIBLE} times the noise agrees": total["passed"] == 0,
        "90% of those are named": total["named"] >= 0.9 * total["visible"],
        "under 1% of all mutants are misnamed": total["misnamed"] < 0.01 * total["mutants"],
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED':8}{target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
