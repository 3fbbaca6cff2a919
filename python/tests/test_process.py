"""Imports, threads, forks and memory."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import as_numpy, assert_near, gradients, make_case, run_python, single

import qdelta

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_numpy_is_the_only_dependency():
    script = """
import sys
sys.modules.update(torch=None, transformers=None, ml_dtypes=None, matplotlib=None)
import numpy as np, qdelta
ones = np.ones((1, 3, 1, 4), np.float32)
print(qdelta.fla.chunk_simple_gla(ones, ones, ones)[0][0, :, 0, 0].tolist())
try:
    qdelta.trace(ones, ones, [1])
except qdelta.Error as error:
    print(error)
"""
    assert run_python("-c", script).splitlines() == [
        "[2.0, 4.0, 6.0]",
        "v: expected a NumPy array or a torch tensor, got list",
    ]


def test_a_torch_without_dlpacks_table_of_functions():
    script = """
import torch, qdelta
del torch.Tensor.__dlpack_c_exchange_api__
ones = torch.ones(1, 3, 1, 8)[..., ::2]
print(qdelta.forward(ones, ones, ones)[0][0, :, 0, 0].tolist())
"""
    assert run_python("-c", script).strip() == "[2.0, 4.0, 6.0]"


def test_calls_from_several_threads():
    cases = [single(make_case(tokens=30 + 17 * n, dims=(32, 16 + n))) for n in range(4)]

    def work(case):
        return qdelta.forward(**as_numpy(case)), gradients(qdelta.forward, case)

    want = tuple(map(work, cases))
    with ThreadPoolExecutor(4) as pool:
        assert_near(tuple(pool.map(work, cases * 10)), want * 10, 0)


def test_the_gil_is_released():
    case = as_numpy(make_case(tokens=2000, dims=(32, 32)))
    state, out = case.pop("initial_state"), np.full(case["v"].shape, np.nan)
    options = {"out": out, "threads": 1, "method": "reference"}
    worker = threading.Thread(target=qdelta.advance, args=[state], kwargs=case | options)
    seen_halfway = False
    worker.start()
    while worker.is_alive() and not seen_halfway:
        seen_halfway = not np.isnan(out[0, 0, 0, 0]) and np.isnan(out[-1, -1, -1, -1])
    worker.join()
    assert seen_halfway


@pytest.mark.parametrize(
    "call", ["forward(q, q, q)", "backward(q, q, q, grad_out=q)", "trace(q, q, q)"]
)
def test_the_process_may_end_while_daemon_threads_are_in_a_call(call):
    script = f"""
import threading, time, numpy as np, qdelta
q, called = np.ones((1, 16, 1, 8), np.float32), threading.Event()
def serve():
    while True:
        qdelta.{call}
        called.set()
for _ in range(3):
    threading.Thread(target=serve, daemon=True).start()
print(called.wait())
"""
    assert run_python("-c", script).strip() == "True"


def test_running_out_of_memory_is_an_exception():
    one = np.ones((1, 1, 1, 1), np.float32)
    keys = np.broadcast_to(one, (1, 1, 1, 2**46))
    # Without a final state the results are small, and it is the kernel's scratch that fails.
    with pytest.raises(MemoryError, match="bad_alloc"):
        qdelta.fla.chunk_linear_attn(keys, keys, one, normalize=False)
    assert qdelta.forward(one, one, one)[0].item() == 1


def test_no_reference_is_leaked():
    for case in (make_case(), as_numpy(make_case())):
        before = sys.getrefcount(case["q"]), sys.getrefcount(case["v"])
        results = [weakref.ref(result) for result in qdelta.forward(**case)]
        assert [result() for result in results] == [None, None]
        with pytest.raises(qdelta.Error):
            qdelta.forward(**case, rule="gdn")
        after = sys.getrefcount(case["q"]), sys.getrefcount(case["v"])
        assert after == before


@LINUX
def test_torchs_threads_are_the_ones_used():
    script = """
import os, qdelta, torch
ones = torch.empty(1, 1024, 8, 64)
ones.numpy()[:] = 0.01
def new_threads(count):
    torch.set_num_threads(count)
    before = len(os.listdir("/proc/self/task"))
    qdelta.forward(ones, ones, ones)
    return len(os.listdir("/proc/self/task")) - before
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
print(new_threads(1), new_threads(3), len(runtimes))
"""
    assert run_python("-c", script).split() == ["0", "2", "1"]


@LINUX
def test_a_forked_child_does_not_hang():
    script = """
import os, signal, numpy as np, qdelta
ones = np.full((1, 1024, 8, 64), 0.01, np.float32)
want, _ = qdelta.forward(ones, ones, ones, threads=2)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if np.array_equal(qdelta.forward(ones, ones, ones, threads=2)[0], want) else 1)
print(os.wait()[1])
"""
    assert run_python("-c", script).strip() == "0"
