"""What a recurrent state remembers: each write's contribution, and interventions.

`Run`, the edits and their geometry need only NumPy. What takes a model needs torch, `Study` needs
tqdm too, and `qdelta.memory.plots` needs matplotlib.
"""

import importlib
from typing import TYPE_CHECKING

from qdelta.memory._edits import (
    AddToState,
    Block,
    Edit,
    PatchOutput,
    ReplaceWrite,
    SetState,
    TurnKey,
)
from qdelta.memory._findings import Carriers, Effect, Readout, Screen, TopHeads
from qdelta.memory._geometry import Parts, Subspace, low_rank, random_control, split
from qdelta.memory._head import Access, Head, Retention
from qdelta.memory._run import Run
from qdelta.memory._sources import Question, Source, hold_out
from qdelta.memory._statistics import Estimate, bootstrap
from qdelta.memory._text import Template, TextSources

__all__ = [
    "Access",
    "AddToState",
    "Block",
    "Carriers",
    "Edit",
    "Effect",
    "Estimate",
    "Head",
    "Parts",
    "PatchOutput",
    "Question",
    "Readout",
    "ReplaceWrite",
    "Retention",
    "Run",
    "Screen",
    "SetState",
    "Source",
    "Study",
    "Subspace",
    "Template",
    "TextSources",
    "TopHeads",
    "Trial",
    "TurnKey",
    "bootstrap",
    "hold_out",
    "intervene",
    "layers",
    "low_rank",
    "random_control",
    "record",
    "split",
]

if TYPE_CHECKING:
    from qdelta.memory._conditions import Trial
    from qdelta.memory._layers import layers
    from qdelta.memory._session import intervene, record
    from qdelta.memory._study import Study
else:
    _NEED_TORCH = {
        "layers": "_layers",
        "intervene": "_session",
        "record": "_session",
        "Study": "_study",
        "Trial": "_conditions",
    }

    def __getattr__(name):
        if name == "plots":
            return importlib.import_module("qdelta.memory.plots")
        if name in _NEED_TORCH:
            return getattr(importlib.import_module(f"qdelta.memory.{_NEED_TORCH[name]}"), name)
        raise AttributeError(f"module 'qdelta.memory' has no attribute {name!r}")
