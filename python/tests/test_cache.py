"""`qdelta.nn.Cache`: checkpointing, export, reorder and crop."""

import copy
import functools
import io

import pytest
import torch
from support import assert_near
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten
from torch.utils.checkpoint import checkpoint

import qdelta
from qdelta.nn import Cache, QDelta

REENTRANT = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture
def layer():
    return QDelta(16, 2).double()


def hidden(batch, tokens):
    return torch.randn(batch, tokens, 16, dtype=torch.float64)


def gradients_of(layer, loss):
    layer.zero_grad()
    loss.backward()
    return tuple(parameter.grad for parameter in layer.parameters())


@REENTRANT
@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing_a_call_that_moves_its_cache_is_refused(layer, reentrant, compiled):
    torch.compiler.reset()
    cache, h = Cache(), hidden(1, 8).requires_grad_()
    with torch.no_grad():
        layer(h, cache)
    if compiled:
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    out = checkpoint(layer, h, cache, use_reentrant=reentrant)
    state = cache.state
    with pytest.raises(qdelta.Error, match=r"^cache: .*layer.step"):
        out.sum().backward()
    assert cache.state is state


def test_step_can_be_checkpointed(layer):
    h, cache, outputs = hidden(2, 24), None, []
    for part in h.split(8, 1):
        out, cache = checkpoint(layer.step, part, cache, use_reentrant=False)
        outputs.append(out)
    want = gradients_of(layer, layer(h).square().sum())
    assert_near(gradients_of(layer, torch.cat(outputs, 1).square().sum()), want, 1e-10)


@REENTRANT
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_cache_that_is_made_under_the_checkpoint(layer, reentrant, duplicate):
    carried, h = Cache(), hidden(1, 8).requires_grad_()
    layer(h, carried)
    carried.detach()

    def two_calls(h):
        cache = duplicate(carried)
        return layer(h, cache) + layer(h, cache)

    want = gradients_of(layer, two_calls(h).square().sum())
    out = checkpoint(two_calls, h, use_reentrant=reentrant)
    assert_near(gradients_of(layer, out.square().sum()), want, 1e-12)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


@pytest.mark.parametrize(
    "record",
    [
        lambda layer, example: saved_and_loaded(torch.export.export(layer, example)).module(),
        lambda layer, example: torch.export.export(layer, example, strict=True).module(),
        lambda layer, example: make_fx(lambda h, cache: layer(h, cache))(*example),
    ],
    ids=["export", "strict", "make_fx"],
)
@torch.no_grad()
def test_an_exported_step_brings_its_cache_up_to_date(layer, record):
    step = record(layer, (hidden(2, 1), layer.new_cache(2)))
    h, cache = hidden(2, 9), Cache()
    outputs = [layer(h[:, :6], cache), *(step(token, cache) for token in h[:, 6:].split(1, 1))]
    assert_near(torch.cat(outputs, 1), layer(h), 1e-12)


def test_an_exported_program_may_return_the_cache(layer):
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, h, cache):
            return self.layer.step(h, cache)

    step = torch.export.export(Step(), (hidden(1, 3), layer.new_cache(1))).module()
    h, empty = hidden(1, 6), layer.new_cache(1)
    first, cache = step(h[:, :3], empty)
    assert_near(torch.cat([first, step(h[:, 3:], cache)[0]], 1), layer(h), 1e-12)
    assert not empty.state.any()


def test_exporting_an_empty_cache_is_refused(layer):
    with pytest.raises(qdelta.Error, match=r"^cache: .*new_cache"):
        torch.export.export(layer, (hidden(1, 1), Cache()))


@torch.no_grad()
def test_a_compiled_step(layer):
    torch.compiler.reset()
    h, cache = hidden(1, 4), Cache()
    step = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_near(torch.cat([step(token, cache) for token in h.split(1, 1)], 1), layer(h), 1e-12)


@torch.no_grad()
def test_as_a_pytree_and_in_a_file(layer):
    cache, h, file = Cache(max_crop=2), hidden(1, 5), io.BytesIO()
    assert tree_unflatten(*tree_flatten(cache)) is cache
    layer(h, cache)
    torch.save(cache, file)
    file.seek(0)
    others = [tree_map(torch.clone, cache), torch.load(file)]
    want = layer(h, cache)
    for other in others:
        assert_near(layer(h, other), want, 0)


def test_a_wrapper_that_hooks_gradients_passes_on_the_callers_cache(layer):
    class Hook(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor)
        backward = staticmethod(lambda ctx, gradient: gradient)

    h, cache = hidden(1, 6), Cache()
    parts = [layer(*tree_map(Hook.apply, (part, cache))) for part in h.split(2, 1)]
    assert_near(torch.cat(parts, 1), layer(h), 1e-12)


@torch.no_grad()
def test_reorder(layer):
    h, after, order, cache = (
        hidden(3, 7),
        hidden(4, 2),
        torch.tensor([2, 2, 0, 1]),
        Cache(max_crop=3),
    )
    layer(h, cache)
    cache.reorder(order)
    cache.crop(-1)
    assert_near(layer(after, cache), layer(torch.cat([h[order, :6], after], 1))[:, 6:], 1e-12)
    with pytest.raises(qdelta.Error, match=r"^indices: expected"):
        cache.reorder(order > 0)


@pytest.mark.parametrize("options", [{}, {"conv_size": 0}, {"rule": "gdn", "decay": "key"}])
@torch.no_grad()
def test_crop(options):
    layer, cache = QDelta(16, 2, **options).double(), Cache(max_crop=4)
    kept = hidden(2, 0)
    for count in (9, -4, 1, 1, 1, -2, 4, -1, -1, 0, 3, -3, 6, -2, 1):
        if count <= 0:
            cache.crop(count)
            kept = kept[:, : kept.shape[1] + count]
        else:
            kept = torch.cat([kept, hidden(2, count)], 1)
            assert_near(layer(kept[:, -count:], cache), layer(kept)[:, -count:], 1e-12)
        assert len(cache._recent) <= 5


@torch.no_grad()
def test_crop_after_padding(layer):
    h, after, cache = hidden(2, 6), hidden(2, 2), Cache(max_crop=4)
    mask = torch.tensor([[1, 1, 1, 0, 1, 1], [0, 0, 1, 1, 0, 1]]).bool()
    layer(h, cache, mask=mask)
    cache.crop(-1)
    whole = functools.partial(layer, mask=torch.cat([mask[:, :5], torch.ones(2, 2).bool()], 1))
    assert_near(layer(after, cache), whole(torch.cat([h[:, :5], after], 1))[:, 5:], 1e-12)


@pytest.mark.parametrize(
    ("max_crop", "tokens", "bounds"), [(0, -1, None), (2, -3, None), (2, 1, None), (2, -1, [0, 5])]
)
def test_what_cannot_be_cropped(layer, max_crop, tokens, bounds):
    cache = Cache(max_crop=max_crop)
    layer(hidden(1, 5), cache, cu_seqlens=bounds and torch.tensor(bounds))
    state = cache.state
    with pytest.raises(qdelta.Error, match=r"^tokens: expected .*max_crop"):
        cache.crop(tokens)
    assert cache.state is state


@pytest.mark.parametrize("move", ["call", "reorder", "crop"])
def test_a_cache_that_moves_between_a_checkpointed_step_and_its_backward_pass(layer, move):
    h, cache = hidden(2, 4), Cache(max_crop=1)
    moves = {
        "call": lambda: layer(h, cache),
        "reorder": lambda: cache.reorder(torch.tensor([1, 0])),
        "crop": lambda: cache.crop(-1),
    }
    layer(h, cache)
    out, _ = checkpoint(layer.step, h, cache.detach(), use_reentrant=False)
    moves[move]()
    with pytest.raises(qdelta.Error, match=r"^cache: expected one that stays as it is"):
        out.sum().backward()
    out, _ = checkpoint(layer.step, h, cache.detach(), use_reentrant=False)
    got, want = (torch.autograd.grad(o.sum(), layer.A_log) for o in (out, layer.step(h, cache)[0]))
    assert_near(got, want, 0)
