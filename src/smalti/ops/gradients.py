"""One definition of an operation's two passes, for each framework's autodiff."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from smalti.errors import ArgumentError
from smalti.ops.arrays import Array, is_jax, is_torch

Settings: TypeAlias = tuple[Any, ...]
"""The arguments that are not arrays: plain constants, which torch.compile and JAX can carry."""

Passed: TypeAlias = tuple[Array, tuple[Array, ...]]
"""A forward pass's result, and the arrays that it keeps for the backward pass."""


@dataclass(frozen=True)
class Rule:
    """
    - `forward(settings, training, *arrays)` gives a `Passed`.
    - `backward(settings, needed, gradient, *kept)` gives a gradient or None for each array.
    - `constant` names, by position, the arrays that have no gradient.
    """

    forward: Callable[..., Passed]
    backward: Callable[..., tuple[Array, ...]]
    constant: tuple[tuple[int, str], ...] = ()


RULES: dict[str, Rule] = {}


def differentiable(operation: str, settings: Settings, *arrays: Array) -> Array:
    """Run the rule of that name."""
    if is_torch(arrays[0]):
        needed = [is_torch(array) and array.requires_grad for array in arrays]
        if any(needed) and sys.modules["torch"].is_grad_enabled():
            from smalti.ops.torch_gradients import record

            refuse_constants(operation, needed)
            return record(operation, settings, arrays)
    elif any(is_jax(array) for array in arrays):
        from smalti.ops.jax_gradients import apply

        return apply(operation, settings, *arrays)
    return RULES[operation].forward(settings, False, *arrays)[0]


def refuse_constants(operation: str, needed: Sequence[bool]) -> None:
    for position, name in RULES[operation].constant:
        if needed[position]:
            raise ArgumentError(f"{operation} has no gradient for {name}. Detach it, or use jax.lax.stop_gradient")
