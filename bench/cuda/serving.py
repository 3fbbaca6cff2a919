"""What an engine pays for a step on states in a pool, and for calling from Python."""

from functools import partial
from itertools import product

import torch
from contenders import QDELTA
from table import Rows, microseconds
from timing import Work, eager_seconds, seconds
from workloads import DEVICE, Workload, draw

import qdelta

BATCH = 256
DRAFTS = 4
CYCLE = 8  # deferred decode writes the state once in this many steps


def _step(pool: torch.Tensor, layout: str, tokens: int, commit: int) -> Work:
    """A call that keeps the first `commit` tokens of each sequence in the pool."""
    x = draw(Workload("GDN", BATCH, tokens, 16, 32))
    x.pop("initial_state", None)
    slots = torch.randperm(BATCH, device=DEVICE)
    kept = torch.full_like(slots, commit) if commit < tokens else None
    x |= {"state": pool, "slots": slots, "commit": kept, "l2norm": True, "state_layout": layout}
    return QDELTA.work("GDN", x)


def speculation() -> Rows:
    """The call for drafts also takes in as many tokens, which were accepted the time before."""
    yield ["States", "Scaling them, µs", "One step", "Four drafts", "Deferred step"]
    for dtype, layout in product((torch.float32, torch.bfloat16), ("kv", "vk")):
        pool = torch.randn(BATCH, 32, 128, 128, device=DEVICE, dtype=dtype)
        calls = [(1, 1), (2 * DRAFTS, DRAFTS), (CYCLE, CYCLE), *((n, 0) for n in range(1, CYCLE))]
        step, drafts, *cycle = seconds(*(_step(pool, layout, *call) for call in calls))
        times = *seconds(partial(pool.mul_, 0.999)), step, drafts, sum(cycle) / CYCLE
        name = "f32" if dtype == torch.float32 else "bf16"
        yield [f"{name}, {layout}", *map(microseconds, times)]


def _layers(w: Workload, count: int) -> Work:
    """Calls whose outputs are the next one's values, and a single backward pass through all."""
    x = {name: tensor.requires_grad_() for name, tensor in draw(w).items()}
    d_out = torch.randn_like(x["v"])
    own = [
        {name: x[name].detach().requires_grad_() for name in x.keys() - {"v"}} for _ in range(count)
    ]
    leaves = [x["v"], *(tensor for inputs in own for tensor in inputs.values())]

    def work() -> object:
        v = x["v"]
        for inputs in own:
            v, _ = qdelta.forward(v=v, **inputs)
        return torch.autograd.grad(v, leaves, d_out)

    return work


def _eager_row(name: str, work: Work) -> list[str]:
    (graph,), (done, queued) = seconds(work), eager_seconds(work)
    ratio = f"{done / graph:.2f}"
    return [name, microseconds(graph), microseconds(done), ratio, microseconds(queued)]


def eager() -> Rows:
    """The host's time is what Python, autograd and the launches take."""
    yield ["From torch", "In a graph, µs", "Eager", "Eager / graph", "The host's time"]
    training = Workload("GDN", 2, 2048, 16, 32, training=True)
    yield _eager_row(str(training), _layers(training, 1))
    with torch.autograd.set_multithreading_enabled(False):
        row = _eager_row("the same, with autograd on the calling thread", _layers(training, 1))
    yield row
    yield _eager_row("four such layers in one backward pass", _layers(training, 4))
    x = torch.ones(8, device=DEVICE, requires_grad=True)
    d_y = torch.ones_like(x)
    yield _eager_row("torch alone: y = −x, training", lambda: torch.autograd.grad(-x, x, d_y))
    for w in (Workload("GDN", *size, 16, 32) for size in ((2, 2048), (1, 512), (1, 1))):
        yield _eager_row(str(w), QDELTA.work(w.rule, draw(w)))
