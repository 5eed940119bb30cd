"""A `Rule` under PyTorch's autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from smalti import torch_private
from smalti.runtime.gradients import Rule


def apply(rule: Rule, inputs: Sequence[Any], written: Sequence[int] = ()) -> tuple[Any, ...]:
    """The outputs. They must include the inputs at the positions in `written`."""
    needed = [isinstance(each, torch.Tensor) and each.requires_grad for each in inputs]
    function = _Differentiable if torch_private.are_transforms_active() else _Untransformed
    made: tuple[Any, ...] = function.apply(_Call(rule, needed, written), *inputs)  # type: ignore[no-untyped-call]
    return made[: rule.output_count]


@dataclass(frozen=True)
class _Call:
    rule: Rule
    needed: Sequence[bool]
    written: Sequence[int]


class _Differentiable(torch.autograd.Function):
    """The residuals are outputs too, so that a second derivative cannot take them for constants."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *inputs: Any) -> tuple[Any, ...]:
        return call.rule.forward(inputs, call.needed)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        call, *arguments = inputs
        context.rule = call.rule
        context.kinds = [(each.shape, each.dtype, each.device) for each in output[: call.rule.output_count]]
        context.set_materialize_grads(False)  # which would fill a tensor for each residual
        context.mark_dirty(*(arguments[at] for at in call.written))
        context.save_for_backward(*call.rule.kept(arguments, output))

    @staticmethod
    def backward(context: Any, *arriving: torch.Tensor | None) -> tuple[Any, ...]:
        gradients = [
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
            for gradient, (shape, dtype, device) in zip(arriving, context.kinds, strict=False)
        ]
        needed = context.needs_input_grad[1:]
        found = context.rule.backward(context.saved_tensors, gradients, needed)
        return None, *(gradient if need else None for gradient, need in zip(found, needed, strict=True))


class _Untransformed(torch.autograd.Function):
    """The same in one step, which torch.func cannot take. It spares torch a binding of the signature in each call."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> tuple[Any, ...]:
        output = _Differentiable.forward(*inputs)
        _Differentiable.setup_context(context, inputs, output)
        return output

    @staticmethod
    def backward(context: Any, *arriving: torch.Tensor | None) -> tuple[Any, ...]:
        return _Differentiable.backward(context, *arriving)
