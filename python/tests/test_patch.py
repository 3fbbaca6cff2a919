"""What `qdelta.patch_transformers` replaces, what it leaves, and what it says."""

import math
import sys
import types
import warnings

import pytest
import torch
from small_models import TRANSFORMERS, build, token_ids
from support import assert_near, make_case, oracle, run_python, single
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import qdelta
from qdelta import memory
from qdelta._layer_kernel import intercept
from qdelta._patch import _plan, _transformers
from qdelta._patch._discovery import innermost


@pytest.fixture(autouse=True)
def _nothing_said_yet(monkeypatch):
    monkeypatch.setattr(_plan, "_warned", set())


@pytest.mark.parametrize(
    ("module", "function", "rule"),
    [(qwen, "torch_chunk_gated_delta_rule", "gdn"), (kimi, "chunk_kimi_delta_attention", "kda")],
)
def test_a_gate_of_minus_infinity(module, function, rule):
    case = single(make_case(rule))
    case["g"][:, 7] = -math.inf
    want, (q, k, v) = oracle(**case), (case.pop(name) for name in "qkv")
    with qdelta.patch_transformers():
        assert_near(getattr(module, function)(q, k, v, **case, output_final_state=True), want)


def test_arguments_by_position():
    case = single(make_case("gdn"))
    *tensors, state = case.values()
    want = oracle(**case, l2norm=True)
    with qdelta.patch_transformers():
        assert_near(qwen.torch_chunk_gated_delta_rule(*tensors, 64, state, True, True), want)
        assert_near(qwen.torch_recurrent_gated_delta_rule(*tensors, state, True, True), want)


def precisions_and_logits(model, tokens):
    seen = set()

    def note(call, proceed):
        seen.add(call.precision)
        return proceed(call)

    with intercept(note), torch.no_grad():
        return seen, model(tokens).logits.float()


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_products_in_bf16_are_for_bf16_models_under_a_patch_that_asks(family):
    model, tokens = build(family), token_ids(1, 40)
    with qdelta.patch_transformers(precision="bf16"):
        assert precisions_and_logits(model, tokens)[0] == {"auto"}
        model = model.bfloat16()
        with qdelta.patch_transformers():
            seen, want = precisions_and_logits(model, tokens)
            assert seen == {"auto"}
        seen, got = precisions_and_logits(model, tokens)
        assert seen == {"bf16"}
        assert (got - want).norm() < 0.02 * want.norm()
    with qdelta.patch_transformers():
        assert precisions_and_logits(model, tokens)[0] == {"auto"}
    with pytest.raises(ValueError, match='precision: expected "auto" or "bf16"'):
        qdelta.patch_transformers(precision="f16")


def as_module(function):
    """As the package `kernels` leaves a function."""

    class Wrapper(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return function(*args, **kwargs)

    return Wrapper()


def install_gpu_packages(monkeypatch, wrap):
    """Has transformers pick functions that, like FLA's and causal-conv1d's, need a GPU."""

    def needs_a_gpu(*args, **kwargs):
        raise RuntimeError("0 active drivers")

    for ours, theirs, package in [
        ("torch_chunk_gated_delta_rule", "chunk_gated_delta_rule", "fla"),
        ("torch_recurrent_gated_delta_rule", "fused_recurrent_gated_delta_rule", "fla"),
        ("causal_conv1d_fn", "causal_conv1d_fn", "causal_conv1d"),
        ("causal_conv1d_update", "causal_conv1d_update", "causal_conv1d"),
    ]:
        functions = types.SimpleNamespace(**{theirs: needs_a_gpu})
        functions.ops = functions.gated_delta_rule = functions
        monkeypatch.setitem(sys.modules, package, functions)
        choose = use_kernel_func_from_hub_with_fallback(theirs, package)
        monkeypatch.setattr(qwen, ours, wrap(choose(innermost(getattr(qwen, ours)))))


@pytest.mark.parametrize("wrap", [lambda function: function, as_module], ids=["bare", "kernels"])
def test_packages_for_gpus_are_never_called_on_the_cpu(monkeypatch, wrap):
    model, ids = build("qwen3_5_text"), token_ids(1, 5)
    tokens = model.generate(ids, max_new_tokens=3)
    install_gpu_packages(monkeypatch, wrap)
    with qdelta.patch_transformers() as patch:
        assert torch.equal(model.generate(ids, max_new_tokens=3), tokens)
    assert patch.calls == 6


def test_patches_nest_and_undo():
    stock = dict(vars(qwen))
    outer = qdelta.patch_transformers()
    with pytest.raises(ZeroDivisionError), qdelta.patch_transformers() as inner:
        _ = 1 / 0
    inner.undo()
    assert vars(qwen) != stock
    outer.undo()
    assert vars(qwen) == stock
    qdelta.patch_transformers()
    qdelta.unpatch_transformers()
    assert vars(qwen) == stock


def test_the_result_says_what_it_has_done():
    model, ids = build("qwen3_5_text"), token_ids(1, 5)
    with qdelta.patch_transformers() as outer:
        model(ids)
        with qdelta.patch_transformers() as inner:
            model(ids)
        model(ids)
        assert "6 calls served; covers " in repr(outer)
    with qdelta.patch_transformers():
        model(ids)
    assert (outer.calls, inner.calls) == (6, 2)
    assert {"kimi_linear", "qwen3_next"} <= set(outer.models)
    assert "llama" not in outer.models


def test_a_model_that_is_loaded_after_the_patch():
    script = """
import qdelta, torch, transformers
patch = qdelta.patch_transformers()
config = transformers.AutoConfig.for_model(
    "mamba2", vocab_size=8, hidden_size=8, num_heads=2, head_dim=8, n_groups=1, num_hidden_layers=1
)
transformers.AutoModelForCausalLM.from_config(config)(torch.tensor([[1, 2, 3]]))
print(patch.calls, patch.skipped)
"""
    assert run_python("-c", script).splitlines()[-1] == "1 {}"


def test_a_mamba_step_with_a_decay_for_each_channel_stays_on_stock_code():
    x, dt, state = torch.randn(1, 2, 3), torch.rand(1, 2, 3), torch.randn(1, 2, 3, 4)
    others = x, dt, -torch.rand(2, 3, 4), *torch.randn(2, 1, 1, 4)
    want = mamba2.mamba2_selective_state_update(state.clone(), *others)
    with qdelta.patch_transformers(), pytest.warns(RuntimeWarning, match="dt is not one number"):
        assert torch.equal(mamba2.mamba2_selective_state_update(state, *others), want)


NAME = "torch_chunk_gated_delta_rule"
NEXT_FAMILY = """
import torch
from support import oracle

def torch_chunk_gated_delta_rule(
    query, key, value, g, beta, initial_state=None, output_final_state=False,
    use_qk_l2norm_in_kernel=False, scale=None, **kwargs,
):
    results = oracle(
        query, key, value, g, beta, initial_state=initial_state, scale=scale,
        l2norm=use_qk_l2norm_in_kernel,
    )
    return tuple(result.float() for result in results)

def helper(*arguments, **keywords):
    return torch_chunk_gated_delta_rule(*arguments, **keywords)

class Mixer(torch.nn.Module):
    layer_idx, num_heads = 7, 2

    def mix(self, *arguments, **keywords):
        return helper(*arguments, **keywords)

    def forward(self, *arguments, **keywords):
        return self.mix(*arguments, **keywords)[0]
"""


def load_next_family(monkeypatch, old="", new=""):
    """As transformers loads the code that comes with a checkpoint."""
    module = types.ModuleType("transformers_modules.somebody.modeling_next")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(NEXT_FAMILY.replace(old, new), vars(module))
    return module


def test_a_new_family_is_found_by_what_it_calls(monkeypatch):
    layer, case = load_next_family(monkeypatch).Mixer(), single(make_case("gdn"))
    with qdelta.patch_transformers() as patch:
        assert_near(layer(*case.values(), scale=None), oracle(**case)[0])
    assert ("next" in patch.models, patch.calls) == (True, 1)
    with memory.record(layer) as recording:
        layer(*case.values())
    assert_near(recording[7].states(), oracle(**case)[1])


def test_an_unknown_argument_keeps_its_call_on_stock_code(monkeypatch):
    layer, case = load_next_family(monkeypatch).Mixer(), single(make_case("gdn"))
    with qdelta.patch_transformers() as patch, pytest.warns(RuntimeWarning) as said:
        results = [layer(*case.values(), scale=3.0) for _ in range(2)]
    assert_near(results[1], oracle(**case, scale=3.0)[0])
    assert (len(said), patch.calls) == (1, 0)
    assert "does not know the argument scale" in str(said[0].message)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("scale=None", "scale=1.0", "computes something else"),
        ("g, beta, initial_state=None", "g, beta, lam, initial_state=None", "needs .* lam"),
        ("value, g, beta, initial_state=None", "value, beta, initial_state=None", "lacks .* g"),
        ("results = oracle(", "results = missing(", "fails on a small example .*missing"),
        ("self.mix(", "self.bound_when_built(", "is not looked up by a running layer"),
        ("def helper(", f"{NAME} = torch.add\ndef helper(", "cannot be inspected .*no signature"),
        ("result.float()", "result.to('meta')", "cannot be inspected .*meta"),
    ],
)
def test_a_function_that_is_not_understood_disables_no_other(monkeypatch, old, new, reason):
    module = load_next_family(monkeypatch, old, new)
    stock, model = dict(vars(module)), build("qwen3_5_text")
    with pytest.warns(RuntimeWarning, match=f"next.torch_chunk_gated_delta_rule {reason}"):
        qdelta.patch_transformers().undo()
    with warnings.catch_warnings(action="error"), qdelta.patch_transformers() as patch:
        assert vars(module) == stock
        model(token_ids(1, 5))
    assert list(patch.skipped) == ["next.torch_chunk_gated_delta_rule"]
    assert ("next" in patch.models, patch.calls) == (False, 2)


def test_a_layer_that_cannot_be_inspected_disables_no_other(monkeypatch):
    odd_layer = f"""
import functools
{NAME} = functools.partial({NAME})
class Missing:
    def __call__(self): pass
    def __getattr__(self, name): raise ImportError("needs a GPU")
optional_kernel = Missing()
class Odd(torch.nn.Module):
    def forward(self): return optional_kernel()
def helper("""
    layer = load_next_family(monkeypatch, "def helper(", odd_layer).Mixer()
    said = pytest.warns(RuntimeWarning, match="next.Odd cannot be inspected .*needs a GPU")
    with said, qdelta.patch_transformers() as patch:
        layer(*single(make_case("gdn")).values())
    assert (list(patch.skipped), patch.calls) == (["next.Odd"], 1)


def test_a_patch_that_would_cover_nothing_is_an_error(monkeypatch):
    monkeypatch.setattr(_transformers, "RECURRENCES", {"no_such_function": None})
    with pytest.raises(RuntimeError, match="patched nothing in transformers 5"):
        qdelta.patch_transformers()


@pytest.mark.parametrize(
    ("device", "has_cuda", "reason"),
    [
        ("meta", True, "no kernels for the device meta"),
        ("cuda", False, "this build of qdelta has no CUDA"),
    ],
)
def test_another_device_stays_on_stock_code(monkeypatch, device, has_cuda, reason):
    stock = load_next_family(
        monkeypatch, "    results = ", "    if not g.is_cpu: return 5\n    results = "
    )
    monkeypatch.setattr(qdelta._native, "has_cuda", has_cuda)
    with FakeTensorMode():
        tensors = [torch.empty(1, device=device, requires_grad=True)] * 5
    with qdelta.patch_transformers() as patch, pytest.warns(RuntimeWarning, match=reason):
        assert stock.torch_chunk_gated_delta_rule(*tensors) == 5
    assert patch.calls == 0


@pytest.mark.parametrize("dilation", [1, 3])
@pytest.mark.parametrize("mark", ["cu_seq_lens_q", "seq_idx"])
def test_a_convolution_keeps_packed_sequences_apart(mark, dilation):
    if dilation != 1 and TRANSFORMERS < (5, 25):
        pytest.skip("the convolution has no dilation yet")
    # The first three columns stand for those that the cache puts before the first sequence.
    parts = torch.randn(1, 6, 33).split([3 + 11, 2, 17], 2)
    filters = torch.randn(6, 4), torch.randn(6), "silu"
    stock = innermost(qwen.causal_conv1d_fn)
    want = torch.cat([stock(part, *filters, dilation=dilation) for part in parts], 2)
    marks = {
        "cu_seq_lens_q": torch.tensor([0, 11, 13, 30]),
        "seq_idx": torch.repeat_interleave(torch.tensor([11, 2, 17]))[None],
    }
    with qdelta.patch_transformers():
        got = qwen.causal_conv1d_fn(
            torch.cat(parts, 2), *filters, dilation=dilation, **{mark: marks[mark]}
        )
    assert_near(got, want)
