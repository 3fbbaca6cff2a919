"""CUDA tensors. These need a GPU, and an extension built with QDELTA_CUDA=ON."""

import warnings

import pytest
import torch
from support import RULES, assert_near, gradients, leaves, make_case, oracle, run_python, single
from torch.nn import functional

import qdelta
from qdelta._fused_convolution import silu_of_convolution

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
        qdelta.forward(**inputs)  # A first allocation may synchronise.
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


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 3e-3)])
@pytest.mark.parametrize(("tokens", "keys", "values"), [(2, 24, 140), (165, 256, 128)])
def test_the_fused_convolution(tokens, keys, values, dtype, tolerance):
    x, weight = (
        torch.randn(3, tokens, 2 * keys + values).to(dtype),
        torch.randn(2 * keys + values, 4),
    )
    given = torch.randn_like(x)

    def results(function, device, *inputs):
        inputs = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
        out = function(*inputs)
        return out, *torch.autograd.grad(out, inputs, given.to(out))

    def plain(x, weight):
        padded = functional.pad(x.mT, (3, 0))
        return functional.silu(functional.conv1d(padded, weight[:, None], groups=len(weight))).mT

    got = results(lambda *both: torch.cat(silu_of_convolution(*both, keys), 2), "cuda", x, weight)
    assert_near(got, results(plain, "cpu", x.double(), weight.double()), tolerance)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def on_plain_torch(work):
    """With FLA installed, Qwen3.5 would run its kernels, which round f32 operands to TF32."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as module

    from qdelta._patch._discovery import innermost

    with pytest.MonkeyPatch.context() as changes:
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            changes.setattr(module, name, innermost(getattr(module, name)))
        return work()


def test_patched_transformers_generates():
    from test_transformers import build, generate, padded_batch

    model, batch = build("qwen3_5_text").cuda(), on_gpu(padded_batch())
    tokens, logits = on_plain_torch(lambda: generate(model, batch))
    with qdelta.patch_transformers() as patch:
        our_tokens, our_logits = generate(model, batch)
    assert patch.calls == 2 * 5  # layers times steps
    assert torch.equal(our_tokens, tokens)
    assert_near(our_logits, logits, 1e-3)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("qwen3_5_text", torch.bfloat16, 3e-2),
        ("qwen3_5_text", torch.float32, 1e-4),
        ("mamba2", torch.float32, 1e-4),
        ("mamba", torch.float32, 1e-4),
    ],
)
def test_patched_transformers_trains(name, dtype, tolerance, monkeypatch):
    from test_transformers import build, padded_batch

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, batch = build(name).to("cuda", dtype), on_gpu(padded_batch())

    def step():
        loss = model(**batch, labels=batch["input_ids"], use_cache=False).loss
        return flat(torch.autograd.grad(loss, list(model.parameters())))

    want = on_plain_torch(step)
    with qdelta.patch_transformers(), torch.profiler.profile(acc_events=True) as profile:
        got = step()
    backward = "qdelta::selective_scan_backward" if name == "mamba" else "QDeltaFunctionBackward"
    assert any(event.name == backward for event in profile.events())
    assert_near(got, want, tolerance)


def test_an_intervention_in_a_layer():
    layer, hidden = qdelta.nn.QDelta(32, 2, conv_size=0).eval(), torch.randn(2, 40, 32)

    def edited(device):
        block = qdelta.memory.Block(range(5, 30), "value", layer=0, head=1, sequence=0)
        with qdelta.memory.intervene(layer.to(device), block):
            return layer(hidden.to(device))

    want = edited("cpu")
    assert (want - layer(hidden)).norm() > 0.1 * want.norm()
    assert_near(edited("cuda"), want, 1e-5)


def test_what_is_refused():
    case = large_case()
    with pytest.raises(qdelta.Error, match=r"^beta: expected CUDA memory, got host memory"):
        qdelta.forward(**on_gpu(case) | {"beta": case["beta"]})


def flat_results(function, case):
    """The results of a forward and a backward pass, in one tensor."""
    results = function(**case)
    inputs = [t for t in case.values() if torch.is_tensor(t) and t.requires_grad]
    found = torch.autograd.grad(results, inputs, [torch.ones_like(t) for t in results])
    return flat([tensor.detach().float() for tensor in (*results, *found)])


def test_the_report():
    case = on_gpu(large_case())
    forward, backward = qdelta.explain(**case), qdelta.explain(**case, backward=True)
    assert (forward.method, backward.method, forward.obstacle) == ("chunked", "chunked", "")
    assert backward.workspace_bytes > 0
    assert qdelta.explain(**on_gpu(large_case(tokens=1))).method == "recurrent"


def test_one_warning_for_a_large_call_on_a_slow_kernel():
    # The tensor cores take no K beyond 256.
    q = torch.full((1, 1024, 2, 264), 0.01, dtype=torch.bfloat16, device="cuda")
    qdelta._native.obstacles_reported.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (q[:, :32], q[..., :256].repeat(1, 2, 1, 1), q, q):
            qdelta.forward(tokens, tokens, tokens)
    (warning,) = caught
    assert warning.category is qdelta.SlowKernelWarning
    assert qdelta.explain(q, q, q).obstacle in str(warning.message)


def test_the_workspace_is_torchs_and_goes_back():
    def outside_torch():  # of all processes, so this test needs the GPU to itself
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    small = leaves(on_gpu(large_case(tokens=1024, state=False)))
    large = leaves(
        {name: t.detach().repeat(16, 8, *[1] * (t.ndim - 2)) for name, t in small.items()}
    )
    workspace = qdelta.explain(**large, backward=True).workspace_bytes
    flat_results(qdelta.forward, small)
    outside, allocated = outside_torch(), torch.cuda.memory_allocated()
    out, _ = qdelta.forward(**large)
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(out, list(large.values()), out.detach())
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() >= workspace > 2**28
    del out, _
    assert torch.cuda.memory_allocated() == allocated
    assert outside_torch() - outside < workspace / 4  # Kernels are loaded on first use.


def test_two_graphs_of_one_stream_replay_at_once():
    capture, runs = torch.cuda.Stream(), []
    for _ in range(2):
        with torch.cuda.stream(capture):
            case = leaves(on_gpu(large_case(tokens=2048)))
            want, graph = flat_results(qdelta.forward, case), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=capture):
            got = flat_results(qdelta.forward, case)
        runs.append((graph, torch.cuda.Stream(), got, want, case))
    torch.cuda.empty_cache()
    for _ in range(20):
        for graph, stream, *_ in runs:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1_000_000)  # so that both are queued before either starts
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(got, want) for _, _, got, want, _ in runs)


def test_no_context_without_a_call_on_the_gpu():
    script = """
import torch, qdelta
q = torch.ones(1, 70, 1, 16, requires_grad=True)
qdelta.forward(q, q, q), qdelta.explain(q, q, q)
print(torch._C._cuda_hasPrimaryContext(0))
"""
    assert run_python("-c", script).split() == ["False"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_context_on_a_gpu_that_the_call_never_used():
    script = """
import torch, qdelta
q = torch.ones(1, 70, 1, 16, dtype=torch.bfloat16, device="cuda:1")
out, _ = qdelta.forward(q, q, q)
qdelta.backward(q, q, q, grad_out=out), qdelta.explain(q, q, q)
print(out[0, 0, 0, 0].item(), torch._C._cuda_hasPrimaryContext(0), torch.cuda.current_device())
"""
    assert run_python("-c", script).split() == ["4.0", "False", "0"]


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("size", [1, 1e7])
@torch.no_grad()
def test_an_fp16_layer_with_a_carried_state(tokens, size):
    layer, hidden = qdelta.nn.QDelta(128, 2), torch.randn(1, tokens, 128)
    state = size * torch.randn(1, 2, 64, 128)
    want = layer(hidden, qdelta.nn.Cache(state))
    assert_near(
        layer.cuda().half()(hidden.cuda().half(), qdelta.nn.Cache(state.cuda())), want, 1e-2
    )


def test_a_cycle_of_deferred_decode_in_a_graph():
    case = large_case(tokens=4, state=False)
    inputs, pool = on_gpu(case), torch.zeros(2, 4, 128, 128).cuda()
    decode = qdelta.serving.DeferredDecode(pool, torch.arange(2).cuda(), 4)

    def cycle():
        steps = [decode.step(**{n: t[:, i : i + 1] for n, t in inputs.items()}) for i in range(4)]
        return torch.cat(steps, 1)

    cycle()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cycle()
    graph.replay()
    assert_near((out, pool), oracle(**case, initial_state=oracle(**case)[1]), 8e-3)


def test_tangents_are_refused():
    case = on_gpu(large_case(tokens=3))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda v: qdelta.forward(**case | {"v": v}), (case["v"],), (case["v"],))
