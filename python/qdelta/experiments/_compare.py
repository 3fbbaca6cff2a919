"""The command `compare`."""

import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from qdelta import lm, memory
from qdelta._call import bad
from qdelta.experiments import _compare_report, _corpus, _inputs, _tasks
from qdelta.experiments._folder import Folder
from qdelta.experiments._settings import COMPARISONS, RULES, Compare
from qdelta.experiments._step import mixed_precision
from qdelta.experiments._training import Trainer
from qdelta.memory._command import whole

_ROWS_MEASURED_AT_ONCE = 32


class Comparison:
    """The text is checked and the prompts are made before anything is written or trained."""

    def __init__(self, settings: Compare, text: Path, folder: Path, device: str) -> None:
        everything = _inputs.read_text(text)
        training, held_out = _corpus.split(everything)
        if (folder / "tokenizer").exists():
            tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
        else:
            tokenizer = _corpus.new_tokenizer(training, settings.vocabulary, _tasks.WORDS)
        name = f"the held-out fortieth of {text}"
        self.held_out = _corpus.rows(tokenizer, held_out, settings.context, name)
        self.prompts = _tasks.prompts(tokenizer, held_out, settings)
        self.folder = Folder(
            folder,
            settings,
            text=_inputs.digest(everything),
            device=device,
            comparisons=COMPARISONS,
        )
        if not (folder / "tokenizer").exists():
            (folder / "held-out.txt").write_text(held_out, encoding="utf-8")
            with whole(folder / "tokenizer") as partial:
                tokenizer.save_pretrained(partial)
        encoded = folder / "training.npy"
        if not encoded.exists():
            rows = _corpus.rows(tokenizer, training, settings.context, text)
            with whole(encoded) as partial, partial.open("wb") as file:
                np.save(file, rows.astype(np.min_scalar_type(len(tokenizer))))
        self.trainer = Trainer(settings, tokenizer, np.load(encoded), device)

    def description(self) -> str:
        settings, size = self.trainer.settings, self.trainer.rows.size
        tokens = settings.steps * settings.batch * settings.context
        return (
            f"Each model trains on {tokens:,} tokens on {self.trainer.device}, in "
            f"{tokens / size:.2f} passes over a text of {size:,}. "
            f"Another {self.held_out.size:,} tokens are held out."
        )

    def result(self, rule: str, seed: int) -> dict[str, Any]:
        name = f"{rule}-seed{seed}"
        saved = self.folder.path / "models" / name
        checkpoint = self.folder.path / "checkpoints" / f"{name}.pt"
        if not saved.exists():
            try:
                model, curves = self.trainer.train(rule, seed, checkpoint)
            except FloatingPointError as error:
                return {"diverged": str(error)}
            with whole(saved) as partial:
                model.save_pretrained(partial)
                self.trainer.tokenizer.save_pretrained(partial)
                (partial / "curves.json").write_text(json.dumps(curves))
            checkpoint.unlink(missing_ok=True)
        model = lm.QDeltaForCausalLM.from_pretrained(saved).to(self.trainer.device)
        with mixed_precision(self.trainer.device):
            figures = self._measure(model)
        return figures | {"curves": json.loads((saved / "curves.json").read_text())}

    @torch.no_grad()
    def _measure(self, model: Any) -> dict[str, Any]:
        batch = _ROWS_MEASURED_AT_ONCE
        parts = torch.split(torch.from_numpy(self.held_out).to(self.trainer.device), batch)
        losses = [len(ids) * model(ids, labels=ids, use_cache=False).loss for ids in parts]
        study = memory.Study(model, batch_size=batch)
        return {
            "parameters": model.num_parameters(),
            "perplexity": float((torch.stack(losses).double().sum() / len(self.held_out)).exp()),
        } | {
            task: {size: study.recall(sources).mean for size, sources in cells.items()}
            for task, cells in self.prompts.items()
        }


def run(
    settings: Compare,
    rules: Sequence[str],
    seeds: int,
    text: Path,
    folder: Path,
    device: str | None,
) -> str:
    """The report covers every rule and seed in the folder, from this run or an earlier one."""
    if "hybrid" in rules and settings.layers < 2:
        raise bad("--layers", "2 or more, or --rules without the hybrid", settings.layers)
    comparison = Comparison(settings, text, folder, _inputs.chosen_device(device))
    print(comparison.description(), file=sys.stderr)
    torch.backends.cuda.matmul.allow_tf32 = True  # for the authors' formula, beside bf16 kernels
    for number, rule in enumerate(rules, 1):
        torch.compiler.reset()  # It stops compiling after eight kinds of block.
        for seed in range(seeds):
            print(f"Rule {number} of {len(rules)}: {rule}, seed {seed}", file=sys.stderr)
            comparison.folder.kept(f"results/{rule}-seed{seed}", comparison.result, rule, seed)
    results = saved_results(comparison.folder)
    _compare_report.draw(results, settings, folder / "comparison.png")
    _compare_report.draw_recall(results, settings, folder / "recall.png")
    return f"{comparison.description()}\n\n{_compare_report.report(results, settings)}"


def saved_results(folder: Folder) -> _compare_report.Results:
    """Each rule's runs from seed 0 on, as far as they go."""
    results = {}
    for rule in RULES:
        names = (f"results/{rule}-seed{seed}" for seed in itertools.count())
        if runs := [folder.read(name) for name in itertools.takewhile(folder.has, names)]:
            results[rule] = runs
    return results
