"""A child process works, whoever in the parent has used OpenMP."""

import sys

import pytest
from support import run_python

SCRIPT = """
import os, signal, numpy as np, torch

def computes():
    import qdelta
    ones = np.ones((1, 256, 8, 64), np.float32)
    return qdelta.forward(ones, ones, ones, threads=2)[0][0, -1].min() == 8 * 256

def child_computes():
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(0 if computes() else 1)
    return os.wait()[1] == 0

torch.set_num_threads(2)
torch.ones(1_000_000).exp()
print("not imported", child_computes())
import qdelta
print("imported", child_computes())
print("called", computes() and child_computes())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_child_of_a_parent_whose_torch_has_threads():
    assert run_python("-c", SCRIPT).splitlines() == [
        "not imported True",
        "imported True",
        "called True",
    ]
