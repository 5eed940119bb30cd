"""The operations under PyTorch's autograd."""

from typing import Any

import torch

from smalti.ops.gradients import RULES, Settings


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operation: str, settings: Settings, *arrays: Any) -> Any:
        result, kept = RULES[operation].forward(settings, True, *arrays)
        context.operation, context.settings = operation, settings
        context.save_for_backward(*kept)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        rule, needed = RULES[context.operation], context.needs_input_grad[2:]
        return None, None, *rule.backward(context.settings, needed, gradient, *context.saved_tensors)


@torch.compiler.assume_constant_result
def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
