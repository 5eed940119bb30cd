"""Subclasses for the linear layers, the norms, the MLP and the decoder layer."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from smalti import ops
from smalti.ops import autocast
from smalti.ops.huggingface.stock import (
    StandIn,
    are_operands,
    assume,
    builtin,
    function,
    is_exchanged,
    is_ordinary,
    only_runs_forward,
    subclass,
    uses_only,
)


def linear_class(stock: Any) -> type:
    assumptions = assume(function(stock, "forward"), builtin("linear"))

    def forward(self: Any, input: Tensor) -> Any:
        if not assumptions.hold():
            return stock.forward(self, input)
        weight, bias = self.weight, self.bias
        operands = (input, weight) if bias is None else (input, weight, bias)
        if are_operands(*operands) and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
            return ops.matmul(input, weight, bias=bias, transpose_other=True)
        return nn.functional.linear(input, weight, bias)

    return subclass(stock, assumptions, forward=forward)


def norm_class(stock: Any) -> type:
    assumptions = assume(function(stock, "forward"))

    def forward(self: Any, hidden_states: Tensor) -> Any:
        weight, epsilon = self.weight, self.variance_epsilon
        if not _can_normalise(self, hidden_states):
            return stock.forward(self, hidden_states)
        if not autocast.is_on(weight):
            return ops.rms_norm(hidden_states, weight.shape, weight, epsilon)
        with torch.autocast(weight.device.type, enabled=False):  # the stock norm keeps its dtype, unlike torch's
            return ops.rms_norm(hidden_states, weight.shape, weight, epsilon)

    return subclass(stock, assumptions, forward=forward)


def _can_normalise(norm: Any, values: Tensor) -> bool:
    weight = norm.weight
    return (
        norm.assumptions.hold()
        and are_operands(values, weight)
        and (weight.dtype, weight.shape) == (values.dtype, values.shape[-1:])
        and isinstance(norm.variance_epsilon, float)
    )


def decoder_layer_class(stock: Any) -> type:
    """Each residual is added by the linear layer before it, or else by the norm after it. Norms add its gradient."""
    modeling, family = sys.modules[stock.__module__], stock.__name__.removesuffix("DecoderLayer")
    stock_norm, attention, mlp = (getattr(modeling, family + name) for name in ("RMSNorm", "Attention", "MLP"))
    parts = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
    assumptions = assume(uses_only(stock, "forward", parts))

    def normalised(norm: Any, values: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        if residual is not None:
            is_alike = (values.dtype, values.shape) == (residual.dtype, residual.shape) and is_ordinary(residual)
        else:
            is_alike = torch.is_grad_enabled()
        if is_alike and is_exchanged(norm, stock_norm) and only_runs_forward(norm) and _can_normalise(norm, values):
            return ops.add_rms_norm(values, residual, norm.weight, norm.variance_epsilon)
        summed = values if residual is None else residual + values
        return norm(summed), summed

    @functools.wraps(stock.forward)
    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        is_usual = not arguments and "attention_mask" in keywords and "position_embeddings" in keywords
        if not (is_usual and assumptions.hold()):
            return stock.forward(self, hidden_states, *arguments, **keywords)
        normal, summed = normalised(self.input_layernorm, hidden_states)
        if (adding := _adding(summed, self.self_attn, attention, "o_proj")) is not None:
            terms = [type(self.self_attn).forward(adding, hidden_states=normal, **keywords)[0]]
        else:
            terms = [self.self_attn(hidden_states=normal, **keywords)[0], summed]
        normal, summed = normalised(self.post_attention_layernorm, *terms)
        if (adding := _adding(summed, self.mlp, mlp, "down_proj")) is not None:
            return type(self.mlp).forward(adding, normal)
        return summed + self.mlp(normal)

    return subclass(stock, assumptions, forward=forward)


def _adding(residual: Tensor, module: Any, stock: type, name: str) -> StandIn | None:
    """A stand-in whose last layer, of this name, also adds the residual. None if anything could see the difference."""
    if not (is_exchanged(module, stock) and only_runs_forward(module) and module.ends_with_a_layer.hold()):
        return None
    if not is_bare(layer := getattr(module, name)) or autocast.is_on(residual):
        return None

    def last(given: Tensor) -> Any:
        fits = are_operands(residual, given, layer.weight) and layer.weight.ndim == 2
        if fits and residual.shape == (*given.shape[:-1], layer.weight.shape[0]):
            return ops.add_matmul(residual, given, layer.weight)
        return residual + layer(given)

    return StandIn(module, {name: last})


def mlp_class(stock: Any) -> type:
    silus = nn.SiLU, SiLUActivation
    silu = function(nn.functional, "silu"), *(function(each, "forward") for each in silus)
    assumptions = assume(function(stock, "forward"), *silu)

    def forward(self: Any, x: Tensor) -> Any:
        activation, gate_proj, up_proj = self.act_fn, self.gate_proj, self.up_proj
        if not (assumptions.hold() and type(activation) in silus and only_runs_forward(activation)):
            return stock.forward(self, x)
        if is_bare(gate_proj) and is_bare(up_proj):
            gates, ups = gate_proj.weight, up_proj.weight
            if are_operands(x, gates, ups) and gates.ndim == 2 and gates.shape == ups.shape:
                return self.down_proj(ops.gated_matmul(x, gates, ups))
        gate, up = gate_proj(x), up_proj(x)
        fits = are_operands(gate, up) and (gate.dtype, gate.shape) == (up.dtype, up.shape)
        return self.down_proj(ops.swiglu(gate, up) if fits else activation(gate) * up)

    return subclass(stock, assumptions, forward=forward, ends_with_a_layer=assumptions)


def is_bare(layer: Any) -> bool:
    """Whether it is a linear layer whose weight tells all that calling it would do."""
    return (
        is_exchanged(layer, nn.Linear) and layer.assumptions.hold() and layer.bias is None and only_runs_forward(layer)
    )
