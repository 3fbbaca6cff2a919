"""The command `compare`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from qdelta import lm, memory
from qdelta.experiments import _compare_report, _corpus, _inputs, _tasks
from qdelta.experiments._folder import Folder
from qdelta.experiments._settings import COMPARISONS, RULES, Compare
from qdelta.experiments._training import Trainer
from qdelta.memory._command import whole


class Comparison:
    """The text is checked and the prompts are made before anything is written or trained."""

    def __init__(self, settings: Compare, text: Path, folder: Path, device: str) -> None:
        everything = _inputs.read_text(text)
        training, held_out = _corpus.split(everything)
        if (folder / "tokenizer").exists():
            tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
        else:
            tokenizer = _corpus.new_tokenizer(training, settings.vocabulary)
        self.held_out = _corpus.rows(
            tokenizer, held_out, settings.context, f"the last 5% of {text}"
        )
        self.prompts = _tasks.prompts(tokenizer, held_out, settings)
        rows = _corpus.rows(tokenizer, training, settings.context, text)
        self.trainer = Trainer(settings, tokenizer, rows, device)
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
                model = self.trainer.train(rule, seed, checkpoint)
            except FloatingPointError as error:
                return {"diverged": str(error)}
            with whole(saved) as partial:
                model.save_pretrained(partial)
                self.trainer.tokenizer.save_pretrained(partial)
            checkpoint.unlink(missing_ok=True)
        return self._measure(lm.QDeltaForCausalLM.from_pretrained(saved).to(self.trainer.device))

    @torch.no_grad()
    def _measure(self, model: Any) -> dict[str, Any]:
        batch = self.trainer.settings.batch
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
    settings: Compare, rules: Iterable[str], text: Path, folder: Path, device: str | None
) -> str:
    """The report covers every rule that the folder has, from this run or an earlier one."""
    comparison = Comparison(settings, text, folder, _inputs.chosen_device(device))
    print(comparison.description(), file=sys.stderr)
    names = {rule: [f"results/{rule}-seed{n}" for n in range(settings.seeds)] for rule in RULES}
    jobs = [(rule, seed) for rule in rules for seed in range(settings.seeds)]
    for number, (rule, seed) in enumerate(jobs, 1):
        print(f"Model {number} of {len(jobs)}: {rule}, seed {seed}", file=sys.stderr)
        comparison.folder.kept(names[rule][seed], comparison.result, rule, seed)
    done = [rule for rule in RULES if all(map(comparison.folder.has, names[rule]))]
    results = {rule: [comparison.folder.read(name) for name in names[rule]] for rule in done}
    _compare_report.draw(results, settings, folder / "comparison.png")
    return f"{comparison.description()}\n\n{_compare_report.report(results, settings)}"
