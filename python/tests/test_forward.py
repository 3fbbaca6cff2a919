"""`qdelta.forward`: its results, the arrays that it takes, and those that it refuses."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from support import RULES, as_numpy, assert_near, each, leaves, make_case, oracle, single
from torch.utils.flop_counter import FlopCounterMode

import qdelta


def test_the_worked_example():
    def token(*values):
        return np.array(values, float).reshape(1, 1, 1, -1)

    half = np.full((1, 1, 1), 0.5)
    out, state = qdelta.forward(
        token(0, 1), token(1, 0), token(3), beta=half, lam=half, scale=1,
        initial_state=np.array([1.0, 2.0]).reshape(1, 1, 2, 1),
    )  # fmt: skip
    assert out.item() == 2
    assert state.ravel().tolist() == [1.5, 2]


@pytest.mark.parametrize("method", ["auto", "recurrent", "chunked", "reference"])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_and_method(rule, method):
    case = make_case(rule, heads=(2, 2, 4), bounds=[0, 37, 37, 38, 50]) | {"l2norm": True}
    assert_near(qdelta.forward(**case, method=method), oracle(**case), 1e-13)
    case = single(case)
    out, state = qdelta.forward(**as_numpy(case), method=method)
    assert (type(out), out.dtype, state.dtype) == (np.ndarray, np.float32, np.float32)
    assert_near((out, state), oracle(**case))


def test_conventions():
    case = make_case(heads=(2, 2, 4)) | {"scale": 0.3}
    out, state = oracle(**case)
    turned = case | {"initial_state": case["initial_state"].mT, "state_layout": "vk"}
    assert_near(qdelta.forward(**turned), (out, state.mT), 1e-13)
    tiled = case | {name: case[name].repeat(1, 1, 2, 1) for name in "qk"}
    assert_near(qdelta.forward(**case, head_map="tiled"), oracle(**tiled), 1e-13)


def test_query_heads_that_share_a_state():
    case = make_case("gdn", heads=(4, 1, 1))
    out, _ = qdelta.forward(**case)
    for head in range(4):
        alone = case | {"q": case["q"][:, :, head, None]}
        assert_near(out[:, :, head, None], oracle(**alone)[0], 1e-13)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.bfloat16, 4e-3), (torch.float16, 5e-4)])
def test_half_precision(dtype, rounding):
    case = single(make_case())
    case |= {name: case[name].to(dtype) for name in "qkv"}
    out, state = qdelta.forward(**case)
    assert (out.dtype, state.dtype) == (dtype, torch.float32)
    assert_near(out, oracle(**case)[0], rounding)
    assert_near(state, oracle(**case)[1])

    numpy_type = ml_dtypes.bfloat16 if dtype == torch.bfloat16 else np.float16
    arrays = as_numpy(single(case))
    arrays |= {name: arrays[name].astype(numpy_type) for name in "qkv"}
    numpy_out, _ = qdelta.forward(**arrays)
    assert numpy_out.dtype == numpy_type
    assert np.array_equal(numpy_out.astype(np.float32), out.float().numpy())


@pytest.mark.parametrize("kind", [dict, as_numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize("wide", ["q", "v", "initial_state"])
def test_the_state_is_float64_only_if_v_or_the_initial_state_is(kind, wide):
    case = single(make_case())
    case[wide] = case[wide].double()
    out, state = qdelta.forward(**kind(case))
    assert (out.itemsize, state.itemsize) == (8 if wide == "v" else 4, 4 if wide == "q" else 8)
    assert_near((out, state), oracle(**case))


def test_the_precision_of_the_arithmetic():
    case = single(make_case())
    want = qdelta.forward(**case, method="reference")
    assert not torch.equal(qdelta.forward(**case)[0], want[0])
    assert_near(qdelta.forward(**case, precision="f64"), want, 1e-9)
    with FlopCounterMode(display=False):  # which sends it through the operator
        assert_near(qdelta.forward(**case, precision="f64"), want, 1e-9)


def test_strides():
    case = single(make_case())
    want = qdelta.forward(**case)
    time_innermost = each(case, lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1))
    assert_near(qdelta.forward(**time_innermost), want)
    backwards = {name: np.flip(np.flip(a).copy()) for name, a in as_numpy(case).items()}
    for array in backwards.values():
        array.flags.writeable = False
    assert_near(qdelta.forward(**backwards), want)


def test_a_tensor_that_torch_negates_lazily():
    case = make_case()
    lazy = torch.complex(case["v"], -case["v"]).conj().imag
    assert lazy.is_neg()
    assert_near(qdelta.forward(**case | {"v": lazy}), oracle(**case), 1e-13)


def test_strided_inputs_are_not_copied():
    fused = np.full((1, 512, 3, 2, 64), 0.01, ml_dtypes.bfloat16)
    tracemalloc.start()
    results = qdelta.forward(fused[:, :, 0], fused[:, :, 1], fused[:, :, 2])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sum(result.nbytes for result in results) + fused.nbytes / 6

    tensor = torch.full((1, 512, 3, 2, 64), 0.01, dtype=torch.bfloat16)
    q, k, v = tensor.unbind(2)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        results = qdelta.forward(q, k, v)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == sum(result.nbytes for result in results)


def test_a_gate_of_minus_infinity_resets_the_state():
    case = single(make_case(tokens=70))
    case["g"][:, [0, 30]] = -math.inf
    assert_near(qdelta.forward(**case), oracle(**case))


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"batch": 0}])
def test_nothing_to_do(sizes):
    case = make_case(**sizes)
    for kind in (case, as_numpy(case)):
        assert_near(qdelta.forward(**kind), (case["v"], case["initial_state"]), 0)


def test_the_authors_variant_is_another_function():
    case = make_case(tokens=40)
    want = oracle(**case)
    assert_near(qdelta.forward(**case, variant="transposed-gram", chunk=1), want, 1e-13)
    out, _ = qdelta.forward(**case, variant="transposed-gram")
    assert (out - want[0]).norm() > 0.01 * want[0].norm()
    with pytest.raises(qdelta.Error, match="variant"):
        qdelta.backward(**case, variant="transposed-gram", grad_out=out)


def test_meta_tensors_give_shapes():
    out, state = qdelta.forward(**each(make_case(), lambda tensor: tensor.to("meta")))
    assert (out.is_meta, out.shape, state.shape) == (True, (2, 21, 2, 6), (2, 2, 8, 6))


BAD_ARGUMENTS = [
    ("q", lambda q: q[0], r"q: expected \[B, T, Hq, K\], got \[21, 2, 8\]"),
    ("q", lambda q: q.tolist(), "q: expected a NumPy array or a torch tensor, got list"),
    ("k", lambda k: k[:, 1:], r"k: expected .* = \[2, 21, 2, 8\], got \[2, 20, 2, 8\]"),
    ("k", lambda k: None, "k: expected .*, got none"),
    ("v", lambda v: None, "v: expected .*, got none"),
    ("v", lambda v: v > 0, "v: expected float64, .*, got .*bool"),
    ("g", lambda g: g[..., :1], r"^g: expected \[B, T, Hv, K\] or"),
    ("g", lambda g: g[0, 0, 0, ...], "g: expected 1 to 5 axes, got 0"),
    ("g", lambda g: g[None, None, None], "g: expected 1 to 5 axes, got 6"),
    ("beta", lambda beta: None, "beta: expected .* for the rule qdelta, got none"),
    ("lam", lambda lam: 0.5, "lam: expected a .*, got float"),
    ("lam", lambda lam: lam[:1], r"^lam: expected \[B, T, 1\] or"),
    ("initial_state", lambda state: state[:1], "initial_state: expected"),
    ("rule", lambda _: "gdn", "lam: expected none, because only the rule qdelta"),
    ("rule", lambda _: "mamba", "rule: expected one of auto, linear, .*, got 'mamba'"),
    ("method", lambda _: 3, "method: expected one of auto, .*, got 3"),
    ("scale", lambda _: math.nan, "scale: expected a finite number"),
    ("scale", lambda _: "big", "scale: expected a number or None, got 'big'"),
    ("l2norm", lambda _: "false", "l2norm: expected True or False, got 'false'"),
    ("chunk", lambda _: -1, "chunk: expected 0 or more"),
    ("threads", lambda _: -1, "threads: expected 0 or more"),
    ("cu_seqlens", lambda _: [0, 21], "cu_seqlens: expected a .*, got list"),
]


@pytest.mark.parametrize("kind", [dict, as_numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize(("name", "spoil", "message"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named(kind, name, spoil, message):
    case = kind(make_case())
    with pytest.raises(qdelta.Error, match=message):
        qdelta.forward(**case | {name: spoil(case.get(name))})


def test_a_string_is_no_truth_value_under_autograd_either():
    with pytest.raises(qdelta.Error, match="l2norm: expected True or False"):
        qdelta.forward(**leaves(make_case()), l2norm="false")


def test_arrays_that_cannot_be_viewed():
    tensors = single(make_case())
    arrays = as_numpy(tensors)
    records = np.zeros(arrays["g"].shape, [("g", "f4"), ("flag", "u1")])
    for case, g, message in [
        (arrays, arrays["g"].astype(">f4"), "byte order"),
        (arrays, records["g"], "strides of whole elements"),
        (arrays, arrays["g"].astype(np.complex64), "complex64"),
        (arrays, arrays["g"].astype(np.int32), "got i32"),
        (arrays, tensors["g"], "a NumPy array, as q is"),
        (tensors, arrays["g"], "a torch tensor, as q is"),
        (tensors, tensors["g"].to_sparse(), "a dense tensor.*$"),
        (tensors, tensors["g"].to("meta"), "a dense tensor"),
    ]:
        with pytest.raises(qdelta.Error, match=f"^g: expected .*{message}"):
            qdelta.forward(**case | {"g": g})


def test_an_unknown_keyword():
    with pytest.raises(TypeError, match="gamma"):
        qdelta.forward(**make_case(), gamma=1)
