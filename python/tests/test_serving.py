"""`qdelta.advance`, and raw gates."""

import math

import numpy as np
import pytest
import torch
from support import as_numpy, assert_near, gradients, leaves, make_case, oracle, single
from torch.nn.functional import softplus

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
