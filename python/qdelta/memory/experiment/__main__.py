"""Trains small models of each rule on associative recall, and reports what they remember."""

import argparse
import os
import sys
from pathlib import Path

from qdelta.memory._command import count, show
from qdelta.memory.experiment import _figures
from qdelta.memory.experiment._model import VARIANTS
from qdelta.memory.experiment._report import report
from qdelta.memory.experiment._runs import Job, complete

# The full setting, the quick one, and the meaning.
SETTINGS = {
    "steps": (6000, 400, "training steps"),
    "seeds": (5, 3, "models of each variant"),
    "sources": (512, 64, "prompts for each measurement"),
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m qdelta.memory.experiment", description=__doc__)
    parser.add_argument("folder", type=Path, help="for models and results; a rerun resumes")
    parser.add_argument("--quick", action="store_true", help="under ten minutes on two cores")
    for name, (full, quick, meaning) in SETTINGS.items():
        parser.add_argument(f"--{name}", type=count, help=f"{meaning} ({full}; quick: {quick})")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    parser.add_argument("--jobs", type=count, default=min(cores, 8), help="processes")
    options = parser.parse_args()
    for name, (full, quick, _) in SETTINGS.items():
        vars(options)[name] = vars(options)[name] or (quick if options.quick else full)
    return options


def _run(options: argparse.Namespace) -> None:
    folder: Path = options.folder
    for part in ("models", "results"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    jobs = {
        name: [Job(folder, name, n, options.steps, options.sources) for n in range(options.seeds)]
        for name in options.variants
    }
    print(f"Training and measuring {len(jobs) * options.seeds} models in {folder}", file=sys.stderr)
    complete([job for seeds in jobs.values() for job in seeds], options.jobs)
    results = {name: [job.result() for job in seeds] for name, seeds in jobs.items()}
    tables = report(results)
    (folder / "report.md").write_text(tables, encoding="utf-8")
    show(tables)
    shown = jobs.get("qdelta", jobs[options.variants[0]])[0]
    _figures.draw_recall(results, folder / "recall.png")
    _figures.draw_head(shown.model(), shown.result(), folder / "recall-head.png")


if __name__ == "__main__":
    try:
        _run(_options())
    except OSError as error:
        sys.exit(f"qdelta: {error}")
    except KeyboardInterrupt:
        sys.exit("\nStopped. The same command goes on from the models that are done.")
