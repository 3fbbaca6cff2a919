"""Follows one layer from call to call, so that a prompt and its decode steps make one run."""

from typing import Any

import torch
from torch import Tensor

from qdelta._call import PER_TOKEN, Call, bad
from qdelta._layer_kernel import Kernel
from qdelta.memory._edits import Edit
from qdelta.memory._run import Run, chosen, host_copy, require_reached, token_bounds


def _joined(calls: list[Call], lengths: list[int]) -> Call:
    first = calls[0]
    if len(calls) == 1:
        return first
    given = [name for name in PER_TOKEN if getattr(first, name) is not None]
    tensors: dict[str, Any] = {name: [getattr(call, name) for call in calls] for name in given}
    if all(call.cu_seqlens is None for call in calls):
        tensors = {name: torch.cat(parts, 1) for name, parts in tensors.items()}
        return first._replace(**tensors)
    # A packed prompt, perhaps followed by plain batches: pack it all, sequence by sequence.
    sizes = [torch.tensor([end - begin for _, begin, end in token_bounds(c)]) for c in calls]
    order = torch.cat([torch.repeat_interleave(size) for size in sizes]).argsort(stable=True)
    for name, parts in tensors.items():
        # Padding may follow the last packed sequence.
        used = [part.flatten(0, 1)[: size.sum()] for part, size in zip(parts, sizes, strict=True)]
        tensors[name] = torch.cat(used)[order][None]
    return first._replace(**tensors, cu_seqlens=torch.tensor([0, *lengths]).cumsum(0))


class Track:
    def __init__(self, layer: int, conv_size: int, edits: list[Edit]) -> None:
        self._layer, self._conv_size, self._edits = layer, conv_size, edits
        self._calls: list[Call] = []
        self._lengths: list[int] = []
        self._left: Tensor | None = None
        self._run: Run | None = None

    @property
    def started(self) -> bool:
        return bool(self._calls)

    def run(self) -> Run:
        if self._run is None:
            self._calls = [_joined(self._calls, self._lengths)]
            self._run = Run._of_layer(self._calls[0], self._edits, self._conv_size)
        return self._run

    def require_edits_made(self) -> None:
        if self.started:
            require_reached(self._edits, self._lengths)
        elif self._edits:
            raise bad("layer", "one that runs on qdelta inside the block", self._layer)

    def __call__(self, call: Call, proceed: Kernel) -> tuple[Tensor, Tensor]:
        out, state = proceed(call)
        bounds = token_bounds(call)
        if not self._continues(call):
            if self.started:
                self.require_edits_made()
            self._calls, self._lengths = [], [0] * len(bounds)
        earlier = self._lengths
        self._lengths = [
            n + end - begin for n, (_, begin, end) in zip(earlier, bounds, strict=True)
        ]
        self._calls.append(Call(*map(host_copy, call)))
        self._run = None
        # What earlier edits did has come along in the state.
        places = {
            (sequence, head)
            for edit in self._edits
            for sequence in chosen("sequence", edit.sequence, len(bounds))
            if edit._acts_in(earlier[sequence], self._lengths[sequence], self._conv_size)
            for head in chosen("head", edit.head, call.v.shape[2])
        }
        if places:
            # On the host, since each head's own copy to a GPU would wait for it.
            changed = out.cpu(), state.cpu()
            self.run()._store_changes(places, *changed, bounds)
            out, state = changed[0].to(out.device), changed[1].to(state.device)
        self._left = state.detach().clone()
        return out, state

    def _continues(self, call: Call) -> bool:
        given = call.initial_state
        if given is None or self._left is None:
            return False
        left = self._left.to(given)
        if left.shape != given.shape or not torch.allclose(left, given, 0, 0, equal_nan=True):
            expected = f"the state that layer {self._layer} left, to follow its tokens"
            raise bad("cache", expected, "another, as beam search or a change of cache gives")
        return True
