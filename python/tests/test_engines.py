"""`qdelta.serving`, on the CPU and, if there is one, the GPU."""

import math

import engines
import pytest
import torch
from support import as_numpy, assert_near, make_case, oracle, single
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import softplus

import qdelta
from qdelta.serving import DeferredDecode, sglang, vllm

GPU = pytest.mark.skipif(
    not (qdelta.has_cuda and torch.cuda.is_available()), reason="no GPU, or no CUDA backend"
)
NORMALISED = {"use_qk_l2norm_in_kernel": True}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return request.param


def on(device, case):
    return {name: v.to(device) if torch.is_tensor(v) else v for name, v in case.items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("engine", [engines.Vllm, engines.Sglang])
def test_the_life_of_an_engine(engine, device, dtype, tolerance):
    events = engines.play(engine(device, dtype), tolerance)
    assert min(events.values()) >= 2, events


def raw_case(per_key=False, sequences=2, tokens=3):
    """Raw gates as the engines pass them, with their axes merged, and a pool."""
    vectors = single(make_case("linear", batch=sequences, tokens=tokens, state=False))
    size = 2 * 8 if per_key else 2
    shapes = {"a": (sequences * tokens, size), "b": (sequences * tokens, 2), "A_log": (2,)}
    raw = {name: torch.randn(shape) for name, shape in (shapes | {"dt_bias": (size,)}).items()}
    return vectors, raw, torch.randn(5, 2, 6, 8)


def judge(vectors, raw, states, *, slope=1, ceiling=1, lower_bound=None, tokens=slice(None)):
    a = (raw["a"] + raw["dt_bias"]).view(*vectors["v"].shape[:3], -1)
    rate = raw["A_log"].exp()[:, None]
    g = -rate * softplus(a, slope) if lower_bound is None else lower_bound * (rate * a).sigmoid()
    inputs = vectors | {"g": g, "beta": ceiling * raw["b"].view(a.shape[:3]).sigmoid()}
    inputs = {name: tensor[:, tokens] for name, tensor in inputs.items()}
    out, states = oracle(**inputs, initial_state=states.mT, l2norm=True)
    return out, states.mT


def test_vllm_with_kda_and_a_state_for_each_token(device):
    vectors, raw, pool = raw_case(per_key=True)
    more = {"initial_state": pool.clone(), "ssm_state_indices": torch.tensor([4, 1])}
    more = on(device, more)
    out, states = vllm.fused_sigmoid_gating_delta_rule_update(
        **on(device, vectors | raw), **more, **NORMALISED,
        beta=2.0, beta_scale=2.0, is_kda=True, inplace_final_state=False,
    )  # fmt: skip
    assert torch.equal(more["initial_state"].cpu(), pool)
    for t in range(3):
        want = judge(vectors, raw, pool[[4, 1]], slope=2, ceiling=2, tokens=slice(t + 1))
        assert_near((out[:, : t + 1], states[t::3]), want, 1e-5)


def test_vllm_with_plain_gates(device):
    case = single(make_case("gdn", bounds=[0, 1, 2], state=False))
    pool, buffer = torch.randn(3, 2, 6, 8), torch.zeros(99, device=device)
    out, states = oracle(**case, initial_state=pool[[2, 1]].mT)
    case, pool = on(device, case), pool.to(device)
    got = vllm.chunk_gated_delta_rule(
        **case, initial_state=pool[[2, 1]], output_final_state=True, core_attn_out=buffer
    )
    assert_near((buffer[:24].view(out.shape), got[1]), (out, states.mT), 1e-5)
    assert_near(vllm.chunk_gated_delta_rule(**case, initial_state=pool[[2, 1]])[0], out, 1e-5)
    slots = torch.tensor([2, 1, 0], device=device)
    got = vllm.fused_recurrent_gated_delta_rule(**case, initial_state=pool, ssm_state_indices=slots)
    assert_near((got[0], pool[[2, 1]]), (out, states.mT), 1e-5)


def sglang_update(device, vectors, raw, pool, **more):
    more = {"initial_state_indices": torch.tensor([4, 0]), "softplus_threshold": 20.0} | more
    return sglang.fused_sigmoid_gating_delta_rule_update(
        **on(device, vectors | raw | more), **NORMALISED, softplus_beta=1.0,
        initial_state_source=pool,
    )  # fmt: skip


def test_sglang_with_the_bounded_gate(device):
    vectors, raw, pool = raw_case(per_key=True)
    want, pool = judge(vectors, raw, pool[[4, 0]], lower_bound=-5), pool.to(device)
    out = sglang_update(device, vectors, raw, pool, is_kda=True, lower_bound=-5.0)
    assert_near((out, pool[[4, 0]]), want, 1e-5)


def test_sglang_with_a_tree_of_drafts(device):
    vectors, raw, pool = raw_case(tokens=4)
    parents = [[-1, 0, 0, 1], [-1, 0, 1, 1]]
    buffer = torch.zeros(2, 4, 2, 6, 8, device=device)
    out = sglang_update(
        device, vectors, raw, pool.to(device), disable_state_update=True,
        intermediate_states_buffer=buffer, intermediate_state_indices=torch.tensor([1, 0]),
        retrieve_parent_token=torch.tensor(parents),
    )  # fmt: skip
    for n, token in torch.cartesian_prod(torch.arange(2), torch.arange(4)).tolist():
        path = [token]
        while path[0] > 0:
            path.insert(0, parents[n][path[0]])
        outputs, states = judge(vectors, raw, pool[[4, 0]], tokens=path)
        assert_near((out[n, token], buffer[1 - n, token]), (outputs[n, -1], states[n]), 1e-5)


def test_sglang_scores_several_items_from_one_state(device):
    case, pool = single(make_case("gdn", bounds=[0, 2, 5], state=False)), torch.randn(3, 2, 6, 8)
    want, _ = oracle(**case, initial_state=pool[[1, 1]].mT)
    order, tracked = torch.tensor([5, 3, 0, 1, 2]), torch.zeros(2, 2, 6, 8, device=device)
    more = {"initial_state": pool.clone(), "initial_state_indices": torch.tensor([1, 1])}
    more = on(device, case | more | {"out": torch.zeros(1, 6, 2, 6), "output_indices": order})
    chunks = torch.tensor([0, 1], device=device)
    for tracking in ({}, {"track_state": tracked, "track_chunk_idx": chunks}):
        out, _, _ = sglang.chunk_gated_delta_rule(**more, **tracking, inplace_update=False)
        assert_near(out[:, order], want, 1e-5)
        assert torch.equal(more["initial_state"].cpu(), pool)
    assert_near(tracked, torch.stack([pool[1], 0 * pool[1]]), 0)


def test_what_the_engines_calls_refuse():
    vectors, raw, pool = raw_case()
    with pytest.raises(NotImplementedError, match="cache_ring"):
        sglang_update("cpu", vectors, raw, pool, cache_ring=True)
    with pytest.raises(qdelta.Error, match=r"^threshold: expected 15 or more"):
        sglang_update("cpu", vectors, raw, pool, softplus_threshold=1.0)
    with pytest.raises(qdelta.Error, match=r"^a: expected the numbers of \[2, 3, 2\]"):
        sglang_update("cpu", vectors, raw | {"a": raw["a"][1:]}, pool)


def token_of(case, t):
    return {name: tensor[:, t : t + 1] for name, tensor in case.items()}


@pytest.mark.parametrize("period", [1, 4])
@pytest.mark.parametrize("rule", ["qdelta", "kda"])
def test_deferred_decode_writes_once_in_a_period(device, rule, period):
    case, before = single(make_case(rule, tokens=10, state=False)), torch.randn(3, 2, 8, 6)
    pool, slots = before.to(device, copy=True), torch.tensor([2, 0])
    decode, outputs = DeferredDecode(pool, slots.to(device), period, l2norm=True), []
    for t in range(10):
        last = pool.clone()
        outputs.append(decode.step(**on(device, token_of(case, t))))
        assert decode.pending == (t + 1) % period
        assert torch.equal(pool, last) == (decode.pending > 0)
    decode.flush()
    want = oracle(**case, initial_state=before[slots], l2norm=True)
    assert_near((torch.cat(outputs, 1), pool[slots]), want, 1e-5)


@pytest.mark.parametrize("kind", [dict, as_numpy])
@pytest.mark.parametrize("decay", ["g", "alpha", "a"])
def test_deferred_decode_while_requests_come_and_go(kind, decay):
    case = make_case(batch=3, tokens=9, state=False)
    g = case.pop("g")
    case[decay] = g.exp() if decay == "alpha" else g
    options = {"a_log": torch.zeros(2), "l2norm": True} if decay == "a" else {}
    plans = {0: [1, 2, 0], 2: [1, 3, 4], 3: [4, 3, 1], 6: [0, 3, 2]}
    pool = torch.randn(5, 2, 8, 6).double()
    pool[0] = math.nan
    plain, slots = pool.clone(), torch.tensor(plans[0])
    decode = DeferredDecode(**kind({"pool": pool, "slots": slots} | options), padding_slot=0)
    for t in range(9):
        if t in plans:
            slots[:] = torch.tensor(plans[t])
            decode.reassign(**kind({"slots": slots}))
        want = qdelta.advance(plain, **token_of(case, t), **options, slots=slots, padding_slot=0)
        assert_near(decode.step(**kind(token_of(case, t))), want, 1e-13)
    decode.flush()
    assert_near(pool[1:], plain[1:], 1e-13)


def test_a_bad_step_loses_no_pending_token():
    case, pool = make_case(tokens=2, state=False), torch.zeros(2, 2, 8, 6).double()
    decode = DeferredDecode(pool, torch.arange(2))
    decode.step(**token_of(case, 0))
    with pytest.raises(qdelta.Error, match=r"^q: expected \[N, 1, ...\]"):
        decode.step(**case)
    with pytest.raises(qdelta.Error, match=r"^step: expected arrays like"):
        decode.step(**token_of(case, 1) | {"lam": None})
    assert_near(decode.step(**token_of(case, 1)), oracle(**case)[0][:, 1:], 1e-13)


def test_drafts_without_snapshots(device):
    """Each call takes in the tokens that were accepted last time, and verifies new ones."""
    case = single(make_case(batch=1, tokens=12, state=False))
    pool, accepted, kept = torch.zeros(1, 2, 8, 6, device=device), [], []
    for drafts, count in (([0, 1, 2, 3], 2), ([4, 5, 6, 7], 4), ([8, 9, 10, 11], 1)):
        tokens = {name: tensor[:, accepted + drafts] for name, tensor in case.items()}
        out = qdelta.advance(pool, **on(device, tokens | {"commit": torch.tensor([len(accepted)])}))
        want, _ = oracle(**{name: tensor[:, kept + drafts] for name, tensor in case.items()})
        assert_near(out[:, -4:], want[:, -4:], 1e-5)
        accepted = drafts[:count]
        kept += accepted


def test_indices_that_would_be_broadcast_clamped_or_written_twice_are_refused():
    case, pool = single(make_case("gdn", bounds=[0, 2, 4], state=False)), torch.randn(5, 2, 6, 8)
    before, kept, tensor = pool.clone(), torch.zeros(2, 2, 6, 8), torch.tensor
    for slots, chunks, message in [
        ([1, 1], [0, 0], "initial_state_indices: expected each slot at most once"),
        ([1, 5], [0, 0], "initial_state_indices: expected entries below"),
        ([1, 2], [0], r"track_chunk_idx: expected \[N\] = \[2\]"),
    ]:
        with pytest.raises(qdelta.Error, match=f"^{message}"):
            sglang.chunk_gated_delta_rule(
                **case, initial_state=pool, initial_state_indices=tensor(slots),
                track_state=kept, track_chunk_idx=tensor(chunks),
            )  # fmt: skip
    with pytest.raises(qdelta.Error, match=r"^checkpoint_offsets: expected \[N\] = \[2\]"):
        vllm.chunk_gated_delta_rule(**case, checkpoint_state=kept, checkpoint_offsets=tensor([64]))
    with pytest.raises(qdelta.Error, match=r"^num_accepted_tokens: expected at most M = 2"):
        vllm.fused_recurrent_gated_delta_rule(
            **case, initial_state=pool, ssm_state_indices=tensor([[1, 2], [3, 4]]),
            num_accepted_tokens=tensor([3, 1]),
        )  # fmt: skip
    assert torch.equal(pool, before)
    assert not kept.any()


@pytest.mark.parametrize("parents", [[-1, 0], [-1, 0, 2], [-1, -1, 0]])
def test_drafts_that_are_no_tree_are_refused(parents):
    with pytest.raises(qdelta.Error, match=r"^retrieve_parent_token: expected"):
        sglang_update(
            "cpu", *raw_case(), disable_state_update=True,
            intermediate_states_buffer=torch.zeros(2, 3, 2, 6, 8),
            intermediate_state_indices=torch.arange(2),
            retrieve_parent_token=torch.tensor([parents] * 2),
        )  # fmt: skip


@pytest.mark.parametrize("slots", [[1, 0], torch.tensor([1.5, 0]), torch.tensor([1, 0]).numpy()])
def test_deferred_decode_takes_only_indices_for_slots(slots):
    pool = torch.zeros(2, 2, 8, 6)
    with pytest.raises(qdelta.Error, match=r"^slots: expected"):
        DeferredDecode(pool, slots)
    with pytest.raises(qdelta.Error, match=r"^slots: expected"):
        DeferredDecode(pool, torch.arange(2)).reassign(slots)


def test_a_tracer_is_not_asked_for_the_values_of_indices():
    case, pool = single(make_case("gdn", bounds=[0, 2, 4], state=False)), torch.randn(5, 2, 6, 8)

    def verify(pool, accepted):
        slots = {"ssm_state_indices": torch.tensor([[1, 2], [3, 4]]), "initial_state": pool}
        return vllm.fused_recurrent_gated_delta_rule(**case, **slots, num_accepted_tokens=accepted)

    traced, accepted = make_fx(verify)(pool.clone(), torch.tensor([1, 1])), torch.tensor([2, 1])
    assert_near(traced(pool.clone(), accepted), verify(pool, accepted), 0)
