"""ONNX Runtime's two CPU operators, on bound buffers, with the state updated in place."""

from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph
from workload import Array, CannotRunError, Workload, aligned


class _Operator:
    def __init__(
        self,
        name: str,
        inputs: dict[str, Array | None],
        attributes: dict[str, Any],
        threads: int,
    ) -> None:
        self._held = {key: aligned(array) for key, array in inputs.items() if array is not None}
        outputs = {"out": aligned(np.zeros_like(self._held["v"])), "final": self._held["state"]}
        self._out, self._state = outputs.values()

        def declare(arrays: dict[str, Array]) -> list[Any]:
            return [
                helper.make_tensor_value_info(key, TensorProto.FLOAT, array.shape)
                for key, array in arrays.items()
            ]

        names = [key if key in self._held else "" for key in inputs]
        node = helper.make_node(name, names, list(outputs), domain="com.microsoft", **attributes)
        model = helper.make_model(
            helper.make_graph([node], name, declare(self._held), declare(outputs)),
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        except (Fail, InvalidGraph) as error:
            raise CannotRunError(str(error)) from error
        self._binding = self._session.io_binding()
        for bind, arrays in (
            (self._binding.bind_input, self._held),
            (self._binding.bind_output, outputs),
        ):
            for key, array in arrays.items():
                bind(key, "cpu", 0, np.float32, array.shape, array.ctypes.data)

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)


class LinearAttention(_Operator):
    def __init__(self, work: Workload, threads: int) -> None:
        def flat(array: Array) -> Array:
            return array.reshape(*array.shape[:2], -1)

        self._out_shape = work.v.shape
        vectors = {"q": flat(work.q), "k": flat(work.k), "v": flat(work.v)}
        super().__init__(
            "LinearAttention",
            {**vectors, "state": work.state, "g": flat(work.g), "beta": work.beta},
            {"q_num_heads": work.shape.key_heads, "kv_num_heads": work.shape.value_heads},
            threads,
        )

    def results(self) -> tuple[Array, Array]:
        return self._out.reshape(self._out_shape), self._state


class GatedDeltaNet(_Operator):
    def __init__(self, work: Workload, threads: int) -> None:
        vectors = {"q": work.q, "k": work.k, "v": work.v, "cu_seqlens": None}
        rest = {"g": work.g, "beta": work.beta, "state": work.state.swapaxes(2, 3)}
        super().__init__("GatedDeltaNet", {**vectors, **rest}, {}, threads)

    def results(self) -> tuple[Array, Array]:
        return self._out, self._state.swapaxes(2, 3)
