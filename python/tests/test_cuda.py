"""CUDA tensors. These need a GPU, and an extension built with QDELTA_CUDA=ON."""

import pytest
import torch
from support import RULES, assert_near, gradients, leaves, make_case, oracle, single

import qdelta

pytestmark = pytest.mark.skipif(
    not (qdelta.has_cuda and torch.cuda.is_available()), reason="no GPU, or no CUDA backend"
)


def on_gpu(case):
    return {name: v.cuda() if torch.is_tensor(v) else v for name, v in case.items()}


def large_case(rule="qdelta", dtype=torch.bfloat16, **sizes):
    case = single(make_case(rule, heads=(2, 2, 4), dims=(128, 128), **{"tokens": 150} | sizes))
    return case | {name: case[name].to(dtype) for name in case.keys() & set("qkvx")}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-6), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule(rule, dtype, tolerance):
    case = large_case(rule, dtype, bounds=[0, 100, 100, 101, 164]) | {"l2norm": True}
    out, state = qdelta.forward(**on_gpu(case))
    assert (out.is_cuda, state.is_cuda, out.dtype) == (True, True, dtype)
    assert_near((out, state), oracle(**case), tolerance)


def test_work_goes_to_the_current_stream():
    case = large_case()
    inputs, v = on_gpu(case), case["v"].cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        qdelta.forward(**inputs)  # Allocating the workspace may synchronise.
        inputs["v"].zero_()
        torch.cuda.synchronize()
        # On any other stream the kernel would run at once, and see zeros.
        torch.cuda._sleep(200_000_000)
        inputs["v"].copy_(v)
        results = qdelta.forward(**inputs)
    torch.cuda.synchronize()
    assert_near(results, oracle(**case), 8e-3)


def test_a_pool_in_a_cuda_graph():
    case = large_case(tokens=1, state=False)
    inputs, slots = on_gpu(case), torch.tensor([2, 0]).cuda()
    pool, graph = torch.zeros(3, 4, 128, 128).cuda(), torch.cuda.CUDAGraph()
    qdelta.advance(pool.clone(), **inputs, slots=slots)
    with torch.cuda.graph(graph):
        out = qdelta.advance(pool, **inputs, slots=slots)
    graph.replay()
    graph.replay()
    assert_near((out, pool[slots]), oracle(**case, initial_state=oracle(**case)[1]), 8e-3)
    assert not pool[1].any()


def test_under_torch_compile():
    case = large_case("gdn")
    compiled = torch.compile(qdelta.fla.chunk_gdn, backend="aot_eager", fullgraph=True)
    assert_near(compiled(**on_gpu(case), output_final_state=True), oracle(**case), 8e-3)


@torch.no_grad()
def test_the_layer_decodes():
    layer, hidden, cache = qdelta.nn.QDelta(128, 2), torch.randn(2, 70, 128), qdelta.nn.Cache()
    want = layer(hidden)
    parts = [layer.cuda()(part, cache) for part in hidden.cuda().split([68, 1, 1], 1)]
    assert_near(torch.cat(parts, 1), want, 2e-3)  # cuDNN may convolve in TF32.


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize("rule", RULES)
def test_autograd(rule, dtype, tolerance):
    case = large_case(rule, dtype, bounds=[0, 100, 100, 101, 164]) | {"l2norm": True}
    assert_near(gradients(forward_on_gpu, case), gradients(oracle, case), tolerance)


def forward_on_gpu(**case):
    return tuple(result.cpu() for result in qdelta.forward(**on_gpu(case)))


def test_gradcheck():
    case = on_gpu(leaves(make_case(heads=(1, 1, 2), dims=(3, 2), tokens=5)))

    def function(*tensors):
        return qdelta.forward(**dict(zip(case, tensors, strict=True)), l2norm=True)

    assert torch.autograd.gradcheck(function, tuple(case.values()))


def test_a_compiled_layer_trains_under_autocast():
    layer, hidden = qdelta.nn.QDelta(128, 2), torch.randn(2, 150, 128)
    want = torch.autograd.grad(layer(hidden).square().sum(), list(layer.parameters()))
    compiled = torch.compile(layer.cuda(), backend="aot_eager", fullgraph=True)
    with torch.autocast("cuda", torch.bfloat16):
        loss = compiled(hidden.cuda()).float().square().sum()
    assert_near(flat(torch.autograd.grad(loss, list(layer.parameters()))), flat(want), 3e-2)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def test_patched_transformers_generates():
    from test_transformers import build, generate, padded_batch

    model, batch = build("qwen3_5_text").cuda(), on_gpu(padded_batch())
    tokens, logits = generate(model, batch)
    with qdelta.patch_transformers():
        our_tokens, our_logits = generate(model, batch)
    assert torch.equal(our_tokens, tokens)
    assert_near(our_logits, logits, 1e-3)


def test_patched_transformers_trains():
    from test_transformers import build, padded_batch

    model, batch = build("qwen3_5_text").cuda().bfloat16(), on_gpu(padded_batch())

    def step():
        loss = model(**batch, labels=batch["input_ids"]).loss
        return flat(torch.autograd.grad(loss, list(model.parameters())))

    want = step()
    with qdelta.patch_transformers(), torch.profiler.profile(acc_events=True) as profile:
        got = step()
    assert any(event.name == "qdelta::backward" for event in profile.events())
    assert_near(got, want, 3e-2)


def test_what_is_refused():
    case = large_case()
    with pytest.raises(qdelta.Error, match=r"^beta: expected CUDA memory, got host memory"):
        qdelta.forward(**on_gpu(case) | {"beta": case["beta"]})
