"""What a patch will replace, and what it tells the user."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

#: The calls that qdelta has served in this process, by library.
served: Counter[str] = Counter()
#: The precision that each patch of transformers has asked for. The last one counts.
precisions: list[str] = []
_warned: set[str] = set()


@dataclass
class Plan:
    version: str  #: the library's
    #: The stock function and ours, by the module and the name under which layers look it up.
    replacements: dict[tuple[ModuleType, str], tuple[Function, Function]] = field(
        default_factory=dict
    )
    models: set[str] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)
    precision: str = "auto"

    @contextlib.contextmanager
    def skipping_on_error(self, name: str, reason: str) -> Iterator[None]:
        """Other people's code can raise anything, and must not keep the rest from being patched."""
        try:
            yield
        except Exception as error:
            self.skipped[name] = f"{reason} ({error!r})"


def warn_once(message: str) -> None:
    """Python's own record of warnings is cleared whenever a library changes a filter."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=4)
