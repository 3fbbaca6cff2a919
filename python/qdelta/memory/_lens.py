"""The logit lens. The model's own last steps, whatever they are, read an earlier block's output."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch.nn import Module, ModuleList, Sequential

from qdelta._call import bad


def blocks(model: Module, recurrent: Sequence[Module]) -> list[Module]:
    """The members of the outermost list of modules that holds all the recurrent layers."""
    for module in model.modules():
        if isinstance(module, ModuleList | Sequential) and {*recurrent} <= {*module.modules()}:
            return list(module)
    raise bad("model", "one whose blocks are in a ModuleList or a Sequential", type(model).__name__)


@contextlib.contextmanager
def output_of(block: Module, in_place_of: Module) -> Iterator[None]:
    outputs: list[Any] = []
    with (
        # A copy, since later blocks may add to it in place.
        block.register_forward_hook(lambda _, __, out: outputs.append(copy.deepcopy(out))),
        in_place_of.register_forward_hook(lambda *_: outputs.pop()),
    ):
        yield
