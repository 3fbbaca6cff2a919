"""The options that FLA's functions share."""

import sys
import warnings
from typing import Any

from qdelta._call import StateLayout

#: The tokens between two intermediate states, unless `chunk_size` says otherwise.
CHUNK_SIZE = 64


def refuse(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"qdelta.fla does not implement {name}")


def _warn_of_old_name() -> None:
    # torch.compile cannot trace a warning.
    if "torch" not in sys.modules or not sys.modules["torch"].compiler.is_compiling():
        message = "`transpose_state_layout` is deprecated: pass `state_v_first` instead."
        warnings.warn(message, DeprecationWarning, stacklevel=4)


def take_keywords(keywords: dict[str, Any] | None, state_v_first: bool = False) -> StateLayout:
    """Deals with what FLA takes through **kwargs, and returns the layout of the states."""
    if keywords:
        refuse(head_first=keywords.pop("head_first", None))
        if "transpose_state_layout" in keywords:
            _warn_of_old_name()
            state_v_first = keywords.pop("transpose_state_layout") or state_v_first
        # These two change only speed and rounding.
        keywords.pop("chunk_size", None)
        keywords.pop("cu_seqlens_cpu", None)
        if keywords:
            raise TypeError(f"unexpected keyword argument {', '.join(map(repr, keywords))}")
    return "vk" if state_v_first else "kv"
