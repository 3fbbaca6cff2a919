"""Files as the safetensors package, NumPy and PyTorch really write and read them."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

try:
    import numpy as np
    import safetensors.numpy
    import safetensors.torch
    import torch
except ImportError as error:
    print(f"Skipped: {error}")
    sys.exit(77)

PROGRAM = sys.argv.pop(1)


def gdn(q, k, v, g, beta):
    """One head, token by token."""
    state, outputs = np.zeros((k.shape[-1], v.shape[-1])), []
    for t in range(q.shape[1]):
        state *= np.exp(g[0, t, 0])
        state += np.outer(k[0, t, 0], beta[0, t, 0] * (v[0, t, 0] - k[0, t, 0] @ state))
        outputs.append(q[0, t, 0] @ state / np.sqrt(k.shape[-1]))
    return np.array(outputs)[None, :, None]


class RealFiles(unittest.TestCase):
    def setUp(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="qdelta test ")))
        self.case, self.out = folder / "a case", folder / "its results"
        random = np.random.default_rng(0)
        self.arrays = {name: random.uniform(-0.5, 0.5, (1, 9, 1, 5)) for name in "qkv"}
        self.arrays |= {"g": -random.random((1, 9, 1)), "beta": random.random((1, 9, 1))}

    def run_case(self):
        command = [PROGRAM, "run", self.case, "-o", self.out]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def assert_refused(self, cause):
        done = self.run_case()
        assert done.returncode == 2
        assert cause in done.stderr, done.stderr

    def test_from_numpy_with_no_metadata(self):
        safetensors.numpy.save_file(self.arrays, self.case)
        assert self.run_case().returncode == 0
        got = safetensors.numpy.load_file(self.out)["o"]
        np.testing.assert_allclose(got, gdn(**self.arrays), atol=1e-14)

    def test_from_torch_in_bfloat16_with_extras(self):
        inputs = {name: torch.from_numpy(a).bfloat16() for name, a in self.arrays.items()}
        extras = {"mask": torch.ones(3, dtype=torch.bool), "step": torch.tensor(7)}
        metadata = {"format": "pt", "rule": "GDN", "l2norm": str(False), "scale": str(None)}
        safetensors.torch.save_file(inputs | extras, self.case, metadata)
        assert self.run_case().returncode == 0
        saved = safetensors.torch.load_file(self.out)
        assert all(torch.equal(saved[name], tensor) for name, tensor in (inputs | extras).items())
        want = gdn(**{name: tensor.double().numpy() for name, tensor in inputs.items()})
        np.testing.assert_allclose(saved["o"].double(), want, rtol=2**-8, atol=1e-7)

    def test_npz(self):
        with self.case.open("wb") as file:
            np.savez(file, **self.arrays)
        self.assert_refused(".npz")

    def test_pt(self):
        for zipped in (True, False):
            torch.save({"q": torch.ones(2)}, self.case, _use_new_zipfile_serialization=zipped)
            self.assert_refused(".pt")


unittest.main()
