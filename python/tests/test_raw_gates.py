"""Gates that saturate, under autograd."""

import math

import pytest
import torch
from support import (
    assert_near,
    assert_padding_is_not_read,
    gradients,
    leaves,
    make_case,
    oracle,
    single,
)
from torch.nn.functional import softplus

import qdelta
from qdelta.fla import chunk_kda, fused_recurrent_gated_delta_rule


def kda(lower_bound):
    return lambda a, a_log, **case: chunk_kda(
        g=a, A_log=a_log, **case, use_gate_in_kernel=True, lower_bound=lower_bound,
        output_final_state=True,
    )  # fmt: skip


def on_top_of_key_decay(a, a_log, **case):
    return fused_recurrent_gated_delta_rule(
        g=a, A_log=a_log, gk=torch.full_like(case["k"], -0.1), **case, use_gate_in_kernel=True,
        output_final_state=True,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("a", "a_log"),
    [(None, 90), (None, 1e4), (math.inf, 0), (-math.inf, 0), (1e30, 30), (-1e30, 90), (-300, 90)],
)
@pytest.mark.parametrize(
    "function", [qdelta.forward, kda(None), kda(-5.0)], ids=["forward", "kda", "bounded"]
)
def test_a_saturated_decay_has_no_gradient(function, a, a_log):
    case = single(make_case("kda"))
    case |= {"a": torch.randn_like(case.pop("g")), "dt_bias": torch.zeros(2, 8)}
    case |= {"a_log": torch.tensor([0.0, a_log])}
    if a is not None:
        case["a"][:, :, 1] = a
    found = gradients(function, case)
    assert all(gradient.isfinite().all() for gradient in found.values())
    assert found["a"][:, :, 0].any()
    for gradient in (found["a"][:, :, 1], found["a_log"][1], found["dt_bias"][1]):
        assert gradient.abs().max() < 1e-20


def test_a_huge_rate_and_a_tiny_step_make_an_ordinary_decay():
    case = make_case("gdn")
    case |= {"a": torch.randn_like(case.pop("g")) - 101, "a_log": torch.full((2,), 100.0)}

    def textbook(a, a_log, **others):
        return oracle(g=-a_log.double().exp() * softplus(a.double()), **others)

    case = single(case)
    assert_near(gradients(qdelta.forward, case), gradients(textbook, case), 1e-5)


@pytest.mark.parametrize("logit", [-math.inf, -200, 200, math.inf])
def test_saturated_logits_have_no_gradient(logit):
    case = single(make_case("qdelta"))
    case |= {f"{name}_logit": torch.full_like(case.pop(name), logit) for name in ("beta", "lam")}
    found = gradients(qdelta.forward, case)
    assert all(gradient.isfinite().all() for gradient in found.values())
    assert not found["beta_logit"].any()
    assert not found["lam_logit"].any()


@pytest.mark.parametrize("alpha", [0, 1e-44, 1e-38, 1e-20])
@pytest.mark.parametrize("method", ["recurrent", "chunked"])
def test_a_tiny_alpha_has_a_gradient_of_ordinary_size(method, alpha):
    case = single(make_case("gdn"))
    case["alpha"] = case.pop("g").exp()
    case["alpha"][:, 7] = alpha
    assert gradients(qdelta.forward, case | {"method": method})["alpha"].abs().max() < 100


@pytest.mark.parametrize("kind", [dict, leaves])
def test_the_bounded_gate_takes_the_same_with_and_without_autograd(kind):
    case = single(make_case("kda"))
    a, a_log = torch.randn_like(case.pop("g")), torch.randn(1, 1, 2, 1)
    for rate, given in ((1, {}), (a_log.exp(), {"a_log": a_log})):
        got = qdelta.forward(**kind(case), a=a, lower_bound=-5.0, **given)
        assert_near(got, oracle(**case, g=-5 * (rate * a).sigmoid()))
    for wrong in (
        {"lower_bound": -5.0},
        {"a": a, "lower_bound": 0.0},
        {"a": a, "lower_bound": -math.inf},
    ):
        with pytest.raises(qdelta.Error, match="lower_bound: expected"):
            qdelta.forward(**kind(case), **wrong)


@pytest.mark.parametrize(
    "function", [kda(torch.tensor(-5.0)), on_top_of_key_decay], ids=["tensor-bound", "gk"]
)
@pytest.mark.parametrize("a", [math.inf, -math.inf])
def test_gates_that_fla_computes_outside_the_kernel_saturate_too(function, a):
    case = single(make_case("gdn"))
    case |= {"a": case.pop("g"), "a_log": torch.zeros(2)}
    case["a"][:, 7] = a
    found = gradients(function, case)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in found.values())


@pytest.mark.parametrize(
    "function", [qdelta.forward, kda(-5.0), kda(torch.tensor(-5.0)), on_top_of_key_decay]
)
def test_raw_gates_after_the_last_bound_reach_no_gradient(function):
    case = make_case("gdn", bounds=[0, 2, 6])
    case |= {"a": case.pop("g"), "a_log": torch.zeros(2).double()}
    if function is qdelta.forward:
        case["beta_logit"] = case.pop("beta")
    assert_padding_is_not_read(function, case)
