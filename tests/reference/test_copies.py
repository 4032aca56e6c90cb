"""A call changes neither the model nor its arguments, wherever they keep things.

d is Dropout(0.5), whose variance on ones is 1. The truth is known in closed form.
"""

import collections
import copy
import functools
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import EVERY_WAY, Forward, assert_as_sampled, assert_moments, convert, estimate

import vpkernels as vp

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
Pair = collections.namedtuple("Pair", "first second")
ONES = torch.ones(8, 4)


def d(x):
    return F.dropout(x, 0.5)


class Helper:
    def __init__(self, layer):
        self.layer, self.lock = layer, threading.Lock()

    def apply(self, x):
        with self.lock:
            return self.layer(x)


def through_a_local_list(layer):
    layers = [layer]
    inner = lambda x: layers[0](x)  # noqa: E731
    return (lambda x: inner(x),)


HOLDERS = {
    "namespace": (lambda m: types.SimpleNamespace(layer=m), lambda held, x: held.layer(x)),
    "named tuple": (lambda m: Pair(m, None), lambda held, x: held.first(x)),
    "helper": (Helper, lambda held, x: held.apply(x)),
    "bound method": (lambda m: Helper(m).apply, lambda held, x: held(x)),
    "deque": (lambda m: collections.deque([m]), lambda held, x: held[0](x)),
    "default": (lambda m: lambda x, layer=m: layer(x), lambda held, x: held(x)),
    "nested closures": (through_a_local_list, lambda held, x: held[0](x)),
    "partial": (lambda m: functools.partial(lambda x: m(x)), lambda held, x: held(x)),
}


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("name", HOLDERS)
def test_a_module_is_followed_wherever_it_is_held(name, way):
    (hold, use), layer = HOLDERS[name], nn.Dropout(0.5)
    members = {"d": layer, "held": hold(layer), "last": nn.Dropout(0.1)}
    net = Forward(lambda s, x: s.last(use(s.held, x)), **members).eval()
    assert_moments(estimate(way, net, ONES), 1, 2 / 0.9 - 1, way)


GLOBALS = {}


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("use", [lambda s: s.weak(), lambda s: GLOBALS["d"]])
def test_a_module_of_the_original_is_never_called(use, way, monkeypatch):
    monkeypatch.setitem(GLOBALS, "d", layer := nn.Dropout(0.5))
    net = Forward(lambda s, x: use(s)(x), d=layer, weak=weakref.ref(layer)).eval()
    with pytest.raises(vp.Refusal, match=r"module 'd' .* global variable or a weak reference"):
        estimate(way, net, ONES)


def with_skips():
    skips = []
    encoder = Forward(lambda s, x: (s.skips.append(h := d(x)), h)[1], skips=skips)
    decoder = Forward(lambda s, x: s.skips.pop() * 2 if s.skips else x, skips=skips)
    return nn.Sequential(encoder, decoder)


def with_a_feature_hook():
    net = Forward(lambda s, x: (s.inner(x), s.features["h"])[1], inner=nn.Dropout(), features={})
    features = net.features
    net.inner.register_forward_hook(lambda module, args, h: features.update(h=2 * h))
    return net.eval()


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("make", [with_skips, with_a_feature_hook])
def test_what_modules_and_hooks_share_stays_shared(make, way):
    assert_moments(estimate(way, net := make(), ONES), 2, 4, way)
    assert not getattr(net, "features", None)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_eval_inside_forward_is_obeyed(way):
    def forward(s, x):
        s.encoder.eval()
        return s.head(s.encoder(x))

    net = Forward(forward, encoder=nn.Sequential(nn.Dropout(0.5)), head=nn.Dropout(0.2)).train()
    assert_moments(estimate(way, net, ONES), 1, 0.25, way)
    assert net.encoder.training


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Identity()

    def forward(self, x):
        return self.last(F.dropout(x, 0.5, self.training))


@pytest.mark.parametrize("way", ["sampling", "monte_carlo"])
@pytest.mark.host_only
def test_a_feature_extractor_is_left_untouched(way):
    from torchvision.models.feature_extraction import create_feature_extractor

    net = create_feature_extractor(Functional(), ["last"]).eval()
    assert_moments(estimate(way, net, ONES)["last"], 1, 1, way)
    assert torch.equal(net(ONES)["last"], ONES)


@pytest.mark.parametrize("method", EVERY_WAY[:3])
def test_a_change_deep_in_an_attribute_is_followed(method):
    net = Forward(lambda s, x: F.dropout(x, s.cfg["drop"].p), cfg={})
    net.cfg["drop"] = types.SimpleNamespace(p=0.5)
    model = convert(net, method=method, samples=2000, seed=0)
    assert_moments(model(ONES), 1, 1, method)
    net.cfg["drop"].p = 0.1
    assert_moments(model(ONES), 1, 1 / 9, method)


def test_a_sharded_model_and_an_object_that_cannot_be_copied_are_named():
    class Stubborn:
        def __deepcopy__(self, memo):
            raise TypeError("no copies")

    sharded = type("FSDPDropout", (torch.distributed.fsdp.FSDPModule, nn.Dropout), {})
    layer = nn.Dropout()
    layer.__class__ = sharded
    with pytest.raises(vp.Refusal, match="sharded"):
        convert(layer)
    with pytest.raises(vp.Refusal, match="no copies"):
        convert(Forward(lambda _, x: d(x), held=Stubborn()))


@pytest.mark.parametrize("way", EVERY_WAY)
def test_an_argument_that_the_model_overwrites_stays_as_it_was(way):
    from torch_geometric.data import Batch, Data

    def forward(s, graph, x):
        graph.x = s.d(graph.x[:, :2] * 2)
        return graph.x + x.mul_(3)

    graph, x = Batch.from_data_list([Data(x=ONES.clone())] * 2), torch.ones(1)
    assert_moments(estimate(way, Forward(forward, d=nn.Dropout()), graph, x), 5, 4, way)
    assert torch.equal(graph.x, torch.ones(16, 4)) and x.item() == 1


@pytest.mark.parametrize("way", ["sampling", "monte_carlo"])
@pytest.mark.host_only
@torch.no_grad()
def test_a_prefixs_cache_scores_one_more_token(way):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, **sizes)).eval()
    ids = torch.randint(20, (4, 6))
    cache = net(ids[:, :5]).past_key_values
    out = estimate(way, net, ids[:, 5:], past_key_values=cache)
    assert cache.get_seq_length() == 5
    with pytest.raises(vp.Refusal, match=r"DynamicCache .* outputs="):
        out.past_key_values.get_seq_length()
    net.train()
    draws = [net(ids[:, 5:], past_key_values=copy.deepcopy(cache)).logits for _ in range(600)]
    assert_as_sampled(out.logits, vp.Moments(*torch.var_mean(torch.stack(draws), 0)[::-1]), 0.07)


def rebound(s, x):
    s.h = d(x) if s.h is None else s.h + d(x)
    return s.h


def written(s, x):
    s.cache[s.t] = d(x)
    s.t += 1
    return s.cache.sum(0)


def in_a_deque(s, x):
    s.window.append(d(x))
    return sum(s.window)


def in_an_object(s, x):
    s.memory.total = s.memory.total + d(x)
    return s.memory.total


def in_an_array(s, x):
    s.steps += 1
    return d(x) * float(s.steps[0])


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("program", [rebound, written, in_a_deque, in_an_object, in_an_array])
def test_state_kept_between_calls_is_refused(program, way):
    state = {"h": None, "t": 0, "cache": torch.zeros(3, 8, 4), "steps": np.zeros(1)}
    state |= {"window": collections.deque(maxlen=8), "memory": types.SimpleNamespace(total=0)}
    net = Forward(program, **state)
    with pytest.raises(vp.Refusal, match=r"keeps state.*as an argument"):
        estimate(way, net, ONES)
    assert (net.h, net.t, len(net.window), net.memory.total, net.steps[0]) == (None, 0, 0, 0, 0)
    assert not net.cache.any()


@pytest.mark.parametrize("method", EVERY_WAY[:3])
def test_state_that_is_passed_and_returned_adds_up(method):
    model = convert(Forward(lambda _, x, h: h + d(x)), method=method, samples=2000)
    assert_moments(model(ONES, model(ONES, 0 * ONES)), 2, 2, method)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_a_list_that_is_filled_for_the_next_call_is_named(way):
    net, cache = Forward(lambda _, x, cache: (cache.append(d(x)), sum(cache))[1]), []
    with pytest.raises(vp.Refusal, match="adds to its argument 'cache'"):
        estimate(way, net, ONES, cache=cache)
    assert cache == []


def renormalised(s, x):
    s.fc.weight.data = torch.renorm(s.fc.weight.data, 2, 0, 2.0)
    s.last = s.fc(d(x))
    return s.last


@pytest.mark.parametrize("way", EVERY_WAY)
def test_a_weight_that_forward_renormalises_stays_as_it_was(way):
    net = Forward(renormalised, fc=nn.Linear(4, 2, bias=False))
    nn.init.constant_(net.fc.weight, 3.0)
    assert_moments(estimate(way, net, ONES), 4, 4, way)
    assert (net.fc.weight == 3).all() and not hasattr(net, "last")


@pytest.mark.host_only
def test_a_compiled_model_leaves_weights_and_arguments_too():
    net, x = Forward(renormalised, fc=nn.Linear(4, 2, bias=False)), ONES.clone()
    nn.init.constant_(net.fc.weight, 3.0)
    assert_moments(torch.compile(convert(net), backend="eager")(x), 4, 4, "forward")
    scaling = convert(Forward(lambda _, x: d(x.mul_(2))))
    assert_moments(torch.compile(scaling, backend="eager", fullgraph=True)(x), 2, 4, "forward")
    assert (net.fc.weight == 3).all() and (x == 1).all()


@pytest.mark.parametrize("method", EVERY_WAY[:3])
def test_a_covariance_is_that_of_the_input_as_it_was(method):
    net, x = nn.Sequential(nn.Dropout(), nn.Linear(4, 3)), torch.randn(2, 4)
    model = convert(net, method=method, seed=0)
    expected, result = model.classify(x).covariance, model.classify(x)
    x.mul_(5)
    torch.testing.assert_close(result.covariance, expected)
