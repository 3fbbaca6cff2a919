"""Puts our kernels in place of the functions that the layers of transformers and FLA call."""

import threading
from dataclasses import replace
from types import ModuleType
from typing import Any, Literal, Self

from qdelta._call import bad
from qdelta._patch._plan import Plan, precisions, served, warn_once

_lock = threading.RLock()
_patches: dict[str, list["Patch"]] = {"transformers": [], "fla": []}
_originals: dict[str, dict[tuple[ModuleType, str], Any]] = {"transformers": {}, "fla": {}}


class Patch:
    """A patch of one library. Its stock code is back once every patch of it is undone."""

    def __init__(self, library: str, plan: Plan) -> None:
        self._library, self._plan = library, plan
        self._served_at_start = served[library]
        self._served_at_end: int | None = None

    @property
    def models(self) -> tuple[str, ...]:
        """The models of transformers, or the layers of FLA, that run on qdelta."""
        return tuple(sorted(self._plan.models))

    @property
    def skipped(self) -> dict[str, str]:
        """The functions that stay on stock code whatever their arguments, each with the reason."""
        return dict(self._plan.skipped)

    @property
    def calls(self) -> int:
        """The calls of a recurrence that qdelta has served. A compiled one counts when traced."""
        end = served[self._library] if self._served_at_end is None else self._served_at_end
        return end - self._served_at_start

    def undo(self) -> None:
        with _lock:
            patches = _patches[self._library]
            if self in patches:
                patches.remove(self)
                self._served_at_end = served[self._library]
                _note_precisions()
            if not patches:
                for (module, name), original in _originals[self._library].items():
                    setattr(module, name, original)
                _originals[self._library].clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        undone = "" if self._served_at_end is None else ", undone"
        skipped = f"; left on stock code: {', '.join(self.skipped)}" if self.skipped else ""
        return (
            f"<qdelta's patch of {self._library}{undone}: {self.calls} calls served; "
            f"covers {', '.join(self.models)}{skipped}>"
        )


def _note_precisions() -> None:
    precisions[:] = [patch._plan.precision for patch in _patches["transformers"]]


def _apply(library: str, plan: Plan) -> Patch:
    reasons = "; ".join(f"{name} {reason}" for name, reason in plan.skipped.items())
    if not plan.models:
        reasons = reasons or "no layer calls a function that it knows"
        raise RuntimeError(f"qdelta has patched nothing in {library} {plan.version}: {reasons}")
    if reasons:
        warn_once(f"qdelta leaves part of {library} {plan.version} on stock code: {reasons}")
    with _lock:
        for (module, name), (stock, replacement) in plan.replacements.items():
            _originals[library][module, name] = stock
            setattr(module, name, replacement)
        _patches[library].append(Patch(library, plan))
        _note_precisions()
        return _patches[library][-1]


def _undo_all(library: str) -> None:
    with _lock:
        for patch in list(_patches[library]):
            patch.undo()


def patch_transformers(*, precision: Literal["auto", "bf16"] = "auto") -> Patch:
    """Runs the linear attention of transformers' models on qdelta, loaded already or not.

    It lasts until `unpatch_transformers()` or the result's `undo()`, or to the end of a `with`
    block. A function or a call that qdelta cannot serve stays on stock code, with one warning.

    Args:
        precision: with "bf16", a bf16 model on a CPU that has a matrix unit multiplies in bf16 on
            prompts. Of nested patches, the latest decides.
    """
    if precision not in ("auto", "bf16"):
        raise bad("precision", '"auto" or "bf16"', repr(precision))
    from qdelta._patch._transformers import plan

    return _apply("transformers", replace(plan(), precision=precision))


def unpatch_transformers() -> None:
    """Undoes every patch of transformers."""
    _undo_all("transformers")


def patch_fla() -> Patch:
    """Runs the layers and models of flash-linear-attention on qdelta, without a GPU too.

    It lasts, and warns, as `patch_transformers` does.
    """
    from qdelta._patch._fla import plan

    return _apply("fla", plan())


def unpatch_fla() -> None:
    """Undoes every patch of flash-linear-attention."""
    _undo_all("fla")
