"""Mamba and Mamba-2 against their equations."""

import pytest
import torch
from support import assert_near, each, gradients

import qdelta
from qdelta import ssm

SHAPES = {
    "mamba": [(2, 37, 4), (2, 37, 4), (4, 5), (2, 37, 5), (2, 37, 5), (4,), (2, 4, 5)],
    "mamba2": [(2, 37, 4, 3), (2, 37, 4), (4,), (2, 37, 2, 5), (2, 37, 2, 5), (4,), (2, 4, 3, 5)],
}
BOTH = pytest.mark.parametrize("name", SHAPES)


def make_case(name):
    names = "x", "dt", "A", "B", "C", "D", "initial_state"
    case = {n: torch.randn(s).double() for n, s in zip(names, SHAPES[name], strict=True)}
    return case | {"dt": case["dt"].sigmoid(), "A": -case["A"].exp() / 10}


def mamba(x, dt, A, B, C, D, initial_state):
    h, ys = initial_state, []
    for t in range(x.shape[1]):
        h = (dt[:, t, :, None] * A).exp() * h + torch.einsum("bc,bk->bck", (dt * x)[:, t], B[:, t])
        ys.append(torch.einsum("bck,bk->bc", h, C[:, t]) + D * x[:, t])
    return torch.stack(ys, 1), h


def mamba2(x, dt, A, B, C, D, initial_state):
    h, ys, B, C = initial_state, [], B.repeat_interleave(2, 2), C.repeat_interleave(2, 2)
    for t in range(x.shape[1]):
        write = torch.einsum("bh,bhv,bhk->bhvk", dt[:, t], x[:, t], B[:, t])
        h = (dt[:, t] * A).exp()[..., None, None] * h + write
        ys.append(torch.einsum("bhvk,bhk->bhv", h, C[:, t]) + D[:, None] * x[:, t])
    return torch.stack(ys, 1), h


@BOTH
def test_results_and_gradients(name, monkeypatch):
    monkeypatch.setattr(ssm, "_DECAYS_AT_ONCE", 0)
    case = make_case(name)
    from_numpy = getattr(ssm, name)(**{n: tensor.numpy() for n, tensor in case.items()})
    leaves = [tensor.requires_grad_() for tensor in case.values()]
    got, want = getattr(ssm, name)(**case), globals()[name](**case)
    assert_near(got, want, 1e-12)
    assert_near([torch.from_numpy(array) for array in from_numpy], want, 1e-12)
    given = [torch.randn_like(result) for result in want]
    assert_near(*(torch.autograd.grad(results, leaves, given) for results in (got, want)), 1e-11)


@BOTH
def test_bf16_without_a_skip_or_a_state(name):
    case = {n: tensor.bfloat16() for n, tensor in make_case(name).items()}
    out, state = getattr(ssm, name)(*list(case.values())[:5])
    assert (out.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    wide = {n: tensor.double() * (n not in ("D", "initial_state")) for n, tensor in case.items()}
    assert_near((out, state), globals()[name](**wide), 4e-3)


@BOTH
@pytest.mark.parametrize("wrong", ["dt", "A", "B", "C", "D", "initial_state"])
def test_a_shape_that_would_broadcast_is_refused(name, wrong):
    case = make_case(name)
    with pytest.raises(qdelta.Error, match=f"^{wrong}: expected"):
        getattr(ssm, name)(**case | {wrong: case[wrong][:1]})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-6), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize(("channels", "keys"), [(21, 5), (32, 16)])
def test_mambas_fused_scan(channels, keys, dtype, tolerance, monkeypatch):
    sizes = [tuple({4: channels, 5: keys}.get(n, n) for n in shape) for shape in SHAPES["mamba"]]
    monkeypatch.setitem(SHAPES, "mamba", sizes)
    monkeypatch.delattr(ssm, "run")
    case = {name: tensor.to(dtype) for name, tensor in make_case("mamba").items()}
    case["dt"][:, 20, 0] = 1e4  # which leaves nothing of the state

    def on_gpu(**case):
        return tuple(t.cpu() for t in ssm.mamba(**each(case, torch.Tensor.cuda)))

    wide = each(case, torch.Tensor.double)
    assert_near(on_gpu(**case), mamba(**wide), tolerance)
    assert_near(gradients(on_gpu, case), gradients(mamba, wide), tolerance)
