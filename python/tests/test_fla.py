"""`qdelta.fla`."""

import inspect
import itertools
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from support import (
    as_numpy,
    assert_near,
    assert_padding_is_not_read,
    each,
    gradients,
    leaves,
    make_case,
    oracle,
    single,
)
from torch.nn.functional import pad, softplus

import qdelta
from qdelta import fla

L2NORM = "use_qk_l2norm_in_kernel"
SIGMOID = "use_beta_sigmoid_in_kernel allow_neg_eigval"
RULES = {
    "gated_delta_rule": "gdn",
    "delta_rule": "deltanet",
    "kda": "kda",
    "linear_attn": "linear",
    "simple_gla": "retnet",
    "gla": "gla",
    "qdelta_rule": "qdelta",
}
FUNCTIONS = {
    f"{form}_{name}": rule
    for name, rule in RULES.items()
    for form in ("chunk", "fused_chunk", "fused_recurrent")
    if f"{form}_{name}" in fla.__all__
}


def having(parameter):
    signatures = {name: inspect.signature(getattr(fla, name)) for name in FUNCTIONS}
    return [name for name, signature in signatures.items() if parameter in signature.parameters]


def by_our_names(name):
    """The function, taking `qdelta.forward`'s keywords beside its own."""
    renamed = {"lam": "lq", "l2norm": L2NORM} | ({} if name in having("g") else {"g": "gk"})
    fixed = {"output_final_state": True} | ({"normalize": False} if "linear" in name else {})
    return lambda **case: getattr(fla, name)(
        **fixed | {renamed.get(key, key): value for key, value in case.items()}
    )


def case_for(name, **sizes):
    return single(make_case(FUNCTIONS[name], **sizes))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients(name):
    function = by_our_names(name)
    case = case_for(name, bounds=[0, 19, 19, 24]) | {"scale": 0.4}
    case |= {"l2norm": True} if name in having(L2NORM) else {}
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
        with pytest.warns(DeprecationWarning, match="transpose_state_layout") as said:
            got = by_our_names(name)(**case, transpose_state_layout=True)
        assert_near(got, (out, state.mT))
        assert said[0].filename == __file__


def test_the_old_name_of_the_layout_compiles_whole():
    case = case_for("chunk_kda", state=False)
    compiled = torch.compile(by_our_names("chunk_kda"), backend="eager", fullgraph=True)
    assert_near(compiled(**case, transpose_state_layout=True)[1].mT, oracle(**case)[1])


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


@pytest.mark.parametrize("kind", [dict, as_numpy, leaves])
@pytest.mark.parametrize("lower_bound", [None, -5.0, 0])
@pytest.mark.parametrize("shape", [None, (2, 1), (1, 1, 2, 1)], ids=str)
@pytest.mark.parametrize("name", having("lower_bound"))
def test_every_form_of_a_log(name, shape, lower_bound, kind):
    case = case_for(name)
    a, bias = torch.randn_like(case["g"]), torch.randn(1, 1, 2, 8)
    a_log = None if shape is None else torch.randn(shape)
    rate = 1 if a_log is None else a_log.exp().view(2, 1)
    g = (
        -rate * softplus(a + bias)
        if lower_bound is None
        else lower_bound * (rate * (a + bias)).sigmoid()
    )
    raw = kind(case | {"g": a, "A_log": a_log, "dt_bias": bias})
    got = by_our_names(name)(**raw, use_gate_in_kernel=True, lower_bound=lower_bound)
    assert_near(got, oracle(**case | {"g": g}))


@pytest.mark.parametrize("name", ["A_log", "dt_bias"])
def test_a_gate_parameter_of_the_wrong_size_is_named(name):
    with pytest.raises(qdelta.Error, match=rf"{name}: expected as many elements .* got \[3\]"):
        fla.chunk_kda(**case_for("chunk_kda"), use_gate_in_kernel=True, **{name: torch.ones(3)})


@pytest.mark.parametrize("kind", [dict, as_numpy])
@pytest.mark.parametrize("bounds", [None, [0, 128, 128, 131, 200]])
@pytest.mark.parametrize("name", having("return_intermediate_states"))
def test_intermediate_states_are_those_before_each_chunk(name, bounds, kind):
    case = case_for(name, tokens=150, bounds=bounds)
    options = {"chunk_size": 32, "state_v_first": True} if name == "chunk_kda" else {}

    def state_before(sequence, begin, token):
        prefix = {key: case[key][:, begin:token] for key in case.keys() & {*"qkvg", "beta"}}
        return oracle(**prefix, initial_state=case["initial_state"][sequence])[1]

    want = [
        state_before(slice(n, n + 1) if bounds else slice(None), begin, token)
        for n, (begin, end) in enumerate(itertools.pairwise(bounds or [0, 150]))
        for token in range(begin, end, options.get("chunk_size", 64))
    ]
    turn = (lambda state: state.mT) if options else torch.clone
    given = case | {
        "initial_state": turn(case["initial_state"]),
        "return_intermediate_states": True,
    }
    (out, state), got = oracle(**case), by_our_names(name)(**kind(given), **options)
    assert_near(got, (out, turn(state), turn(torch.stack(want, 1))))
    assert torch.equal(given["initial_state"], turn(case["initial_state"]))


def test_intermediate_states_have_the_type_of_the_keys_and_no_gradient():
    case = case_for("chunk_gla", state=False) | {"return_intermediate_states": True}
    out, state, states = fla.chunk_gla(**each(case, torch.Tensor.bfloat16))
    assert (out.dtype, state, states.dtype) == (torch.bfloat16, None, torch.bfloat16)
    with pytest.raises(qdelta.Error, match="no_grad"):
        fla.chunk_gla(**leaves(case))
    with torch.no_grad():
        assert fla.chunk_gla(**leaves(case))[2].shape == (2, 1, 2, 8, 6)


@pytest.mark.parametrize("kind", [dict, as_numpy])
@pytest.mark.parametrize("name", having("out"))
def test_the_output_goes_where_the_caller_says(name, kind):
    case, buffer = case_for(name), torch.zeros(2, 21, 2, 12)
    given = kind(case | {"out": buffer[..., :6]})
    assert by_our_names(name)(**given)[0] is given["out"]
    assert_near(buffer, pad(oracle(**case)[0], (0, 6)))
    for wrong in (buffer, buffer[..., :6].long()):
        with pytest.raises(qdelta.Error, match="out: expected"):
            by_our_names(name)(**kind(case | {"out": wrong}))
    with pytest.raises(qdelta.Error, match=r"out: expected .* on meta"):
        by_our_names(name)(**kind(case), out=buffer[..., :6].to("meta"))


@pytest.mark.parametrize("name", having("use_graph"))
def test_the_options_of_a_graph(name):
    """A captured graph has room for more sequences and more tokens than a batch may hold."""
    case = case_for(name, bounds=[0, 5, 21, 21])
    padded = {key: torch.cat([case[key]] * 2, 1) for key in (*"qkvg", "beta")}
    out, state = oracle(**case)
    options = {"use_graph": True, "max_num_seqs": 3, "disable_recompute": True, "chunk_size": 32}
    got = by_our_names(name)(**case | padded, **options)
    assert_near(got, (torch.cat([out, 0 * out], 1), state))


def test_optional_gates():
    case = single(make_case("kda", heads=(2, 2, 4)))
    g, gk, beta = -torch.rand(2, 21, 4), case.pop("g"), case.pop("beta")
    got = fla.fused_recurrent_gated_delta_rule(**case, g=g, gk=gk, output_final_state=True)
    assert_near(got, oracle(**case, g=g[..., None] + gk, beta=torch.ones_like(beta)))
    a_log = torch.randn(4)
    raw = {"use_gate_in_kernel": True, "A_log": a_log, "dt_bias": a_log, "beta": beta}
    got = fla.fused_recurrent_gdn(**case, **raw, g=g, gk=gk, output_final_state=True)
    total = gk - (a_log.exp() * softplus(g + a_log))[..., None]
    assert_near(got, oracle(**case, g=total, beta=beta))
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


@pytest.mark.parametrize("name", having("reverse"))
def test_reverse_with_bounds_that_end_early_or_are_bad(name):
    case = make_case(FUNCTIONS[name], bounds=[0, 5, 21]) | {"reverse": True}
    assert_padding_is_not_read(by_our_names(name), case)
    for bounds in ([2, 5, 21], [0, 5, 22], [0, 9, 5], []):
        with pytest.raises(qdelta.Error, match=r"^cu_seqlens: expected"):
            by_our_names(name)(**case | {"cu_seqlens": torch.tensor(bounds).long()})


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
        ("chunk_gated_delta_rule", "use_gate_in_kernel", qdelta.Error),
        ("fused_recurrent_gated_delta_rule", "use_gate_in_kernel", qdelta.Error),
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
