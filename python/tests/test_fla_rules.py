"""The rules that `qdelta.fla` writes as the one recurrence, each against its own equations."""

import functools
import itertools
import math
import re
from unittest import mock

import pytest
import torch
from support import (
    as_numpy,
    assert_near,
    assert_padding_is_not_read,
    each,
    gradients,
    leaves,
    single,
)
from torch.cuda import CUDAGraph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import normalize

import qdelta
from qdelta import fla
from qdelta._kernels import run
from qdelta.fla import _torch_choice

HEADS, KEYS, VALUES, STEPS = 2, 8, 6, 3
ANY_DECAY = [-math.inf, -1e6, -90, -29, -12, -0.1, 0]


def outer(keys, values):
    return keys[..., None] * values[..., None, :]


def read(state, keys):
    return (state * keys[..., None]).sum(-2)


# Each takes the states, [B, H, K, V], over one token.
def retention(state, k, v):
    decay = 1 - 2.0 ** -(5.0 + torch.arange(HEADS, dtype=torch.float64))
    return decay[:, None, None] * state + outer(k, v)


def dplr(state, k, v, a, b, gk):
    return gk.exp()[..., None] * state + outer(b, read(state, a)) + outer(k, v)


def rwkv7(state, w, k, v, kk, a):
    transition = torch.diag_embed(w.exp()) - outer(kk * a, kk)
    return transition @ state + outer(k, v)


def comba(state, k, v, p, g, beta):
    return g.exp()[..., None, None] * state + outer(beta[..., None] * k, v - read(state, p))


def gdn2(state, k, v, g, b, w):
    state = g.exp()[..., None] * state
    return state + outer(k, w * v - read(state, b * k))


def delta_product(state, k, v, g, beta):
    state = g.exp()[..., None, None] * state
    for key, value, rate in zip(k.unbind(1), v.unbind(1), beta.unbind(1), strict=True):
        state = state + outer(rate[..., None] * key, value - read(state, key))
    return state


def rwkv7_from_a_and_b(state, w, k, v, a, b):
    return dplr(state, k, v, a, b, w)


# Each function's step, and what its inputs beside the query and the values are.
DPLR = {"k": "unit", "a": "small", "b": "small", "gk": "decay per key"}
RWKV7 = {"k": "unit", "a": "small", "b": "small", "w": "decay per key"}
COMBA = {"k": "unit", "p": "unit", "g": "decay", "beta": "rate"}
GDN2 = {"k": "unit", "g": "decay per key", "b": "rate per key", "w": "rate per value"}
FUNCTIONS = {
    "chunk_retention": (retention, {"k": "unit"}),
    "fused_chunk_retention": (retention, {"k": "unit"}),
    "fused_recurrent_retention": (retention, {"k": "unit"}),
    "chunk_dplr_delta_rule": (dplr, DPLR),
    "fused_recurrent_dplr_delta_rule": (dplr, DPLR),
    "chunk_rwkv7": (rwkv7_from_a_and_b, RWKV7),
    "fused_recurrent_rwkv7": (rwkv7_from_a_and_b, RWKV7),
    "fused_mul_recurrent_rwkv7": (
        rwkv7,
        {"k": "unit", "kk": "unit", "a": "rate per key", "w": "decay per key"},
    ),
    "chunk_comba": (comba, COMBA),
    "fused_recurrent_comba": (comba, COMBA),
    "chunk_gdn2": (gdn2, GDN2),
    "fused_recurrent_gdn2": (gdn2, GDN2),
    "chunk_gated_delta_product": (delta_product, {"k": "unit", "g": "decay", "beta": "rate"}),
}
EVERY_FUNCTION = pytest.mark.parametrize("name", FUNCTIONS)


def make_case(name, bounds=None, tokens=40, decays=None):
    """`decays` are log decays, of which each token and key gets one at random."""
    rows, tokens = (1, bounds[-1]) if bounds else (2, tokens)

    def make(key, kind):
        steps = STEPS if "product" in name and key in ("k", "v", "beta") else 1
        width = {"decay": (), "rate": (), "value": (VALUES,), "rate per value": (VALUES,)}
        x = torch.randn(rows, tokens * steps, HEADS, *width.get(kind, (KEYS,))).double()
        if kind.startswith("decay"):
            chosen = torch.randint(len(decays or [0]), x.shape)
            return torch.tensor(decays).double()[chosen] if decays else -0.2 * x.abs()
        if kind.startswith("rate"):
            return x.sigmoid()
        return x if kind == "value" else normalize(x, dim=-1) * (0.7 if kind == "small" else 1)

    kinds = {"r" if "rwkv7" in name else "q": "unit", "v": "value"} | FUNCTIONS[name][1]
    case = {key: make(key, kind) for key, kind in kinds.items()}
    sequences = len(bounds) - 1 if bounds else rows
    case["initial_state"] = torch.randn(sequences, HEADS, KEYS, VALUES).double()
    return case | ({"cu_seqlens": torch.tensor(bounds)} if bounds else {})


def textbook(name, initial_state, cu_seqlens=None, reverse=False, **inputs):
    inputs = {key: tensor.double() for key, tensor in inputs.items()}
    q = inputs.pop("r" if "rwkv7" in name else "q")
    if "product" in name:
        inputs |= {key: inputs[key].unflatten(1, (-1, STEPS)) for key in ("k", "v", "beta")}
    bounds = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    outputs, states = {}, list(initial_state.double().chunk(len(bounds) - 1))
    for n, span in enumerate(itertools.starmap(range, itertools.pairwise(bounds))):
        for t in reversed(span) if reverse else span:
            states[n] = FUNCTIONS[name][0](states[n], **{key: x[:, t] for key, x in inputs.items()})
            outputs[t] = 0.4 * read(states[n], q[:, t])
    return torch.stack([outputs[t] for t in sorted(outputs)], 1), torch.cat(states)


def ours(name):
    steps = {"num_householder": STEPS} if "product" in name else {}
    return functools.partial(getattr(fla, name), scale=0.4, output_final_state=True, **steps)


@pytest.mark.parametrize("bounds", [None, [0, 33, 33, 40]])
@EVERY_FUNCTION
def test_results_and_gradients(name, bounds):
    wide, equations = make_case(name, bounds), functools.partial(textbook, name)
    assert_near(ours(name)(**wide), equations(**wide), 1e-13)
    case = single(wide)
    assert_near(ours(name)(**case), equations(**case))
    assert_near(ours(name)(**as_numpy(case)), equations(**case))
    assert_near(gradients(ours(name), case), gradients(equations, case), 1e-5)
    for dtype, tolerance in ((torch.float16, 1e-3), (torch.bfloat16, 8e-3)):
        narrow = each(case, lambda tensor, dtype=dtype: tensor.to(dtype))
        out, _ = ours(name)(**narrow)
        assert (out.dtype, out.is_contiguous()) == (dtype, True)
        assert_near(out, equations(**narrow)[0], tolerance)


@pytest.mark.parametrize("decays", [[-math.inf], ANY_DECAY], ids=str)
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "retention" not in name])
def test_any_decay(name, decays):
    wide, equations = make_case(name, tokens=70, decays=decays), functools.partial(textbook, name)
    assert_near(ours(name)(**wide), equations(**wide), 1e-13)
    case = single(wide)
    assert_near(ours(name)(**case), equations(**case))
    assert_near(gradients(ours(name), case), gradients(equations, case), 2e-5)


def erased_case(name, tokens=40):
    """The first token reads nothing and has α = 0, so that no trace of a vast state may remain."""
    case = single(make_case(name, tokens=tokens))
    decay, reader = ("g", "p") if "comba" in name else ("w" if "rwkv7" in name else "gk", "a")
    case[decay][:, 0], case[reader][:, 0] = -math.inf, 0
    return case | {"initial_state": case["initial_state"] * 1e30}


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if re.search("dplr|comba", name)])
def test_a_full_decay_leaves_nothing_of_a_state(name):
    case = erased_case(name)
    want = textbook(name, **case)
    assert_near(ours(name)(**case), want)
    assert_near(ours(name)(**as_numpy(case)), want)
    assert not gradients(ours(name), case)["initial_state"].any()


def test_a_full_decay_in_reverse():
    name = "fused_recurrent_dplr_delta_rule"
    case = single(make_case(name, [0, 33, 40])) | {"reverse": True}
    case["gk"][:, [32, 39]], case["a"][:, [32, 39]] = -math.inf, 0
    case["initial_state"] *= 1e30
    assert_near(ours(name)(**case), textbook(name, **case))


@pytest.mark.parametrize(
    ("promise", "steps"),
    [({}, 3), ({"lower_bound": -31.0}, 3), ({"lower_bound": -30}, 2), ({"safe_gate": True}, 2)],
)
def test_a_tracer_that_cannot_look_at_the_decay_goes_by_the_callers_bound(promise, steps):
    case = single(make_case("chunk_rwkv7", tokens=5))
    traced = make_fx(lambda case: ours("chunk_rwkv7")(**case, **promise))(case)
    (call,) = traced.graph.find_nodes(op="call_function", target=torch.ops.qdelta.forward.default)
    assert call.args[0].meta["val"].shape[1] == 5 * steps
    assert_near(traced(case), textbook("chunk_rwkv7", **case))


def test_a_bound_that_is_not_negative_is_refused():
    with pytest.raises(qdelta.Error, match=r"^lower_bound: expected a negative number, got 5"):
        ours("chunk_rwkv7")(**make_case("chunk_rwkv7"), lower_bound=5)


@pytest.mark.filterwarnings("ignore:`transpose_state_layout`")
def test_dplrs_strong_decay_with_a_value_first_state_and_the_default_scale():
    name = "chunk_dplr_delta_rule"
    case = make_case(name, decays=[-200, -0.1])
    out, state = textbook(name, **case)
    case |= {
        "initial_state": case["initial_state"].mT,
        "transpose_state_layout": True,
        "scale": None,
    }
    assert_near(ours(name)(**case), (out / 0.4 / KEYS**0.5, state.mT), 1e-13)
    with pytest.raises(qdelta.Error, match=r"initial_state: expected \[2, 2, 8, 6\]"):
        ours(name)(**case | {"transpose_state_layout": False})


@pytest.mark.parametrize("name", ["chunk_dplr_delta_rule", "chunk_comba"])
def test_any_decay_under_a_compiler(name, monkeypatch):
    """One graph serves a mild decay, for which it divides, and a full one."""
    torch.compiler.reset()
    three_steps = mock.Mock(wraps=_torch_choice.without_division)
    monkeypatch.setattr(_torch_choice, "without_division", three_steps)
    compiled = torch.compile(ours(name), backend="aot_eager", fullgraph=True)
    equations = functools.partial(textbook, name)
    for decays in (None, ANY_DECAY):
        case = single(make_case(name, decays=decays))
        assert_near(gradients(compiled, case), gradients(equations, case), 2e-5)
        assert three_steps.call_count == (2 if decays else 0)
    case = erased_case(name)
    assert_near(compiled(**leaves(case)), equations(**case))


@pytest.fixture
def heads_of_64(monkeypatch):
    if not (qdelta.has_cuda and torch.cuda.is_available()):
        pytest.skip("no GPU")
    for size in ("KEYS", "VALUES"):
        monkeypatch.setitem(globals(), size, 64)


def for_tensor_cores(case):
    wide = {key: case[key].float() for key in case.keys() & {"w", "g", "initial_state"}}
    return each(case, torch.Tensor.bfloat16) | wide


def on_gpu(function):
    def moved(**case):
        given = {key: x.cuda() if torch.is_tensor(x) else x for key, x in case.items()}
        return tuple(result.cpu() for result in function(**given))

    return moved


@pytest.mark.usefixtures("heads_of_64")
@pytest.mark.parametrize("decays", [None, [-29, -12, -0.1, 0], ANY_DECAY], ids=str)
@pytest.mark.parametrize("name", ["chunk_rwkv7", "chunk_comba"])
def test_any_decay_on_the_tensor_cores(name, decays, monkeypatch):
    case, kernels = for_tensor_cores(make_case(name, tokens=100, decays=decays)), []

    def noted(call, final_state):
        kernels.append(qdelta.explain(**call._asdict()).kernel)
        return run(call, final_state)

    monkeypatch.setattr(qdelta._layer_kernel, "run", noted)
    equations = functools.partial(textbook, name)
    assert_near(on_gpu(ours(name))(**case), equations(**case), 8e-3)
    assert kernels in (["chunked-fused"], ["chunked-wgmma"], ["chunked-mma"])
    assert_near(gradients(on_gpu(ours(name)), case), gradients(equations, case), 2e-2)


@pytest.mark.usefixtures("heads_of_64")
@pytest.mark.parametrize("name", ["chunk_rwkv7", "chunk_comba"])
def test_a_full_decay_on_a_gpu_eagerly_compiled_and_in_a_graph(name):
    torch.compiler.reset()
    case = for_tensor_cores(erased_case(name))
    want, compiled = textbook(name, **case), torch.compile(ours(name), backend="aot_eager")
    for function in (ours(name), compiled):
        assert_near(on_gpu(function)(**case), want, 8e-3)
        mild, graph = each(for_tensor_cores(make_case(name)), torch.Tensor.cuda), CUDAGraph()
        with torch.cuda.graph(graph):
            results = function(**mild)
        for key, tensor in mild.items():
            tensor.copy_(case[key])
        graph.replay()
        assert_near(results, want, 8e-3)
    case = for_tensor_cores(make_case(name))
    equations = functools.partial(textbook, name)
    assert_near(gradients(on_gpu(compiled), case), gradients(equations, case), 2e-2)


@pytest.mark.usefixtures("heads_of_64")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("decays", [None, [-math.inf, -0.1, 0]], ids=["two steps", "three"])
def test_fused_steps_with_odd_sizes_and_packed_sequences(decays, dtype, tolerance, monkeypatch):
    for size, value in (("HEADS", 19), ("KEYS", 24), ("VALUES", 56)):
        monkeypatch.setitem(globals(), size, value)
    name = "chunk_dplr_delta_rule"
    case = each(make_case(name, [0, 33, 33, 50], decays=decays), lambda tensor: tensor.to(dtype))
    function, equations = on_gpu(ours(name)), functools.partial(textbook, name)
    assert_near(function(**case), equations(**case), tolerance)
    assert_near(gradients(function, case), gradients(equations, case), tolerance)


@pytest.mark.parametrize("bounds", [None, [0, 5, 5, 21]])
@pytest.mark.parametrize(
    "name",
    ["fused_recurrent_retention", "fused_recurrent_dplr_delta_rule", "fused_mul_recurrent_rwkv7"],
)
def test_reverse(name, bounds):
    case = single(make_case(name, bounds)) | {"reverse": True}
    assert_near(ours(name)(**case), textbook(name, **case))


@pytest.mark.parametrize(
    "name", [name for name in FUNCTIONS if name.endswith(("comba", "gdn2", "product"))]
)
@pytest.mark.parametrize("decays", [None, ANY_DECAY], ids=str)
def test_the_l2_norm_and_grouped_heads(name, decays):
    case = single(make_case(name, decays=decays))
    shared = {key: case[key][:, :, :1] for key in case.keys() & {"q", "k", "p"}}
    want = textbook(name, **case | {key: x.expand_as(case[key]) for key, x in shared.items()})
    longer = {key: 5 * x for key, x in shared.items()}
    assert_near(ours(name)(**case | longer, use_qk_l2norm_in_kernel=True), want)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "product" not in name])
@pytest.mark.parametrize("decays", [None, [-200, -0.1]], ids=str)
def test_tokens_after_the_last_bound_are_padding(name, decays):
    assert_padding_is_not_read(ours(name), make_case(name, [0, 2, 7], decays=decays))


@EVERY_FUNCTION
def test_it_compiles_whole(name):
    torch.compiler.reset()
    case, function = single(make_case(name, tokens=5)), ours(name)
    compiled = torch.compile(lambda case: function(**case), backend="eager", fullgraph=True)
    assert_near(compiled(case), textbook(name, **case))


@pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name in FUNCTIONS for key in FUNCTIONS[name][1]]
)
def test_a_shape_that_would_broadcast_is_refused(name, key):
    case = make_case(name)
    with pytest.raises(qdelta.Error, match="expected"):
        ours(name)(**case | {key: case[key][:, :1]})
