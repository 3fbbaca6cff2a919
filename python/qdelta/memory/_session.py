"""Recording and intervening in a model, inside a `with` block."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from qdelta._call import Call, bad
from qdelta._layer_kernel import Kernel, intercept
from qdelta.memory import _layers
from qdelta.memory._edits import Edit
from qdelta.memory._run import Run, chosen, require_edits
from qdelta.memory._track import Track


class _Thread(threading.local):
    def __init__(self) -> None:
        self.watched: set[Module] = set()
        self.running: Module | None = None


_thread = _Thread()


class _NotRecorded(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class _Recording(Mapping[int, Run]):
    def __init__(self, tracks: dict[int, Track]) -> None:
        self._tracks = tracks

    def __getitem__(self, layer: int) -> Run:
        if layer not in self._tracks or not self._tracks[layer].started:
            raise _NotRecorded(f"layer: expected one of those recorded, {list(self)}, got {layer}")
        return self._tracks[layer].run()

    def __iter__(self) -> Iterator[int]:
        return (layer for layer, track in self._tracks.items() if track.started)

    def __len__(self) -> int:
        return sum(track.started for track in self._tracks.values())


def _note(running: Module | None, *_: Any) -> None:
    _thread.running = running


def _route(tracks: dict[Module, Track], call: Call, proceed: Kernel) -> tuple[Any, Any]:
    track = None if _thread.running is None else tracks.get(_thread.running)
    return proceed(call) if track is None else track(call, proceed)


def _track(number: int, layer: _layers.Layer, edits: list[Edit]) -> Track:
    steps = layer.steps
    in_steps = edits if steps == 1 else [edit._in_steps(steps) for edit in edits]
    return Track(number, (layer.conv_size - 1) * steps + 1, in_steps)


@contextlib.contextmanager
def _session(
    model: Module, recorded: Iterable[int] | None, edits: tuple[Edit, ...]
) -> Iterator[Mapping[int, Run]]:
    found = _layers.layers(model)
    require_edits(edits)
    recorded = found if recorded is None else recorded
    by_layer: dict[int, list[Edit]] = {_layers.require_layer(found, n): [] for n in recorded}
    for edit in edits:
        number = _layers.require_layer(found, edit.layer)
        chosen("head", edit.head, found[number].heads)
        by_layer.setdefault(number, []).append(edit)
    tracks = {n: _track(n, found[n], by_layer[n]) for n in sorted(by_layer)}
    by_module = {found[number].module: track for number, track in tracks.items()}
    if _thread.watched & by_module.keys():
        raise bad("model", "one block at a time on each layer", "one inside another")

    with contextlib.ExitStack() as stack:
        for patch in filter(None, {_layers.patch_for(layer.module) for layer in found.values()}):
            stack.enter_context(patch())
        _thread.watched.update(by_module)
        stack.callback(_thread.watched.difference_update, by_module)
        for module in by_module:
            left = functools.partial(_note, None)
            stack.callback(module.register_forward_pre_hook(_note).remove)
            stack.callback(module.register_forward_hook(left, always_call=True).remove)
        if tracks:
            stack.enter_context(intercept(functools.partial(_route, by_module)))
        yield _Recording(tracks)
    for track in tracks.values():
        track.require_edits_made()


def record(
    model: Module, layers: Iterable[int] | None = None
) -> contextlib.AbstractContextManager[Mapping[int, Run]]:
    """Records what this thread runs through the recurrent layers, all by default: a `Run` each.

    Calls that continue from a cache add to the run, and a call from no state starts it afresh.
    A model of transformers or FLA is patched for the length of the block.
    """
    return _session(model, layers, ())


@contextlib.contextmanager
def intervene(
    model: Module, *edits: Edit, record: Iterable[int] = ()
) -> Iterator[Mapping[int, Run]]:
    """Makes the edits in each run of the model in the block, in which gradients are off.

    It records the edited layers, and those in `record`. An edit of tokens that never run is an
    error, when the run or the block ends.
    """
    with torch.no_grad(), _session(model, record, edits) as recording:
        yield recording
