"""The kernel report, and the warning about slow kernels."""

import warnings

import numpy as np
import pytest
import torch
from support import as_numpy, leaves, make_case, single

import qdelta
from qdelta import _native


@pytest.mark.parametrize("kind", [dict, as_numpy, leaves])
def test_the_report_follows_the_call(kind):
    prompt, token = (kind(single(make_case(tokens=tokens))) for tokens in (200, 1))
    report = qdelta.explain(**prompt)
    assert (report.kernel, report.method, report.obstacle) == ("chunked", "chunked", "")
    assert report.workspace_bytes > 0
    assert report.reason in str(report)
    assert qdelta.explain(**token).method == "recurrent"
    assert qdelta.explain(**prompt, backward=True).kernel == "chunked-backward"
    assert qdelta.explain(**prompt, method="reference").kernel == "reference"
    slow = qdelta.explain(**prompt, method="recurrent")
    assert slow.obstacle
    assert slow.obstacle in str(slow)


def test_a_report_on_a_pool_writes_nothing():
    case, pool = single(make_case(tokens=1, state=False)), torch.ones(5, 2, 8, 6)
    assert qdelta.explain(**case, state=pool, slots=torch.tensor([4, 1])).method == "recurrent"
    assert (pool == 1).all()
    with pytest.raises(qdelta.Error, match=r"^slots: expected entries below"):
        qdelta.explain(**case, state=pool, slots=torch.tensor([5, 1]))
    with pytest.raises(qdelta.Error, match=r"^state: expected \[N, Hv, K, V\]"):
        qdelta.explain(**case, state=pool)
    with pytest.raises(TypeError, match="slots"):
        qdelta.explain(**case, slots=torch.tensor([0, 1]))


def test_one_warning_for_a_large_call_on_a_slow_kernel():
    def prefill(tokens):
        # With a snapshot for each token there are no chunks.
        q, rows = np.full((1, tokens, 1, 512), 0.01, np.float32), np.full((1, tokens), -1)
        pool = np.zeros((1, 1, 512, 512), np.float32)
        qdelta.advance(pool, q, q, q, slots=np.array([0]), snapshot_slots=rows)

    _native.obstacles_reported.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        prefill(64)
        assert not caught
        prefill(512)
        prefill(512)
    assert [warning.category for warning in caught] == [qdelta.SlowKernelWarning]
    (obstacle,) = _native.obstacles_reported
    assert obstacle in str(caught[0].message)
