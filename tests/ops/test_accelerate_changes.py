"""Whatever the user changes in a model, before `accelerate` or after it, has the effect that it has on a stock one."""

import functools
import pickle
import types

import pytest
import torch
from ops.checking import Place
from ops.models import small_model, tokens
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.loss import loss_utils
from transformers.models.mistral import modeling_mistral as modeling

from smalti import ops

CHANGES = {}


def change(function):
    """function(model, layer, patch) may give a context to run the model in."""
    CHANGES[function.__name__] = function
    return function


def negated(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        out = function(*arguments, **keywords)
        return (-out[0], *out[1:]) if isinstance(out, tuple) else -out

    return wrapper


def patch_of(owner, name):
    return lambda model, layer, patch: patch.setattr(owner, name, negated(getattr(owner, name)))


for owner, name in (
    *(
        (each, "forward")
        for each in (nn.Linear, modeling.MistralMLP, modeling.MistralRMSNorm, modeling.MistralAttention)
    ),
    *((functional, each) for each in ("linear", "silu", "scaled_dot_product_attention", "cross_entropy")),
    *((modeling, each) for each in ("apply_rotary_pos_emb", "rotate_half")),
    (loss_utils, "fixed_cross_entropy"),
):
    CHANGES[f"patched_{owner.__name__}.{name}"] = patch_of(owner, name)


def changes_of(path):
    def hook(model, layer, patch):
        layer.get_submodule(path).register_forward_hook(negated(lambda module, inputs, out: out))

    def own_forward(model, layer, patch):
        module = layer.get_submodule(path)
        module.forward = types.MethodType(negated(type(module).forward), module)

    def subclass(model, layer, patch):
        module = layer.get_submodule(path)
        module.__class__ = type(type(module).__name__, (type(module),), {"forward": negated(type(module).forward)})

    return {f"{each.__name__}_of_{path}": each for each in (hook, own_forward, subclass)}


LAYERS = "mlp.gate_proj", "mlp.down_proj", "self_attn.v_proj", "self_attn.o_proj"
for path in *LAYERS, "mlp.act_fn", "mlp", "input_layernorm", "self_attn":
    CHANGES |= changes_of(path)


@change
def pre_hook(model, layer, patch):
    layer.mlp.up_proj.register_forward_pre_hook(lambda module, inputs: -inputs[0])


@change
def backward_hook(model, layer, patch):
    layer.mlp.act_fn.register_full_backward_hook(lambda module, of_inputs, of_outputs: (-4 * of_inputs[0],))


@change
def global_hook(model, layer, patch):
    return nn.modules.module.register_module_forward_hook(
        lambda each, _, out: -out if each is layer.mlp.up_proj else None
    )


@change
def hook_that_edits_the_mask(model, layer, patch):
    def transposed(module, arguments, keywords):
        return arguments, keywords | {"attention_mask": keywords["attention_mask"].mT}

    layer.register_forward_pre_hook(transposed, with_kwargs=True)


@change
def other_activation(model, layer, patch):
    layer.mlp.act_fn = nn.Tanh()


@change
def bias(model, layer, patch):
    layer.mlp.up_proj.bias = nn.Parameter(torch.full_like(layer.mlp.up_proj.weight[:, 0], 3))


@change
def parametrization(model, layer, patch):
    parametrize.register_parametrization(layer.mlp.up_proj, "weight", nn.ReLU())


@change
def pruning(model, layer, patch):
    prune.l1_unstructured(layer.mlp.up_proj, "weight", 0.9)


@change
def weight_of_a_subclass(model, layer, patch):
    class Negating(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            with torch._C.DisableTorchFunctionSubclass():
                out = function(*arguments, **(keywords or {}))
            return -out if function is functional.linear else out

    weight = layer.mlp.up_proj.weight.detach()
    del layer.mlp.up_proj.weight
    layer.mlp.up_proj.weight = weight.as_subclass(Negating)


@change
def one_gain_for_a_norm(model, layer, patch):
    layer.input_layernorm.weight = nn.Parameter(torch.tensor([-1.0], dtype=torch.bfloat16))


@change
def function_mode(model, layer, patch):
    class Negating(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return (negated(function) if function is functional.silu else function)(*arguments, **(keywords or {}))

    return Negating()


@change
def dispatch_mode(model, layer, patch):
    class Negating(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            is_chosen = function is torch.ops.aten.rsqrt.default
            return (negated(function) if is_chosen else function)(*arguments, **(keywords or {}))

    return Negating()


@change
def own_loss(model, layer, patch):
    model.loss_function = negated(loss_utils.ForCausalLMLoss)


@change
def loss_type(model, layer, patch):
    model.loss_type = "ForMaskedLM"


@change
def own_attention(model, layer, patch):
    patch.setitem(AttentionInterface._global_mapping, "sdpa", negated(AttentionInterface()["sdpa"]))


@change
def own_mask(model, layer, patch):
    patch.setitem(AttentionMaskInterface._global_mapping, "sdpa", lambda **given: masking_utils.sdpa_mask(**given).mT)


@change
def own_mask_rule(model, layer, patch):
    patch.setattr(masking_utils, "causal_mask_function", lambda item, head, query, key: key <= query + 5)


@change
def bidirectional_config(model, layer, patch):
    model.config.is_causal = False


@change
def bidirectional_layer(model, layer, patch):
    model.config.sliding_window, layer.self_attn.is_causal = None, False


@change
def dropout(model, layer, patch):
    layer.self_attn.attention_dropout = 0.7


def outcome(name, order):
    """The logits and a gradient."""
    place = Place("cpu")
    model, given = small_model(place, "mistral", sliding_window=9, num_hidden_layers=1).train(), tokens(place, 2, 21)
    with pytest.MonkeyPatch.context() as patch:
        if order == "after":
            ops.accelerate(model)
        context = CHANGES[name](model, model.model.layers[0], patch) if name else None
        if order == "before":
            ops.accelerate(model)
        with context or torch.enable_grad():
            out = model(given, attention_mask=torch.ones_like(given), labels=given, use_cache=False)
            (gradient,) = torch.autograd.grad(out.loss, model.model.layers[0].mlp.gate_proj.weight)
    return out.logits.detach().float(), gradient.float()


def distance(found, expected):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_holds(name):
    expected = outcome(name, None)
    assert distance(outcome(None, None), expected) > 0.2
    assert distance(outcome(name, "before"), expected) < 0.04
    assert distance(outcome(name, "after"), expected) < 0.04


def test_a_pickled_model_comes_back_accelerated():
    model = ops.accelerate(small_model(Place("cpu"), "mistral"))
    loaded = pickle.loads(pickle.dumps(model))
    assert [type(each) for each in loaded.modules()] == [type(each) for each in model.modules()]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_forward_mode_derivatives_come_from_the_stock_layers():
    stock, model = (small_model(Place("cpu"), "mistral") for _ in range(2))
    point, direction = torch.randn(2, 3, 64, dtype=torch.bfloat16)
    layers = stock.model.layers[0].mlp, ops.accelerate(model).model.layers[0].mlp
    torch.testing.assert_close(*(torch.func.jvp(layer, (point,), (direction,)) for layer in layers))
