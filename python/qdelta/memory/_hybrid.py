"""Gives the mixers of a hybrid the caches of different contexts.

A mixer's cache, be it a state or keys and values, is a function of its input over the context. So
to feed it another run's input there is to swap its cache, whatever form that takes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, MultiheadAttention

from qdelta._call import bad
from qdelta.memory._batch import Answers, Batch, Context

Change = Callable[[Module, Tensor], Tensor]


def attention_layers(model: Module, recurrent: Sequence[Module]) -> list[Module]:
    """Those of torch, of transformers' decoder layers, of `qdelta.lm` and of FLA."""
    return [
        module
        for name, module in model.named_modules()
        if module not in recurrent
        and (
            isinstance(module, MultiheadAttention)
            or name.endswith("self_attn")
            or type(module).__name__ == "Attention"
        )
    ]


def _hook(change: Change, module: Module, args: Any, keywords: dict[str, Any]) -> Any:
    hidden = args[0] if args else keywords.get("hidden_states", keywords.get("query"))
    if not isinstance(hidden, Tensor) or hidden.ndim != 3:
        raise bad("attention", "modules that take [B, T, hidden] first", type(module).__name__)
    if getattr(module, "batch_first", True):
        changed = change(module, hidden)
    else:
        changed = change(module, hidden.transpose(0, 1)).transpose(0, 1)
    return (
        tuple(changed if value is hidden else value for value in args),
        {name: changed if value is hidden else value for name, value in keywords.items()},
    )


@contextlib.contextmanager
def _changing_inputs(mixers: Iterable[Module], change: Change) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for mixer in mixers:
            hook = functools.partial(_hook, change)
            stack.callback(mixer.register_forward_pre_hook(hook, with_kwargs=True).remove)
        yield


def _inputs(
    batch: Batch, context: Context, mixers: Sequence[Module]
) -> tuple[Answers, dict[Module, Tensor]]:
    seen: dict[Module, Tensor] = {}
    with _changing_inputs(mixers, lambda mixer, hidden: seen.setdefault(mixer, hidden.clone())):
        answers, _ = batch.ask(context)
    for mixer in mixers:
        if mixer not in seen:
            raise bad("attention", "modules that the model calls", type(mixer).__name__)
    return answers, seen


def swap_caches(
    batch: Batch, recurrent: Sequence[Module], attention: Sequence[Module]
) -> list[Answers]:
    """The answers with none of the donor's cache, its recurrent part, its KV part, and both."""
    mixers = [*recurrent, *attention]
    clean, own = _inputs(batch, "recipient", mixers)
    _, donated = _inputs(batch, "donor", mixers)
    ends = torch.tensor([batch.rows[n].asked.start for n, _ in batch.sequences])

    def with_donors(swapped: Sequence[Module]) -> Answers:
        def feed(mixer: Module, hidden: Tensor) -> Tensor:
            in_context = (torch.arange(hidden.shape[1]) < ends[:, None]).to(hidden.device)
            given = donated[mixer] if mixer in swapped else own[mixer]
            return torch.where(in_context[..., None], given, hidden)

        with _changing_inputs(mixers, feed):
            return batch.ask()[0]

    return [clean, *map(with_donors, (recurrent, attention, mixers))]
