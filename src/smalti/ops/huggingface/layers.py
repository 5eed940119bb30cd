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
    """The addition that follows attention is done by the norm that follows it, and both norms add its gradient."""
    stock_norm = getattr(sys.modules[stock.__module__], stock.__name__.replace("DecoderLayer", "RMSNorm"))
    parts = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
    assumptions = assume(uses_only(stock, "forward", parts))

    @functools.wraps(stock.forward)
    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        norm = self.post_attention_layernorm
        is_usual = not arguments and "attention_mask" in keywords and "position_embeddings" in keywords
        if not (is_usual and assumptions.hold() and is_exchanged(norm, stock_norm) and only_runs_forward(norm)):
            return stock.forward(self, hidden_states, *arguments, **keywords)
        first = self.input_layernorm
        is_plain = torch.is_grad_enabled() and is_exchanged(first, stock_norm) and only_runs_forward(first)
        if is_plain and _can_normalise(first, hidden_states):
            normal, hidden_states = ops.add_rms_norm(hidden_states, None, first.weight, first.variance_epsilon)
        else:
            normal = first(hidden_states)
        attended, _ = self.self_attn(hidden_states=normal, **keywords)
        is_alike = (attended.dtype, attended.shape) == (hidden_states.dtype, hidden_states.shape)
        if is_alike and is_ordinary(attended) and _can_normalise(norm, hidden_states):
            normal, summed = ops.add_rms_norm(attended, hidden_states, norm.weight, norm.variance_epsilon)
        else:
            summed = hidden_states + attended
            normal = norm(summed)
        return summed + self.mlp(normal)

    return subclass(stock, assumptions, forward=forward)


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

    return subclass(stock, assumptions, forward=forward)


def is_bare(layer: Any) -> bool:
    """Whether it is a linear layer whose weight tells all that calling it would do."""
    return (
        is_exchanged(layer, nn.Linear) and layer.assumptions.hold() and layer.bias is None and only_runs_forward(layer)
    )
