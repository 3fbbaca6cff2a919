"""Inputs, and the recurrence in plain torch: a judge that shares no code with the package."""

import itertools
import os
import subprocess
import sys

import torch
from torch.nn.functional import normalize

RULES = {
    "linear": (),
    "retnet": ("g",),
    "gla": ("gk",),
    "deltanet": ("beta",),
    "gdn": ("g", "beta"),
    "kda": ("gk", "beta"),
    "qdelta": ("g", "beta", "lam"),
    "qdelta-per-key": ("gk", "beta", "lam"),
    "own-x": ("g", "beta", "x"),
}


def make_case(
    rule="qdelta", *, batch=2, tokens=21, heads=(2, 2, 2), dims=(8, 6), bounds=None, state=True
):
    """Keywords of `qdelta.forward`, in float64."""
    (hq, hk, hv), (key_dim, value_dim) = heads, dims
    if bounds is not None:
        batch, tokens = 1, bounds[-1]

    def normal(*shape):
        return torch.randn(batch, tokens, *shape, dtype=torch.float64)

    case = {
        "q": normalize(normal(hq, key_dim), dim=-1),
        "k": normalize(normal(hk, key_dim), dim=-1),
        "v": normal(hv, value_dim),
    }
    gates = {
        "g": -0.2 * normal(hv).abs(),
        "gk": -0.2 * normal(hv, key_dim).abs(),
        "beta": normal(hv).sigmoid(),
        "lam": normal(hv).sigmoid(),
        "x": case["k"] + 0.1 * normal(hk, key_dim),
    }
    case |= {name.replace("gk", "g"): gates[name] for name in RULES[rule]}
    if bounds is not None:
        case["cu_seqlens"] = torch.tensor(bounds)
    if state:
        sequences = batch if bounds is None else len(bounds) - 1
        case["initial_state"] = torch.randn(sequences, hv, key_dim, value_dim, dtype=torch.float64)
    return case


def each(case, change):
    """The case with `change` applied to its floating tensors."""
    return {
        name: change(value) if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in case.items()
    }


def single(case):
    return each(case, lambda tensor: tensor.float())


def leaves(case):
    return each(case, lambda tensor: tensor.detach().clone().requires_grad_())


def as_numpy(case):
    return {name: v.numpy() if torch.is_tensor(v) else v for name, v in case.items()}


def _token_loop(q, k, v, g, beta, x, state):
    outputs = [v.new_zeros(v.shape[0], 0, *v.shape[2:])]
    for t in range(q.shape[1]):
        state = g[:, t].exp()[..., None] * state
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", x[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], beta[:, t, :, None] * error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state)[:, None])
    return torch.cat(outputs, 1), state


def oracle(
    q,
    k,
    v,
    g=None,
    beta=None,
    lam=None,
    x=None,
    initial_state=None,
    cu_seqlens=None,
    scale=None,
    l2norm=False,
):
    def per_value_head(tensor):
        return tensor.double().repeat_interleave(v.shape[2] // tensor.shape[2], 2)

    q, k, v = per_value_head(q), per_value_head(k), v.double()
    if l2norm:
        q, k = (a / (a.square().sum(-1, keepdim=True) + 1e-6).sqrt() for a in (q, k))
    if x is not None:
        x = per_value_head(x)
    elif lam is not None:
        x = k + lam.double()[..., None] * q
    else:
        x = k * (beta is not None)
    g = torch.zeros_like(k) if g is None else g.double()
    g = g[..., None] if g.ndim == 3 else g
    beta = torch.ones_like(v[..., 0]) if beta is None else beta.double()
    sequences = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    if initial_state is None:
        initial_state = q.new_zeros(sequences, *k.shape[2:], v.shape[3])
    tensors = (q * (q.shape[3] ** -0.5 if scale is None else scale), k, v, g, beta, x)
    if cu_seqlens is None:
        return _token_loop(*tensors, initial_state.double())
    runs = [
        _token_loop(*(tensor[:, begin:end] for tensor in tensors), state[None].double())
        for (begin, end), state in zip(
            itertools.pairwise(cu_seqlens.tolist()), initial_state, strict=True
        )
    ]
    return torch.cat([out for out, _ in runs], 1), torch.cat([state for _, state in runs])


def gradients(function, case):
    """Of one fixed random projection of the results, by the name of each floating input."""
    case = leaves(case)
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (result.double() * torch.randn(result.shape, generator=generator)).sum()
        for result in function(**case)
    )
    loss.backward()
    return {name: v.grad for name, v in case.items() if getattr(v, "requires_grad", False)}


def assert_near(got, want, tolerance=2e-6, name=""):
    """Relative Frobenius error, of two tensors or of each pair in two tuples or dicts."""
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            assert_near(got[key], want[key], tolerance, key)
    elif isinstance(want, tuple):
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_near(*pair, tolerance, f"{name}[{index}]")
    else:
        got, want = (torch.as_tensor(a).detach().cpu().double() for a in (got, want))
        assert got.shape == want.shape, name
        error = (got - want).norm() / (want.norm() or 1)
        assert error <= tolerance, f"{name}: error {error:.2e}"


def assert_padding_is_not_read(function, case):
    """Six more tokens of NaN, after the last bound, change no result and no gradient."""

    def padded(tensor, value):
        is_per_token = tensor.ndim > 2 and len(tensor) == 1  # A case has several sequences.
        room = tensor.new_full((1, 6, *tensor.shape[2:]), value)
        return torch.cat([tensor, room], 1) if is_per_token else tensor

    def results(case):
        inputs = {n: t for n, t in case.items() if getattr(t, "requires_grad", False)}
        out, state = function(**case)
        found = torch.autograd.grad(out.square().sum() + state.sum(), list(inputs.values()))
        return dict(zip(inputs, found, strict=True)) | {"out": out, "state": state}

    got = results(leaves(each(case, lambda tensor: padded(tensor, torch.nan))))
    assert_near(got, each(results(leaves(case)), lambda tensor: padded(tensor, 0)), 1e-11)


def run_python(*arguments, **environment):
    """The standard output of a fresh interpreter, which has to succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | environment
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
