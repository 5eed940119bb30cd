"""A `Rule` under JAX's reverse-mode autodiff."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval

from smalti.runtime.gradients import Rule


def apply(rule: Rule, *inputs: Any) -> tuple[Any, ...]:
    """The outputs."""
    return tuple(_differentiable(rule, *_varying_alike(inputs)))


def _varying_alike(inputs: Sequence[Any]) -> list[Any]:
    """Under shard_map, what differs between shards makes all differ. This cast's transpose sums the gradients."""
    leaves, tree = jax.tree.flatten(list(inputs))
    each = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    axes = frozenset().union(*each)
    cast = [jax.lax.pcast(leaf, tuple(axes - own), to="varying") for leaf, own in zip(leaves, each, strict=True)]
    return list(jax.tree.unflatten(tree, cast))


def _plain(rule: Rule, *inputs: Any) -> tuple[Any, ...]:
    return rule.forward(inputs, [False] * len(inputs))[: rule.output_count]


def _forward(rule: Rule, *primals: Any) -> tuple[tuple[Any, ...], Any]:
    inputs = [None if primal is None else primal.value for primal in primals]
    needed = [primal is not None and primal.perturbed for primal in primals]
    made = rule.forward(inputs, needed)
    marks = [() if need else None for need in needed]  # JAX keeps a tree's shape static
    return made[: rule.output_count], (rule.kept(inputs, made), marks)


def _backward(rule: Rule, saved: Any, arriving: Sequence[Any]) -> tuple[Any, ...]:
    kept, marks = saved
    gradients = [zeros_like_aval(each.aval) if isinstance(each, SymbolicZero) else each for each in arriving]
    return rule.backward(kept, gradients, [mark is not None for mark in marks])


_differentiable = jax.custom_vjp(_plain, nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
