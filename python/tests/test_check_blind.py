"""The checker on kernels that were not written from its list of mistakes."""

import numpy as np
import pytest
from blind_kernels import RIGHT, WRONG

import qdelta

# The diagnosis, and what the input needs for the mistake to show.
EXPECTED = {
    "lam_on_columns": ("a-lambda-index", {}),
    "lam_first_chunk": ("lambda-not-advanced", {}),
    "lam_strides": ("lambda-heads-first", {}),
    "x_normalised": ("x-normalised", {}),
    "beta_clamped": ("beta-clamped", {"beta": (1.5, 1.6)}),
    "last_gate_off_by_one": ("carry-decay-index", {"decay": 0.02}),
    "cumsum_exclusive": ("gate-sum-exclusive", {}),
    "cumsum_bf16": ("gate-sum-in-bf16", {}),
    "ratio_with_epsilon": ("decay-ratio-epsilon", {"decay": 0.9}),
    "solve_last_row": ("inverse-cut-short", {}),
    "pad_gate_edge": ("tail-padding", {}),
    "decode_dot_x": ("p-wrong-vector", {}),
    "block_merge_missing": ("unknown", {}),
}


def draw_case(decay=0.1, beta=(0, 1)):
    random = np.random.default_rng(0)
    gates = (1, 84, 2)
    q, k = random.standard_normal((2, *gates, 8))
    case = {
        "q": q / np.linalg.norm(q, axis=-1, keepdims=True),
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": random.standard_normal((*gates, 12)),
        "g": -decay * random.random(gates),
        "beta": random.uniform(*beta, gates),
        "lam": random.uniform(0, 0.5, gates),
        "initial_state": random.standard_normal((1, 2, 8, 12)),
    }
    return {name: array.astype(np.float32) for name, array in case.items()}


def judged(kernel, case):
    out, state = kernel(**case)
    return qdelta.check_results(**case, out=out, final_state=state)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_agrees(name):
    qdelta.assert_correct(RIGHT[name][0], cases=26, key_dims=[8], value_dims=[6])


@pytest.mark.parametrize("name", EXPECTED)
def test_a_wrong_kernel_gets_its_name(name):
    diagnosis, needs = EXPECTED[name]
    assert judged(WRONG[name][0], draw_case(**needs)).diagnosis == diagnosis


@pytest.mark.parametrize("gate", ["g", "beta"])
@pytest.mark.parametrize("mistake", ["heads-first", "not-advanced"])
def test_any_gate_may_be_read_from_the_wrong_place(gate, mistake):
    def kernel(**case):
        right = case[gate]
        heads_first = right.reshape(1, 2, -1).swapaxes(1, 2)
        case[gate] = heads_first if mistake == "heads-first" else right[:, np.arange(84) % 32]
        return qdelta.forward(**case)

    name = "gate" if gate == "g" else gate
    assert judged(kernel, draw_case()).diagnosis == f"{name}-{mistake}"


def test_a_clamp_does_not_hide_a_sum_in_f32():
    def kernel(g, **case):
        sums = np.cumsum(np.maximum(g, -1e4).reshape(1, -1, 16, 2), axis=2, dtype=np.float32)
        return qdelta.forward(
            **case, g=np.diff(sums, axis=2, prepend=np.float32(0)).reshape(g.shape)
        )

    case = {n: a if n == "initial_state" else a[:, :80] for n, a in draw_case().items()}
    case["g"][:, 3::16] = -np.inf
    assert judged(kernel, case).diagnosis == "gate-sum-in-f32"


def test_a_sum_in_f32_is_named_in_whatever_order_it_is_taken():
    def kernel(g, **case):
        sums = g * np.float32(np.log2(np.e))
        for step in (1, 2, 4, 8, 16, 32):  # a parallel scan, in base 2
            sums[:, step:] = sums[:, step:] + sums[:, :-step]
        steps = np.diff(sums.astype(float), axis=1, prepend=0) * np.log(2)
        return qdelta.forward(**case, g=steps.astype(np.float32))

    case = {n: a if n == "initial_state" else a[:, :64] for n, a in draw_case().items()}
    case["g"][:, 9::16] = -1e6
    assert judged(kernel, case).diagnosis == "gate-sum-in-f32"
    other = judged(lambda v, **case: qdelta.forward(v=v + np.float32(0.02), **case), case)
    assert other.diagnosis == "unknown"


def test_an_unknown_mistake_is_traced_to_the_writes_and_to_its_input():
    def kernel(q, k, v, g, beta, lam):
        return qdelta.forward(q, k, v, g=g, beta=beta, lam=lam**2)

    report = qdelta.check(kernel, cases=1, key_dims=[8], value_dims=[16], lengths=[40])
    assert report.diagnosis == "unknown"
    assert report.term in ("A", "Z")
    assert "the same case agrees with lambda = 0\n" in report.text


def test_a_right_state_clears_the_terms_that_would_reach_it():
    def kernel(**case):
        out, state = qdelta.forward(**case)
        out[:, 70:] *= np.linspace(1.1, 2, 14, dtype=np.float32)[:, None, None]
        return out, state

    case = draw_case()
    del case["initial_state"]
    assert judged(kernel, case).term in ("QS", "P", "QS, P")


def test_an_output_of_zeros_is_called_that():
    case = draw_case()
    del case["initial_state"]
    report = qdelta.check_results(**case, out=0 * case["v"])
    assert report.diagnosis == "unknown"
    assert "o is all zeros" in report.text
