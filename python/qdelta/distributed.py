"""One long sequence, split by tokens across the ranks of a process group.

A run of tokens is an affine map of the state, S ↦ M S + N. Each rank finds its own map, the ranks
exchange them, and each then knows the state at which its tokens begin.
"""

from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from qdelta._call import Call, Keywords, bad, require_arrays, result_shapes
from qdelta._eager import state_dtype
from qdelta._kernels import run
from qdelta._native import Error

__all__ = ["forward"]


def _all_gather(tensor: Tensor, group: Any) -> Tensor:
    gathered = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    dist.all_gather(list(gathered), tensor.contiguous(), group=group)
    return gathered


class _Exchange(torch.autograd.Function):
    """Every rank's tensor, stacked. The gradient of a rank's own is summed over all of them."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _all_gather(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None


def _with_local_bounds(call: Call, lengths: list[int], rank: int) -> Call:
    """Keeps the part of each packed sequence that lies on this rank, which may be empty."""
    if call.cu_seqlens is None:
        return call
    bounds = call.cu_seqlens.tolist()
    if bounds != sorted(bounds) or bounds[:1] != [0] or bounds[-1] != sum(lengths):
        expected = f"bounds that rise from 0 to the {sum(lengths)} tokens of all ranks"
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


def _require_agreement(call: Call, failure: Error | None, group: Any) -> None:
    """Raises on every rank if it would on one, so that none is left waiting."""
    sizes: tuple[int, ...] = (-1,) * 5
    if failure is None:
        sizes = (*result_shapes(call)[1], state_dtype(call).itemsize)
    everyone = _all_gather(torch.tensor(sizes, device=call.q.device), group).tolist()
    if failure is not None:
        raise failure
    for rank, theirs in enumerate(everyone):
        if theirs[0] < 0:
            raise bad("group", "sound arguments on every rank", f"an error on rank {rank}")
        if theirs != everyone[0]:
            expected = f"states like rank 0's, {everyone[0][:4]} in {everyone[0][4]} bytes"
            raise bad("v", expected, f"{theirs[:4]} in {theirs[4]} on rank {rank}")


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
    """
    call = Call(q, k, v, initial_state=initial_state, **keywords)
    if not isinstance(q, Tensor):
        raise bad("q", "a torch tensor", type(q).__name__)
    if call.variant != "none":
        raise bad("variant", "none, because only the recurrence can be split", call.variant)
    rank = dist.get_rank(group)
    lengths = _all_gather(torch.tensor(q.shape[1:2] or [0], device=q.device), group)[:, 0].tolist()

    failure = None
    try:
        require_arrays(call, Tensor, "a torch tensor")
        state_shape = result_shapes(call)[1]
        call = _with_local_bounds(call, lengths, rank)
        if initial_state is not None and initial_state.shape != state_shape:
            raise bad("initial_state", str(list(state_shape)), list(initial_state.shape))
        own = _affine_map(call)
    except Error as error:
        failure = error
    _require_agreement(call, failure, group)

    def turned(state: Tensor) -> Tensor:
        return state.mT if call.state_layout == "vk" else state

    first = own.new_zeros(state_shape) if initial_state is None else initial_state.to(own.dtype)
    maps = _Exchange.apply(own, group)  # type: ignore[no-untyped-call]
    states = turned(_compose(maps, turned(first)))
    out, _ = run(call._replace(initial_state=states[rank]), final_state=False)
    return out, states[-1].clone(memory_format=torch.contiguous_format)
