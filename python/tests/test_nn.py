"""`qdelta.nn.QDelta`."""

import itertools

import accelerate
import pytest
import torch
from support import assert_near, oracle
from torch.nn.functional import conv1d, rms_norm, silu, softplus

import qdelta
from qdelta._layer_kernel import intercept
from qdelta.nn import Cache, QDelta

SETTINGS = {
    "qdelta": {},
    "fixed-lam": {"lam": 0.5},
    "qdelta-per-key": {"decay": "key", "num_v_heads": 4},
    "gdn": {"rule": "gdn", "allow_neg_eigval": True, "conv_size": 1},
    "deltanet": {"rule": "deltanet", "conv_size": 0},
    "linear": {"rule": "linear", "expand_v": 0.5},
    "gla": {"rule": "linear", "decay": "key"},
}


@pytest.fixture(params=SETTINGS.values(), ids=SETTINGS)
def layer(request):
    return QDelta(16, 2, **request.param).double()


def hidden(batch, tokens):
    return torch.randn(batch, tokens, 16, dtype=torch.float64)


def calls_of(layer, h):
    calls = []
    with intercept(lambda call, proceed: calls.append(call) or proceed(call)):
        layer(h)
    return calls


def test_the_layer_as_the_paper_has_it():
    layer, h = QDelta(16, 2).double(), hidden(2, 19)
    mixed = conv1d(layer.qkv_proj(h).mT, layer.conv_weight[:, None], padding=3, groups=64)
    q, k, v = (x.unflatten(-1, (2, -1)) for x in silu(mixed[..., :19].mT).split([16, 16, 32], -1))
    g = -layer.A_log.exp() * softplus(layer.a_proj(h) + layer.dt_bias)
    lam = (layer.lam_proj(h) + layer.lam_bias).sigmoid()
    o, _ = oracle(q, k, v, g, layer.beta_proj(h).sigmoid(), lam, l2norm=True)
    normed = rms_norm(o, [16], layer.norm_weight, 1e-5).flatten(2)
    want, got = layer.out_proj(normed * silu(layer.gate_proj(h))), layer(h)
    assert layer.lam_bias.tolist() == pytest.approx([-0.8])
    assert_near(got, want, 1e-12)
    parameters = list(layer.parameters())
    assert_near(*(torch.autograd.grad(y.square().sum(), parameters) for y in (got, want)), 1e-10)


def test_the_switches_reach_the_kernel():
    def gates(name):
        (call,) = calls_of(QDelta(16, 2, **SETTINGS[name]).double(), 9 * hidden(1, 30))
        return call

    assert (gates("fixed-lam").lam == 0.5).all()
    assert (gates("gdn").lam, gates("deltanet").g, gates("linear").beta) == (None, None, None)
    assert 1 < gates("gdn").beta.max() <= 2
    assert (gates("gla").g.shape, gates("gla").beta) == ((1, 30, 2, 8), None)


def test_decoding_continues_a_prompt(layer):
    h, cache = hidden(2, 24), Cache()
    parts = [layer(part, cache) for part in h.split([2, 17, 0, 1, 1, 3], 1)]
    assert_near(torch.cat(parts, 1), layer(h), 1e-12)


def test_packed_sequences_are_apart_and_continue(layer):
    bounds, h, after, cache = [0, 2, 2, 20], hidden(1, 20), hidden(3, 2), Cache()
    out = layer(h, cache, cu_seqlens=torch.tensor(bounds, dtype=torch.int32))
    more = layer(after.view(1, 6, 16), cache, cu_seqlens=torch.tensor([0, 2, 4, 6])).view(3, 2, 16)
    for n, (begin, end) in enumerate(itertools.pairwise(bounds)):
        want = layer(torch.cat([h[0, begin:end], after[n]])[None])[0]
        assert_near(torch.cat([out[0, begin:end], more[n]]), want, 1e-12)


def test_padding_is_skipped_wherever_it_is(layer):
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [1, 0, 1, 0, 0, 1]]).bool()
    before, after, cache = hidden(3, 2), hidden(3, 1), Cache()
    h = hidden(3, 6).masked_fill(~mask[..., None], torch.nan)
    first, out, last = layer(before, cache), layer(h, cache, mask=mask), layer(after, cache)
    assert (out[~mask] == 0).all()
    for n, kept in enumerate(mask):
        want = layer(torch.cat([before[n], h[n, kept], after[n]])[None])[0]
        assert_near(torch.cat([first[n], out[n, kept], last[n]]), want, 1e-12)


def test_autocast_trains_every_parameter(layer):
    layer, h = layer.float(), hidden(2, 20).float()
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(h)
    assert out.dtype == torch.bfloat16
    assert_near(out, layer(h), 5e-2)
    out.square().sum().backward()
    for name, parameter in layer.named_parameters():
        assert 0 < parameter.grad.norm() < torch.inf, name


def test_interceptors_nest_and_end():
    layer, h = QDelta(16, 2).double(), hidden(1, 5)
    with intercept(lambda call, proceed: proceed(call._replace(v=0 * call.v))):
        assert calls_of(layer, h)[0].v.any()
        assert not layer(h).any()
    assert layer(h).any()


@pytest.mark.parametrize(
    "settings",
    [
        {"rule": "mamba"},
        {"decay": "head", "rule": "deltanet"},
        {"decay": "none", "rule": "gdn"},
        {"lam": 0.5, "rule": "gdn"},
        {"num_v_heads": 3},
        {"expand_v": 0.3},
        {"head_dim": 0},
        {"conv_size": -1},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(qdelta.Error, match=f"^{next(iter(settings))}: expected"):
        QDelta(16, 2, **settings)


def test_a_bad_call_leaves_the_cache_alone():
    layer, cache = QDelta(16, 2).double(), Cache()
    layer(hidden(1, 5), cache)
    state, history = cache.state, cache.history
    for name, h, keywords in [
        ("hidden", hidden(1, 5)[0], {}),
        ("cache", hidden(2, 5), {}),
        ("mask", hidden(1, 5), {"mask": torch.ones(1, 4)}),
        ("cu_seqlens", hidden(1, 5), {"cu_seqlens": torch.tensor([0, 9])}),
    ]:
        with pytest.raises(qdelta.Error, match=f"^{name}: expected"):
            layer(h, cache, **keywords)
    assert cache.state is state
    assert cache.history is history


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_an_fp16_layer_survives_a_large_state(autocast):
    layer, h, state = QDelta(16, 2), hidden(1, 3).float(), 1e7 * torch.randn(1, 2, 8, 16)
    want = layer(h, Cache(state))
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        got = layer(h, Cache(state)) if autocast else layer.half()(h.half(), Cache(state))
    assert got.dtype == torch.float16
    assert_near(got, want, 5e-3)


def assert_initialised(layer):
    assert layer.lam_bias.tolist() == pytest.approx([-0.8])
    assert (layer.norm_weight == 1).all()
    assert ((layer.A_log > 0) & (layer.A_log.exp() <= 16)).all()
    assert ((softplus(layer.dt_bias) > 9e-4) & (softplus(layer.dt_bias) < 0.11)).all()
    assert 0.4 < layer.conv_weight.abs().max() <= 0.5
    assert {type(parameter) for parameter in layer.parameters()} == {torch.nn.Parameter}


def test_a_layer_that_is_built_on_the_meta_device():
    with torch.device("meta"):
        layer = QDelta(16, 2)
        assert layer(torch.empty(1, 5, 16)).shape == (1, 5, 16)
    with pytest.raises(qdelta.Error, match=r"^conv_weight: .* meta"):
        layer(torch.randn(1, 5, 16))
    assert_initialised(layer.double().to_empty(device="cpu"))


def test_from_pretrained_initialises_only_what_a_checkpoint_lacks(tmp_path):
    import transformers

    class Config(transformers.PreTrainedConfig):
        model_type = "one_mixer"
        rule: str = "deltanet"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.mixer = QDelta(16, 2, rule=config.rule)
            self.post_init()

    saved = Model(Config())
    saved.save_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path, rule="qdelta").mixer
    assert_initialised(loaded)
    for name, parameter in saved.mixer.named_parameters():
        assert torch.equal(loaded.get_parameter(name), parameter), name


def test_tokens_after_the_last_bound_are_padding(layer):
    h, bounds, parameters = hidden(1, 9), torch.tensor([0, 2, 6]), list(layer.parameters())
    h[:, 6:] = torch.nan
    caches = Cache(), Cache()
    got, want = (
        layer(h, caches[0], cu_seqlens=bounds),
        layer(h[:, :6], caches[1], cu_seqlens=bounds),
    )
    assert not got[:, 6:].any()
    assert_near((got[:, :6], caches[0].state), (want, caches[1].state), 1e-13)
    assert_near(*(torch.autograd.grad(y.square().sum(), parameters) for y in (got, want)), 1e-12)


def test_any_parameter_that_is_left_on_the_meta_device_is_named(layer):
    for name, parameter in layer.named_parameters():
        with pytest.raises(qdelta.Error, match=f"^{name}: expected a parameter on cpu"):
            torch.func.functional_call(layer, {name: parameter.to("meta")}, hidden(1, 3))


def test_weights_that_are_offloaded_are_not_taken_for_missing():
    layer, h = QDelta(16, 2, decay="key").double(), hidden(1, 3)
    want = layer(h)
    accelerate.cpu_offload(layer, torch.device("cpu"))
    assert layer.qkv_proj.weight.is_meta
    assert_near(layer(h), want, 1e-13)


@pytest.mark.parametrize("name", ["cache", "cu_seqlens", "mask"])
def test_a_list_in_place_of_an_argument_is_named(name):
    with pytest.raises(qdelta.Error, match=f"^{name}: expected .*, got a list"):
        QDelta(16, 2).double()(hidden(1, 2), **{name: [0, 2]})
