"""`qdelta.advance`, and raw gates."""

import math

import numpy as np
import pytest
import torch
from support import as_numpy, assert_near, gradients, leaves, make_case, oracle, single
from torch.nn.functional import softplus
from torch.utils.flop_counter import FlopCounterMode

import qdelta

KINDS = pytest.mark.parametrize("kind", [dict, as_numpy], ids=["torch", "numpy"])


def pooled_case():
    """A prompt, a token, padding and another token, over a pool of five states."""
    case = single(make_case(bounds=[0, 30, 31, 32, 33], state=False))
    return case, {"state": torch.randn(5, 2, 8, 6), "slots": torch.tensor([4, 0, -1, 2])}


@KINDS
def test_a_pool_is_updated_in_place(kind):
    case, pool = pooled_case()
    before = pool["state"].clone()
    want_out, want_states = oracle(**case, initial_state=before[pool["slots"]])
    want_out[:, 31] = 0
    assert_near(qdelta.advance(**kind(case | pool)), want_out)
    assert_near(pool["state"][[4, 0, 2]], want_states[[0, 1, 3]])
    assert torch.equal(pool["state"][[1, 3]], before[[1, 3]])


@KINDS
@pytest.mark.parametrize(("slots", "message"), [([4, 0, 5, 2], "below"), ([4, 0, 4, 2], "once")])
def test_bad_slots_change_nothing(kind, slots, message):
    case, pool = pooled_case()
    before = pool["state"].clone()
    with pytest.raises(qdelta.Error, match=f"slots: .*{message}"):
        qdelta.advance(**kind(case | pool | {"slots": torch.tensor(slots)}))
    assert torch.equal(pool["state"], before)


@KINDS
@pytest.mark.parametrize("every", [1, 8])
def test_snapshots_and_a_given_output(kind, every):
    case = single(make_case(state=False))
    targets = {
        "state": torch.zeros(2, 2, 8, 6),
        "snapshots": torch.zeros(2, 21 // every, 2, 8, 6),
        "out": torch.zeros(2, 21, 2, 12)[..., ::2],
    }
    arguments = kind(case | targets)
    assert qdelta.advance(**arguments, snapshot_every=every) is arguments["out"]
    assert_near((targets["out"], targets["state"]), oracle(**case))
    for index, snapshot in enumerate(targets["snapshots"].unbind(1)):
        prefix = {name: tensor[:, : (index + 1) * every] for name, tensor in case.items()}
        assert_near(snapshot, oracle(**prefix)[1])


def test_targets_that_cannot_be_written():
    case = as_numpy(make_case(state=False))
    state = np.zeros((2, 2, 8, 6))
    with pytest.raises(qdelta.Error, match=r"out: .*overlaps v"):
        qdelta.advance(state, **case, out=case["v"])
    with pytest.raises(qdelta.Error, match=r"^state: expected .*, got none"):
        qdelta.advance(None, **case)
    state.flags.writeable = False
    with pytest.raises(qdelta.Error, match=r"^state: expected a writable array"):
        qdelta.advance(state, **case)


def test_autograd_is_told_of_the_write():
    case, state = make_case(state=False), torch.ones(2, 2, 8, 6)
    product = (torch.ones((), requires_grad=True) * state).sum()
    with pytest.raises(RuntimeError, match="has no gradient"):
        qdelta.advance(state, **leaves(case))
    qdelta.advance(state, **case)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with torch.inference_mode():
        assert_near(qdelta.advance(torch.zeros_like(state), **case), oracle(**case)[0], 1e-13)


def raw_case(per_key):
    case = make_case("linear")
    shapes = {
        "a": (2, 21, 2, 8) if per_key else (2, 21, 2),
        "a_log": (2,),
        "dt_bias": (2, 8) if per_key else (2,),
        "beta_logit": (2, 21, 2),
        "lam_logit": (2, 21, 1),
    }
    raw = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    return case | raw | {"beta_max": 2.0}


def raw_oracle(a, a_log, dt_bias, beta_logit, lam_logit, beta_max, **rest):
    g = -a_log.exp().view(-1, *[1] * (a.ndim - 3)) * softplus(a + dt_bias)
    return oracle(g=g, beta=beta_max * beta_logit.sigmoid(), lam=lam_logit.sigmoid(), **rest)


@pytest.mark.parametrize("per_key", [False, True])
def test_raw_gates(per_key):
    case = raw_case(per_key)
    for kind in (dict, as_numpy, leaves):
        assert_near(qdelta.forward(**kind(case)), raw_oracle(**case), 1e-13)
    assert_near(gradients(qdelta.forward, case), gradients(raw_oracle, case), 1e-11)


def test_linear_decay():
    case = make_case()
    case["g"][:, 5] = -math.inf
    linear = case | {"g": None, "alpha": case["g"].exp()}
    for kind in (dict, leaves):
        assert_near(qdelta.forward(**kind(linear)), oracle(**case), 1e-13)
    assert gradients(qdelta.forward, linear)["alpha"].isfinite().all()


@pytest.mark.parametrize("kind", [dict, leaves], ids=["fused", "autograd"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g": torch.zeros(2, 21, 2)}, "a: expected none beside g"),
        ({"lam": torch.zeros(2, 21, 2)}, "lam_logit: expected none beside lam"),
        ({"a": None}, "a_log: expected none, because a is not given"),
        ({"a_log": None}, r"a_log: expected \[Hv\]"),
        ({"dt_bias": torch.zeros(3)}, "dt_bias: expected"),
        ({"beta_logit": None}, "beta_max: expected 1 without beta_logit"),
    ],
)
def test_raw_gates_that_do_not_fit(kind, change, message):
    with pytest.raises(qdelta.Error, match=f"^{message}"):
        qdelta.forward(**kind(raw_case(False)) | change)


def traced(function):
    """The function through the operators, as a tracer has it."""

    def call(**keywords):
        with FlopCounterMode(display=False):
            return function(**keywords)

    return call


ADVANCES = pytest.mark.parametrize(
    "advance",
    [qdelta.advance, traced(qdelta.advance), lambda **case: qdelta.advance(**as_numpy(case))],
    ids=["torch", "operator", "numpy"],
)


def bucket():
    """Sequences of 4, 20 and 2 tokens in room for 28, a pool, and a way to run one by itself."""
    case, pool = make_case(bounds=[0, 4, 24, 26, 28], state=False), torch.randn(8, 2, 8, 6).double()
    case["cu_seqlens"] = case["cu_seqlens"][:-1]
    tokens = {name: tensor for name, tensor in case.items() if name != "cu_seqlens"}
    for tensor in tokens.values():
        tensor[:, 26:] = math.nan

    def alone(begin, end, state):
        part = {name: tensor[:, begin:end] for name, tensor in tokens.items()}
        out, states = oracle(**part, initial_state=None if state is None else state[None])
        return out, states[0]

    return case, pool, alone


@ADVANCES
def test_a_shared_prefix_and_snapshots_in_the_pool(advance):
    case, pool, alone = bucket()
    pool[3] = math.nan
    before = pool.clone()
    out = advance(
        state=pool, **case, slots=torch.tensor([1, 2, 3]), initial_slots=torch.tensor([7, 7, -1]),
        snapshot_slots=torch.tensor([[-1, -1], [0, 5], [-1, -1]]), snapshot_every=8, padding_slot=0,
    )  # fmt: skip
    runs = alone(0, 4, before[7]), alone(4, 24, before[7]), alone(24, 26, None)
    assert_near(out, torch.cat([*(o for o, _ in runs), torch.zeros(1, 2, 2, 6)], 1), 1e-13)
    assert_near(pool[1:4], torch.stack([state for _, state in runs]), 1e-13)
    assert_near(pool[5], alone(4, 20, before[7])[1], 1e-13)
    assert torch.equal(pool[[0, 4, 6, 7]], before[[0, 4, 6, 7]])


@ADVANCES
def test_commit_into_another_pool(advance):
    case, source, alone = bucket()
    pool, indices = torch.ones(3, 2, 8, 6).double(), torch.tensor([2, 1, 0])
    more = {"slots": indices, "initial_slots": indices + 4, "commit": torch.tensor([0, 17, 2])}
    out = advance(state=pool, **case, **more, source=source)
    assert_near(out[:, 4:24], alone(4, 24, source[5])[0], 1e-13)
    want = alone(24, 26, source[4])[1], alone(4, 21, source[5])[1], torch.ones(2, 8, 6)
    assert_near(tuple(pool), want, 1e-13)
    with pytest.raises(qdelta.Error, match=r"^source: expected \[N, Hv, K, V\]"):
        advance(state=pool, **case, **more, source=source[..., 1:])


def test_tokens_after_the_last_bound_have_zero_gradients():
    case, _, _ = bucket()
    short = {name: t if name == "cu_seqlens" else t[:, :26] for name, t in case.items()}
    got, want = (leaves(c) for c in (case, short))
    for function, inputs in ((qdelta.forward, got), (oracle, want)):
        function(**inputs)[0].sum().backward()
    for name in case.keys() - {"cu_seqlens"}:
        assert_near(got[name].grad[:, :26], want[name].grad, 1e-11)
        assert not got[name].grad[:, 26:].any()


@pytest.mark.parametrize("kind", [dict, as_numpy, leaves])
def test_the_bounded_gate(kind):
    case = raw_case(True)
    a, a_log, dt_bias = (case.pop(name) for name in ("a", "a_log", "dt_bias"))
    want = qdelta.forward(**case, g=-5 * (a_log.exp()[:, None] * (a + dt_bias)).sigmoid())
    case |= {"a": a, "a_log": a_log, "dt_bias": dt_bias, "lower_bound": -5.0}
    assert_near(qdelta.forward(**kind(case)), want, 1e-13)
