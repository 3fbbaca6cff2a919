"""The operators under opcheck, torch.compile and other tracers."""

import pytest
import torch
from support import assert_near, gradients, leaves, make_case, oracle, run_python, single

import qdelta
from qdelta._call import Call
from qdelta._schemas import CALL


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def arguments(case):
    call = Call(**case)
    return tuple(getattr(call, name) for name in CALL)


@pytest.mark.parametrize(
    ("rule", "bounds", "final_state"), [("qdelta", [0, 5, 21], True), ("gla", None, False)]
)
def test_opcheck_forward(rule, bounds, final_state):
    case = leaves(single(make_case(rule, bounds=bounds, state=final_state)))
    torch.library.opcheck(qdelta.ops.forward, (*arguments(case), final_state))


def test_opcheck_backward_and_advance():
    case = single(make_case())
    out = torch.randn_like(case["v"])
    wanted = [True, False, True, True, True, True, False, True]
    torch.library.opcheck(qdelta.ops.backward, (*arguments(case), out, None, wanted))
    snapshots, slots = torch.zeros(2, 2, 2, 8, 6), torch.tensor([1, 0])
    torch.library.opcheck(qdelta.ops.advance, (*arguments(case), slots, snapshots, 8, out))
    pooled = (slots, None, 1, out, slots, None, slots + 3, 7, snapshots[0], False)
    torch.library.opcheck(qdelta.ops.advance, (*arguments(case), *pooled))


def test_inductor_forward_and_backward():
    def function(**case):
        return qdelta.fla.chunk_qdelta_rule(lq=case.pop("lam"), **case, output_final_state=True)

    case = single(make_case())
    compiled = torch.compile(function, fullgraph=True)
    assert_near(gradients(compiled, case), gradients(oracle, case), 1e-5)


def test_one_graph_serves_every_length():
    compiled = torch.compile(qdelta.forward, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, bounds in (("default", [0, 5, 21]), ("fail_on_recompile", [0, 9, 9, 40])):
        case = single(make_case(bounds=bounds, state=False))
        with torch.compiler.set_stance(stance):
            assert_near(compiled(**case), oracle(**case))


def test_advance_writes_the_callers_pool():
    case = single(make_case("deltanet"))
    pool, logit = case.pop("initial_state"), case["beta"].logit()
    want = oracle(**case, initial_state=pool)
    compiled = torch.compile(qdelta.advance, backend="aot_eager", fullgraph=True)
    assert_near((compiled(pool, **case | {"beta": None, "beta_logit": logit}), pool), want)


def test_the_layer_compiles_and_exports():
    layer, hidden = qdelta.nn.QDelta(16, 2), torch.randn(1, 9, 16)
    bounds = torch.tensor([0, 4, 9])
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    got, want = (
        torch.autograd.grad(f(hidden, cu_seqlens=bounds).square().sum(), list(layer.parameters()))
        for f in (compiled, layer)
    )
    assert_near(got, want, 1e-5)
    assert_near(torch.export.export(layer, (hidden,)).module()(-hidden), layer(-hidden))


def test_the_first_call_of_a_process_may_be_compiled():
    script = """
import qdelta, torch
ones = torch.ones(1, 3, 1, 4)
out, _ = torch.compile(qdelta.forward, backend="eager", fullgraph=True)(ones, ones, ones)
print(out[0, :, 0, 0].tolist())
"""
    assert run_python("-c", script).strip() == "[2.0, 4.0, 6.0]"
