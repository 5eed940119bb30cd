"""The operations under PyTorch's autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from smalti.ops.gradients import RULES, Settings
from smalti.runtime.operators import dynamo_is_tracing


def record(operation: str, settings: Settings, tensors: Sequence[Any]) -> Any:
    """torch.compile can give a Function neither symbolic settings nor one tensor twice."""
    if dynamo_is_tracing():
        settings = tuple([guard_scalar(each) if isinstance(each, int | float) else each for each in settings])
        tensors = [None if each is None else each.view_as(each) for each in tensors]
    return Differentiable.apply(operation, settings, *tensors)


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operation: str, settings: Settings, *arrays: Any) -> Any:
        result, kept = RULES[operation].forward(settings, True, *arrays)
        context.operation, context.settings = operation, settings
        context.save_for_backward(*kept)
        is_kept = any([result is each for each in kept])  # noqa: C419 (Dynamo takes no generator)
        return result if is_kept else result.detach()  # autograd lets nobody change a view that was made in here

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        rule, needed = RULES[context.operation], context.needs_input_grad[2:]
        return None, None, *rule.backward(context.settings, needed, gradient, *context.saved_tensors)


@torch.compiler.assume_constant_result
def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
