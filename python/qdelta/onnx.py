"""Export to the standard ONNX operator LinearAttention. This needs onnxscript."""

import os
from typing import Any

import torch

from qdelta import _onnx, ops
from qdelta._call import bad
from qdelta._schemas import FORWARD, split

__all__ = ["export"]

_FIRST_OPSET = 27
_IR_VERSION = 13  # of that opset


def _untranslated(*arguments: Any) -> Any:
    """torch answers an error in its first trace with a second, which leaves our own operator."""
    _onnx.require_expressible(split(FORWARD, arguments)[0])
    raise bad("model", "one that torch.export can trace with strict=False", "another")


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...] = (),
    f: str | os.PathLike[str] | None = None,
    *,
    opset_version: int = _FIRST_OPSET,
    external_data: bool | None = None,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """As `torch.onnx.export`, with a LinearAttention node for each call of the recurrence.

    That function alone gives ONNX Runtime's operator of the same name, because it cannot raise a
    graph's opset past the standard one.
    """
    if opset_version < _FIRST_OPSET:
        raise bad("opset_version", f"{_FIRST_OPSET} or more, for LinearAttention", opset_version)
    table = {ops.forward._opoverload: _untranslated, **options.pop("custom_translation_table", {})}
    program = torch.onnx.export(
        model, args, opset_version=opset_version, custom_translation_table=table, **options
    )
    assert program is not None
    graph = program.model
    if graph.opset_imports[""] != opset_version:
        expected = "one that the installed onnx can convert this model to"
        raise bad("opset_version", expected, opset_version)
    nodes = list(graph.graph.all_nodes())
    for node in nodes:
        if (node.domain, node.op_type) == (_onnx.DOMAIN, "LinearAttention"):
            node.domain, node.version = "", opset_version
    if all(node.domain != _onnx.DOMAIN for node in nodes):
        graph.opset_imports.pop(_onnx.DOMAIN, None)
    graph.ir_version = max(graph.ir_version, _IR_VERSION)
    if f is not None:
        program.save(f, external_data=external_data)
    return program
