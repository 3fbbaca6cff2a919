"""The checker, for kernels written in Python."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from qdelta import _native
from qdelta._call import HeadMap, StateLayout, bad
from qdelta._check_adapter import RuleUnknown
from qdelta._check_presets import PRESETS, Preset

Verdict = Literal["agrees", "disagrees", "cannot tell"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Support:
    """What a kernel takes. It is given nothing else."""

    rules: Sequence[Literal["linear", "deltanet", "gdn", "qdelta"]] = ("qdelta",)
    decays: Sequence[Literal["none", "head", "key"]] = ("head",)
    dtypes: Sequence[Literal["float64", "float32", "float16", "bfloat16"]] = ("float32",)
    key_dims: Sequence[int] = ()  #: any, if empty
    value_dims: Sequence[int] = ()
    head_maps: Sequence[HeadMap] = ("interleaved",)
    state_layouts: Sequence[StateLayout] = ("kv",)
    initial_state: bool = True
    scale: bool = False
    l2norm: bool = False
    packed: bool = False  #: cu_seqlens, with empty sequences among them
    grouped_values: bool = False  #: value heads that share a query and key head
    grouped_queries: bool = False  #: query heads that share a state
    x: bool = False
    hard_inputs: bool = True  #: g = −∞, identical keys and the like
    strided: bool = True  #: arrays whose innermost axis is time
    skip: Sequence[str] = ()  #: kinds of input to leave out, as the report names them
    lengths: Sequence[int] = ()  #: that a sequence may have; any, if empty


class KindReport(NamedTuple):
    """What a kernel made of one kind of input."""

    verdict: Verdict
    diagnosis: str | None
    cases: int
    error: float  #: the largest relative error of any tensor
    tensor: str | None  #: the one with that error


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """True if the kernel agrees. Print it for the cause and the remedy."""

    ok: bool
    diagnosis: str | None  #: if it disagrees: the name of a mistake, "unknown" or "exception"
    wrong: str | None  #: the first tensor that disagrees: "o", "final_state", "grad_q", ...
    errors: Mapping[str, float]  #: the relative error of each tensor
    cases: int  #: how many were run
    failure: Mapping[str, Any] | None  #: the smallest failing case, as keywords of `forward`
    text: str
    term: str | None = None  #: the term of the chunk equations at fault: "A", "P", ...
    reason: str | None = None  #: why the check cannot tell
    tolerances: Mapping[str, float] = dataclasses.field(default_factory=dict)
    original_errors: Mapping[str, float] = dataclasses.field(default_factory=dict)  #: unshrunk
    kinds: Mapping[str, KindReport] = dataclasses.field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        return "agrees" if self.ok else "disagrees" if self.diagnosis else "cannot tell"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text.rstrip()


def check(
    kernel: Callable[..., Any],
    *,
    arrays: Literal["numpy", "torch"] = "numpy",
    device: Any = "cpu",
    gradients: bool = False,
    cases: int = 60,
    seed: int = 0,
    tolerance: float | None = None,
    chunk: int = 0,
    save_to: str | os.PathLike[str] | None = None,
    preset: Preset | None = None,
    **supports: Any,
) -> Report:
    """Runs a kernel on seeded cases of each kind, shrinks the first to fail, and names the mistake.

    The kernel is called as `qdelta.forward` is, with only the keywords that a case needs, and
    returns the output or (output, final_state). The names of its parameters say which rule it
    computes and what else it takes; FLA's names are understood too. Where they do not say,
    and its output does not depend on `lam`, it has to be given `rules`.

    Args:
        arrays, device: what to give the kernel.
        gradients: judge those that torch's autograd gives as well.
        tolerance: the relative error allowed; by default it follows from the types and the input.
        chunk: the kernel's chunk size, if it is an unusual one.
        save_to: where to write a failure, as a case file for the `qdelta` program.
        preset: call the kernel as this library's are called, or with heads before tokens.
        supports: fields of `Support`, which override what the parameters imply.
    """
    if not callable(kernel):
        raise bad("kernel", "a function", type(kernel).__name__)
    if arrays not in ("numpy", "torch"):
        raise bad("arrays", "one of numpy, torch", repr(arrays))
    if preset not in PRESETS:
        raise bad("preset", f"one of {', '.join(filter(None, PRESETS))}", repr(preset))
    adapter = PRESETS[preset](kernel, arrays, device, asks_rule="rules" not in supports)
    if not adapter.torch and (gradients or str(device) != "cpu"):
        raise bad("arrays", "torch, for gradients or a device", repr(arrays))
    if gradients and adapter.takes_raw_gates():
        raise bad("gradients", "False, for a kernel that takes raw gates", True)
    support = Support(**adapter.implied_support() | supports)
    if adapter.takes("beta_logit") and not isinstance(support.skip, str):  # σ stays below 1
        support = dataclasses.replace(support, skip=[*support.skip, "reflecting-keys"])
    path = "" if save_to is None else os.fspath(save_to)
    try:
        fields = _native.check(adapter, gradients, support, cases, seed, tolerance, chunk, path)
    except RuleUnknown as unknown:
        wanted = "the kernel's rule, such as ['gdn'], because its parameters do not name its gates"
        raise bad("rules", wanted, f"none, and {unknown}") from unknown.__cause__
    fields["kinds"] = {name: KindReport(*row) for name, row in fields["kinds"].items()}
    if fields["failure"] is not None:
        fields["failure"] = adapter.converted(fields["failure"])
    return Report(**fields)


def assert_correct(kernel: Callable[..., Any], **options: Any) -> None:
    """`check` for a pytest test: raises AssertionError with the report unless it agrees."""
    __tracebackhide__ = True
    report = check(kernel, **options)
    if not report:
        raise AssertionError(report.text)
