"""The arguments of one run of the recurrence, in the form that the extension reads."""

from typing import Any, Literal, NamedTuple, Protocol, TypedDict, TypeVar

from qdelta._native import Error

Rule = Literal["auto", "linear", "deltanet", "gdn", "qdelta"]
HeadMap = Literal["interleaved", "tiled"]
StateLayout = Literal["kv", "vk"]
Method = Literal["auto", "recurrent", "chunked", "reference"]
Variant = Literal["none", "transposed-gram"]


class Array(Protocol):
    """A NumPy array or a torch tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...


ArrayT = TypeVar("ArrayT", bound=Array)


class Call(NamedTuple):
    """See `qdelta.forward`. bindings/call.cpp reads the fields by position."""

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


# Parts of a Call, for `fields`.
DIFFERENTIABLE = slice(0, 8)
TENSORS = slice(0, 9)
OPTIONS = slice(9, 18)
RAW_GATES = slice(18, 24)


def fields(call: tuple[Any, ...], part: slice) -> tuple[Any, ...]:
    return call[part]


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


def bad(argument: str, expected: str, got: object) -> Error:
    return Error(f"{argument}: expected {expected}, got {got}")


def require_arrays(call: Call, kind: type, description: str, **others: Any) -> None:
    """A mixture of NumPy and torch would lose gradients without a word."""
    names = (*Call._fields[TENSORS], *Call._fields[RAW_GATES], *others)
    values = (*fields(call, TENSORS), *fields(call, RAW_GATES), *others.values())
    for name, value in zip(names, values, strict=True):
        if value is not None and not isinstance(value, kind):
            raise bad(name, f"{description}, as q is", type(value).__name__)


def shape_of(name: str, array: Any, symbols: str, rank: int) -> Any:
    if array is None:
        raise bad(name, symbols, "none")
    shape = array.shape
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
