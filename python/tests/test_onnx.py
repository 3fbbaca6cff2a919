"""Export to ONNX's LinearAttention, judged by ONNX Runtime."""

import pytest
import torch
from support import assert_near, make_case, single

import qdelta
from qdelta.nn import Cache, QDelta

pytest.importorskip("onnxscript")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


class Function(torch.nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *tensors):
        return self.function(*tensors)


def export(module, example, **options):
    program = qdelta.onnx.export(module.eval(), example, verbose=False, **options)
    onnx.checker.check_model(program.model_proto, full_check=True)
    return program.model_proto


def update_rules(model):
    nodes = [n for n in model.graph.node if (n.domain, n.op_type) == ("", "LinearAttention")]
    return [a.s.decode() for node in nodes for a in node.attribute if a.name == "update_rule"]


def run(model, tensors):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
    return tuple(map(torch.from_numpy, session.run(None, feed)))


@torch.no_grad()
def test_a_layer_takes_a_prompt_and_decodes():
    layer = QDelta(16, 2, rule="gdn", num_v_heads=4)

    def step(hidden, state, history):
        out, cache = layer.step(hidden, Cache(state, history))
        return out, cache.state, cache.history

    hidden, empty = torch.randn(2, 9, 16), layer.new_cache(2)
    carried = empty.state, empty.history
    shapes = [({1: torch.export.Dim.DYNAMIC}, None, None)]
    model = export(Function(step, layer), (hidden, *carried), dynamic_shapes=shapes)
    assert update_rules(model) == ["gated_delta"]
    outputs = []
    for part in hidden.split([7, 1, 1], 1):
        out, *carried = run(model, (part.contiguous(), *carried))
        outputs.append(out)
    assert_near(torch.cat(outputs, 1), layer(hidden), 1e-5)


def test_rules_and_conventions():
    def calls(q, k, v, g, beta, initial_state):
        per_head, turned = g[..., 0], initial_state.mT
        return (
            *qdelta.forward(q, k, v, scale=0.3, head_map="tiled"),
            *qdelta.forward(q, k, v, g=per_head, beta=beta, rule="linear"),
            *qdelta.forward(q, k, v, beta_logit=beta, initial_state=turned, state_layout="vk"),
            *qdelta.fla.chunk_kda(q, k, v, g, beta, None, initial_state, True, True),
            *qdelta.forward(v, v[:, :, :2], k, beta=beta[..., :1], l2norm=True),
        )

    tensors = tuple(single(make_case("kda", tokens=5, heads=(2, 2, 4))).values())
    model = export(Function(calls), tensors)
    assert update_rules(model) == ["linear", "gated", "delta", "gated_delta", "delta"]
    assert_near(run(model, tensors), calls(*tensors), 1e-5)


@torch.no_grad()
def test_torchs_own_export_gives_onnx_runtimes_operator():
    layer, hidden = QDelta(16, 2, rule="gdn").eval(), torch.randn(1, 5, 16)
    model = torch.onnx.export(layer, (hidden,), verbose=False).model_proto
    assert [n.domain for n in model.graph.node if n.op_type == "LinearAttention"] == [
        "com.microsoft"
    ]
    assert_near(run(model, [hidden])[0], layer(hidden), 1e-5)


def test_q_delta_is_refused():
    with pytest.raises(torch.onnx.OnnxExporterError, match="lam: expected none, because ONNX"):
        export(QDelta(16, 2), (torch.randn(1, 3, 16),))


@pytest.mark.parametrize(("option", "cause"), [("head_map", "head_map"), ("rule", "beta")])
def test_what_the_kernels_would_refuse_is_not_exported(option, cause):
    model = Function(lambda q: qdelta.forward(q, q, q, g=q, **{option: "gdn"}))
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{cause}: expected"):
        export(model, (torch.randn(1, 3, 2, 4),))
