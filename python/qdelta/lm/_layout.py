"""Which tokens of a batch are padding, and where its packed sequences begin."""

from typing import NamedTuple

import torch
from torch import Tensor

from qdelta._call import bad


class Layout(NamedTuple):
    past: int  #: tokens in the cache
    kept: Tensor | None  #: [B, past + T], false at padding; None if there is none
    starts: Tensor | None  #: [B, T], true at each sequence's first token; None unless packed
    cu_seqlens: Tensor | None  #: of those sequences end to end, without their padding


def read_layout(
    hidden: Tensor,
    past: int,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
) -> Layout:
    """Packing is taken from the first given of `cu_seqlens`, `seq_idx` and `position_ids`."""
    rows, tokens = hidden.shape[:2]
    kept = _kept(attention_mask, rows, past + tokens)
    if cu_seqlens is not None:
        ids = _ids_of_bounds(cu_seqlens.to(hidden.device), rows * tokens).view(rows, tokens)
    elif seq_idx is not None:
        ids = _per_token("seq_idx", seq_idx, rows, tokens)
    elif position_ids is not None and tokens > 1:
        zero = _per_token("position_ids", position_ids, rows, tokens) == 0
        ids = (zero if kept is None else zero & kept[:, past:]).cumsum(1)
    else:
        return Layout(past, kept, None, None)

    new = torch.ones_like(ids, dtype=torch.bool) if kept is None else kept[:, past:]
    row = torch.arange(rows, device=ids.device)[:, None].expand_as(ids)[new]
    next_row = row.diff(prepend=row[:1] - 1) != 0
    first = next_row | (ids[new].diff(prepend=ids[new][:1]) != 0)
    if torch.equal(first, next_row):
        return Layout(past, kept, None, None)
    bounds = torch.cat([first.nonzero()[:, 0], row.new_tensor([len(row)])])
    return Layout(past, kept, torch.zeros_like(new).masked_scatter(new, first), bounds)


def _kept(mask: Tensor | None, rows: int, tokens: int) -> Tensor | None:
    if mask is None:
        return None
    if mask.shape != (rows, tokens):
        raise bad("attention_mask", f"[B, cached + new] = [{rows}, {tokens}]", list(mask.shape))
    kept = mask != 0
    return None if not torch.compiler.is_compiling() and kept.all() else kept


def _per_token(name: str, tensor: Tensor, rows: int, tokens: int) -> Tensor:
    if tensor.shape not in ((rows, tokens), (1, tokens)):
        raise bad(name, f"[B, T] = [{rows}, {tokens}]", list(tensor.shape))
    return tensor.expand(rows, tokens)


def _ids_of_bounds(bounds: Tensor, tokens: int) -> Tensor:
    shaped = bounds.ndim == 1 and len(bounds) > 1
    if not shaped or bounds[0] != 0 or bounds[-1] > tokens or (bounds.diff() < 0).any():
        raise bad("cu_seqlens", f"[N + 1], rising from 0 to at most {tokens}", bounds)
    return torch.bucketize(torch.arange(tokens, device=bounds.device), bounds, right=True)
