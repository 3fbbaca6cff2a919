"""Right and wrong kernels that a model wrote from the equations, without sight of the checker.

RIGHT and WRONG map a name to a function in float32 and its description. Run this file to see what
`qdelta.check` makes of each.
"""

import numpy as np

import qdelta

F = np.float32
G_MIN = -110.0  # exp underflows to 0 in float32 here


def _t(a):
    return np.swapaxes(a, -1, -2)


def _prep(q, k, v, g, beta, lam, scale, s0, dtype=F):
    """Head-major copies, [B,H,T,...], with the defaults filled in."""
    B, T, H, K = np.shape(q)
    lam = np.zeros((B, T, H)) if lam is None else np.broadcast_to(lam, (B, T, H))
    S = np.zeros((B, H, K, np.shape(v)[-1]), dtype) if s0 is None else np.array(s0, dtype)
    xs = [np.array(np.swapaxes(a, 1, 2), dtype, order="C") for a in (q, k, v, g, beta, lam)]
    return (*xs, dtype(K**-0.5 if scale is None else scale), S)


def _done(o, S):
    return np.ascontiguousarray(np.swapaxes(o, 1, 2)), np.ascontiguousarray(S)


def _read(S, x):
    return (x[..., None, :] @ S)[..., 0, :]


def _decays(g):
    """gamma_i and the lower-triangular ratios, from a clamped sum in double."""
    c = np.cumsum(np.maximum(g, G_MIN), -1, dtype=np.float64)
    d = np.where(np.tri(g.shape[-1], dtype=bool), c[..., :, None] - c[..., None, :], -np.inf)
    return np.exp(c).astype(F), np.exp(d).astype(F)


def _forward(A, R):
    """Solve (I + strictly lower A) Z = R."""
    Z = R.copy()
    for i in range(1, A.shape[-1]):
        Z[..., i, :] -= _read(Z[..., :i, :], A[..., i, :i])
    return Z


def _eye(A):
    return np.broadcast_to(np.eye(A.shape[-1], dtype=F), A.shape)


def _bf16(a):
    u = np.ascontiguousarray(a, F).view(np.uint32)
    return ((u + np.uint32(0x7FFF) + ((u >> 16) & 1)) & np.uint32(0xFFFF0000)).view(F)


def _loop(dtype=F, bug=None):
    def f(q, k, v, g, beta, lam=None, scale=None, initial_state=None):
        q, k, v, g, b, lam, sc, S = _prep(q, k, v, g, beta, lam, scale, initial_state, dtype)
        o = np.empty_like(v)
        x = k + lam[..., None] * q
        for t in range(q.shape[2]):
            Sd = np.exp(g[:, :, t])[..., None, None] * S
            pred = _read(S if bug == "predict_undecayed" else Sd, x[:, :, t])
            z = b[:, :, t, None] * (v[:, :, t] - pred)
            key = (x if bug == "write_along_x" else k)[:, :, t]
            S = Sd + key[..., None] * z[..., None, :]
            o[:, :, t] = sc * _read(S, q[:, :, t])
        return _done(o, S)

    return f


def _decode(bug=None):
    def f(q, k, v, g, beta, lam=None, scale=None, initial_state=None):
        q, k, v, g, b, lam, sc, S = _prep(q, k, v, g, beta, lam, scale, initial_state)
        o = np.empty_like(v)
        for t in range(q.shape[2]):
            qt, kt, lt = q[:, :, t], k[:, :, t], lam[:, :, t, None]
            S = S * np.exp(g[:, :, t])[..., None, None]
            r = np.stack([kt, qt], -2) @ S
            z = b[:, :, t, None] * (v[:, :, t] - r[..., 0, :] - lt * r[..., 1, :])
            key = kt + lt * qt if bug == "dot_x" else kt
            o[:, :, t] = sc * (r[..., 1, :] + (key * qt).sum(-1, keepdims=True) * z)
            S = S + kt[..., None] * z[..., None, :]
        return _done(o, S)

    return f


def _blocked(A, R, n=16):
    Z = R.copy()
    for s in range(0, A.shape[-1], n):
        i = slice(s, s + n)
        Z[..., i, :] = _forward(A[..., i, i], R[..., i, :] - A[..., i, :s] @ Z[..., :s, :])
    return Z


def _right_chunk(C, solve, gram=False):
    def f(q, k, v, g, beta, lam=None, scale=None, initial_state=None):
        *xs, sc, S = _prep(q, k, v, g, beta, lam, scale, initial_state)
        o = np.empty_like(xs[2])
        n = C or max(o.shape[2], 1)
        for s in range(0, o.shape[2], n):
            q, k, v, g, b, lam_rows = (a[:, :, s : s + n] for a in xs)
            gam, D = _decays(g)
            gam, b, lam_rows = gam[..., None], b[..., None], lam_rows[..., None]
            QK, QS = q @ _t(k), q @ S
            if gram:
                XK, XS = k @ _t(k) + lam_rows * QK, k @ S + lam_rows * QS
            else:
                x = k + lam_rows * q
                XK, XS = x @ _t(k), x @ S
            Z = solve(np.tril(b * D * XK, -1), b * (v - gam * XS))
            o[:, :, s : s + n] = sc * (gam * QS + (D * QK) @ Z)
            S = gam[..., -1:, :] * S + _t(D[..., -1, :, None] * k) @ Z
        return _done(o, S)

    return f


def _affine(q, k, v, g, beta, lam=None, scale=None, initial_state=None):
    *xs, sc, S = _prep(q, k, v, g, beta, lam, scale, initial_state)
    o, parts = np.empty_like(xs[2]), []
    for s in range(0, o.shape[2], 24):
        q, k, v, g, b, lam_rows = (a[:, :, s : s + 24] for a in xs)
        gam, D = _decays(g)
        gam, b, x = gam[..., None], b[..., None], k + lam_rows[..., None] * q
        A = np.tril(b * D * (x @ _t(k)), -1)
        W, U = _forward(A, b * gam * x), _forward(A, b * v)
        P, Kh = D * (q @ _t(k)), _t(D[..., -1, :, None] * k)
        M = gam[..., -1:, :] * np.eye(k.shape[-1], dtype=F) - Kh @ W
        parts.append((s, M, Kh @ U, gam * q - P @ W, P @ U))
    for s, M, N, Q, PU in parts:
        o[:, :, s : s + 24] = sc * (Q @ S + PU)
        S = M @ S + N
    return _done(o, S)


def _wy(C, bug=None):
    """Padded chunks in the W/U form. Correct when bug is None; each bug is one change."""

    def f(q, k, v, g, beta, lam=None, scale=None, initial_state=None):
        if bug == "scale_from_v" and scale is None:
            scale = np.shape(v)[-1] ** -0.5
        q, k, v, g, b, lam, sc, S = _prep(q, k, v, g, beta, lam, scale, initial_state)
        B, H, T, K = q.shape
        if bug == "state_batch0":
            S = np.repeat(S[:1], B, 0)
        if bug == "state_layout":
            S = _t(S.reshape(B, H, -1, K))
        if bug == "lam_strides":
            lam = np.swapaxes(lam, 1, 2).reshape(B, H, T)
        if bug == "beta_clamped":
            b = np.clip(b, 0, 1)
        if bug == "gate_clamped":
            g = np.maximum(g, F(-5))
        xs = [q, k, v, g, b, lam]
        for i, a in enumerate(xs):
            pad = [(0, 0), (0, 0), (0, -T % C)] + [(0, 0)] * (a.ndim - 3)
            xs[i] = np.pad(
                a, pad, "edge" if bug == "pad_gate_edge" and i == 3 and T else "constant"
            )
        o = np.empty_like(xs[2])
        low = np.tri(C, dtype=bool)
        carry = F(1)
        for s in range(0, T, C):
            q, k, v, g, b, lam_rows = (a[:, :, s : s + C] for a in xs)
            if bug == "lam_first_chunk":
                lam_rows = xs[5][:, :, :C]
            b, lam_rows = b[..., None], lam_rows[..., None]
            x = k + lam_rows * (sc * q if bug == "scale_in_x" else q)
            if bug == "x_normalised":
                x = x / np.sqrt((x * x).sum(-1, keepdims=True) + F(1e-6))

            gc = np.maximum(g, G_MIN)
            c = np.cumsum(gc, -1, dtype=np.float64)
            if bug == "cumsum_exclusive":
                c = c - gc
            if bug == "cumsum_bf16":
                c = _bf16(c)
            if bug == "exp2":
                c = c * np.log(2)
            d = c[..., :, None] - c[..., None, :]
            gam = np.exp(c).astype(F)[..., None]
            D = np.exp(np.where(low, d, -np.inf)).astype(F)
            if bug == "mask_by_multiply":
                D = np.exp(d.astype(F)) * low
            if bug == "ratio_with_epsilon":
                D = np.where(low, gam / (_t(gam) + F(1e-12)), F(0))
            if bug == "cumsum_not_reset":
                gam = gam * carry
                carry = gam[..., -1:, :]

            XK = x @ _t(k)
            if bug == "k_xt":
                XK = _t(XK)
            if bug == "gram_without_lam":
                XK = k @ _t(k)
            if bug == "lam_on_columns":
                XK = k @ _t(k) + _t(lam_rows) * (q @ _t(k))
            A = (_t(b) if bug == "beta_on_columns" else b) * XK
            A = np.tril(A if bug == "a_ungated" else A * D, -1)
            if bug == "solve_sign":
                A = -A
            eye = _eye(A)
            if bug == "neumann_short":
                Ti, p = eye - A, A
                for _ in range(2):
                    p = p @ p
                    Ti = Ti + Ti @ p
            elif bug == "block_merge_missing":
                blk = np.arange(C) // 16
                Ti = _forward(np.where(blk[:, None] - blk <= 1, A, F(0)), eye)
            else:
                Ti = _forward(A, eye)
            if bug == "solve_last_row":
                Ti[..., -1, :-1] = -A[..., -1, :-1]

            xw = k if bug == "w_without_lam" else x
            if bug == "gamma_after_solve":
                W = gam * (Ti @ (b * xw))
            else:
                W = Ti @ (b * xw if bug == "w_undecayed" else b * gam * xw)
            Z = Ti @ (v if bug == "v_without_beta" else b * v) - W @ S

            P = q @ _t(k)
            P = np.tril(P) if bug == "p_ungated" else P * D
            if bug == "p_strict":
                P = np.tril(P, -1)
            inter = (q if bug == "q_undecayed" else gam * q) @ S
            o[:, :, s : s + C] = sc * inter + (P @ Z if bug == "intra_unscaled" else sc * (P @ Z))

            if bug == "tail_state_dropped" and s + C > T:
                break
            last = gam[..., -2:-1, :] if bug == "last_gate_off_by_one" else gam[..., -1:, :]
            tail = gam if bug == "khat_from_start" else D[..., -1, :, None]
            S = last * S + _t(tail * k) @ Z
            if bug == "state_bf16":
                S = _bf16(S)
        return _done(o[:, :, :T], S)

    return f


RIGHT = {
    "token_loop": (_loop(), "The recurrence, token by token."),
    "decode_loop": (_decode(), "A token loop with one read of the state for both k and q."),
    "chunk16_forward": (
        _right_chunk(16, _forward),
        "Chunks of 16 with a short tail, by forward substitution.",
    ),
    "chunk64_blocked_gram": (
        _right_chunk(64, _blocked, True),
        "Chunks of 64 that never form x, solved in blocks of 16.",
    ),
    "chunk7_lapack": (
        _right_chunk(7, lambda A, R: np.linalg.solve(_eye(A) + A, R)),
        "Chunks of 7 by np.linalg.solve (which works in double inside).",
    ),
    "chunk32_wy": (
        _wy(32),
        "Zero-padded chunks of 32 in W/U form, with an explicit inverse by substitution.",
    ),
    "chunk24_affine": (_affine, "Independent affine maps for chunks of 24, then applied in order."),
    "parallel": (
        _right_chunk(None, _blocked),
        "The whole sequence as one T by T triangular system.",
    ),
}

WRONG = {
    name: (_wy(C, name), f"Chunks of {C}: {text}.")
    for name, C, text in [
        ("k_xt", 64, "the system uses K X^T for X K^T"),
        ("gram_without_lam", 32, "the system keeps GDN's K K^T"),
        ("w_without_lam", 16, "the incoming state is predicted with k instead of x"),
        ("lam_on_columns", 32, "lambda scales the columns of Q K^T instead of its rows"),
        ("lam_first_chunk", 64, "the lambda pointer never advances past the first chunk"),
        ("lam_strides", 32, "lambda is read as if it were laid out [B,H,T]"),
        ("scale_in_x", 64, "q is scaled before x is formed"),
        ("x_normalised", 32, "x is L2-normalised after mixing"),
        ("beta_on_columns", 64, "beta scales the columns of A instead of its rows"),
        ("v_without_beta", 16, "U is solved from V instead of beta V"),
        ("beta_clamped", 64, "beta is clamped to [0, 1]"),
        ("a_ungated", 32, "A lacks the decay ratios"),
        ("p_ungated", 64, "Q K^T is masked but lacks the decay ratios"),
        ("p_strict", 32, "the output mask drops the diagonal"),
        ("q_undecayed", 16, "queries read the incoming state without decay"),
        ("w_undecayed", 64, "W lacks the cumulative decay"),
        (
            "gamma_after_solve",
            32,
            "gamma multiplies W after the gated solve, mixing two valid forms",
        ),
        (
            "khat_from_start",
            16,
            "keys in the state update decay from the chunk's start instead of to its end",
        ),
        (
            "last_gate_off_by_one",
            64,
            "the carried state decays by the last-but-one cumulative gate",
        ),
        ("cumsum_exclusive", 32, "the gate's prefix sum is exclusive"),
        (
            "cumsum_not_reset",
            32,
            "gamma accumulates from the start of the sequence instead of the chunk",
        ),
        ("cumsum_bf16", 64, "the gate's prefix sum is stored in bfloat16"),
        ("exp2", 64, "exp2 replaces exp without the log2(e) factor"),
        ("gate_clamped", 16, "g is clamped at -5 to avoid overflow"),
        (
            "mask_by_multiply",
            64,
            "the causal mask multiplies after exp, giving 0 * inf at strong decay",
        ),
        ("ratio_with_epsilon", 64, "decay ratios are gamma_i / (gamma_j + 1e-12)"),
        ("solve_sign", 16, "I - A is inverted instead of I + A"),
        ("neumann_short", 64, "the doubling inverse stops at A^7"),
        (
            "block_merge_missing",
            64,
            "the inverse ignores 16 by 16 blocks of A beyond the first subdiagonal",
        ),
        ("solve_last_row", 32, "the substitution loop stops one row early"),
        (
            "pad_gate_edge",
            64,
            "gate loads past the end are clamped to the last token instead of zeroed",
        ),
        ("tail_state_dropped", 32, "a partial last chunk never updates the state"),
        ("state_batch0", 64, "every batch element loads the first one's initial state"),
        ("state_layout", 32, "the initial state is read as if it were laid out V by K"),
        ("state_bf16", 64, "the state is stored in bfloat16 after each chunk"),
        ("scale_from_v", 64, "the default scale comes from V instead of K"),
        ("intra_unscaled", 32, "scale is missing from the within-chunk part of the output"),
    ]
}
WRONG.update(
    {
        "predict_undecayed": (
            _loop(bug="predict_undecayed"),
            "Token loop: the prediction uses the state before it decays.",
        ),
        "write_along_x": (
            _loop(bug="write_along_x"),
            "Token loop: the residual is written along x instead of k.",
        ),
        "decode_dot_x": (
            _decode("dot_x"),
            "Fused decode loop: the output's correction uses x.q instead of k.q.",
        ),
    }
)


if __name__ == "__main__":
    for name, (kernel, description) in (RIGHT | WRONG).items():
        with np.errstate(all="ignore"):
            report = qdelta.check(kernel)
        print(f"{name:22}{report.diagnosis or report.verdict:26}{description}", flush=True)
