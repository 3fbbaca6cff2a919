"""Runs LinearAttention in ONNX Runtime, built in and from qdelta, and compares the two.

python in_a_session.py build/examples/libqdelta_onnxruntime.so
"""

import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

try:
    import numpy as np
    import onnxruntime
    from numpy.typing import NDArray
    from onnx import helper
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
except ImportError as error:
    print(f"Skipped: {error}. Run: pip install onnx onnxruntime")
    sys.exit(77)

Tensors = dict[str, NDArray[Any]]
INPUTS = ("query", "key", "value", "past_state", "decay", "beta")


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
    dtype: str = "float32"


LAYERS = (
    Layer("linear, no past state", "linear", past=False),
    Layer("gated per key", "gated", per_key=True),
    Layer("delta, scale given", "delta", scale=0.25),
    Layer("gated delta"),
    Layer("gated delta per key", per_key=True),
    Layer("one token", tokens=1),
    Layer("grouped queries", query_heads=8),
    Layer("float16", dtype="float16"),
    Layer("Qwen3.5's heads", tokens=256, query_heads=16, key_heads=16, value_heads=32, size=128),
)


def use_qdelta(model: Any) -> None:
    """Moves a model's LinearAttention nodes to our domain. Nothing else has to change."""
    for node in model.graph.node:
        if node.op_type == "LinearAttention":
            node.domain = "qdelta"
    model.opset_import.append(helper.make_opsetid("qdelta", 1))


def draw(layer: Layer) -> Tensors:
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
    return {name: array.astype(layer.dtype) for name, array in feed.items()}


def build_model(layer: Layer, feed: Tensors) -> Any:
    element = helper.np_dtype_to_tensor_dtype(feed["query"].dtype)
    node = helper.make_node(
        "LinearAttention",
        [name if name in feed else "" for name in INPUTS],
        ["output", "present_state"],
        domain="com.microsoft",
        update_rule=layer.rule,
        q_num_heads=layer.query_heads,
        kv_num_heads=layer.value_heads,
        scale=layer.scale,
    )
    inputs = [helper.make_tensor_value_info(name, element, a.shape) for name, a in feed.items()]
    outputs = [helper.make_tensor_value_info(name, element, None) for name in node.output]
    return helper.make_model(
        helper.make_graph([node], layer.title, inputs, outputs),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )


def run(layer: Layer, feed: Tensors, library: Path | None) -> tuple[list[NDArray[Any]], float]:
    """The outputs, and the milliseconds of a second run."""
    model, options = build_model(layer, feed), onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if library:
        use_qdelta(model)
        options.register_custom_ops_library(str(library))
        # qdelta has its own threads, and ONNX Runtime's would spin on the same cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session.run(None, feed)
    start = time.perf_counter()
    return session.run(None, feed), 1e3 * (time.perf_counter() - start)


def refuses_a_wrong_state(library: Path) -> bool:
    layer = Layer("wrong state")
    feed = draw(layer)
    feed["past_state"] = feed["past_state"][:1]
    try:
        run(layer, feed, library)
    except InvalidArgument as error:
        return "initial_state: expected [N, Hv, K, V]" in str(error)
    return False


def main(library: Path) -> int:
    agree = True
    print(f"{'':24}{'error':>8}{'built-in ms':>13}{'qdelta ms':>11}")
    for layer in LAYERS:
        feed = draw(layer)
        wanted, their_time = run(layer, {n: a.astype(np.float32) for n, a in feed.items()}, None)
        results, our_time = run(layer, feed, library)
        pairs = zip(results, wanted, strict=True)
        errors = [float(np.linalg.norm(got - want) / np.linalg.norm(want)) for got, want in pairs]
        agree &= all(error < (2e-6 if layer.dtype == "float32" else 5e-4) for error in errors)
        print(f"{layer.title:24}{max(errors):8.1e}{their_time:13.2f}{our_time:11.2f}")
    refuses = refuses_a_wrong_state(library)
    print(f"All agree: {agree}. A state of the wrong shape is refused: {refuses}.")
    return 0 if agree and refuses else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()) if len(sys.argv) == 2 else __doc__)
