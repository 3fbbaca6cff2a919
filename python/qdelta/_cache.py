"""What a layer carries from call to call."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils import _pytree

from qdelta._call import Call, bad, tensors_of, token_range
from qdelta._convolution import causal_convolution
from qdelta._kernels import run
from qdelta._tracing import is_exporting

_Change = Callable[[Tensor], Tensor]


class RecentCall(NamedTuple):
    """Enough of a layer's call to stop it after any of its tokens."""

    call: Call  #: with the state before it
    history: Tensor | None  #: before it
    projected: Tensor  #: [N, T, channels]: the convolution's inputs
    kept: Tensor | None  #: [N, T]: false at padding

    @property
    def length(self) -> int:
        return self.projected.shape[1]

    def first(self, tokens: int) -> "RecentCall":
        kept = None if self.kept is None else self.kept[:, :tokens]
        call = token_range(self.call, 0, tokens)
        return RecentCall(call, self.history, self.projected[:, :tokens], kept)

    def state_and_history(self) -> tuple[Tensor, Tensor | None]:
        """After its last token."""
        state: Tensor = run(self.call)[1]
        if self.history is None:
            return state, None
        _, gap, channels = self.history.shape
        weight = self.history.new_zeros(channels, gap + 1)  # The new history does not depend on it.
        return state, causal_convolution(self.projected, weight, self.history, None, self.kept)[1]

    def changed(self, change: _Change) -> "RecentCall":
        tensors: dict[str, Any] = {n: change(t) for n, t in tensors_of(self.call, {}).items()}
        history, kept = (None if t is None else change(t) for t in (self.history, self.kept))
        return RecentCall(self.call._replace(**tensors), history, change(self.projected), kept)


@dataclasses.dataclass
class Cache:
    """What one layer carries from call to call. It starts empty, and does not grow."""

    state: Tensor | None = None  #: [N, Hv, K, V]
    history: Tensor | None = None  #: [N, conv_size − 1, channels]: the convolution's last inputs
    max_crop: int = 0  #: how many of the last tokens `crop` can take back

    # These are not fields, so that a Cache that is made from another starts without them.
    _recent = ()  # type: tuple[RecentCall, ...]
    _backward_pass = None  # type: int | Tensor | None
    _moved_since_step = None  # type: bool | None
    _made_in_graph = False

    def __post_init__(self) -> None:
        if not isinstance(self.max_crop, int) or self.max_crop < 0:
            raise bad("max_crop", "an integer, 0 or more", repr(self.max_crop))
        self._made_in_graph = _is_recorded()

    def __getstate__(self) -> dict[str, Any]:
        unused = {"_backward_pass": None, "_moved_since_step": None}
        return vars(self) | unused | {"_made_in_graph": _is_recorded()}

    def reorder(self, indices: Tensor) -> None:
        """Makes sequence n continue what was sequence indices[n], as beam search needs."""
        if not isinstance(indices, Tensor) or indices.ndim != 1 or indices.dtype not in _INTEGERS:
            raise bad("indices", "a tensor of [N] in int32 or int64", repr(indices))
        self._change(lambda tensor: tensor.index_select(0, indices.to(tensor.device)))
        _note_move(self)

    def detach(self) -> Self:
        """Stops gradients here, as truncated backpropagation through time needs."""
        self._change(Tensor.detach)
        return self

    def crop(self, tokens: int) -> None:
        """Takes back the last −`tokens` tokens of every sequence, such as rejected drafts."""
        count, held = -operator.index(tokens), min(_length(self._recent), self.max_crop)
        if not 0 <= count <= held:
            expected = (
                f"{-held} to 0, because a Cache can take back only the last max_crop = "
                f"{self.max_crop} tokens that it has seen since any packed call"
            )
            raise bad("tokens", expected, tokens)
        if count == 0:
            return
        recent = list(self._recent)
        while count > recent[-1].length:
            count -= recent.pop().length
        last = recent.pop()
        last = last.first(last.length - count)
        self.state, self.history = last.state_and_history()
        self._recent = (*recent, last)
        _note_move(self)

    def _change(self, change: _Change) -> None:
        state, history = (None if t is None else change(t) for t in (self.state, self.history))
        self._recent = tuple(call.changed(change) for call in self._recent)
        self.state, self.history = state, history


_INTEGERS = (torch.int32, torch.int64)


def _length(calls: tuple[RecentCall, ...]) -> int:
    return sum(call.length for call in calls)


def fork(cache: Cache) -> Cache:
    """A Cache that continues from the same place, and shares only tensors that no call writes."""
    _refuse_moved_before_recomputation(cache)
    other = Cache(cache.state, cache.history, cache.max_crop)
    other._recent = cache._recent
    return other


def store(cache: Cache, state: Tensor, history: Tensor | None, call: RecentCall | None) -> None:
    """Brings the cache up to date after a call, which is None if `crop` cannot undo it."""
    _note_move(cache)
    if _is_recorded() and not cache._made_in_graph:
        _store_in_place(cache, state, history)
        return
    # A copy, or the history would keep the whole prompt alive.
    cache.state, cache.history = state, None if history is None else history.clone()
    if cache.max_crop:
        recent = () if call is None else (*[c for c in cache._recent if c.length], call)
        while _length(recent[1:]) >= cache.max_crop:
            recent = recent[1:]
        cache._recent = recent


def _is_recorded() -> bool:
    """By a tracer whose graph can write to its inputs, but cannot set a Cache's attributes."""
    if is_exporting():
        return True
    if torch.compiler.is_compiling():
        return False
    proxy = torch._C._TorchDispatchModeKey.PROXY
    before_dispatch: Any = torch._ops._get_dispatch_mode_pre_dispatch
    return bool(torch._C._get_dispatch_mode(proxy) or before_dispatch(proxy))


def _store_in_place(cache: Cache, state: Tensor, history: Tensor | None) -> None:
    if cache.max_crop:
        raise bad("cache", "max_crop = 0, to be the input of an exported program", cache.max_crop)
    if cache.state is None or (history is not None and cache.history is None):
        expected = "tensors for an exported program to write to, as layer.new_cache makes them"
        raise bad("cache", expected, "an empty Cache")
    cache.state.copy_(state.detach())
    if cache.history is not None and history is not None:
        cache.history.copy_(history.detach())


# Activation checkpointing runs a layer again during the backward pass, when its Cache has moved on.
# So each Cache notes the backward pass in which a layer last wrote it, or −1 outside of any.


def _current_backward_pass(last_written_in: int | Tensor | None) -> int:
    current = torch._C._current_graph_task_id()
    if current != -1 and last_written_in is not None and int(last_written_in) != current:
        expected = (
            "one that is where the forward pass found it: under activation checkpointing, "
            "use `out, cache = layer.step(hidden, cache)`"
        )
        raise bad("cache", expected, "one that a call has moved on since")
    return current


@torch.library.custom_op("qdelta::_current_backward_pass", mutates_args=())
def _compiled_backward_pass(hidden: Tensor, last_written_in: Tensor | None) -> Tensor:
    """The same when a compiled graph runs. `hidden` keeps it from being folded to a constant."""
    return torch.tensor(_current_backward_pass(last_written_in), device="cpu")


@_compiled_backward_pass.register_fake
def _scalar(hidden: Tensor, last_written_in: Tensor | None) -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


def refuse_recomputation(cache: Cache, hidden: Tensor) -> None:
    """Call before a layer reads a cache that it is going to write."""
    last = cache._backward_pass
    if not torch.compiler.is_compiling():
        cache._backward_pass = _current_backward_pass(last)
    elif torch.is_grad_enabled() and not is_exporting():
        last = torch.tensor(last, device="cpu") if isinstance(last, int) else last
        cache._backward_pass = _compiled_backward_pass(hidden.detach(), last)
    else:
        cache._backward_pass = -1


def _note_move(cache: Cache) -> None:
    if cache._moved_since_step is not None:
        cache._moved_since_step = True


def _refuse_moved_before_recomputation(cache: Cache) -> None:
    """`step` leaves its cache alone, but the caller may move it on before the backward pass."""
    if torch.compiler.is_compiling():
        return
    if torch._C._current_graph_task_id() == -1:
        cache._moved_since_step = False
    elif cache._moved_since_step:
        expected = "one that stays as it is from a checkpointed `step` to its backward pass"
        raise bad("cache", expected, "one that a call, `reorder` or `crop` has moved on since")


class _Layout(list[Any]):
    """`max_crop` and the names of a Cache's tensors. It is saved and compared as a plain list."""

    source: Cache


def _flatten_with_keys(cache: Cache) -> tuple[list[tuple[Any, Tensor]], _Layout]:
    names = [name for name in ("state", "history") if getattr(cache, name) is not None]
    layout = _Layout([cache.max_crop, *names])
    layout.source = cache
    return [(_pytree.GetAttrKey(name), getattr(cache, name)) for name in names], layout


def _flatten(cache: Cache) -> tuple[list[Tensor], _Layout]:
    keyed, layout = _flatten_with_keys(cache)
    return [tensor for _, tensor in keyed], layout


def _stands_for(old: Tensor | None, new: Any) -> bool:
    """Whether `new` is `old`, or the view of it that a hook on its gradient makes."""
    if old is None or not isinstance(new, Tensor) or new is old:
        return new is old
    hooked = isinstance(new.grad_fn, torch.autograd.function.BackwardCFunction)
    # A view may have other strides on an axis of one element, so is_set_to is too strict.
    return hooked and new.squeeze().is_set_to(old.squeeze())


def _unflatten(tensors: Any, layout: list[Any]) -> Cache:
    max_crop, *names = layout
    named = dict(zip(names, tensors, strict=True))
    # Wrappers such as FSDP take a module's arguments apart and put them together again. The layer
    # has to get the caller's own Cache from them, or its update would be lost.
    source: Cache | None = getattr(layout, "source", None)
    if source is not None and not _is_recorded():
        pairs = [(getattr(source, name), named.get(name)) for name in ("state", "history")]
        if all(_stands_for(old, new) for old, new in pairs):
            return source
    cache = Cache(**named, max_crop=max_crop)
    cache._made_in_graph = False  # This is how a tracer makes a graph's inputs.
    return cache


_pytree.register_pytree_node(
    Cache,
    _flatten,
    _unflatten,
    serialized_type_name="qdelta.nn.Cache",
    flatten_with_keys_fn=_flatten_with_keys,
)
Cache.__module__ = "qdelta.nn"  # Pickles hold this name.
torch.serialization.add_safe_globals([Cache, RecentCall, Call])  # as an exported example input
