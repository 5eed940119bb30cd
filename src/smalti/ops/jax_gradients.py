"""The operations under JAX's reverse-mode autodiff."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from smalti.ops.arrays import Array
from smalti.ops.gradients import RULES, Settings, refuse_constants


def _plain(operation: str, settings: Settings, *arrays: Array) -> Array:
    return RULES[operation].forward(settings, False, *arrays)[0]


def _forward(operation: str, settings: Settings, *primals: Any) -> tuple[Array, Any]:
    needed = [primal is not None and primal.perturbed for primal in primals]
    refuse_constants(operation, needed)
    result, kept = RULES[operation].forward(settings, True, *(primal and primal.value for primal in primals))
    return result, (kept, [() if need else None for need in needed])  # JAX keeps a tree's shape static


def _backward(operation: str, settings: Settings, saved: Any, gradient: Array) -> tuple[Array, ...]:
    kept, marks = saved
    if isinstance(gradient, SymbolicZero):
        gradient = jnp.zeros(gradient.shape, gradient.dtype)
    return RULES[operation].backward(settings, [mark is not None for mark in marks], gradient, *kept)


apply = jax.custom_vjp(_plain, nondiff_argnums=(0, 1))
apply.defvjp(_forward, _backward, symbolic_zeros=True)
