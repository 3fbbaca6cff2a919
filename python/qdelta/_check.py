"""The checker, for kernels written in Python."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from qdelta import _native
from qdelta._call import DIFFERENTIABLE, HeadMap, StateLayout, bad

# Other names that a kernel may have for a keyword: FLA's, and the Q-Delta authors'.
_ALIASES = {"lam": "lq", "l2norm": "use_qk_l2norm_in_kernel"}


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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """True if the kernel agrees. Print it for the cause and the remedy."""

    ok: bool
    diagnosis: str | None  #: the name of a known mistake, "unknown" or "exception"
    wrong: str | None  #: the first tensor that disagrees: "o", "final_state", "grad_q", ...
    errors: Mapping[str, float]  #: the relative error of each tensor
    cases: int  #: how many were run
    failure: Mapping[str, Any] | None  #: the smallest failing case, as keywords of `forward`
    text: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text.rstrip()


class _Adapter:
    """Calls a kernel with its own kind of array and its own names for the keywords."""

    def __init__(self, kernel: Callable[..., Any], arrays: str, device: Any) -> None:
        self.kernel = kernel
        self.torch = arrays == "torch"
        self.device = device
        try:
            self.parameters = dict(inspect.signature(kernel).parameters)
        except ValueError:  # A compiled function may have no signature.
            self.parameters = {}

    def name_of(self, keyword: str) -> str:
        alias = _ALIASES.get(keyword, keyword)
        return alias if alias in self.parameters else keyword

    def implied_support(self) -> Support:
        def takes(keyword: str) -> bool:
            return self.name_of(keyword) in self.parameters

        kinds = [parameter.kind for parameter in self.parameters.values()]
        if not kinds or (inspect.Parameter.VAR_KEYWORD in kinds and not any(map(takes, _GATES))):
            return Support()
        delta: Literal["gdn", "deltanet"] = "gdn" if takes("g") else "deltanet"
        return Support(
            rules=["qdelta" if takes("lam") else delta if takes("beta") else "linear"],
            decays=["head" if takes("g") else "none"],
            initial_state=takes("initial_state"),
            scale=takes("scale"),
            l2norm=takes("l2norm"),
            packed=takes("cu_seqlens"),
        )

    def convert(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        bf16 = value.dtype == np.uint16
        if self.torch:
            import torch

            tensor = torch.from_numpy(value).to(self.device)
            return tensor.view(torch.bfloat16) if bf16 else tensor
        if bf16:
            import ml_dtypes

            return value.view(ml_dtypes.bfloat16)
        return value

    def converted(self, case: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.convert(value) for name, value in case.items()}

    def call(self, case: Mapping[str, Any]) -> dict[str, Any]:
        keywords = {self.name_of(name): case[name] for name in case if name not in ("q", "k", "v")}
        for name in (*_GATES, "x", "initial_state", "cu_seqlens", "scale", "l2norm"):
            parameter = self.parameters.get(self.name_of(name))
            if parameter is not None and parameter.default is parameter.empty:
                keywords.setdefault(parameter.name, False if name == "l2norm" else None)
        if "output_final_state" in self.parameters:
            keywords["output_final_state"] = True
        results = self.kernel(case["q"], case["k"], case["v"], **keywords)
        out, final_state = results if isinstance(results, tuple | list) else (results, None)
        return {"out": out, "final_state": final_state}

    def forward(self, case: Mapping[str, Any]) -> dict[str, Any]:
        return _on_host(self.call(self.converted(case)))

    def backward(self, case: Mapping[str, Any], grad_out: Any, grad_state: Any) -> dict[str, Any]:
        import torch

        case = self.converted(case)
        names = [name for name in DIFFERENTIABLE if name in case]
        leaves = [case[name].requires_grad_() for name in names]
        with torch.enable_grad():
            results = self.call(case).values()
        pairs = [
            (result, self.convert(gradient).to(result.dtype))
            for result, gradient in zip(results, (grad_out, grad_state), strict=True)
            if result is not None and gradient is not None
        ]
        outputs, incoming = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True)
        return _on_host(dict(zip(names, found, strict=True)))


_GATES = ("g", "beta", "lam")


def _on_host(results: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: result.detach().cpu() if hasattr(result, "detach") else result
        for name, result in results.items()
    }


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
    **supports: Any,
) -> Report:
    """Runs a kernel on seeded cases, shrinks the first that fails, and names the mistake.

    The kernel is called as `qdelta.forward` is, with only the keywords that a case needs, and
    returns the output or (output, final_state). The names of its parameters say which rule it
    computes and what else it takes; FLA's names are understood too.

    Args:
        arrays, device: what to give the kernel.
        gradients: judge those that torch's autograd gives as well.
        tolerance: the relative error allowed; by default it follows from the types and the input.
        chunk: the kernel's chunk size, if it is an unusual one.
        save_to: where to write a failure, as a case file for the `qdelta` program.
        supports: fields of `Support`, which override what the parameters imply.
    """
    if not callable(kernel):
        raise bad("kernel", "a function", type(kernel).__name__)
    if arrays not in ("numpy", "torch"):
        raise bad("arrays", "one of numpy, torch", repr(arrays))
    if arrays == "numpy" and (gradients or str(device) != "cpu"):
        raise bad("arrays", "torch, for gradients or a device", repr(arrays))
    adapter = _Adapter(kernel, arrays, device)
    fields = _native.check(
        adapter.forward,
        adapter.backward if gradients else None,
        dataclasses.replace(adapter.implied_support(), **supports),
        cases,
        seed,
        tolerance,
        chunk,
        "" if save_to is None else os.fspath(save_to),
    )
    if fields["failure"] is not None:
        fields["failure"] = adapter.converted(fields["failure"])
    return Report(**fields)


def assert_correct(kernel: Callable[..., Any], **options: Any) -> None:
    """`check` for a pytest test: raises AssertionError with the report if the kernel disagrees."""
    __tracebackhide__ = True
    report = check(kernel, **options)
    if not report:
        raise AssertionError(report.text)
