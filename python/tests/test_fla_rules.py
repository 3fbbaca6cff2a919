"""The rules that `qdelta.fla` writes as the one recurrence, each against its own equations."""

import functools
import itertools
import math

import pytest
import torch
from support import as_numpy, assert_near, assert_padding_is_not_read, each, gradients, single
from torch.nn.functional import normalize

import qdelta
from qdelta import fla
from qdelta._layer_kernel import intercept

HEADS, KEYS, VALUES, STEPS = 2, 8, 6, 3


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


@pytest.mark.parametrize(
    "decays", [[-math.inf], [-math.inf, -1e6, -90, -29, -12, -0.1, 0]], ids=str
)
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "retention" not in name])
def test_any_decay(name, decays):
    wide, equations = make_case(name, tokens=70, decays=decays), functools.partial(textbook, name)
    assert_near(ours(name)(**wide), equations(**wide), 1e-13)
    case = single(wide)
    assert_near(ours(name)(**case), equations(**case))
    assert_near(gradients(ours(name), case), gradients(equations, case), 2e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_dplrs_full_decay_leaves_nothing_of_a_state(reverse):
    name = "fused_recurrent_dplr_delta_rule"
    case = single(make_case(name, [0, 33, 40])) | {"reverse": reverse}
    first = [32, 39] if reverse else [0, 33]
    case["gk"][:, first], case["a"][:, first] = -math.inf, 0
    want = textbook(name, **case)
    case["initial_state"] *= 1e30
    assert_near(ours(name)(**case), want)
    assert_near(ours(name)(**as_numpy(case)), want)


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
def test_any_decay_under_a_compiler(name):
    case = single(make_case(name, decays=[-math.inf, -90, -29, -12, -0.1, 0]))
    compiled = torch.compile(ours(name), backend="aot_eager", fullgraph=True)
    assert_near(gradients(compiled, case), gradients(functools.partial(textbook, name), case), 2e-5)


@pytest.mark.skipif(not (qdelta.has_cuda and torch.cuda.is_available()), reason="no GPU")
@pytest.mark.parametrize("decays", [None, [-math.inf, -1e6, -90, -29, -12, -0.1, 0]], ids=str)
@pytest.mark.parametrize("name", ["chunk_rwkv7", "chunk_comba"])
def test_any_decay_on_the_tensor_cores(name, decays, monkeypatch):
    for size in ("KEYS", "VALUES"):
        monkeypatch.setitem(globals(), size, 64)
    case, kernels = each(make_case(name, tokens=100, decays=decays), torch.Tensor.bfloat16), []
    case |= {key: case[key].float() for key in case.keys() & {"w", "g", "initial_state"}}
    on_gpu, equations = each(case, torch.Tensor.cuda), functools.partial(textbook, name)

    def noted(call, proceed):
        kernels.append(qdelta.explain(**call._asdict()).kernel)
        return proceed(call)

    with intercept(noted):
        assert_near(ours(name)(**on_gpu), equations(**case), 8e-3)
    assert kernels in (["chunked-wgmma"], ["chunked-mma"])
    got = gradients(lambda **inputs: [t.cpu() for t in ours(name)(**inputs)], on_gpu)
    assert_near(got, gradients(equations, case), 2e-2)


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
def test_the_l2_norm_and_grouped_heads(name):
    case = single(make_case(name))
    shared = {key: case[key][:, :, :1] for key in case.keys() & {"q", "k", "p"}}
    want = textbook(name, **case | {key: x.expand_as(case[key]) for key, x in shared.items()})
    longer = {key: 5 * x for key, x in shared.items()}
    assert_near(ours(name)(**case | longer, use_qk_l2norm_in_kernel=True), want)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "product" not in name])
def test_tokens_after_the_last_bound_are_padding(name):
    assert_padding_is_not_read(ours(name), make_case(name, [0, 2, 7]))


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
