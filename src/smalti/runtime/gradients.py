"""What a framework's reverse-mode autodiff needs to know of a call: of a kernel, a handler or one of smalti.ops."""

from collections.abc import Sequence
from typing import Any, Protocol


class Rule(Protocol):
    """The two passes of one call. The `apply` of frameworks/torch_gradients.py or jax_gradients.py runs them."""

    def forward(self, inputs: Sequence[Any], needed: Sequence[bool]) -> tuple[Any, ...]:
        """The outputs, and then any residuals, which only the backward pass sees.

        `needed` says which inputs need a gradient. If none does, no backward pass follows.
        """

    def kept(self, inputs: Sequence[Any], made: Sequence[Any]) -> tuple[Any, ...]:
        """Those of the inputs, and of what `forward` made, that the backward pass needs: arrays, or None."""

    def backward(self, kept: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]) -> tuple[Any, ...]:
        """From a gradient for each output, a gradient or None for each input."""

    @property
    def output_count(self) -> int: ...
