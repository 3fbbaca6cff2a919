"""The arguments of one run of the recurrence, in the form that the extension reads."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypedDict, TypeVar

from qdelta import _native
from qdelta._native import Error

Rule = Literal["auto", "linear", "deltanet", "gdn", "qdelta"]
HeadMap = Literal["interleaved", "tiled"]
StateLayout = Literal["kv", "vk"]
Method = Literal["auto", "recurrent", "chunked", "reference"]
Precision = Literal["auto", "f32", "f64", "bf16"]
Variant = Literal["none", "transposed-gram"]


class Array(Protocol):
    """A NumPy array or a torch tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...


ArrayT = TypeVar("ArrayT", bound=Array)


class Call(NamedTuple):
    """See `qdelta.forward`. The extension finds each field by its name in core/arguments.hpp."""

    q: Any
    k: Any
    v: Any
    g: Any = None
    beta: Any = None
    lam: Any = None
    x: Any = None
    initial_state: Any = None
    cu_seqlens: Any = None

    scale: float | None = None
    l2norm: bool = False
    rule: Rule = "auto"
    head_map: HeadMap = "interleaved"
    state_layout: StateLayout = "kv"
    method: Method = "auto"
    chunk: int = 0
    variant: Variant = "none"
    threads: int = 0

    alpha: Any = None
    a: Any = None
    a_log: Any = None
    dt_bias: Any = None
    beta_logit: Any = None
    lam_logit: Any = None
    beta_max: float = 1.0
    lower_bound: float | None = None

    out_dtype: Any = None
    batch_invariant: bool = False
    precision: Precision = "auto"


# Names of the fields that hold arrays, by their traits in the table of arguments.
TENSORS = tuple(name for name in Call._fields if name in _native.tensors)
DIFFERENTIABLE = tuple(name for name in TENSORS if name in _native.differentiable)
PER_TOKEN = tuple(name for name in TENSORS if name in _native.per_token)
RAW_GATES = tuple(name for name in TENSORS if name in _native.raw_gates)
_ARRAYS = (*_native.tensors, "source")


class Keywords(TypedDict, total=False):
    """The keywords that every function on the recurrence takes."""

    g: Array | None
    beta: Array | None
    lam: Array | None
    x: Array | None
    cu_seqlens: Array | None
    scale: float | None
    l2norm: bool
    rule: Rule
    head_map: HeadMap
    state_layout: StateLayout
    method: Method
    chunk: int
    variant: Variant
    threads: int
    alpha: Array | None
    a: Array | None
    a_log: Array | None
    dt_bias: Array | None
    beta_logit: Array | None
    lam_logit: Array | None
    beta_max: float
    lower_bound: float | None
    out_dtype: Any
    batch_invariant: bool
    precision: Precision


class PoolKeywords(TypedDict, total=False):
    """The further keywords of `advance`."""

    slots: Array | None
    initial_slots: Array | None
    snapshot_slots: Array | None
    commit: Array | None
    padding_slot: int | None
    snapshots: Array | None
    snapshot_every: int
    out: Array | None
    source: Array | None


def bad(argument: str, expected: str, got: object) -> Error:
    return Error(f"{argument}: expected {expected}, got {got}")


def tensors_of(call: Call, more: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that are given, by name."""
    named = {name: getattr(call, name) for name in TENSORS}
    named.update({name: value for name, value in more.items() if name in _ARRAYS})
    return {name: value for name, value in named.items() if value is not None}


def require_arrays(call: Call, kind: type, description: str, **more: Any) -> None:
    """A mixture of NumPy and torch would lose gradients without a word."""
    for name, value in tensors_of(call, more).items():
        if not isinstance(value, kind):
            raise bad(name, f"{description}, as q is", type(value).__name__)


def as_targets(gradients: Mapping[str, Any]) -> dict[str, Any]:
    """From the names of inputs to the keywords that say where their gradients go."""
    return {f"grad_{name}": gradient for name, gradient in gradients.items()}


def token_range(call: Call, begin: int, end: int) -> Call:
    """The call on tokens [begin, end) of each row."""
    given = tensors_of(call, {})
    return call._replace(**{name: given[name][:, begin:end] for name in PER_TOKEN if name in given})


def shape_of(name: str, array: Any, symbols: str, rank: int) -> Any:
    shape = getattr(array, "shape", None)
    if shape is None:
        raise bad(name, symbols, "none" if array is None else f"a {type(array).__name__}")
    if len(shape) != rank:
        raise bad(name, symbols, list(shape))
    return shape


def result_shapes(call: Call) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the output and of the final state."""
    batch, tokens, query_heads, key_dim = shape_of("q", call.q, "[B, T, Hq, K]", 4)
    _, _, heads, value_dim = shape_of("v", call.v, "[B, T, Hv, V]", 4)
    sequences = batch
    if call.cu_seqlens is not None:
        sequences = max(shape_of("cu_seqlens", call.cu_seqlens, "[N + 1]", 1)[0] - 1, 0)
    out = (batch, tokens, max(query_heads, heads), value_dim)
    if call.state_layout == "vk":
        return out, (sequences, heads, value_dim, key_dim)
    return out, (sequences, heads, key_dim, value_dim)
