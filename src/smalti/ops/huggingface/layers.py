"""Subclasses for the linear layers, the norms, the MLP and the loss."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.loss import loss_utils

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
        if not (
            assumptions.hold()
            and are_operands(hidden_states, weight)
            and (weight.dtype, weight.shape) == (hidden_states.dtype, hidden_states.shape[-1:])
            and isinstance(epsilon, float)
        ):
            return stock.forward(self, hidden_states)
        if not autocast.is_on(weight):
            return ops.rms_norm(hidden_states, weight.shape, weight, epsilon)
        with torch.autocast(weight.device.type, enabled=False):  # the stock norm keeps its dtype, unlike torch's
            return ops.rms_norm(hidden_states, weight.shape, weight, epsilon)

    return subclass(stock, assumptions, forward=forward)


def mlp_class(stock: Any) -> type:
    silus = nn.SiLU, SiLUActivation
    silu = function(nn.functional, "silu"), *(function(each, "forward") for each in silus)
    assumptions = assume(function(stock, "forward"), *silu)

    def forward(self: Any, x: Tensor) -> Any:
        activation, gate_proj, up_proj = self.act_fn, self.gate_proj, self.up_proj
        if not (assumptions.hold() and type(activation) in silus and only_runs_forward(activation)):
            return stock.forward(self, x)
        if _is_bare(gate_proj) and _is_bare(up_proj):
            gates, ups = gate_proj.weight, up_proj.weight
            if are_operands(x, gates, ups) and gates.ndim == 2 and gates.shape == ups.shape:
                return self.down_proj(ops.gated_matmul(x, gates, ups))
        gate, up = gate_proj(x), up_proj(x)
        fits = are_operands(gate, up) and (gate.dtype, gate.shape) == (up.dtype, up.shape)
        return self.down_proj(ops.swiglu(gate, up) if fits else activation(gate) * up)

    return subclass(stock, assumptions, forward=forward)


def _is_bare(layer: Any) -> bool:
    """Whether it is a linear layer whose weight tells all that calling it would do."""
    return (
        is_exchanged(layer, nn.Linear) and layer.assumptions.hold() and layer.bias is None and only_runs_forward(layer)
    )


def language_model_class(stock: Any) -> type:
    own_loss, choose = function(loss_utils, "ForCausalLMLoss"), stock.loss_function.fget
    assumptions = assume(
        own_loss, function(loss_utils, "fixed_cross_entropy"), function(nn.functional, "cross_entropy")
    )

    def loss_function(self: Any) -> Any:
        chosen = choose(self)
        return _next_token_loss if chosen is own_loss[2] and assumptions.hold() else chosen

    return subclass(stock, assumptions, loss_function=property(loss_function, stock.loss_function.fset))


def _next_token_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Any:
    """The stock loss, with no copy of the logits in float32."""
    targets = labels if shift_labels is None else shift_labels
    if not (are_operands(logits) and is_ordinary(targets) and targets.dtype == torch.int64):
        arguments = logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels
        return loss_utils.ForCausalLMLoss(*arguments, **others)
    if shift_labels is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = ops.cross_entropy(
        logits.reshape(-1, vocab_size),
        targets.reshape(-1).to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        dtype="float32",
    )
    return loss if num_items_in_batch is None else loss / torch.as_tensor(num_items_in_batch).to(loss.device)
