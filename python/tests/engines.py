"""Small engines that keep a pool of states as vLLM and SGLang do, and the life of their requests.

Every output is judged by running that request's tokens alone, from the start.
"""

import dataclasses
import itertools
import math
import random

import torch
from support import assert_near, oracle
from torch.nn.functional import softplus

from qdelta.serving import sglang, vllm

KEY_HEADS, HEADS, DIM = 1, 2, 16
WIDTHS = [KEY_HEADS * DIM, KEY_HEADS * DIM, HEADS * DIM, HEADS, HEADS]  # q, k, v, a and b
DRAFTS, BATCH, SLOTS, BLOCK = 3, 4, 24, 64


@dataclasses.dataclass
class Request:
    prompt: torch.Tensor  # [T, channels]: a token is what the layer's projections make of it
    seen: torch.Tensor
    steps_left: int
    slots: list
    accepted: int = 1


class Engine:
    """What the two share. A pool's rows hold NaN until a request writes them, and again after."""

    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype
        self.a_log, self.dt_bias = torch.randn(2, HEADS, device=device) - 2
        self.pool = torch.full((SLOTS, HEADS, DIM, DIM), math.nan, device=device)
        self.free = list(range(SLOTS - 1, 0, -1))

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def pack(self, parts, room=0):
        """The tokens in a bucket of at least `room`, and their bounds."""
        tokens = torch.cat(parts).to(self.device, self.dtype)
        spare = tokens.new_full((max(room - len(tokens), 0), tokens.shape[1]), math.nan)
        bounds = [0, *itertools.accumulate(map(len, parts))]
        if room:
            bounds += bounds[-1:] * (BATCH - len(parts))
        return torch.cat([tokens, spare]), self.indices(bounds)

    def split(self, tokens):
        q, k, v, a, b = tokens.split(WIDTHS, -1)
        vectors = {
            n: t.unflatten(-1, (-1, DIM))[None] for n, t in zip("qkv", (q, k, v), strict=True)
        }
        return vectors, {"a": a, "b": b, "A_log": self.a_log, "dt_bias": self.dt_bias}

    def with_gates(self, tokens):
        vectors, raw = self.split(tokens)
        g = -self.a_log.exp() * softplus(raw["a"].float() + self.dt_bias)
        return vectors | {"g": g[None], "beta": raw["b"].float().sigmoid()[None]}

    def alone(self, tokens):
        inputs = self.with_gates(tokens.to(self.device, self.dtype))
        return oracle(**{name: tensor.cpu() for name, tensor in inputs.items()}, l2norm=True)[0][0]

    def decode(self, requests, parts):
        tokens, _ = self.pack(parts, BATCH)
        slots = [request.slots[0] for request in requests] + [self.PADDING] * BATCH
        out = tokens.new_full((BATCH, 1, HEADS, DIM), math.nan)
        self.calls.fused_recurrent_gated_delta_rule_packed_decode(
            tokens[:, : -2 * HEADS], **self.split(tokens)[1], scale=DIM**-0.5,
            initial_state=self.pool, out=out, ssm_state_indices=self.indices(slots[:BATCH]),
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        return out[:, 0]


class Vllm(Engine):
    """A request has a slot for each draft, and the next call says how many were accepted."""

    calls, PADDING, SLOTS_EACH = vllm, 0, DRAFTS

    def prefill(self, requests, parts, keep_in):
        tokens, bounds = self.pack(parts)
        slots = [request.slots[0] for request in requests]
        kept = torch.zeros_like(self.pool[slots])
        out, self.pool[slots] = vllm.chunk_gated_delta_rule(
            **self.with_gates(tokens), initial_state=self.pool[slots], output_final_state=True,
            cu_seqlens=bounds, use_qk_l2norm_in_kernel=True, checkpoint_state=kept,
            checkpoint_offsets=self.indices([BLOCK * (slot is not None) for slot in keep_in]),
        )  # fmt: skip
        return out[0], kept

    def decode(self, requests, parts):
        for request in requests:
            request.slots.insert(0, request.slots.pop(request.accepted - 1))
            request.accepted = 1
        return super().decode(requests, parts)

    def verify(self, requests, parts, accepted):
        tokens, bounds = self.pack(parts, BATCH * DRAFTS)
        spare = BATCH - len(requests)
        vectors, raw = self.split(tokens)
        out, _ = vllm.fused_sigmoid_gating_delta_rule_update(
            **vectors, **raw, initial_state=self.pool, cu_seqlens=bounds,
            ssm_state_indices=self.indices([r.slots for r in requests] + [[0] * DRAFTS] * spare),
            num_accepted_tokens=self.indices([r.accepted for r in requests] + [1] * spare),
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        for request, count in zip(requests, accepted, strict=True):
            request.accepted = count
        return out[0]


class Sglang(Engine):
    """Drafts leave their states in a buffer, from which the engine takes the last accepted."""

    calls, PADDING, SLOTS_EACH = sglang, -1, 1

    def prefill(self, requests, parts, keep_in):
        tokens, bounds = self.pack(parts, 1)
        spare = [-1] * (BATCH - len(requests))
        kept = torch.zeros_like(self.pool[:BATCH])
        out, _, _ = sglang.chunk_gated_delta_rule(
            **self.with_gates(tokens), initial_state=self.pool, cu_seqlens=bounds,
            initial_state_indices=self.indices([r.slots[0] for r in requests] + spare),
            use_qk_l2norm_in_kernel=True, track_state=kept,
            track_chunk_idx=self.indices([-1 if slot is None else 1 for slot in keep_in] + spare),
        )  # fmt: skip
        return out[0], kept

    def verify(self, requests, parts, accepted):
        tokens, bounds = self.pack(parts, BATCH * DRAFTS)
        slots = [request.slots[0] for request in requests] + [-1] * BATCH
        buffer = self.pool.new_full((BATCH, DRAFTS + 1, HEADS, DIM, DIM), math.nan)[:, :DRAFTS]
        rows = random.sample(range(BATCH), BATCH)
        vectors, raw = self.split(tokens)
        out = sglang.fused_sigmoid_gating_delta_rule_update(
            **vectors, **raw, softplus_beta=1.0, softplus_threshold=20.0, cu_seqlens=bounds,
            initial_state_source=self.pool, initial_state_indices=self.indices(slots[:BATCH]),
            use_qk_l2norm_in_kernel=True, disable_state_update=True, cache_steps=DRAFTS,
            intermediate_states_buffer=buffer, intermediate_state_indices=self.indices(rows),
        )  # fmt: skip
        for slot, row, count in zip(slots, rows, accepted, strict=False):
            self.pool[slot] = buffer[row, count - 1]
        return out[0]


def draw(count):
    return torch.randn(count, sum(WIDTHS))


def play(engine, tolerance, arrivals=9):
    """Serves requests that share a prefix, and returns what happened how often."""
    random.seed(0)
    prefix, cached, running = draw(BLOCK), None, []
    events = dict.fromkeys(("prefix hits", "later chunks", "rejected", "reused", "padded"), 0)
    used = set()

    def judge(requests, parts, out):
        for request, part in zip(requests, parts, strict=True):
            want = engine.alone(torch.cat([request.seen, part]))[-len(part) :]
            assert_near(out[: len(part)], want, tolerance)
            out = out[len(part) :]
        assert not out.any()
        events["padded"] += len(out) > 0

    while arrivals or running:
        if arrivals and len(running) < BATCH:
            arrivals -= 1
            slots = [engine.free.pop() for _ in range(engine.SLOTS_EACH)]
            hit = cached is not None and arrivals % 3 > 0
            engine.pool[slots[0]] = engine.pool[cached] if hit else 0
            prompt = torch.cat([prefix, draw(random.randint(2, 30))])
            running.append(Request(prompt, prompt[: BLOCK * hit], random.randint(2, 5), slots))
            events["prefix hits"] += hit
            events["reused"] += slots[0] in used
            used.update(slots)

        prefilling = [r for r in running if len(r.seen) < len(r.prompt)]
        decoding = [r for r in running if len(r.seen) >= len(r.prompt)]
        if prefilling:
            parts = [r.prompt[len(r.seen) :][: 9 if len(r.seen) else BLOCK + 1] for r in prefilling]
            keep_in = [None] * len(prefilling)
            if cached is None:
                cached = keep_in[0] = engine.free.pop()
            out, kept = engine.prefill(prefilling, parts, keep_in)
            if keep_in[0] is not None:
                engine.pool[cached] = kept[0]
            judge(prefilling, parts, out)
            for request, part in zip(prefilling, parts, strict=True):
                events["later chunks"] += len(request.seen) > BLOCK
                request.seen = torch.cat([request.seen, part])
        if decoding:
            drafts = random.random() < 0.6
            parts = [draw(random.randint(2, DRAFTS) if drafts else 1) for _ in decoding]
            accepted = [random.randint(1, len(part)) for part in parts]
            out = (
                engine.verify(decoding, parts, accepted)
                if drafts
                else engine.decode(decoding, parts)
            )
            judge(decoding, parts, out)
            for request, part, count in zip(decoding, parts, accepted, strict=True):
                events["rejected"] += len(part) - count
                request.seen = torch.cat([request.seen, part[:count]])
                request.steps_left -= 1
                if not request.steps_left:
                    engine.pool[request.slots] = math.nan
                    engine.free += request.slots
        running = [request for request in running if request.steps_left]
    assert engine.pool[[0, *engine.free]].isnan().all()
    return events
