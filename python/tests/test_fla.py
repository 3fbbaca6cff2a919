"""`qdelta.fla`."""

import inspect
import itertools
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from support import as_numpy, assert_near, gradients, leaves, make_case, oracle, single
from torch.nn.functional import softplus

import qdelta
from qdelta import fla

STATES = "scale initial_state output_final_state"
L2NORM = "use_qk_l2norm_in_kernel"
SIGMOID = "use_beta_sigmoid_in_kernel allow_neg_eigval"
BOUNDS = "cu_seqlens cu_seqlens_cpu"
# Each function's rule, and its parameters after q, k and v in the order that FLA 0.5.2 has them.
FUNCTIONS = {
    "chunk_gated_delta_rule": (
        "gdn",
        f"g beta {STATES} {L2NORM} {SIGMOID} state_v_first {BOUNDS} cp_context kwargs",
    ),
    "fused_recurrent_gated_delta_rule": (
        "gdn",
        f"g gk gv beta {STATES} {L2NORM} use_gate_in_kernel A_log dt_bias {SIGMOID} "
        "state_v_first cu_seqlens kwargs",
    ),
    "chunk_delta_rule": ("deltanet", f"beta {STATES} {L2NORM} {BOUNDS} kwargs"),
    "fused_recurrent_delta_rule": ("deltanet", f"beta {STATES} {L2NORM} cu_seqlens"),
    "chunk_kda": (
        "kda",
        f"g beta {STATES} {L2NORM} use_gate_in_kernel {SIGMOID} safe_gate lower_bound "
        f"disable_recompute return_intermediate_states state_v_first {BOUNDS} cp_context kwargs",
    ),
    "fused_recurrent_kda": (
        "kda",
        f"g beta A_log dt_bias {STATES} {L2NORM} use_gate_in_kernel {SIGMOID} lower_bound "
        "state_v_first cu_seqlens kwargs",
    ),
    "chunk_linear_attn": ("linear", f"{STATES} normalize cu_seqlens"),
    "fused_recurrent_linear_attn": ("linear", f"{STATES} reverse normalize cu_seqlens"),
    "chunk_simple_gla": ("retnet", f"g g_gamma {STATES} state_v_first {BOUNDS} kwargs"),
    "fused_recurrent_simple_gla": (
        "retnet",
        f"g g_gamma {STATES} reverse state_v_first cu_seqlens kwargs",
    ),
    "chunk_gla": ("gla", f"g {STATES} state_v_first {BOUNDS}"),
    "fused_recurrent_gla": ("gla", f"gk gv {STATES} reverse state_v_first cu_seqlens kwargs"),
    "chunk_qdelta_rule": ("qdelta", f"g beta lq {STATES} {L2NORM} cu_seqlens variant"),
    "fused_recurrent_qdelta_rule": ("qdelta", f"g beta lq {STATES} {L2NORM} cu_seqlens"),
}


def having(parameter):
    return [name for name, (_, parameters) in FUNCTIONS.items() if parameter in parameters.split()]


def by_our_names(name):
    """The function, taking `qdelta.forward`'s keywords beside its own."""
    renamed = {"lam": "lq", "l2norm": L2NORM} | ({} if name in having("g") else {"g": "gk"})
    fixed = {"output_final_state": True} | ({"normalize": False} if "linear" in name else {})
    return lambda **case: getattr(fla, name)(
        **fixed | {renamed.get(key, key): value for key, value in case.items()}
    )


def case_for(name, **sizes):
    return single(make_case(FUNCTIONS[name][0], **sizes))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature_results_and_gradients(name):
    parameters = inspect.signature(getattr(fla, name)).parameters
    assert list(parameters) == ["q", "k", "v", *FUNCTIONS[name][1].split()]
    function = by_our_names(name)
    case = case_for(name, bounds=[0, 19, 19, 24]) | {"scale": 0.4}
    case |= {"l2norm": True} if L2NORM in parameters else {}
    assert_near(function(**case), oracle(**case))
    assert_near(function(**as_numpy(case)), oracle(**case))
    assert_near(gradients(function, case), gradients(oracle, case), 1e-5)
    out, state = function(**case | {"q": case["q"].half(), "output_final_state": False})
    assert (out.dtype, state) == (torch.float16, None)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_compiles_whole(name):
    torch.compiler.reset()
    case = case_for(name)
    compiled = torch.compile(by_our_names(name), backend="eager", fullgraph=True)
    assert_near(compiled(**case), oracle(**case))


@pytest.mark.parametrize("name", having("state_v_first"))
def test_value_first_states(name):
    case = case_for(name)
    out, state = oracle(**case)
    case["initial_state"] = case["initial_state"].mT
    assert_near(by_our_names(name)(**case, state_v_first=True), (out, state.mT))
    if name in having("kwargs"):
        assert_near(by_our_names(name)(**case, transpose_state_layout=True), (out, state.mT))


@pytest.mark.parametrize("kind", [dict, as_numpy, leaves])
@pytest.mark.parametrize("name", having("allow_neg_eigval"))
def test_gates_in_the_kernel(name, kind):
    case = case_for(name)
    a, logit = torch.randn_like(case["g"]), torch.randn_like(case["beta"])
    a_log, bias = torch.randn(2), torch.randn(a.shape[2:])
    rate = a_log.exp().view(-1, *[1] * (a.ndim - 3))
    raw = case | {"g": a, "beta": logit, "A_log": a_log, "dt_bias": bias.flatten()}
    raw |= dict.fromkeys(["use_gate_in_kernel", *SIGMOID.split()], True)
    case |= {"g": -rate * softplus(a + bias), "beta": 2 * logit.sigmoid()}
    assert_near(by_our_names(name)(**kind(raw)), oracle(**case))
    if name in having("lower_bound"):
        case["g"] = -5 * (rate * (a + bias)).sigmoid()
        assert_near(by_our_names(name)(**kind(raw), lower_bound=-5), oracle(**case))


def test_optional_gates():
    case = single(make_case("kda", heads=(2, 2, 4)))
    g, gk, beta = -torch.rand(2, 21, 4), case.pop("g"), case.pop("beta")
    got = fla.fused_recurrent_gated_delta_rule(**case, g=g, gk=gk, output_final_state=True)
    assert_near(got, oracle(**case, g=g[..., None] + gk, beta=torch.ones_like(beta)))
    for name in having("g_gamma"):
        got = by_our_names(name)(**case, g_gamma=g[0, 0])
        assert_near(got, oracle(**case, g=g[0, 0].expand_as(g)))


@pytest.mark.parametrize("bounds", [None, [0, 5, 5, 21]])
@pytest.mark.parametrize("name", having("reverse"))
def test_reverse(name, bounds):
    case = case_for(name, bounds=bounds)
    spans = itertools.pairwise(bounds or [0, 21])
    order = [token for begin, end in spans for token in reversed(range(begin, end))]
    mirrored = {key: case[key][:, order] for key in case.keys() & set("qkvg")}
    out, state = oracle(**case | mirrored)
    for kind in (dict, as_numpy):
        assert_near(by_our_names(name)(**kind(case), reverse=True), (out[:, order], state))


@pytest.mark.parametrize("kind", [dict, as_numpy])
def test_normalised_linear_attention(kind):
    q, k, v = single(make_case("linear", state=False)).values()
    q, k = q.abs(), k.abs()
    weights = torch.einsum("bthk,bshk->bhts", q, k).tril()
    want = torch.einsum("bhts,bshv->bthv", weights / weights.sum(-1, keepdim=True), v)

    def part(span):
        return kind({"q": q[:, span], "k": k[:, span], "v": v[:, span]})

    out, state = fla.chunk_linear_attn(**part(slice(9)), output_final_state=True)
    assert_near((out, state[1]), (want[:, :9], k[:, :9].sum(1, keepdim=True)))
    rest = fla.fused_recurrent_linear_attn(
        **part(slice(9, None)), initial_state=state, normalize=True
    )
    assert_near(rest[0], want[:, 9:])
    assert rest[1] is None
    assert_near(fla.fused_recurrent_linear_attn(q, k, v)[0], oracle(q, k, v)[0])


@pytest.mark.parametrize(
    ("name", "option", "error"),
    [
        *[(name, "gv", NotImplementedError) for name in having("gv")],
        *[(name, "cp_context", NotImplementedError) for name in having("cp_context")],
        *[(name, "head_first", NotImplementedError) for name in having("kwargs")],
        *[(name, "an_option_from_the_future", TypeError) for name in FUNCTIONS],
        *[(name, "allow_neg_eigval", qdelta.Error) for name in having("allow_neg_eigval")],
        *[(name, "use_gate_in_kernel", qdelta.Error) for name in having("allow_neg_eigval")],
        ("chunk_kda", "return_intermediate_states", NotImplementedError),
    ],
)
def test_an_option_is_never_ignored(name, option, error):
    with pytest.raises(error, match=option):
        by_our_names(name)(**case_for(name), **{option: True})


def recordings():
    folder = os.environ.get("QDELTA_EXTRA_CASES")
    return sorted(Path(folder).glob("**/fla-*.safetensors")) if folder else []


@pytest.mark.parametrize("path", recordings(), ids=lambda path: path.stem)
def test_against_what_fla_recorded(path):
    with safe_open(path, "pt") as file:
        tensors, options = (
            {key: file.get_tensor(key) for key in file.offset_keys()},
            file.metadata(),
        )
    names = {"q", "k", "v", "g", "beta", "lambda", "initial_state", "cu_seqlens"} & tensors.keys()
    case = {key.replace("lambda", "lam"): tensors[key] for key in names}
    case |= {"l2norm": True} if options.get("l2norm") == "true" else {}
    case |= {"scale": float(options["scale"])} if "scale" in options else {}
    name = "kda" if case["g"].ndim == 4 else "gated_delta_rule"
    name = "qdelta_rule" if "lam" in case else name if "beta" in case else "gla"
    got = by_our_names(f"chunk_{name}")(**case)
    assert_near(got, (tensors["o"], tensors["final_state"]), 1e-2)
