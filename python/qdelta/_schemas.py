"""The arguments of the torch operators.

Exported programs hold these schemas, so a new argument goes last, with a default.
"""

from collections.abc import Sequence
from typing import Any

from qdelta._call import TENSORS, Call, bad

# Each operator starts with the first fields of a Call, in their order.
CALL = {
    "q": "Tensor",
    "k": "Tensor",
    "v": "Tensor",
    "g": "Tensor?",
    "beta": "Tensor?",
    "lam": "Tensor?",
    "x": "Tensor?",
    "initial_state": "Tensor?",
    "cu_seqlens": "Tensor?",
    "scale": "float?",
    "l2norm": "bool",
    "rule": "str",
    "head_map": "str",
    "state_layout": "str",
    "method": "str",
    "chunk": "int",
    "variant": "str",
    "threads": "int",
}
# Then come its own arguments, and then these fields, which came later.
_LATER = {"batch_invariant": "bool=False", "precision": 'str="auto"'}
FORWARD = {"final_state": "bool", "out_dtype": "ScalarType?=None", **_LATER}
BACKWARD = {"grad_out": "Tensor?", "grad_state": "Tensor?", "wanted": "bool[]", **_LATER}
ADVANCE = {
    "slots": "Tensor?",
    "snapshots": "Tensor(b!)?",
    "snapshot_every": "int",
    "out": "Tensor(c!)",
    "initial_slots": "Tensor?=None",
    "snapshot_slots": "Tensor?=None",
    "commit": "Tensor?=None",
    "padding_slot": "int?=None",
    "source": "Tensor?=None",
    **_LATER,
}

#: The tensors that a backward pass keeps of the forward call. They are a Call's first fields.
SAVED = tuple(name for name in CALL if name in TENSORS)
_FLAGS = tuple(name for name, default in Call._field_defaults.items() if default is False)


def schema(own: dict[str, str], results: str, in_place: bool = False) -> str:
    declared = []
    for name, kind in (CALL | own).items():
        kind, equals, default = kind.partition("=")
        if in_place and name == "initial_state":
            kind, name = "Tensor(a!)", "state"
        declared.append(f"{kind} {name}{equals}{default}")
    return f"({', '.join(declared)}) -> {results}"


def join(own: dict[str, str], call: Call, **more: Any) -> list[Any]:
    """An operator's arguments, from a Call and the rest by name."""
    named = {name: more[name] if name in more else getattr(call, name) for name in (*CALL, *own)}
    for name in _FLAGS:
        if isinstance(named[name], str):
            raise bad(name, "True or False", repr(named[name]))
        named[name] = bool(named[name])
    return list(named.values())


def split(own: dict[str, str], arguments: Sequence[Any]) -> tuple[Call, dict[str, Any]]:
    """The inverse. The dispatcher leaves defaults off the end."""
    more = dict(zip(own, arguments[len(CALL) :], strict=False))
    later = {name: more.pop(name) for name in ("out_dtype", *_LATER) if name in more}
    return Call(*arguments[: len(CALL)], **later), more
