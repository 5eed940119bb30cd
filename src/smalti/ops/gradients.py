"""One definition of an operation's two passes, for each framework's autodiff."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from smalti.errors import ArgumentError
from smalti.ops.arrays import Array
from smalti.runtime.constants import constant_of
from smalti.runtime.frameworks import is_jax, is_torch
from smalti.runtime.operators import Traceable, as_returned, dynamo_is_tracing

Settings: TypeAlias = tuple[Any, ...]
"""The arguments that are not arrays: plain constants, which torch.compile and JAX can carry."""

Arrays: TypeAlias = Sequence[Array]


def without_gradient(operation: str, result: Array, remedy: str = "") -> Array:
    """A backward pass through the result is an error in any case. In eager PyTorch, this one names the operation."""

    def refuse(gradient: Array) -> None:
        raise ArgumentError(f"{operation} has no gradient, so a backward pass cannot go through it{remedy}")

    if is_torch(result) and result.requires_grad and not sys.modules["torch"].compiler.is_compiling():
        result.register_hook(refuse)
    return result


@dataclass(eq=False)
class Differentiable(Traceable):
    """An operation with a gradient. Call it with its settings and its arrays.

    - `run(settings, training, *arrays)` gives the `outputs` results, and then any residuals.
    - `keep(arrays, made)` picks, from those and from what `run` made, what the backward pass needs.
    - `pull(settings, needed, *gradients, *kept)` gives a gradient or None for each array.
    - `constant` names, by position, the arrays that have no gradient.
    """

    name: str
    run: Callable[..., Arrays]
    keep: Callable[[Arrays, Arrays], Arrays]
    pull: Callable[..., Arrays]
    constant: tuple[tuple[int, str], ...] = ()
    outputs: int = 1

    def __post_init__(self) -> None:
        super().__init__()

    def __call__(self, settings: Settings, *arrays: Array) -> Array:
        if dynamo_is_tracing():
            from smalti.runtime.frameworks.dynamo import call_in_graph

            return call_in_graph(self._token, (settings, *arrays), {})
        if is_torch(arrays[0]):
            if sys.modules["torch"].is_grad_enabled() and any(is_torch(each) and each.requires_grad for each in arrays):
                from smalti.runtime.frameworks import torch_gradients

                return as_returned(torch_gradients.apply(_Rule(self, constant_of(settings)), arrays))
        elif any(is_jax(array) for array in arrays):
            from smalti.runtime.frameworks import jax_gradients

            return as_returned(jax_gradients.apply(_Rule(self, settings), *arrays))
        return as_returned(self.run(settings, False, *arrays)[: self.outputs])


@dataclass(frozen=True)
class _Rule:
    operation: Differentiable
    settings: Settings

    @property
    def output_count(self) -> int:
        return self.operation.outputs

    def forward(self, inputs: Arrays, needed: Sequence[bool]) -> tuple[Array, ...]:
        for position, name in self.operation.constant:
            if needed[position]:
                message = f"{self.operation.name} has no gradient for {name}. Detach it, or use jax.lax.stop_gradient"
                raise ArgumentError(message)
        made = self.operation.run(self.settings, any(needed), *inputs)
        results = [each.detach() if is_torch(each) else each for each in made[: self.output_count]]
        return *results, *made[self.output_count :]  # detached, or nobody could change a view in place

    def kept(self, inputs: Arrays, made: Arrays) -> tuple[Array, ...]:
        return tuple(self.operation.keep(inputs, made))

    def backward(self, kept: Arrays, gradients: Arrays, needed: Sequence[bool]) -> tuple[Array, ...]:
        return tuple(self.operation.pull(self.settings, needed, *gradients, *kept))
