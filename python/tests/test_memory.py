"""`qdelta.memory` on tensors: contributions, edits and their geometry."""

import numpy as np
import pytest
import torch
from support import RULES, as_numpy, assert_near, each, make_case, oracle, run_python, single

import qdelta
from qdelta import memory

WRITES = pytest.mark.parametrize("write", ["value", "residual"])


def part(case, begin, end, state):
    """Tokens [begin, end) of a case, from a state."""
    return each(case, lambda tensor: tensor[:, begin:end]) | {"initial_state": state}


def assert_sums(head, write, outputs, state):
    contents, weights = head.contents(write), head.access_map(write)
    rest = np.array([head.access(t, write).rest for t in range(len(head))])
    assert_near(head.scale * weights @ contents + rest, outputs, 1e-12)
    assert np.array_equal(head.access(5, write).weights, weights[5])
    kept = head.retention(write=write)
    assert_near(kept.keys.T @ kept.contents + kept.rest, state, 1e-12)
    sizes = np.linalg.norm(kept.keys, axis=1) * np.linalg.norm(contents, axis=1)
    assert_near([head.fading(t, write)[-1] for t in range(len(head))], sizes.tolist(), 1e-6)


@WRITES
@pytest.mark.parametrize("rule", RULES)
def test_writes_sum_to_the_outputs_and_the_state(rule, write):
    case = make_case(rule, heads=(2, 2, 4), bounds=[0, 4, 4, 21]) | {"l2norm": True}
    out, state = oracle(**case)
    assert_sums(memory.Run(**case).head(3, sequence=2), write, out[0, 4:, 3], state[2, 3])


@WRITES
def test_writes_still_sum_under_every_edit(write):
    case, donor = make_case(), memory.Run(**make_case())
    run = memory.Run(**case).edited(
        memory.Block(9, "value"),
        memory.ReplaceWrite(range(10, 12), donor),
        memory.SetState(3, donor),
        memory.AddToState(8, torch.randn(8, 6)),
        memory.TurnKey(14, toward=4, amount=0.5),
        memory.PatchOutput(range(16, 18), donor),
    )
    out, state = run.results()
    assert_sums(run.head(1, 1), write, out[1, :, 1], state[1, 1])


@pytest.mark.parametrize("convert", [single, as_numpy, lambda c: each(c, torch.Tensor.bfloat16)])
def test_what_edits_cannot_reach_is_the_same_bit_for_bit(convert):
    case = convert(make_case())
    run, (out, state) = memory.Run(**case), qdelta.forward(**case)
    for edits in ([], [memory.Block(range(4, 4), "value")], [memory.TurnKey(4, 2, amount=0)]):
        same_out, same_state = run.edited(*edits).results()
        assert (same_out == out).all()
        assert (same_state == state).all()
    new_out, new_state = run.edited(memory.Block(7, "value", head=1, sequence=0)).results()
    reached = np.zeros((2, 21, 2), bool)
    reached[0, 7:, 1] = True
    assert np.asarray((new_out != out).any(-1))[0, 7, 1]
    assert not np.asarray((new_out != out).any(-1))[~reached].any()
    assert (new_state != state).any(-1).any(-1).tolist() == [[False, True], [False, False]]


@pytest.mark.parametrize(("write", "zeroed"), [("value", "v"), ("residual", "beta")])
def test_to_block_is_to_zero_v_or_beta(write, zeroed):
    case = make_case(heads=(2, 2, 4))
    run = memory.Run(**case).edited(memory.Block(range(5, 9), write, head=2))
    case[zeroed][:, 5:9, 2] = 0
    assert_near(run.results(), oracle(**case), 1e-12)


def test_a_donors_write_has_its_key_value_and_beta():
    case, donor = make_case("gdn"), make_case("gdn", batch=1)
    run = memory.Run(**case).edited(memory.ReplaceWrite(range(5, 8), memory.Run(**donor), 10))
    for name in ("k", "v", "beta"):
        case[name][:, 5:8] = donor[name][:, 10:13]
    assert_near(run.results(), oracle(**case), 1e-12)


def test_states_are_read_swapped_added_to_and_cleared():
    case, other, edit = make_case(), make_case(), torch.randn(2, 2, 8, 6, dtype=torch.float64)
    run, donor = memory.Run(**case), memory.Run(**other)
    (early, own), (_, given) = (oracle(**part(c, 0, 9, c["initial_state"])) for c in (case, other))
    assert_near(run.states(9), own, 1e-12)
    for change, state in [
        (memory.SetState(9, donor), given),
        (memory.SetState(9), 0 * own),
        (memory.AddToState(9, edit), own + edit),
    ]:
        late, final = oracle(**part(case, 9, 21, state))
        assert_near(run.edited(change).results(), (torch.cat([early, late], 1), final), 1e-12)


def test_a_restored_output_hides_a_swapped_state():
    run, donor = memory.Run(**make_case()), memory.Run(**make_case())
    out, _ = run.edited(memory.SetState(9, donor), memory.PatchOutput(9, run)).results()
    assert_near(out[:, :10], run.results()[0][:, :10], 1e-12)
    assert not torch.allclose(out[:, 10], run.results()[0][:, 10], atol=1e-3)


def test_a_turned_key_keeps_its_norm_and_takes_x_along():
    case = make_case(batch=1, heads=(1, 1, 1))
    case["k"][0, 6] *= 0.5
    run = memory.Run(**case).edited(memory.TurnKey(6, toward=2))
    case["k"][0, 6] = 0.5 * case["k"][0, 2]
    assert_near(run.results(), oracle(**case), 1e-12)


@pytest.mark.parametrize("head_map", ["interleaved", "tiled"])
def test_edits_reach_every_reader_in_either_layout(head_map):
    case = make_case("gdn", heads=(4, 2, 2)) | {"head_map": head_map, "state_layout": "vk"}
    case["initial_state"] = case["initial_state"].mT
    run = memory.Run(**case).edited(memory.Block(3, "value", head=1))
    case["v"][:, 3, 1] = 0
    assert_near(run.results(), qdelta.forward(**case), 1e-12)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda run: run.head(2), "head: expected 0 to 1, got 2"),
        (lambda run: run.head(0, -1), "sequence: expected 0 to 1, got -1"),
        (lambda run: run.head(0).access(21), "query: expected 0 to 20, got 21"),
        (lambda run: run.head(0).state(22), "before: expected 0 to 21, got 22"),
        (lambda run: run.head(0).fading(1.5), "token: expected an integer"),
        (lambda run: run.head(0).access_map("both"), "write: expected one of value, residual"),
        (lambda run: run.edited(memory.Block(21, "value")), "within the 21 tokens"),
        (lambda run: run.edited(memory.Block(range(0, 9, 2), "value")), "steps of 1"),
        (lambda run: run.edited(memory.SetState(2, head=5)), "head: expected 0 to 1, got 5"),
        (lambda run: run.edited([memory.SetState(2)]), "edits: expected such as"),
        (lambda run: run.edited(memory.SetState(2, np.eye(3))).results(), r"\[8, 6\], got \[3, 3"),
        (lambda run: run.edited(memory.TurnKey(2, np.zeros(8))).results(), "a direction"),
        (lambda run: run.edited(memory.ReplaceWrite(2, run, 21)).results(), "donor: expected"),
        (lambda run: run.edited(memory.SetState(2)).trace(), "one without edits"),
        (lambda _: memory.split(np.eye(3), np.zeros((3, 3))), "other: expected a direction"),
        (lambda _: memory.low_rank(np.eye(3), 4), "rank: expected 0 to 3, got 4"),
    ],
)
def test_bad_arguments_are_named(fault, message):
    with pytest.raises(qdelta.Error, match=message):
        fault(memory.Run(**make_case()))


def test_an_edit_splits_along_another_and_has_controls_of_its_norm():
    parallel, orthogonal = memory.split([[3.0, 1], [0, 2]], [[1.0, 1], [0, 0]])
    assert_near((parallel, orthogonal), ([[2, 2], [0, 0]], [[1, -1], [0, 2]]), 1e-15)
    edits = np.random.default_rng(0).normal(size=(3, 8, 6))
    controls = memory.random_control(edits, seed=1)
    assert_near(np.linalg.norm(controls, axis=(1, 2)), np.linalg.norm(edits, axis=(1, 2)), 1e-14)
    assert not np.allclose(controls, memory.random_control(edits, seed=2))


def test_projections_keep_the_strongest_directions():
    edit = np.array([[0, 3.0, 0], [1, 0, 0]])
    strongest = [[0, 3, 0], [0, 0, 0]]
    assert_near(memory.low_rank(edit, 1), strongest, 1e-15)
    for side, inside in [
        ("values", [[0, 1, 0], [0, 1, 0]]),
        ("keys", [[1, 1, 1], [0, 0, 0]]),
        ("whole", 0.4 * edit),
    ]:
        assert_near(memory.Subspace([edit], 1, side).split(np.ones((2, 3))).parallel, inside, 1e-14)
    assert memory.Subspace([edit, 2 * edit], 3).basis.shape == (3, 2)


def test_tensors_need_neither_torch_nor_matplotlib():
    script = "import sys, qdelta.memory; print({'torch', 'matplotlib'} & set(sys.modules))"
    assert run_python("-c", script) == "set()\n"
