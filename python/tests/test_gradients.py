"""Autograd, and `qdelta.backward`."""

import math

import pytest
import torch
from support import RULES, as_numpy, assert_near, gradients, leaves, make_case, oracle, single
from torch.autograd import forward_ad

import qdelta


@pytest.mark.parametrize("rule", RULES)
def test_gradcheck(rule):
    case = leaves(make_case(rule, heads=(1, 1, 2), dims=(3, 2), bounds=[0, 4, 4, 5]))
    bounds = case.pop("cu_seqlens")

    def function(*tensors):
        inputs = dict(zip(case, tensors, strict=True))
        return qdelta.forward(**inputs, cu_seqlens=bounds, l2norm=True, chunk=3)

    assert torch.autograd.gradcheck(function, tuple(case.values()))


@pytest.mark.parametrize("method", ["auto", "recurrent", "reference"])
@pytest.mark.parametrize("rule", RULES)
def test_against_autograd_through_the_token_loop(rule, method):
    case = single(make_case(rule, tokens=37, heads=(2, 2, 4)))
    got = gradients(qdelta.forward, case | {"method": method})
    assert_near(got, gradients(oracle, case), 1e-5)


@pytest.mark.parametrize("rule", ["qdelta", "kda"])
def test_at_a_gate_of_minus_infinity(rule):
    case = single(make_case(rule, tokens=37))
    case["g"][:, [3, 16]] = -math.inf
    assert_near(gradients(qdelta.forward, case), gradients(oracle, case), 1e-5)


def test_bf16_gradients_repeat_bit_for_bit():
    case = single(make_case(tokens=40, heads=(2, 2, 4)))
    case |= {name: case[name].bfloat16() for name in "qkv"}
    got = gradients(qdelta.forward, case)
    assert (got["q"].dtype, got["g"].dtype) == (torch.bfloat16, torch.float32)
    assert_near(got, gradients(oracle, case), 8e-3)
    assert_near(gradients(qdelta.forward, case | {"threads": 1}), got, 0)


@pytest.mark.parametrize("result", [0, 1])
def test_one_result_and_one_input(result):
    case = make_case()
    k = case["k"].requires_grad_()
    got, want = (
        torch.autograd.grad(function(**case)[result].sum(), k)
        for function in (qdelta.forward, oracle)
    )
    assert_near(got, want, 1e-12)


@pytest.mark.parametrize("kind", [dict, as_numpy], ids=["torch", "numpy"])
def test_backward_without_autograd(kind):
    case = make_case()
    case["beta"] = case["beta"][..., :1]
    inputs = leaves(case)
    results = oracle(**inputs)
    incoming = [torch.randn_like(result) for result in results]
    want = torch.autograd.grad(results, list(inputs.values()), incoming)
    given = {"grad_out": incoming[0], "grad_final_state": incoming[1]}
    assert_near(qdelta.backward(**kind(case | given)), dict(zip(case, want, strict=True)), 1e-12)
    with pytest.raises(qdelta.Error, match=r"^alpha: expected none"):
        qdelta.backward(**kind(case | given | {"g": None, "alpha": case["g"]}))


def test_autocast_leaves_the_gates_and_the_state_alone():
    case = single(make_case())
    want = qdelta.forward(**case), gradients(qdelta.forward, case)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near((qdelta.forward(**case), gradients(qdelta.forward, case)), want, 0)


def test_only_the_inputs_are_saved():
    case, saved = leaves(make_case()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        qdelta.forward(**case)
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in case.values()}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
def test_derivatives_that_we_lack_are_refused():
    case = leaves(make_case())
    (first,) = torch.autograd.grad(qdelta.forward(**case)[0].sum(), case["k"], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        first.sum().backward()
    case = make_case()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        qdelta.forward(**case | {"v": forward_ad.make_dual(case["v"], case["v"].clone())})
