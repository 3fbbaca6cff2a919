"""Runs LinearAttention in ONNX Runtime, built in and from qdelta, and compares the two.

python in_a_session.py build/examples/libqdelta_onnxruntime.so
"""

import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

try:
    import numpy as np
    import onnxruntime
    from numpy.typing import NDArray
    from onnx import TensorProto, helper
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException
except ImportError as error:
    print(f"Skipped: {error}. Run: pip install onnx onnxruntime")
    sys.exit(77)

Tensors = dict[str, NDArray[Any]]
INPUTS = ("query", "key", "value", "past_state", "decay", "beta")
OUTPUTS = ("output", "present_state", "states")
F32, F16, BF16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
TOLERANCE = {F32: 2e-6, F16: 5e-4, BF16: 4e-3}


class Layer(NamedTuple):
    title: str
    rule: str = "gated_delta"
    tokens: int = 70
    query_heads: int = 4
    key_heads: int = 4
    value_heads: int = 4
    size: int = 32
    per_key: bool = False
    past: bool = True
    scale: float = 0.0
    token_type: int = F32
    state_type: int = F32
    # What opset 29 has added to the operator of com.microsoft.
    v_num_heads: bool = False
    states: bool = False

    def type_of(self, name: str) -> int:
        return self.state_type if "state" in name else self.token_type


LAYERS = (
    Layer("linear, no past state", "linear", past=False),
    Layer("gated per key", "gated", per_key=True),
    Layer("delta, scale given", "delta", scale=0.25),
    Layer("gated delta"),
    Layer("gated delta per key", per_key=True),
    Layer("one token", tokens=1),
    Layer("grouped queries", query_heads=8),
    Layer("v_num_heads", value_heads=8, v_num_heads=True),
    Layer("v_num_heads, linear", "linear", value_heads=8, past=False, v_num_heads=True),
    Layer("a state for each token", tokens=5, states=True),
    Layer("float16", token_type=F16, state_type=F16),
    Layer("float16, no past state", token_type=F16, state_type=F16, past=False),
    Layer("float16, float32 state", tokens=5, token_type=F16, states=True),
    Layer("bfloat16, float32 state", token_type=BF16),
    Layer("Qwen3.5's heads", tokens=256, query_heads=16, key_heads=16, value_heads=32, size=128),
)


def use_qdelta(model: Any) -> None:
    """Moves a model's LinearAttention nodes to our domain. Nothing else has to change."""
    for node in model.graph.node:
        if node.op_type == "LinearAttention":
            node.domain = "qdelta"
    model.opset_import.append(helper.make_opsetid("qdelta", 1))


def draw(layer: Layer) -> Tensors:
    """In float32, with values that the layer's types hold exactly."""
    random = np.random.default_rng(0)
    rows = (2, layer.tokens)
    keys = random.normal(size=(*rows, layer.key_heads, layer.size))
    feed = {
        "query": random.normal(size=(*rows, layer.query_heads * layer.size)),
        "key": (keys / np.linalg.norm(keys, axis=-1, keepdims=True)).reshape(*rows, -1),
        "value": random.normal(size=(*rows, layer.value_heads * layer.size)),
    }
    if layer.past:
        feed["past_state"] = random.normal(size=(2, layer.value_heads, layer.size, layer.size))
    if "gated" in layer.rule:
        gates = layer.value_heads * (layer.size if layer.per_key else 1)
        feed["decay"] = random.uniform(-0.2, 0, (*rows, gates))
    if "delta" in layer.rule:
        feed["beta"] = random.uniform(0, 1, (*rows, layer.value_heads))
    return {
        name: array.astype(helper.tensor_dtype_to_np_dtype(layer.type_of(name))).astype(np.float32)
        for name, array in feed.items()
    }


def build_model(layer: Layer, feed: Tensors) -> Any:
    """The operator between casts from and to float32, since NumPy has no bfloat16."""
    outputs = OUTPUTS if layer.states else OUTPUTS[:2]
    heads: dict[str, Any] = {"kv_num_heads": layer.value_heads}
    if layer.v_num_heads:
        heads = {"kv_num_heads": layer.key_heads, "v_num_heads": layer.value_heads}
    attention = helper.make_node(
        "LinearAttention",
        [f"typed {name}" if name in feed else "" for name in INPUTS],
        [f"typed {name}" for name in outputs],
        domain="com.microsoft",
        update_rule=layer.rule,
        q_num_heads=layer.query_heads,
        scale=layer.scale,
        **heads,
    )
    graph = helper.make_graph(
        [
            *(helper.make_node("Cast", [n], [f"typed {n}"], to=layer.type_of(n)) for n in feed),
            attention,
            *(helper.make_node("Cast", [f"typed {n}"], [n], to=F32) for n in outputs),
        ],
        layer.title,
        [helper.make_tensor_value_info(name, F32, array.shape) for name, array in feed.items()],
        [helper.make_tensor_value_info(name, F32, None) for name in outputs],
        value_info=[
            helper.make_tensor_value_info(f"typed {n}", layer.type_of(n), None) for n in outputs
        ],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def open_session(layer: Layer, feed: Tensors, library: Path | None, threads: int = 0) -> Any:
    model, options = build_model(layer, feed), onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    if library:
        use_qdelta(model)
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run(layer: Layer, feed: Tensors, library: Path | None) -> tuple[list[NDArray[Any]], float]:
    """The outputs, and the milliseconds of a second run."""
    session = open_session(layer, feed, library)
    session.run(None, feed)
    start = time.perf_counter()
    return session.run(None, feed), 1e3 * (time.perf_counter() - start)


def run_built_in(layer: Layer, feed: Tensors) -> tuple[list[NDArray[Any]], float]:
    """In float32. The state after each token is the last one of a run that ends there."""
    plain = layer._replace(token_type=F32, state_type=F32, v_num_heads=False, states=False)
    results, milliseconds = run(plain, feed, None)
    if layer.states:
        prefixes = [
            {name: a if name == "past_state" else a[:, :end].copy() for name, a in feed.items()}
            for end in range(1, layer.tokens + 1)
        ]
        results.append(np.stack([run(plain, prefix, None)[0][1] for prefix in prefixes], 1))
    return results, milliseconds


def refuses(layer: Layer, feed: Tensors, library: Path, message: str) -> bool:
    try:
        run(layer, feed, library)
    except (InvalidArgument, RuntimeException) as error:
        return message in str(error)
    return False


def refuses_bad_nodes(library: Path) -> bool:
    layer = Layer("wrong state")
    feed = draw(layer)
    feed["past_state"] = feed["past_state"][:1]
    odd = Layer("wrong heads", value_heads=6, v_num_heads=True)
    return refuses(layer, feed, library, "initial_state: expected [N, Hv, K, V]") and refuses(
        odd, draw(odd), library, "v_num_heads: expected 0, or a multiple"
    )


def starts_no_thread(library: Path) -> bool:
    """A session of one thread gives the bits of one of three. Only Linux lists the threads."""
    layer = Layer("threads")
    feed = draw(layer)
    sessions = [open_session(layer, feed, library, threads) for threads in (1, 3)]
    tasks = Path("/proc/self/task")
    before = set(os.listdir(tasks)) if tasks.exists() else None
    alone, together = (session.run(None, feed) for session in sessions)
    same_bits = all(map(np.array_equal, alone, together))
    return same_bits and (before is None or set(os.listdir(tasks)) == before)


def main(library: Path) -> int:
    on_session_threads = starts_no_thread(library)
    agree = True
    print(f"{'':24}{'error':>8}{'built-in ms':>13}{'qdelta ms':>11}")
    for layer in LAYERS:
        feed = draw(layer)
        wanted, their_time = run_built_in(layer, feed)
        results, our_time = run(layer, feed, library)
        errors = []
        for name, got, want in zip(OUTPUTS[: len(wanted)], results, wanted, strict=True):
            errors.append(float(np.linalg.norm(got - want) / np.linalg.norm(want)))
            agree &= got.shape == want.shape and errors[-1] < TOLERANCE[layer.type_of(name)]
        print(f"{layer.title:24}{max(errors):8.1e}{their_time:13.2f}{our_time:11.2f}")
    refused = refuses_bad_nodes(library)
    print(f"All agree: {agree}. Bad nodes are refused: {refused}.")
    print(f"The operator runs on the session's threads alone: {on_session_threads}.")
    return 0 if agree and refused and on_session_threads else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()) if len(sys.argv) == 2 else __doc__)
