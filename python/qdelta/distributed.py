"""One long sequence, split by tokens across the ranks of a process group.

A run of tokens is an affine map of the state, S ↦ M S + N. Each rank finds its own map, the ranks
exchange them, and each then knows the state at which its tokens begin.
"""

from typing import Any, NamedTuple, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from qdelta._call import Call, Keywords, bad, require_arrays, result_shapes
from qdelta._eager import state_dtype
from qdelta._kernels import run

__all__ = ["forward"]


def _all_gather(tensor: Tensor, group: Any) -> Tensor:
    gathered = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    dist.all_gather(list(gathered), tensor.contiguous(), group=group)
    return gathered


class _Exchange(torch.autograd.Function):
    """Every rank's map, stacked. The gradient of a rank's own is summed over all of them.

    The initial state passes through, so that a rank which wants only its gradient joins that sum.
    """

    @staticmethod
    def forward(ctx: Any, own: Tensor, state: Tensor, group: Any, summed: bool) -> Any:
        ctx.group, ctx.summed = group, summed
        return _all_gather(own, group), state.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_maps: Tensor, grad_state: Tensor) -> Any:
        if not ctx.summed:
            return None, grad_state, None, None
        total = grad_maps.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], grad_state, None, None


def _with_local_bounds(call: Call, lengths: list[int], rank: int) -> Call:
    """Keeps the part of each packed sequence that lies on this rank, which may be empty."""
    if call.cu_seqlens is None:
        return call
    bounds = call.cu_seqlens.tolist()
    if bounds != sorted(bounds) or bounds[:1] != [0] or bounds[-1] > sum(lengths):
        expected = f"bounds that rise from 0 to at most the {sum(lengths)} tokens of all ranks"
        raise bad("cu_seqlens", expected, bounds)
    return call._replace(cu_seqlens=(call.cu_seqlens - sum(lengths[:rank])).clamp(0, lengths[rank]))


def _affine_map(call: Call) -> Tensor:
    """[M N], of [N, Hv, K, K + V]: the runs from the identity with v = 0, and from zero."""
    call = call._replace(state_layout="kv")
    sequences, heads, key_dim, value_dim = result_shapes(call)[1]
    start = torch.eye(key_dim, key_dim + value_dim, dtype=state_dtype(call), device=call.v.device)
    # The columns of a state are independent, so one call makes both runs.
    joint = call._replace(
        v=torch.nn.functional.pad(call.v, (key_dim, 0)),
        initial_state=start.expand(sequences, heads, -1, -1),
    )
    both: Tensor = run(joint)[1]
    return both


class _Summary(NamedTuple):
    """What each rank tells the others about its arguments. The default stands for bad ones."""

    sound: int = False
    sequences: int = 0
    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    state_bytes: int = 0
    value_first: int = False
    packed: int = False
    has_state: int = False
    records_gradients: int = False
    map_needs_gradient: int = False

    def states(self) -> str:
        sizes = [self.sequences, self.heads, self.key_dim, self.value_dim]
        return f"{sizes} in {self.state_bytes} bytes"


def _summary(call: Call, own: Tensor) -> _Summary:
    sequences, heads, key_dim, value_dim = result_shapes(call._replace(state_layout="kv"))[1]
    return _Summary(
        sound=True,
        sequences=sequences,
        heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
        state_bytes=own.itemsize,
        value_first=call.state_layout == "vk",
        packed=call.cu_seqlens is not None,
        has_state=call.initial_state is not None,
        records_gradients=torch.is_grad_enabled(),
        map_needs_gradient=own.requires_grad,
    )


def _require_alike(everyone: list[_Summary]) -> None:
    for rank, theirs in enumerate(everyone):
        if not theirs.sound:
            raise bad("group", "sound arguments on every rank", f"an error on rank {rank}")
    first, summed = everyone[0], any(theirs.map_needs_gradient for theirs in everyone)
    for rank, theirs in enumerate(everyone):
        if theirs.packed != first.packed:
            raise _differs("cu_seqlens", rank)
        if theirs.value_first != first.value_first:
            raise _differs("state_layout", rank)
        if theirs.states() != first.states():
            expected = f"states like rank 0's, {first.states()}"
            raise bad("v", expected, f"{theirs.states()} on rank {rank}")
        if summed and not theirs.records_gradients:
            raise bad("group", "gradients on every rank or on none", f"no_grad on rank {rank}")


def _differs(name: str, rank: int) -> Exception:
    return bad(name, "the same on every rank", f"another on rank {rank} than on rank 0")


def _require_same_values(name: str, tensor: Tensor, group: Any) -> None:
    """Integers are equal, and other numbers within rounding: each rank may compute its own."""
    everyone = _all_gather(tensor.detach(), group)
    slack = 0.0
    if tensor.is_floating_point() and tensor.numel():
        largest = everyone[0].nan_to_num(0, 0, 0).abs().max().item()
        slack = 64 * torch.finfo(tensor.dtype).eps * largest
    for rank, theirs in enumerate(everyone):
        if not torch.allclose(theirs, everyone[0], rtol=0, atol=slack, equal_nan=True):
            raise _differs(name, rank)


def _local_call(whole: Call, lengths: list[int], rank: int) -> Call:
    if not isinstance(whole.q, Tensor):
        raise bad("q", "a torch tensor", type(whole.q).__name__)
    if whole.variant != "none":
        raise bad("variant", "none, because only the recurrence can be split", whole.variant)
    require_arrays(whole, Tensor, "a torch tensor")
    state, shape = whole.initial_state, result_shapes(whole)[1]
    if state is not None and state.shape != shape:
        raise bad("initial_state", str(list(shape)), list(state.shape))
    if state is not None and (state.device != whole.q.device or not state.is_floating_point()):
        expected = f"floating numbers on {whole.q.device}"
        raise bad("initial_state", expected, f"{state.dtype} on {state.device}")
    return _with_local_bounds(whole, lengths, rank)


def _compose(maps: Tensor, state: Tensor) -> Tensor:
    """The state before each rank's tokens, and after the last."""
    key_dim = state.shape[-2]
    # In float64, which neither autocast nor TF32 rounds, here or in the backward pass.
    states = [state.double()]
    for both in maps.double():
        states.append(both[..., :key_dim] @ states[-1] + both[..., key_dim:])
    # One tensor, so that every rank's results depend on the exchange, and all join its backward.
    return torch.stack(states).to(state.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    initial_state: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    **keywords: Unpack[Keywords],
) -> tuple[Tensor, Tensor]:
    """As `qdelta.forward`, where each rank holds the next run of tokens, of any length.

    Every rank calls it, with the same `initial_state` and `cu_seqlens`, which describe the whole.
    It returns the output for this rank's tokens, and the final state of the whole.

    If one rank runs a backward pass through it, all must. The gradients are those of the sum of
    the ranks' losses; that of `initial_state` is left to be summed over ranks, as a parameter's is.
    Bad arguments on one rank, or ranks that disagree about the whole, raise on all.
    """
    rank = dist.get_rank(group)
    if rank < 0:
        raise bad("group", "one that has this rank", f"one without rank {dist.get_rank()}")
    usable = [t for t in (q, k, v) if isinstance(t, Tensor) and t.ndim == 4 and not t.is_meta]
    device, tokens = (usable[0].device, usable[0].shape[1]) if usable else (None, 0)
    lengths = _all_gather(torch.tensor([tokens], device=device), group)[:, 0].tolist()

    # Whatever goes wrong here, this rank has to tell the others, or they would wait for ever.
    summary = _Summary()
    try:
        whole = Call(q, k, v, initial_state=initial_state, **keywords)
        call = _local_call(whole, lengths, rank)
        own = _affine_map(call)
        summary = _summary(call, own)
    finally:
        gathered = _all_gather(torch.tensor(summary, dtype=torch.int64, device=device), group)
    everyone = [_Summary(*theirs) for theirs in gathered.tolist()]
    _require_alike(everyone)

    first = own.new_zeros(result_shapes(call)[1]) if initial_state is None else initial_state
    first = first.to(own.dtype)
    if whole.cu_seqlens is not None:
        _require_same_values("cu_seqlens", whole.cu_seqlens.long(), group)
    if any(theirs.has_state for theirs in everyone):
        _require_same_values("initial_state", first, group)

    def turned(state: Tensor) -> Tensor:
        return state.mT if call.state_layout == "vk" else state

    # A rank whose own tensors need no gradient, as empty ones may not, still joins the others' sum.
    summed = any(theirs.map_needs_gradient for theirs in everyone)
    if summed and not own.requires_grad:
        own.requires_grad_()
    maps, first = _Exchange.apply(own, first, group, summed)
    states = turned(_compose(maps, turned(first)))
    out, _ = run(call._replace(initial_state=states[rank]), final_state=False)
    return out, states[-1].clone(memory_format=torch.contiguous_format)
