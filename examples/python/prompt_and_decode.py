"""Q-Delta on NumPy arrays: a prompt in one call, then a token at a time from its state."""

import numpy as np

import qdelta

random = np.random.default_rng(0)
batch, tokens, heads, dim, prompt = 1, 260, 4, 64, 256
q, k, v = random.standard_normal((3, batch, tokens, heads, dim), dtype=np.float32)
decay, beta, lam = random.random((3, batch, tokens, heads), dtype=np.float32)
g = -0.1 * decay

whole, _ = qdelta.forward(q, k, v, g=g, beta=beta, lam=lam, l2norm=True)

state = np.zeros((batch, heads, dim, dim), np.float32)
for span in [np.s_[:, :prompt], *(np.s_[:, t : t + 1] for t in range(prompt, tokens))]:
    out = qdelta.advance(
        state, q[span], k[span], v[span], g=g[span], beta=beta[span], lam=lam[span], l2norm=True
    )
    np.testing.assert_allclose(out, whole[span], atol=1e-5)
print(f"a prompt and {tokens - prompt} steps agree with one call, on {qdelta.instruction_set()}")
