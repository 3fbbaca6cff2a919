"""Real processes over gloo, against one process. Run as a script, this file is one rank."""

import datetime
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import assert_near, leaves, make_case, oracle, run_python, single

import qdelta

RANKS = 3
PER_TOKEN = ("q", "k", "v", "g", "beta", "lam", "x")


def own_part(case, lengths, group=None):
    rank = dist.get_rank(group)
    return {
        name: value.split(lengths, 1)[rank] if name in PER_TOKEN else value
        for name, value in case.items()
    }


def compare(case, lengths, tolerance=1e-11, group=None, judge=oracle):
    """Results and gradients, for a loss that has a term on each rank."""
    whole, rank = leaves(case), dist.get_rank(group)
    want = judge(**whole)
    weights = [torch.randn_like(result) for result in want]
    torch.autograd.backward(want, weights)

    part = leaves(own_part(case, lengths, group))
    out, state = qdelta.distributed.forward(**part, group=group)
    assert_near((out, state), (want[0].split(lengths, 1)[rank], want[1]), tolerance)
    loss = (out * weights[0].split(lengths, 1)[rank]).sum()
    (loss + (state * weights[1]).sum() if rank == 1 else loss).backward()
    for name in part.keys() & PER_TOKEN:
        assert_near(part[name].grad, whole[name].grad.split(lengths, 1)[rank], tolerance, name)
    if "initial_state" in case:
        dist.all_reduce(part["initial_state"].grad, group=group)
        assert_near(part["initial_state"].grad, whole["initial_state"].grad, tolerance)


def every_rule():
    for rule in ("linear", "gla", "deltanet", "kda", "qdelta", "own-x"):
        compare(make_case(rule, tokens=40, heads=(2, 2, 4)) | {"l2norm": True}, [20, 1, 19])


def an_empty_rank_and_no_state():
    compare(make_case(state=False), [12, 0, 9])


def packed_sequences():
    compare(make_case(bounds=[0, 3, 3, 30, 36]), [10, 12, 14])


def value_first_states():
    case = make_case() | {"state_layout": "vk"}
    compare(case | {"initial_state": case["initial_state"].mT}, [7, 7, 7], judge=qdelta.forward)


def a_reset_under_autocast():
    case = single(make_case(tokens=60))
    case["g"][0, 25] = -torch.inf
    with torch.autocast("cpu", torch.bfloat16):
        compare(case, [20, 20, 20], 1e-5)


def a_subgroup():
    case, group = make_case(), dist.new_group([1, 2])
    if dist.get_rank() > 0:
        compare(case, [10, 11], group=group)


def an_error_on_one_rank_reaches_all():
    part = own_part(make_case(state=False), [7, 7, 7])
    odd = dist.get_rank() == 1
    with pytest.raises(qdelta.Error, match=r"^beta: " if odd else "an error on rank 1"):
        qdelta.distributed.forward(**part | ({"beta": part["beta"][:, 1:]} if odd else {}))
    with pytest.raises(qdelta.Error, match="on rank 1"):
        qdelta.distributed.forward(**part | ({"v": part["v"][..., 1:]} if odd else {}))
    part = own_part(make_case(bounds=[0, 21], state=False), [7, 7, 7])
    with pytest.raises(qdelta.Error, match="cu_seqlens" if odd else "an error on rank 1"):
        qdelta.distributed.forward(**part | ({"cu_seqlens": torch.tensor([0, 22])} if odd else {}))


def ranks_that_disagree_all_raise():
    part = own_part(make_case(bounds=[0, 5, 21], dims=(4, 4)), [7, 7, 7])
    odd = dist.get_rank() == 2
    for name, other in [
        ("initial_state", None),
        ("initial_state", part["initial_state"].flip(0)),
        ("cu_seqlens", torch.tensor([0, 6, 21])),
        ("state_layout", "vk"),
    ]:
        with pytest.raises(qdelta.Error, match=f"^{name}: expected the same on every rank"):
            qdelta.distributed.forward(**part | ({name: other} if odd else {}))
    with torch.set_grad_enabled(not odd), pytest.raises(qdelta.Error, match="no_grad on rank 2"):
        qdelta.distributed.forward(**leaves(part))
    for name, value in [("gamma", 1), ("variant", "transposed-gram"), ("q", None)]:
        with pytest.raises((qdelta.Error, TypeError), match=name if odd else "on rank 2"):
            qdelta.distributed.forward(**part | ({name: value} if odd else {}))


def a_rank_without_tokens_or_gradients_strands_no_one():
    case, lengths, empty = make_case(), [12, 0, 9], dist.get_rank() == 1
    whole = leaves(case)
    oracle(**whole)[0].sum().backward()
    for state_needs_gradient in (False, True):
        part = own_part(case if empty else leaves(case), lengths)
        state = case["initial_state"].clone().requires_grad_(state_needs_gradient)
        loss = qdelta.distributed.forward(**part | {"initial_state": state})[0].sum()
        if not empty:
            want = whole["k"].grad.split(lengths, 1)[dist.get_rank()]
            assert_near(torch.autograd.grad(loss, part["k"])[0], want, 1e-11)
        elif state_needs_gradient:
            torch.autograd.grad(loss, state)
        else:
            loss.backward()


def data_parallel_layers():
    layer, hidden = qdelta.nn.QDelta(16, 2), torch.randn(RANKS, 12, 16)
    want = torch.autograd.grad(layer(hidden).square().mean(), list(layer.parameters()))
    parallel = torch.nn.parallel.DistributedDataParallel(layer)
    parallel(hidden[dist.get_rank(), None]).square().mean().backward()
    assert_near(tuple(parameter.grad for parameter in layer.parameters()), want, 1e-5)


SCENARIOS = [
    every_rule,
    an_empty_rank_and_no_state,
    packed_sequences,
    value_first_states,
    a_reset_under_autocast,
    a_subgroup,
    an_error_on_one_rank_reaches_all,
    ranks_that_disagree_all_raise,
    a_rank_without_tokens_or_gradients_strands_no_one,
    data_parallel_layers,
]


def test_ranks_agree_with_one_process(tmp_path):
    def run_rank(rank):
        return run_python(__file__, tmp_path / "store", rank, OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(RANKS) as pool:
        runs = [pool.submit(run_rank, rank) for rank in range(RANKS)]
    assert not any(run.exception() for run in runs), "\n".join(str(r.exception()) for r in runs)
    for run in runs:
        assert run.result().split()[-len(SCENARIOS) :] == [s.__name__ for s in SCENARIOS]


if __name__ == "__main__":
    dist.init_process_group(
        "gloo",
        f"file://{sys.argv[1]}",
        datetime.timedelta(seconds=120),
        world_size=RANKS,
        rank=int(sys.argv[2]),
    )
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        scenario()
        print(scenario.__name__)
    dist.barrier()
    dist.destroy_process_group()
