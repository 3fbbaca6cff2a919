"""The folder of one experiment. What it holds already is used again."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qdelta._call import bad
from qdelta.memory._command import whole


class Folder:
    """Its plan is written before any result, and a rerun has to have the same."""

    def __init__(self, path: Path, settings: Any, **more: Any) -> None:
        self.path = path
        plan = json.loads(json.dumps(dataclasses.asdict(settings) | more))
        saved = self.kept("plan", lambda: plan)
        for name in plan | saved:
            if plan.get(name) != saved.get(name):
                expected = f"{saved.get(name)} as in {path / 'plan.json'}, or a new folder"
                raise bad(name, expected, plan.get(name))

    def has(self, name: str) -> bool:
        return (self.path / f"{name}.json").exists()

    def read(self, name: str) -> Any:
        return json.loads((self.path / f"{name}.json").read_text(encoding="utf-8"))

    def kept(self, name: str, compute: Callable[..., Any], *arguments: Any) -> Any:
        """The result of the call, which is made only once."""
        if not self.has(name):
            result = json.dumps(compute(*arguments), indent=1, ensure_ascii=False)
            with whole(self.path / f"{name}.json") as partial:
                partial.write_text(result, encoding="utf-8")
        return self.read(name)
