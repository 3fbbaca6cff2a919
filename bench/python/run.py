"""Times the Python package beside transformers' own code, and prints Markdown tables."""

import argparse
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers.models.mamba import modeling_mamba
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import qdelta
from qdelta._call import Call
from qdelta._layer_kernel import Kernel, intercept
from qdelta._patch._discovery import innermost

Work = Callable[[], object]
Rows = Iterator[tuple[str, ...]]
PROMPT = 2048


def best_times(*works: Work, rounds: int, calls: int = 1) -> list[float]:
    """Seconds a call, in each one's best round. They take turns, so that noise meets all alike."""
    best = [math.inf] * len(works)
    for _ in range(rounds):
        for index, work in enumerate(works):
            start = time.perf_counter()
            for _ in range(calls):
                work()
            best[index] = min(best[index], (time.perf_counter() - start) / calls)
    return best


def require_agreement(ours: Any, theirs: Any, tolerance: float) -> None:
    for got, want in zip(ours, theirs, strict=True):
        error = (got.float() - want.float()).norm() / want.float().norm()
        if not error <= tolerance:
            raise SystemExit(f"the two disagree by {error:.1e}, so their times mean nothing")


def overhead() -> Rows:
    """A whole call on one token of one 4×4 head: an upper bound on what Python adds."""
    yield "Call", "Arrays", "µs"
    tensors = {name: torch.rand(1, 1, 1, 4) / 2 for name in "qkv"}
    tensors |= {"g": -torch.rand(1, 1, 1), "beta": torch.rand(1, 1, 1)}
    tensors["state"] = torch.zeros(1, 1, 4, 4)
    kinds: dict[str, dict[str, Any]] = {
        "NumPy": {name: tensor.numpy() for name, tensor in tensors.items()},
        "torch": tensors,
    }
    for kind, case in kinds.items():
        state = case.pop("state")
        fla = qdelta.fla.fused_recurrent_gated_delta_rule
        works: dict[str, Work] = {
            "forward": functools.partial(qdelta.forward, **case, initial_state=state),
            "advance": functools.partial(qdelta.advance, state, **case),
            f"fla.{fla.__name__}": functools.partial(
                fla, **case, initial_state=state, output_final_state=True
            ),
        }
        times = best_times(*works.values(), rounds=100, calls=100)
        for name, seconds in zip(works, times, strict=True):
            yield f"`{name}`", kind, f"{seconds * 1e6:.1f}"


@torch.no_grad()
def layer_call(tokens: int, dtype: torch.dtype) -> Call:
    """What a Qwen3.5 layer passes to its kernel, with the strides that it has there."""
    calls = []

    def keep(call: Call, proceed: Kernel) -> tuple[Any, Any]:
        calls.append(call)
        return proceed(call)

    layer = qwen.Qwen3_5GatedDeltaNet(transformers.Qwen3_5TextConfig(hidden_size=64), 0).to(dtype)
    # Decays as slow as a trained model's. Fast ones would cost the stock code time in denormals.
    layer.A_log.uniform_(-5, -2)
    with qdelta.patch_transformers(), intercept(keep):
        layer(torch.randn(1, tokens, 64, dtype=dtype))
    return calls[0]._replace(initial_state=torch.randn(1, 32, 128, 128) if tokens == 1 else None)


def stock_and_patched(name: str, call: Call) -> list[Callable[[], Any]]:
    functions = [innermost(getattr(qwen, name))]
    with qdelta.patch_transformers():
        functions.append(getattr(qwen, name))
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return [
        functools.partial(function, *call[:5], initial_state=call.initial_state, **options)
        for function in functions
    ]


def operator() -> Rows:
    """The function that a Qwen3.5 layer calls: 32 heads of 128×128, batch 1."""
    yield "Work", "Type", "transformers, ms", "qdelta, ms", "Speed-up"
    for work, name, tokens, rounds, calls in [
        (f"prompt of {PROMPT}", "torch_chunk_gated_delta_rule", PROMPT, 5, 1),
        ("decode", "torch_recurrent_gated_delta_rule", 1, 30, 20),
    ]:
        for dtype, tolerance in [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)]:
            stock, patched = stock_and_patched(name, layer_call(tokens, dtype))
            require_agreement(patched(), stock(), tolerance)
            theirs, ours = best_times(stock, patched, rounds=rounds, calls=calls)
            times = (f"{seconds * 1e3:.4g}" for seconds in (theirs, ours))
            yield work, str(dtype).removeprefix("torch."), *times, f"{theirs / ours:.1f}×"


def scan_times(module: Any, name: str, *tensors: torch.Tensor, **options: Any) -> Rows:
    yield "Work", "transformers, ms", "qdelta, ms", "Speed-up"
    functions = [innermost(getattr(module, name))]
    with qdelta.patch_transformers():
        functions.append(getattr(module, name))
    stock, patched = (functools.partial(function, *tensors, **options) for function in functions)
    require_agreement(patched(), stock(), 1e-5)
    theirs, ours = best_times(stock, patched, rounds=4)
    yield f"prompt of {PROMPT}", f"{theirs * 1e3:.0f}", f"{ours * 1e3:.0f}", f"{theirs / ours:.1f}×"


def mamba() -> Rows:
    """The scan that a Mamba layer calls: 1,536 channels with states of 16, batch 1, float32."""
    x, dt, z = torch.randn(3, 1, 1536, PROMPT)
    b, c = torch.randn(2, 1, PROMPT, 16).mT
    tensors = x, dt - 4, -torch.arange(1.0, 17).repeat(1536, 1), b, c, torch.ones(1536), z
    options = {"delta_softplus": True, "return_last_state": True}
    return scan_times(modeling_mamba, "mamba_selective_scan", *tensors, **options)


def mamba2() -> Rows:
    """The scan that a Mamba-2 layer calls: 64 heads of 128×64 in one group, batch 1, float32."""
    # As the layer's convolution leaves them, with time innermost.
    x, b, c = torch.split(torch.randn(1, 64 * 64 + 2 * 128, PROMPT).mT, [64 * 64, 128, 128], 2)
    dt, rates = torch.randn(1, PROMPT, 64) - 4, -torch.rand(64)
    tensors = x.view(1, PROMPT, 64, 64), dt, rates, b[:, :, None], c[:, :, None]
    options = {"chunk_size": 256, "D": torch.ones(64), "dt_softplus": True}
    return scan_times(
        modeling_mamba2, "mamba2_chunk_scan", *tensors, **options, return_final_states=True
    )


def training() -> Rows:
    """Forward and backward through autograd, on the prompt of the Qwen3.5 layer in float32."""
    yield "Function", "Forward, ms", "With backward, ms", "Ratio", "Speed-up with backward"
    call = layer_call(PROMPT, torch.float32)
    leaves = [tensor.contiguous().requires_grad_() for tensor in call[:5]]
    lam = torch.rand_like(call.beta).requires_grad_()
    grad_out = torch.randn(call.v.shape)
    stock, patched = stock_and_patched("torch_chunk_gated_delta_rule", Call(*leaves))
    q, k, v, g, beta = leaves

    def with_lam() -> Any:
        return qdelta.forward(q, k, v, g=g, beta=beta, lam=lam, l2norm=True)

    forwards: dict[str, Callable[[], Any]] = {
        "transformers, GDN": stock,
        "qdelta, GDN": patched,
        "qdelta, Q-Delta": with_lam,
    }

    def step(forward: Callable[[], Any]) -> Any:
        return torch.autograd.grad(forward()[0], [*leaves, lam], grad_out, allow_unused=True)

    require_agreement(step(patched)[:5], step(stock)[:5], 1e-4)
    alone = best_times(*(torch.no_grad()(forward) for forward in forwards.values()), rounds=5)
    both = best_times(*(functools.partial(step, f) for f in forwards.values()), rounds=4)
    for name, forward_time, total in zip(forwards, alone, both, strict=True):
        times = (f"{seconds * 1e3:.0f}" for seconds in (forward_time, total))
        yield name, *times, f"{total / forward_time:.1f}", f"{both[0] / total:.1f}×"


def stock_and_patched_times(work: Work, rounds: int) -> tuple[float, float]:
    """As `best_times`, without the time that patching takes."""
    stock = patched = math.inf
    for _ in range(rounds):
        stock = min(stock, *best_times(work, rounds=1))
        with qdelta.patch_transformers():
            patched = min(patched, *best_times(work, rounds=1))
    return stock, patched


def model() -> Rows:
    """A whole Qwen3.5 of 0.75 billion random parameters in float32, in tokens a second."""
    yield "Work", "Stock", "Patched", "Speed-up"
    config = transformers.Qwen3_5TextConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    )
    network = transformers.Qwen3_5ForCausalLM(config).eval()
    for name, parameter in network.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-5, -2)
    prompt = torch.randint(config.vocab_size, (1, PROMPT))
    run = torch.no_grad()(functools.partial(network, use_cache=True, logits_to_keep=1))
    with qdelta.patch_transformers():
        cache = run(prompt).past_key_values
    for name, work, tokens, rounds in [
        (f"prompt of {PROMPT}", functools.partial(run, prompt), PROMPT, 3),
        ("decode", functools.partial(run, prompt[:, :1], past_key_values=cache), 1, 40),
    ]:
        before, after = (tokens / seconds for seconds in stock_and_patched_times(work, rounds))
        yield name, f"{before:.3g}", f"{after:.3g}", f"{after / before:.2f}×"


def main() -> None:
    parts = {part.__name__: part for part in (overhead, operator, mamba, mamba2, training, model)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(
        f"qdelta {qdelta.__version__} ({qdelta.instruction_set()}), torch {torch.__version__}, "
        f"transformers {transformers.__version__}, threads: {arguments.threads}"
    )
    for name in arguments.only:
        print(f"\n{parts[name].__doc__}\n")
        for index, row in enumerate(parts[name]()):
            print(f"| {' | '.join(row)} |", flush=True)
            if index == 0:
                print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
