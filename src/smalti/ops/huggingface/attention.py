"""Subclasses for attention, and for the decoder, which makes its mask.

Each runs a twin of the stock `forward`, so caches and keywords are handled as that version of transformers does it. The
model's config still names "sdpa", and only what that name leads to is replaced.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.integrations import sdpa_attention
from transformers.utils.import_utils import is_tracing

from smalti import ops
from smalti.ops.huggingface.layers import is_bare
from smalti.ops.huggingface.stock import (
    StandIn,
    are_operands,
    assume,
    builtin,
    function,
    hides_keywords,
    is_exchanged,
    is_ordinary,
    itself,
    only_runs_forward,
    subclass,
    twin,
    uses_only,
)
from smalti.ops.sequences import WIDEST_HEAD

_MASK_MAKERS = "create_causal_mask", "create_sliding_window_causal_mask"
_MASK_PARTS = (
    *("sdpa_mask", "and_masks", "causal_mask_function", "padding_mask_function", "packed_sequence_mask_function"),
    *("sliding_window_causal_mask_function", "sliding_window_overlay"),
)
_KNOWN_KEYWORDS = {"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "kwargs"}
_OTHER_KEYWORDS = (
    "softcap",
    *sorted(inspect.signature(sdpa_attention.sdpa_attention_forward).parameters.keys() - _KNOWN_KEYWORDS),
)
_PLAIN_FORWARD = {
    *("q_proj", "k_proj", "v_proj", "q_norm", "k_norm", "apply_rotary_pos_emb", "update", "layer_idx", "o_proj"),
    *("ALL_ATTENTION_FUNCTIONS", "get_interface", "config", "_attn_implementation", "eager_attention_forward"),
    *("training", "attention_dropout", "scaling", "sliding_window", "getattr"),
    *("shape", "head_dim", "view", "transpose", "reshape", "contiguous"),
}
"""All that is named by a `forward` that returns what `o_proj` gives."""


@dataclass
class CausalMask:
    """A mask that is not built, so that tiles can be skipped. Only stock layers, and those below, ever see one.

    `padding` is [batch, keys], and `lengths` those of packed sequences. `arguments` would build the stock mask.
    """

    padding: Tensor | None
    lengths: Tensor | None
    window: int | None
    arguments: dict[str, Any]


def _built(mask: Any) -> Any:
    return masking_utils.sdpa_mask(**mask.arguments) if isinstance(mask, CausalMask) else mask


def decoder_class(stock: Any) -> type:
    modeling, family = sys.modules[stock.__module__], stock.__name__.removesuffix("Model")
    layer_class, attention = (getattr(modeling, family + name) for name in ("DecoderLayer", "Attention"))
    parts = [function(masking_utils, name) for name in _MASK_PARTS]
    bindings = [*parts, function(layer_class, "forward", modeling.__name__)]

    def with_causal_masks(may_be_packed: bool) -> Any:
        makers, ours = {}, {"ALL_MASK_ATTENTION_FUNCTIONS": {"sdpa": functools.partial(_mask, may_be_packed)}}
        for name in vars(modeling).keys() & _MASK_MAKERS:
            makers[name], needed = twin(modeling, name, ours, masking_utils.__name__)
            bindings.extend(needed)
        made, needed = twin(stock, "forward", makers)
        bindings.extend(needed)
        return made

    with_positions, without_positions = with_causal_masks(True), with_causal_masks(False)
    assumptions = assume(*bindings)

    def passes_masks_on(layer: Any) -> bool:
        is_stock = (type(layer) is layer_class or is_exchanged(layer, layer_class)) and hides_keywords(layer)
        return is_stock and is_exchanged(layer.self_attn, attention) and hides_keywords(layer.self_attn)

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        is_stock = (
            self.config._attn_implementation == "sdpa"
            and assumptions.hold()
            and masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is masking_utils.sdpa_mask
            and all(passes_masks_on(layer) for layer in self.layers)
        )
        ours = with_positions if len(arguments) > 2 or keywords.get("position_ids") is not None else without_positions
        return (ours if is_stock else stock.forward)(self, *arguments, **keywords)

    return subclass(stock, assumptions, forward=forward)


def _mask(may_be_packed: bool, **arguments: Any) -> Any:
    """The stock decoder asks for causality, and at most for a window, and padding or packing."""
    padding, keys, lengths = arguments["attention_mask"], arguments["kv_length"], None
    if not arguments["q_length"] == keys > 1 or (padding is not None and padding.shape[1:] != (keys,)):
        return masking_utils.sdpa_mask(**arguments)
    if may_be_packed and padding is None and not arguments["allow_is_causal_skip"]:
        lengths = _packed_lengths(arguments["mask_function"], arguments["batch_size"], keys, arguments["device"])
    if padding is not None and not is_tracing(padding) and padding.all():
        padding = None
    return CausalMask(padding, lengths, arguments.get("local_size"), arguments)


def _packed_lengths(rule: Callable[..., Tensor], batch: int, keys: int, device: torch.device) -> Tensor:
    """A sequence starts at each token that cannot see the one before. Under torch.compile any positions may be so."""
    items, places = torch.arange(batch, device=device)[:, None], torch.arange(keys, device=device).expand(batch, keys)
    sequences = (~rule(items, 0, places, (places - 1).clamp(min=0)))[:, 1:].cumsum(1)
    lengths = (places == 0).int()
    return lengths.scatter_add(1, sequences, torch.ones_like(lengths))


def attention_class(stock: Any) -> type:
    modeling = sys.modules[stock.__module__]
    rotation = assume(function(modeling, "apply_rotary_pos_emb"), function(modeling, "rotate_half"))
    sdpa = assume(function(sdpa_attention, "sdpa_attention_forward"), builtin("scaled_dot_product_attention"))

    def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if rotation.hold() and _can_rotate(query, key, cos, sin):
            return ops.rotary(query, cos, sin), ops.rotary(key, cos, sin)
        return modeling.apply_rotary_pos_emb(query, key, cos, sin)

    class Registry:
        def get_interface(self, name: str, default: Callable[..., Any]) -> Any:
            chosen = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(name, default)
            if chosen is sdpa_attention.sdpa_attention_forward and sdpa.hold():
                return _attend
            return lambda module, query, key, value, mask, **rest: chosen(
                itself(module), query, key, value, _built(mask), **rest
            )

    ours, needed = twin(stock, "forward", {"apply_rotary_pos_emb": rotate, "ALL_ATTENTION_FUNCTIONS": Registry()})
    assumptions = assume(*needed)

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        from_hub = getattr(self, "_kernel_funcs", {}).values()  # the rotation, which `kernelize` may have replaced
        if assumptions.hold() and all(only_runs_forward(each) for each in from_hub):
            return ours(_projected(self, keywords.get("hidden_states")), *arguments, **keywords)
        return stock.forward(self, *arguments, **{name: _built(value) for name, value in keywords.items()})

    everything, is_plain = (*needed, *rotation.bindings, *sdpa.bindings), uses_only(stock, "forward", _PLAIN_FORWARD)
    return subclass(stock, assume(*everything), forward=forward, ends_with_a_layer=assume(*everything, is_plain))


def _projected(module: Any, hidden: Any) -> Any:
    """The module, or one whose first three layers have been applied to `hidden` together."""
    names = "q_proj", "k_proj", "v_proj"
    layers = [getattr(module, name) for name in names]
    if not (torch.is_grad_enabled() and all(is_bare(each) for each in layers)):
        return module
    weights = [each.weight for each in layers]
    if not (are_operands(hidden, *weights) and all(each.ndim == 2 for each in weights)):
        return module

    def applied(layer: Any, result: Tensor) -> Callable[[Tensor], Any]:
        return lambda given: result if given is hidden else layer(given)

    results = zip(names, layers, ops.qkv_matmul(hidden, *weights), strict=True)
    return StandIn(module, {name: applied(layer, result) for name, layer, result in results})


def _can_rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    batch, _, length, width = query.shape
    return (
        are_operands(query, key, cos, sin)
        and not (cos.requires_grad or sin.requires_grad or width % 2)
        and (cos.dtype, cos.shape) == (sin.dtype, sin.shape)
        and cos.shape[1:] == (length, width)
        and (cos.shape[0] == 1 or cos.shape[0] == batch)
    )


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> Any:
    """As transformers' `sdpa_attention_forward`."""
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    fits = are_operands(query, key, value) and query.shape[3] <= WIDEST_HEAD and value.shape[3] <= WIDEST_HEAD
    fits = fits and not dropout and not isinstance(scaling, Tensor)
    fits = fits and all(others.get(name) is None for name in _OTHER_KEYWORDS)
    if (
        fits
        and causal
        and isinstance(mask, CausalMask)
        and query.shape[2] == key.shape[2] == mask.arguments["kv_length"]
    ):
        options: dict[str, Any] = {
            "attn_mask": None if mask.padding is None else mask.padding[:, None, None],
            "is_causal": True,
            "window_size": (-1 if mask.window is None else mask.window - 1, -1),
            "query_lengths": mask.lengths,
            "key_lengths": mask.lengths,
        }
    else:
        mask = _built(mask)
        if not (fits and (mask is None or (is_ordinary(mask) and not mask.requires_grad))):
            options = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
            return sdpa_attention.sdpa_attention_forward(itself(module), query, key, value, mask, **options, **others)
        options = {"attn_mask": mask, "is_causal": bool(causal and mask is None and query.shape[2] > 1)}
    return ops.attention(query, key, value, scale=scaling, enable_gqa=True, **options).transpose(1, 2), None
