"""`qdelta.check` and `qdelta.trace`."""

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

    report = qdelta.check(kernel, save_to=tmp_path / "failure.safetensors")
    assert not report
    assert (report.diagnosis, report.wrong) == ("transposed-gram", "o")
    assert report.failure["q"].shape[1] <= 8
    assert not np.allclose(kernel(**report.failure)[0], qdelta.forward(**report.failure)[0])
    assert np.array_equal(load_file(tmp_path / "failure.safetensors")["q"], report.failure["q"])
    with pytest.raises(AssertionError, match="transposed-gram"):
        qdelta.assert_correct(kernel)


def test_a_wrong_gradient_is_named():
    def kernel(q, k, v, g, beta, lam):
        return oracle(q, k, v, g, beta, lam.detach())[0].float()

    assert qdelta.check(kernel, arrays="torch", gradients=True).wrong == "grad_lambda"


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
