"""The checker, `qdelta.verify` and `qdelta.trace`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import as_numpy, leaves, make_case, oracle

import qdelta

EVERYTHING = {
    "rules": ["linear", "deltanet", "gdn", "qdelta"],
    "decays": ["none", "head", "key"],
    "dtypes": ["float64", "float32", "float16", "bfloat16"],
    "head_maps": ["interleaved", "tiled"],
    "state_layouts": ["kv", "vk"],
} | dict.fromkeys(["scale", "l2norm", "packed", "grouped_values", "grouped_queries", "x"], True)


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_our_own_kernel_passes(arrays):
    report = qdelta.check(qdelta.forward, arrays=arrays, gradients=arrays == "torch", **EVERYTHING)
    assert report, report
    assert (report.cases, report.diagnosis, report.failure) == (60, None, None)


@pytest.mark.parametrize("name", ["chunk_qdelta_rule", "chunk_delta_rule", "chunk_simple_gla"])
def test_fla_signatures_are_understood(name):
    qdelta.assert_correct(getattr(qdelta.fla, name), arrays="torch", gradients=True, cases=12)


def test_the_parameters_say_what_a_kernel_is_given():
    seen = set()

    def kernel(q, k, v, beta, cu_seqlens):
        seen.add((q.shape[3], cu_seqlens is None))
        return qdelta.forward(q, k, v, beta=beta, cu_seqlens=cu_seqlens)[0]

    qdelta.assert_correct(kernel, key_dims=[5], cases=20)
    assert seen == {(5, False), (5, True)}


def test_the_authors_mistake_is_named_shrunk_and_saved(tmp_path):
    def kernel(q, k, v, **keywords):
        return qdelta.forward(q, k, v, **keywords, variant="transposed-gram")

    report = qdelta.check(kernel, cases=6, save_to=tmp_path / "failure.safetensors")
    assert not report
    assert (report.diagnosis, report.wrong) == ("transposed-gram", "o")
    assert report.failure["q"].shape[1] <= 8
    assert not np.allclose(kernel(**report.failure)[0], qdelta.forward(**report.failure)[0])
    assert np.array_equal(load_file(tmp_path / "failure.safetensors")["q"], report.failure["q"])
    with pytest.raises(AssertionError, match="transposed-gram"):
        qdelta.assert_correct(kernel, cases=1)


def gdn(q, k, v, g, beta, initial_state=None):
    return qdelta.forward(q, k, v, g=g, beta=beta, initial_state=initial_state)


def test_parameters_are_read_through_a_decorator_that_hides_them():
    def hiding(function):
        return lambda *arguments, **keywords: function(*arguments, **keywords)

    qdelta.assert_correct(hiding(hiding(gdn)), cases=4)


def test_a_rule_is_asked_for_and_not_guessed():
    def ignoring(q, k, v, **keywords):
        return gdn(q, k, v, keywords["g"], keywords["beta"], keywords.get("initial_state"))

    for kernel in (ignoring, lambda q, k, v, **keywords: gdn(q, k, v, **keywords)):
        with pytest.raises(qdelta.Error, match="rules: expected the kernel's rule"):
            qdelta.check(kernel)
        qdelta.assert_correct(kernel, rules=["gdn"], cases=4)
    assert qdelta.check(ignoring, rules=["qdelta"], cases=1).diagnosis == "lambda-ignored"


@pytest.mark.parametrize(
    ("given", "verdict"),
    [(lambda s: s, "agrees"), (lambda s: 0 * s, "disagrees"), (lambda s: None, "cannot tell")],
)
def test_the_final_state_is_asked_for(given, verdict):
    def kernel(q, k, v, g, beta, initial_state=None, **keywords):
        out, state = gdn(q, k, v, g, beta, initial_state)
        return out, given(state) if keywords.get("output_final_state") else None

    assert qdelta.check(kernel, cases=2).verdict == verdict


def test_a_ratio_of_decays_is_caught_with_the_extreme_kinds_skipped():
    def dividing(q, k, v, g, beta):
        out, state = gdn(q, k, v, g, beta)
        gamma = np.exp(np.cumsum(g[:, :64], axis=1))
        with np.errstate(invalid="ignore"):
            out[:, :64] *= (gamma / gamma)[..., None]
        return out, state

    skip = ["reset-gate", "huge-gate", "strong-decay", "long-keys", "extreme-gates"]
    report = qdelta.check(dividing, skip=skip, lengths=[64], cases=16)
    assert report.kinds["fast-decay"][:2] == ("disagrees", "non-finite")
    assert report.kinds["ordinary"].verdict == "agrees"
    assert not set(skip) & set(report.kinds)


@pytest.mark.parametrize("careless_of", ["k", "grad_out"])
def test_strides_that_are_ignored_are_caught(careless_of):
    def misread(tensor):
        return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())

    def kernel(q, k, v, beta):
        out, state = qdelta.forward(q, misread(k) if careless_of == "k" else k, v, beta=beta)
        if careless_of == "grad_out" and out.requires_grad:
            out.register_hook(misread)
        return out, state

    options = {"key_dims": [4], "value_dims": [4], "lengths": [8], "cases": 20}
    kinds = qdelta.check(kernel, arrays="torch", gradients=True, **options).kinds
    assert [name for name, kind in kinds.items() if kind.verdict == "disagrees"] == ["strided"]


def test_a_softplus_that_overflows_is_caught_on_extreme_raw_gates():
    def with_softplus(softplus):
        def kernel(q, k, v, a, a_log, dt_bias, beta_logit):
            with np.errstate(over="ignore", invalid="ignore"):
                g = -np.exp(a_log) * softplus(a + dt_bias)
                return qdelta.forward(q, k, v, g=g, beta_logit=beta_logit)

        return qdelta.check(kernel, key_dims=[4], value_dims=[4], cases=26)

    assert with_softplus(lambda x: np.logaddexp(x, 0))
    naive = with_softplus(lambda x: np.log1p(np.exp(x)) * np.exp(x) / np.exp(x))
    assert naive.kinds["extreme-gates"].diagnosis == "non-finite"
    assert naive.kinds["ordinary"].verdict == "agrees"


def test_each_kind_comes_with_an_initial_state_and_without():
    def kernel(q, k, v, g, beta, initial_state=None):
        out, state = gdn(q, k, v, g, beta, initial_state)
        return out, state + (initial_state is None and np.array_equal(k[:, 0], k[:, -1]))

    report = qdelta.check(kernel, key_dims=[4], value_dims=[4], lengths=[20])
    for name in ("identical-keys", "reflecting-keys", "long-keys"):
        assert report.kinds[name].verdict == "disagrees"
        assert report.kinds[name].tensor == "final_state"


def heads_first(q, k, v, g, beta, initial_state=None):
    out, state = gdn(*(x.swapaxes(1, 2) for x in (q, k, v, g, beta)), initial_state)
    return out.swapaxes(1, 2), state


def like_flashinfer(q, k, v, g, beta, initial_state=None, cu_seqlens=None):
    rest = {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "state_layout": "vk"}
    out, state = qdelta.forward(q[None], k[None], v[None], alpha=g[None], beta=beta[None], **rest)
    return out[0], state


def like_vllm(A_log, a, b, dt_bias, q, k, v, initial_state, cu_seqlens, ssm_state_indices):
    gates = {"a": a, "a_log": A_log, "dt_bias": dt_bias, "beta_logit": b}
    where = {"cu_seqlens": cu_seqlens, "slots": ssm_state_indices[:, 0], "state_layout": "vk"}
    assert where["slots"].min() > 0
    return qdelta.advance(initial_state, q, k, v, **gates, **where), initial_state


@pytest.mark.parametrize(
    ("preset", "kernel"),
    [
        ("heads-first", heads_first),
        ("flashinfer", like_flashinfer),
        ("vllm", like_vllm),
        ("fla", qdelta.fla.chunk_kda),
    ],
)
def test_presets(preset, kernel):
    report = qdelta.check(kernel, preset=preset, key_dims=[8], value_dims=[6], cases=32)
    assert report, report
    assert "not judged" not in report.text


@pytest.mark.parametrize("name", ["chunk", "recurrent"])
def test_the_functions_of_transformers_agree(name):
    from transformers.models.qwen3_5 import modeling_qwen3_5

    kernel = getattr(modeling_qwen3_5, f"torch_{name}_gated_delta_rule")
    qdelta.assert_correct(kernel, preset="transformers", cases=4)


def test_the_checker_meets_its_targets_on_some_mutants():
    script = Path(__file__).parents[2] / "bench" / "checker" / "measure.py"
    command = [sys.executable, script, "--types", "float32", "--share", "0.1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("kind", [as_numpy, leaves])
def test_verify(kind):
    case = kind(make_case())
    seen = []
    verification = qdelta.verify(**case, progress=lambda *counts: seen.append(counts))
    assert verification, verification
    assert verification.apart["o"] < 1e-13
    assert seen[-1][0] == seen[-1][1] > 0
    assert qdelta.verify(**case, tolerance=1e-20).verdict == "disagrees"
    assert qdelta.verify(beta_logit=case.pop("beta"), **case)
    with pytest.raises(qdelta.Error, match="method"):
        qdelta.verify(**case, method="chunked")


def test_recorded_tensors_are_judged_without_a_file():
    case = as_numpy(make_case())
    out, state = qdelta.forward(**case)
    gradients = qdelta.backward(**case, grad_out=out)
    results = {"out": out, "final_state": state, "grad_out": out, "gradients": gradients}
    report = qdelta.check_results(**case, **results)
    assert report, report
    assert {"o", "final_state", "grad_lambda"} <= set(report.errors)
    assert qdelta.check_results(**case, out=2 * out).diagnosis == "wrong-scale"
    gradients["beta"] *= 1.01
    assert qdelta.check_results(**case, **results).wrong == "grad_beta"
    with pytest.raises(qdelta.Error, match=r"gradients: expected names among .* got 'lambda'"):
        qdelta.check_results(**case, grad_out=out, gradients={"lambda": out})


def test_the_stages_are_those_of_the_chunk_equations():
    case = as_numpy(make_case())
    tokens, heads = case["v"].shape[1:3]
    size = tokens // 2
    stages = qdelta.stages(**case, chunk=size)
    a, t, w, u, p, z = (stages[name][0, size : 2 * size, heads - 1] for name in "ATWUPZ")
    state = stages["states"][1, heads - 1]
    np.testing.assert_allclose(t @ (np.eye(size) + a), np.eye(size), atol=1e-12)
    np.testing.assert_allclose(z, u - w @ state, atol=1e-12)
    q, g = (case[name][0, size : 2 * size, -1] for name in "qg")
    out = (np.exp(g.cumsum())[:, None] * q @ state + p @ z) * q.shape[1] ** -0.5
    np.testing.assert_allclose(out, qdelta.forward(**case)[0][0, size : 2 * size, -1], atol=1e-12)

    assert qdelta.check_stages(stages, **case, chunk=size)
    report = qdelta.check_stages({"A": stages["A"], "P": -stages["P"]}, **case, chunk=size)
    assert (report.diagnosis, report.term) == ("wrong-stage", "P")
    assert "the reference's times -1" in report.text


def test_a_wrong_gradient_is_named():
    def kernel(q, k, v, g, beta, lam):
        return oracle(q, k, v, g, beta, lam.detach())[0].float()

    assert qdelta.check(kernel, arrays="torch", gradients=True, cases=1).wrong == "grad_lambda"


def test_exceptions_are_reported_and_interruptions_are_not():
    def raising(error):
        def kernel(q, k, v):
            raise error

        return kernel

    report = qdelta.check(raising(IndexError("past the end")))
    assert report.diagnosis == "exception"
    assert "past the end" in str(report)
    assert not qdelta.check(lambda q, k, v: None)
    assert "got str" in str(qdelta.check(lambda q, k, v: "out"))
    with pytest.raises(KeyboardInterrupt):
        qdelta.check(raising(KeyboardInterrupt()))


@pytest.mark.parametrize(
    "options",
    [
        {"rules": ["mamba"]},
        {"rules": "gdn"},
        {"arrays": "jax"},
        {"cases": 0},
        {"cases": 1.5},
        {"seed": -1},
        {"tolerance": "1e-3"},
        {"chunk": None},
        {"skip": ["hard"]},
        {"lengths": [0]},
        {"preset": "jax"},
    ],
)
def test_bad_options(options):
    with pytest.raises(qdelta.Error, match=next(iter(options))):
        qdelta.check(qdelta.forward, **options)


@pytest.mark.parametrize("kind", [as_numpy, leaves])
def test_a_trace_follows_the_recurrence(kind):
    case = make_case()
    trace = qdelta.trace(**kind(case))
    x = case["k"] + case["lam"][..., None] * case["q"]
    beta_a = (case["beta"] * (case["k"] * x).sum(-1)).numpy()
    np.testing.assert_allclose(trace.beta_a, beta_a)
    assert np.array_equal(trace.contracts, (beta_a > 0) & (beta_a < 2))
    np.testing.assert_allclose(trace.error_after, abs(1 - beta_a) * trace.error_before)
    final_norm = torch.linalg.matrix_norm(oracle(**case)[1]).numpy()
    np.testing.assert_allclose(trace.state_norm[:, -1], final_norm)
    np.testing.assert_allclose(trace.query_energy.sum(1), [1, 1])
