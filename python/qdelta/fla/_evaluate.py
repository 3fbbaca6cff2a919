"""Runs a Call, and gives the results in FLA's forms."""

import itertools
from typing import Any

from qdelta._call import PER_TOKEN, Call, Keywords, bad, result_shapes, shape_of, token_range
from qdelta._kernels import advance, backend_of
from qdelta._layer_kernel import layer_kernel
from qdelta.fla._gates import zeros


def reversed_tokens(array: Any, bounds: Any) -> Any:
    """Last to first, with any padding still at the end. Doing it twice undoes it."""
    backend, tokens = backend_of(array), array.shape[1]
    if bounds is None:
        return backend.flip(array, 1)
    return array[:, (bounds[-1] - 1 - backend.arange(array, tokens)) % max(tokens, 1)]


def reversed_call(call: Call) -> Call:
    """Tokens last to first. Packed sequences then come last to first too."""
    flip, bounds = backend_of(call.q).flip, call.cu_seqlens
    if bounds is not None and shape_of("cu_seqlens", bounds, "[N + 1]", 1)[0] == 0:
        raise bad("cu_seqlens", "[N + 1]", [0])
    given = {name: getattr(call, name) for name in PER_TOKEN if getattr(call, name) is not None}
    call = call._replace(**{name: reversed_tokens(a, bounds) for name, a in given.items()})
    if bounds is None:
        return call
    state = None if call.initial_state is None else flip(call.initial_state, 0)
    # The first and the last bound stay as they are, for the kernels to refuse if they are bad.
    return call._replace(initial_state=state, cu_seqlens=bounds[0] + bounds[-1] - flip(bounds, 0))


def reversed_results(out: Any, state: Any, bounds: Any) -> tuple[Any, Any]:
    """Those of a `reversed_call`, in the order of the call that it came from."""
    if state is not None and bounds is not None:
        state = backend_of(state).flip(state, 0)
    return reversed_tokens(out, bounds), state


def _device(array: Any) -> Any:
    return getattr(array, "device", "cpu")  # which NumPy 1 lacks


def deliver(result: Any, dtype: Any, out: Any) -> Any:
    """The output in `out` if that is given, and otherwise in this type."""
    if out is None:
        return result if result.dtype == dtype else backend_of(result).cast(result, dtype)
    expected = f"an array like v, of {list(result.shape)}"
    if shape_of("out", out, expected, 4) != result.shape:
        raise bad("out", expected, list(out.shape))
    # An assignment would truncate to integers, and would write nothing to the meta device.
    same_library = backend_of(out) is backend_of(result)
    if not same_library or "float" not in str(out.dtype) or _device(out) != _device(result):
        raise bad("out", expected, f"{out.dtype} on {_device(out)}")
    out[...] = result
    return out


def evaluate(
    call: Call, output_final_state: bool, reverse: bool = False, out: Any = None
) -> tuple[Any, Any]:
    """The output, in q's type as FLA has it, and the final state or None."""
    result, state = layer_kernel(reversed_call(call) if reverse else call, bool(output_final_state))
    if reverse:
        result, state = reversed_results(result, state, call.cu_seqlens)
    return deliver(result, call.q.dtype, out), state


def _states_before_chunks(call: Call, state: Any, out: Any, chunk: int) -> Any:
    """Continues `state` over a batch that is not packed, and writes its output to `out`."""
    tokens = call.q.shape[1]
    states = zeros(state, (len(state), tokens // chunk + 1, *state.shape[1:]))
    states[:, 0] = state
    keywords = {name: getattr(call, name) for name in Keywords.__optional_keys__}
    snapshots = states[:, 1:] if tokens >= chunk else None
    advance(
        state,
        call.q,
        call.k,
        call.v,
        snapshots=snapshots,
        snapshot_every=chunk,
        out=out,
        **keywords,
    )
    return backend_of(state).cast(states[:, : -(-tokens // chunk)], call.k.dtype)


def _checked_bounds(call: Call) -> list[int]:
    bounds: list[int] = call.cu_seqlens.tolist()
    rows, tokens = call.q.shape[:2]
    if rows != 1 or len(bounds) < 2 or bounds[0] or bounds[-1] > tokens or bounds != sorted(bounds):
        raise bad("cu_seqlens", f"bounds that rise from 0 to {tokens}, with B = 1", bounds)
    return bounds


def evaluate_with_chunk_states(
    call: Call, output_final_state: bool, chunk: int
) -> tuple[Any, Any, Any]:
    """As `evaluate`, and the state before each chunk of each sequence: [B, chunks, Hv, K, V]."""
    library = backend_of(call.q).library
    if any(getattr(field, "requires_grad", False) for field in call) and library.is_grad_enabled():
        raise bad(
            "return_intermediate_states", "a call under torch.no_grad()", "one with gradients"
        )
    if not isinstance(chunk, int) or chunk < 1:
        raise bad("chunk_size", "1 or more", chunk)
    out_shape, state_shape = result_shapes(call)
    state = zeros(call.v, state_shape)
    if call.initial_state is not None:
        if call.initial_state.shape != state_shape:
            raise bad("initial_state", str(list(state_shape)), list(call.initial_state.shape))
        state = state + call.initial_state
    out = backend_of(call.q).cast(zeros(call.v, out_shape), call.v.dtype)
    if call.cu_seqlens is None:
        states = _states_before_chunks(call, state, out, chunk)
    else:
        # One by one, as snapshots of them all would each take as much memory as the longest's.
        parts = []
        for n, (begin, end) in enumerate(itertools.pairwise(_checked_bounds(call))):
            one = token_range(call._replace(cu_seqlens=None), begin, end)
            parts.append(_states_before_chunks(one, state[n : n + 1], out[:, begin:end], chunk))
        states = library.concatenate(parts, 1)
    return deliver(out, call.q.dtype, None), state if output_final_state else None, states
