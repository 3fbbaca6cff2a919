"""Calls a kernel under test with its own kind of array and its own names for the keywords."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

import numpy as np

from qdelta._call import DIFFERENTIABLE, PER_TOKEN, as_targets

# Other names that a kernel may have for a keyword: FLA's, vLLM's and the Q-Delta authors'.
_ALIASES = {
    "lam": "lq",
    "l2norm": "use_qk_l2norm_in_kernel",
    "a_log": "A_log",
    "beta_logit": "b",
}
_GATES = ("g", "beta", "lam")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

Arrays = Mapping[str, Any]
Results = tuple[Any, Any]


class RuleUnknown(BaseException):
    """Not an `Exception`, because the checker takes those for failures of the kernel."""


def parameters_of(kernel: Any, depth: int = 4) -> dict[str, Parameter]:
    """Those of the function behind any decorators that leave only (*args, **kwargs)."""
    try:
        own = dict(inspect.signature(kernel).parameters)
    except (TypeError, ValueError):  # A compiled function may have no signature.
        own = {}
    if depth == 0 or any(parameter.kind not in _VARIADIC for parameter in own.values()):
        return own
    if hasattr(kernel, "forward"):  # a torch module
        return parameters_of(kernel.forward, depth - 1)
    if not (inspect.isfunction(kernel) or inspect.ismethod(kernel)):
        return own
    enclosed = filter(callable, inspect.getclosurevars(kernel).nonlocals.values())
    found = [parameters_of(function, depth - 1) for function in enclosed]
    kernels = [parameters for parameters in found if len(parameters) >= 3]
    return kernels[0] if len({tuple(parameters) for parameters in kernels}) == 1 else own


def on_host(arrays: Arrays) -> dict[str, Any]:
    return {
        name: array.detach().cpu() if hasattr(array, "detach") else array
        for name, array in arrays.items()
    }


def _time_innermost(array: Any) -> Any:
    """The same values, with axis 1 innermost in memory, as transformers passes them."""
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def _with_raw_gates(case: Arrays, takes: Callable[[str], bool]) -> dict[str, Any]:
    """Inverts g = −exp(a_log) · softplus(a + dt_bias) and β = σ(beta_logit), in double."""
    raw = dict(case)
    with np.errstate(all="ignore"):
        if "g" in raw and takes("a_log") and not takes("g"):
            g = raw.pop("g")
            a_log = np.linspace(0, 2.5, g.shape[2], dtype=g.dtype)
            dt_bias = np.linspace(-2, 1, g[0, 0].size, dtype=g.dtype).reshape(g.shape[2:])
            softplus = -g / np.exp(a_log.astype(float)).reshape(-1, *[1] * (g.ndim - 3))
            a = np.clip(softplus + np.log(-np.expm1(-softplus)), -200, 1e30) - dt_bias
            raw |= {"a": a.astype(g.dtype), "a_log": a_log, "dt_bias": dt_bias}
        if "beta" in raw and takes("beta_logit"):
            beta = raw.pop("beta")
            logit = np.log(beta.astype(float)) - np.log1p(-beta.astype(float))
            raw["beta_logit"] = np.clip(logit, -100, 100).astype(beta.dtype)
    return raw


class Adapter:
    """For a kernel that is called as `qdelta.forward` is. The presets derive from it."""

    always_torch = False

    def __init__(
        self, kernel: Callable[..., Any], arrays: str, device: Any, *, asks_rule: bool
    ) -> None:
        self.kernel = kernel
        self.torch = self.always_torch or arrays == "torch"
        self.device = device
        self.parameters = parameters_of(kernel)
        self.takes_any = not self.parameters or any(
            parameter.kind is Parameter.VAR_KEYWORD for parameter in self.parameters.values()
        )
        self.withholds_state = False  #: it returned (output, None)
        self._asks_state = self.takes("output_final_state")
        self._asks_rule = asks_rule and not self._names_its_gates()

    def name_of(self, keyword: str) -> str:
        alias = _ALIASES.get(keyword, keyword)
        if keyword == "beta_logit" and "A_log" not in self.parameters:
            return keyword  # `b` is another tensor in other rules
        return alias if alias in self.parameters else keyword

    def takes(self, keyword: str) -> bool:
        return self.name_of(keyword) in self.parameters

    def takes_raw_gates(self) -> bool:
        return self.takes("beta_logit") or (self.takes("a_log") and not self.takes("g"))

    def _names_its_gates(self) -> bool:
        return not self.takes_any or self.takes_raw_gates() or any(map(self.takes, _GATES))

    def implied_support(self) -> dict[str, Any]:
        """Fields of `Support`."""
        if not self._names_its_gates():
            return {}
        decays = self.takes("g") or self.takes("a_log")
        delta = self.takes("beta") or self.takes("beta_logit")
        rule = "gdn" if decays else "deltanet"
        return {
            "rules": ["qdelta" if self.takes("lam") else rule if delta else "linear"],
            "decays": ["head" if decays else "none"],
            "initial_state": self.takes("initial_state"),
            "scale": self.takes("scale"),
            "l2norm": self.takes("l2norm"),
            "packed": self.takes("cu_seqlens"),
        }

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

    def converted(self, case: Arrays) -> dict[str, Any]:
        return {name: self.convert(value) for name, value in case.items()}

    def call(self, case: Arrays) -> Results:
        """From the keywords of `qdelta.forward` to the output, and the final state or None."""
        keywords = {self.name_of(name): value for name, value in case.items()}
        # They go by position, unless the kernel has these names further back.
        by_name = "q" in list(self.parameters)[1:] and self.takes("k") and self.takes("v")
        vectors = [] if by_name else [keywords.pop(name) for name in "qkv"]
        for name in (*_GATES, "x", "initial_state", "cu_seqlens", "scale", "l2norm"):
            parameter = self.parameters.get(self.name_of(name))
            if parameter is not None and parameter.default is parameter.empty:
                keywords.setdefault(parameter.name, False if name == "l2norm" else None)
        if self._asks_state:
            keywords["output_final_state"] = True
        results = self.kernel(*vectors, **keywords)
        if not isinstance(results, tuple | list):
            return results, None
        out, final_state = [*results, None][:2]
        if (
            final_state is None
            and self.takes_any
            and not (self._asks_state or self.withholds_state)
        ):
            return self._ask_for_state(case, out)
        self.withholds_state |= final_state is None and len(results) > 1
        return out, final_state

    def _ask_for_state(self, case: Arrays, out: Any) -> Results:
        """For a kernel whose `**keywords` may hide the usual switch."""
        self._asks_state = True
        try:
            return Adapter.call(self, case)
        except TypeError:
            self._asks_state, self.withholds_state = False, True
            return out, None

    def _laid_out(self, case: Arrays, strided: bool) -> dict[str, Any]:
        case = _with_raw_gates(case, self.takes)
        if strided:
            case |= {name: _time_innermost(case[name]) for name in PER_TOKEN if name in case}
        if strided and "initial_state" in case:
            case["initial_state"] = case["initial_state"].swapaxes(2, 3).copy().swapaxes(2, 3)
        return self.converted(case)

    def _require_qdelta(self, case: Arrays) -> None:
        """A kernel whose parameters name no gate is taken for Q-Delta only if it heeds λ."""
        try:
            outputs = [
                on_host({"out": self.call(self._laid_out(_copied(case) | changed, False))[0]})[
                    "out"
                ]
                for changed in ({}, {"lam": 0 * case["lam"]})
            ]
            one, other = (np.asarray(o.double() if self.torch else o, float) for o in outputs)
        except Exception as error:
            raise RuleUnknown(f"as Q-Delta it raises {error!r}") from error
        if np.linalg.norm(one - other) <= 1e-3 * np.linalg.norm(one):
            raise RuleUnknown("its output does not depend on lam")

    def forward(self, case: Arrays, strided: bool) -> dict[str, Any]:
        if self._asks_rule and "lam" in case:
            self._asks_rule = False
            self._require_qdelta(case)
        out, final_state = self.call(self._laid_out(case, strided))
        return on_host({"out": out, "final_state": final_state})

    def backward(
        self, case: Arrays, strided: bool, grad_out: Any, grad_state: Any
    ) -> dict[str, Any]:
        import torch

        case = self._laid_out(case, strided)
        names = [name for name in DIFFERENTIABLE if name in case]
        leaves = [case[name].requires_grad_() for name in names]
        with torch.enable_grad():
            results = self.call(case)
        pairs = [
            (result, self.convert(_time_innermost(given) if strided else given).to(result.dtype))
            for result, given in zip(results, (grad_out, grad_state), strict=True)
            if result is not None and given is not None
        ]
        outputs, incoming = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True)
        return on_host(as_targets(dict(zip(names, found, strict=True))))


def _copied(case: Arrays) -> dict[str, Any]:
    """A kernel may write to what it is given."""
    return {name: a.copy() if isinstance(a, np.ndarray) else a for name, a in case.items()}
