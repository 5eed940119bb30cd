"""A model's forward pass, for prompts and for one more token: five kernels a layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from smalti import ops
from smalti.ops import arrays, experts, linear
from smalti.ops.huggingface.generation.cache import PAGE, PagedCache
from smalti.ops.huggingface.generation.weights import Block, Experts, Mlp, Norm, Weights
from smalti.ops.linear import Matrix, Results
from smalti.ops.linear_tiles import rounded_count, tiles_for
from smalti.ops.programs import generation as programs
from smalti.ops.programs.common import SM_COUNT
from smalti.ops.programs.decoding import FEW, Form
from smalti.ops.programs.linear import Layer


class Decoder:
    def __init__(self, weights: Weights, cache: PagedCache, angles: Tensor) -> None:
        self._weights, self._cache, self._angles = weights, cache, angles
        self._dtype = arrays.dtype_name(weights.embedding.dtype)
        self._setting = self._dtype, arrays.chip(weights.embedding), arrays.precision(weights.embedding)

    def prefill(self, tokens: Tensor, lengths: list[int], places: Tensor) -> Any:
        """The logits that follow prompts of these lengths, which lie end to end. `places` are the cache's."""
        is_even = len(set(lengths)) == 1
        packed = None if is_even else torch.tensor([lengths], dtype=torch.int32, device=tokens.device)

        def attend(number: int, block: Block, projected: Tensor) -> Any:
            heads, kernel = block.heads, programs.rotate_prompt(self._dtype, block.heads, PAGE)
            turned = kernel(projected, self._angles, *block.head_gains, places, self._cache.pool[number])
            shape = len(lengths) if is_even else 1, lengths[0] if is_even else len(tokens), -1, heads.width
            query, key = turned.view(shape).transpose(1, 2).split_with_sizes([heads.queries, heads.keys], 1)
            value = projected.view(shape).transpose(1, 2)[:, -heads.keys :]
            options: dict[str, Any] = {
                "scale": block.scale,
                "window_size": (block.window, -1),
                "query_lengths": packed,
                "key_lengths": packed,
            }
            return ops.attention(query, key, value, is_causal=True, enable_gqa=True, **options).transpose(1, 2)

        stream = self._layers(tokens, attend).values
        lasts = stream[lengths[0] - 1 :: lengths[0]] if packed is None else stream[packed[0].cumsum(0) - 1]
        return self._logits(Results(lasts))

    def step(self, tokens: Tensor) -> Any:
        """The logits that follow one more token of each sequence, which `remember` then puts in the cache."""
        cache, heads = self._cache, self._weights.blocks[0].heads
        self._fresh = cache.pool.new_empty(len(cache.pool), 2, len(tokens), heads.keys, heads.width)

        def attend(number: int, block: Block, projected: Tensor) -> Any:
            kernel = programs.attend(self._form(block), heads)
            given = *cache.pool[number], cache.table, cache.lengths, self._fresh[number]
            return kernel(projected, self._angles, *block.head_gains, *given)

        return self._logits(self._layers(tokens, attend))

    def remember(self) -> None:
        fresh, pool = (each.flatten(-2).flatten(0, 1) for each in (self._fresh, self._cache.pool))
        programs.remember(self._dtype, fresh.shape[2], PAGE)(fresh, self._cache.table, self._cache.lengths, pool)

    def _form(self, block: Block) -> Form:
        heads = block.heads
        shape = heads.queries // heads.keys, 1, heads.width, heads.width, PAGE
        is_roomy = self._cache.is_short and len(self._cache.lengths) * heads.keys <= SM_COUNT // 2
        form = Form(self._dtype, *self._setting, *shape, block.scale, block.window, is_trusted=True)
        is_few = not self._cache.is_short and len(self._cache.lengths) <= FEW
        return form._replace(is_short=self._cache.is_short, is_roomy=is_roomy, is_few=is_few)

    def _layers(self, tokens: Tensor, attend: Callable[[int, Block, Tensor], Tensor]) -> Results:
        blocks, stream = self._weights.blocks, Results(torch.embedding(self._weights.embedding, tokens))
        following = [*(block.attention_norm for block in blocks[1:]), self._weights.norm]
        for number, (block, norm) in enumerate(zip(blocks, following, strict=True)):
            mixed = attend(number, block, self._read(stream, block.attention_norm, block.projections))
            is_sorted = isinstance(block.mlp, Experts) and not _is_unsorted(block.mlp, len(tokens))
            stream = self._add(
                stream, mixed.reshape(len(tokens), -1), block.output, None if is_sorted else block.mlp_norm
            )
            if isinstance(block.mlp, Mlp):
                hidden = self._read(stream, block.mlp_norm, block.mlp.gate_up, gated=True)
                stream = self._add(stream, hidden, block.mlp.down, norm)
            else:
                stream = self._add_experts(stream, block.mlp_norm, block.mlp, norm)
        return stream

    def _logits(self, stream: Results) -> Any:
        return self._read(stream, self._weights.norm, [self._weights.head])

    def _multiply(self, rows: Tensor, matrices: Sequence[Matrix], **fused: Any) -> Results:
        sizes = tuple([len(each.values) for each in matrices])
        layer = Layer(*self._setting, matrices[0].form, sizes, rows.shape[1], is_constant=True)
        return linear.multiply(rows, matrices, layer, tiles_for(layer, rounded_count(len(rows))), **fused)

    def _normed(self, stream: Results, norm: Norm) -> tuple[Tensor, dict[str, Any]]:
        """The rows of a norm, and what their linear layer needs to finish it."""
        if stream.scaled is None:
            return ops.rms_norm(stream.values, norm.gains.shape, *norm), {}
        return stream.scaled, {"squares": stream.squares, "epsilon": norm.epsilon}

    def _gains(self, norm: Norm | None) -> Tensor | None:
        return (
            None if norm is None or self._dtype == "float16" else norm.gains
        )  # which might overflow before the division

    def _read(self, stream: Results, norm: Norm, matrices: Sequence[Matrix], gated: bool = False) -> Any:
        rows, unfinished = self._normed(stream, norm)
        return self._multiply(rows, matrices, gated=gated, **unfinished).values

    def _add(self, stream: Results, rows: Tensor, matrix: Matrix, following: Norm | None) -> Results:
        return self._multiply(rows, [matrix], residual=stream.values, gains=self._gains(following))

    def _add_experts(self, stream: Results, norm: Norm, mlp: Experts, following: Norm) -> Results:
        rows, unfinished = self._normed(stream, norm)
        routing = ops.route(
            self._multiply(rows, [mlp.router], **unfinished).values, mlp.choices, normalize=mlp.normalize
        )
        fused = {"residual": stream.values, "gains": self._gains(following), **unfinished}
        return experts.mix(rows, mlp.gate_up, mlp.down, len(mlp.router.values), *routing, **fused)


def _is_unsorted(mlp: Experts, tokens: int) -> bool:
    return experts.is_unsorted(tokens, mlp.choices, len(mlp.router.values))
