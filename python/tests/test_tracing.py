"""Calls that are traced, transformed or given odd tensors: the right result, or a clear error."""

import numpy as np
import pytest
import torch
from support import as_numpy, assert_near, each, gradients, leaves, make_case, oracle, single
from torch.autograd import forward_ad
from torch.func import functionalize, jacfwd, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import qdelta
from qdelta._call import Call
from qdelta._schemas import FORWARD, join

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|the trace|performance drop)")


def by_forward(**case):
    return qdelta.forward(**case)[0]


def by_advance(initial_state, **case):
    return qdelta.advance(initial_state.clone(), **case)


def by_backward(**case):
    return qdelta.backward(**case, grad_out=case["v"])["k"]


def by_fla(lam, **case):
    return qdelta.fla.chunk_qdelta_rule(**case, lq=lam)[0]


def by_operator(**case):
    return qdelta.ops.forward(*join(FORWARD, Call(**case), final_state=False))[0]


def by_trace(**case):
    return qdelta.trace(**case).error_after


def by_memory(**case):
    return qdelta.memory.Run(**case).head(0).outputs()


ENTRIES = [by_forward, by_advance, by_backward, by_fla]
TRACERS = {
    "make_fx": lambda f, example: make_fx(f)(*example),
    "pre_dispatch": lambda f, example: make_fx(f, pre_dispatch=True)(*example),
    "fake": lambda f, example: make_fx(f, tracing_mode="fake")(*example),
}


def small_case():
    return make_case(batch=1, tokens=5, dims=(4, 3))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_traced_call_follows_its_inputs(entry, tracer):
    first, second = small_case(), small_case()

    def function(*tensors):
        return entry(**dict(zip(first, tensors, strict=True)))

    traced = TRACERS[tracer](function, tuple(first.values()))
    assert_near(traced(*second.values()), entry(**second), 1e-13)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript tracer")
@pytest.mark.parametrize("entry", [by_forward, by_advance])
def test_torchscripts_tracer(entry):
    case = small_case()
    traced = torch.jit.trace(lambda v: entry(**case | {"v": v}), case["v"])
    assert_near(traced(case["v"] + 1), entry(**case | {"v": case["v"] + 1}), 1e-13)


def test_a_dispatch_mode_sees_a_backward_pass_alone():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    seen, loss = [], by_forward(**leaves(small_case())).sum()
    with Names():
        loss.backward()
    assert "qdelta::backward" in seen


def test_transforms():
    case, values = small_case(), torch.randn(3, 1, 5, 2, 3, dtype=torch.float64)
    want = torch.stack([oracle(**case | {"v": v})[0] for v in values])
    assert_near(vmap(lambda v: by_forward(**case | {"v": v}))(values), want, 1e-13)
    assert_near(functionalize(by_forward)(**case), oracle(**case)[0], 1e-13)


@pytest.mark.parametrize("entry", [*ENTRIES, by_operator])
def test_tangents_are_refused_at_any_depth(entry):
    case, one = small_case(), torch.ones((), dtype=torch.float64)

    def function(v, weight):
        return (weight * entry(**case | {"v": v})).sum()

    with pytest.raises(NotImplementedError, match="forward-mode"):
        jvp(function, (case["v"], one), (case["v"], one))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        jacfwd(jacfwd(function, argnums=1), argnums=0)(case["v"], one)


def test_a_call_without_tangents_is_a_constant_to_forward_mode():
    case, one = small_case(), torch.ones((), dtype=torch.float64)
    got = jacfwd(lambda w: w * by_forward(**case | {"v": 2 * case["v"]}))(one)
    assert_near(got, oracle(**case | {"v": 2 * case["v"]})[0], 1e-13)


def test_the_gradients_of_torch_func_are_refused_by_name():
    case = small_case()

    def loss(k):
        return by_forward(**case | {"k": k}).sum()

    for transform in (torch.func.grad, torch.func.jacrev):
        with pytest.raises(NotImplementedError, match=r"use torch\.autograd"):
            transform(loss)(case["k"])


def test_autograd_follows_a_call_under_vmap():
    case = leaves(small_case())
    out = vmap(lambda v: by_forward(**case | {"v": v}))(case["v"][None])
    got, want = (torch.autograd.grad(o.sum(), case["k"]) for o in (out, oracle(**case)[0]))
    assert_near(got, want, 1e-12)


def test_a_tangent_on_an_incoming_gradient_is_refused():
    case = leaves(small_case())
    out = by_forward(**case)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.autograd.grad(out, case["k"], forward_ad.make_dual(out.detach(), out.detach() + 1))


@pytest.mark.parametrize("name", ["k", "v", "g", "initial_state"])
@pytest.mark.parametrize("entry", [*ENTRIES, by_operator, by_trace])
def test_one_tensor_on_the_meta_device_is_refused(entry, name):
    class Subclass(torch.Tensor):
        pass

    case = small_case()
    case[name] = case[name].to("meta")
    for q in (case["q"], case["q"].as_subclass(Subclass), case["q"].clone().requires_grad_()):
        try:
            result = entry(**case | {"q": q})
        except (qdelta.Error, RuntimeError) as error:
            assert "meta" in str(error) or "has no gradient" in str(error)  # noqa: PT017
        else:
            assert result.is_meta


def test_a_meta_query_does_not_skip_the_write_to_a_real_pool():
    case = each(make_case(state=False), lambda tensor: tensor.to("meta"))
    with pytest.raises(qdelta.Error, match=r"^q: expected .* meta"):
        qdelta.advance(torch.zeros(2, 2, 8, 6), **case)


def negated_lazily(tensor):
    return torch.complex(tensor, -tensor).conj().imag


@pytest.mark.parametrize("entry", [*ENTRIES, by_operator, by_trace, by_memory])
def test_tensors_that_are_negated_lazily(entry):
    case = small_case()
    for name in case:
        assert_near(entry(**case | {name: negated_lazily(case[name])}), entry(**case), 1e-13, name)


def test_a_pool_that_is_negated_lazily_is_refused():
    case = small_case()
    with pytest.raises(qdelta.Error, match=r"^state: .*negates lazily"):
        qdelta.advance(negated_lazily(case.pop("initial_state")), **case)


def test_zeros_that_have_no_memory():
    case = leaves(small_case())
    out, state = qdelta.forward(**case)
    zeros = torch._efficientzerotensor(out.shape, dtype=out.dtype)
    want = torch.autograd.grad(oracle(**case)[1].sum(), case["k"])
    got = torch.autograd.grad((out, state), case["k"], (zeros, torch.ones_like(state)))
    assert_near(got, want, 1e-12)


@pytest.mark.parametrize("others", [dict, leaves])
def test_a_tensor_where_a_number_goes_gets_a_gradient(others):
    def judge(beta_logit, beta_max, **case):
        return oracle(**case, beta=beta_max * beta_logit.sigmoid())

    case = others(small_case())
    case["beta_logit"] = case.pop("beta")
    numbers = {n: torch.nn.Parameter(torch.tensor(0.7).double()) for n in ("scale", "beta_max")}
    got, want = (
        torch.autograd.grad(f(**case, **numbers)[0].square().sum(), list(numbers.values()))
        for f in (qdelta.forward, judge)
    )
    assert_near(got, want, 1e-12)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_traced_scale_is_no_constant(entry):
    case = small_case()
    traced = make_fx(lambda scale: entry(**case, scale=scale))(torch.tensor(1.0))
    assert_near(traced(torch.tensor(0.25)), entry(**case, scale=0.25), 1e-13)


def test_advance_refuses_a_scale_that_needs_a_gradient():
    with pytest.raises(RuntimeError, match="has no gradient"):
        by_advance(**small_case(), scale=torch.nn.Parameter(torch.tensor(0.5)))


def half_case():
    case = single(make_case())
    case["initial_state"] *= 1e7
    return case | {name: case[name].half() for name in "qkv"}


def test_the_type_of_the_output():
    case = half_case()
    want = oracle(**case)
    assert not qdelta.forward(**case)[0].isfinite().all()
    assert_near(qdelta.forward(**case, out_dtype=torch.float32), want)
    assert_near(qdelta.forward(**as_numpy(case), out_dtype=np.float32), want)
    assert_near(by_advance(**case, out_dtype=torch.float32), want[0])
    for entry in (by_forward, by_advance):
        compiled = torch.compile(entry, backend="aot_eager", fullgraph=True)
        assert_near(compiled(**case, out_dtype=torch.float32), want[0])


def test_gradients_through_a_wider_output():
    case = single(make_case())
    case |= {name: case[name].bfloat16() for name in "qkv"}
    got = gradients(qdelta.forward, case | {"out_dtype": torch.float32})
    assert_near(got["g"], gradients(oracle, case)["g"], 1e-5)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (dict, torch.int32),
        (dict, np.float32),
        (dict, torch.bool),
        (leaves, "float32"),
        (as_numpy, torch.float32),
        (as_numpy, np.complex64),
    ],
)
def test_a_bad_type_for_the_output(kind, dtype):
    with pytest.raises(qdelta.Error, match=r"^out_dtype: expected float64"):
        qdelta.forward(**kind(small_case()), out_dtype=dtype)
