"""The operations inside a Hugging Face transformers model.

Attention and the loss go in through the library's own registries. It has none for layers, so each layer's class is
exchanged for a subclass with another `forward`. Parameters, their names and hooks stay as they are.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from smalti import ops
from smalti.errors import ArgumentError

NAME = "smalti"
FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
"""The model types whose norms, rotation and MLP are Llama's, and the prefixes of their classes."""


def convert(model: Any) -> Any:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if kind not in FAMILIES:
        found = repr(kind) if kind else f"a {type(model).__name__}"
        raise ArgumentError(f"accelerate takes a transformers model of type {', '.join(FAMILIES)}, not {found}")
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)
    model.set_attn_implementation(NAME)
    prefix = FAMILIES[kind]
    if type(model).__name__ == f"{prefix}ForCausalLM":
        model.loss_function = _next_token_loss
    for module in model.modules():
        stock: Any = type(module)
        if stock is nn.Linear:
            module.__class__ = SmaltiLinear
        elif stock.__name__ == f"{prefix}RMSNorm":
            module.__class__ = _subclass(stock, _norm)
        elif stock.__name__ == f"{prefix}MLP" and model.config.hidden_act in ("silu", "swish"):
            module.__class__ = _subclass(stock, _mlp)
        elif stock.__name__ == f"{prefix}Attention":
            module.__class__ = _subclass(stock, _with_rotation(stock.forward))
    return model


@functools.cache
def _subclass(stock: type, forward: Callable[..., Any]) -> type:
    return type(f"Smalti{stock.__name__}", (stock,), {"forward": forward})


def _autocast(*tensors: Tensor | None) -> list[Any]:
    """What torch.autocast does to the operands of a product."""
    device = next(tensor for tensor in tensors if tensor is not None).device.type
    if not torch.is_autocast_enabled(device):
        return list(tensors)
    return [None if tensor is None else tensor.to(torch.get_autocast_dtype(device)) for tensor in tensors]


class SmaltiLinear(nn.Linear):
    def forward(self, input: Tensor) -> Any:
        input, weight, bias = _autocast(input, self.weight, self.bias)
        return ops.matmul(input, weight, bias=bias, transpose_other=True)


def _norm(self: Any, hidden_states: Tensor) -> Any:
    return ops.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


def _mlp(self: Any, x: Tensor) -> Any:
    if _is_plain(self.gate_proj) and _is_plain(self.up_proj):
        return self.down_proj(ops.gated_matmul(*_autocast(x, self.gate_proj.weight, self.up_proj.weight)))
    return self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x)))


def _is_plain(layer: Any) -> bool:
    """Whether its weight tells all that calling it would do. Adapters, hooks and offloading add to that."""
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    return type(layer) is SmaltiLinear and layer.bias is None and "forward" not in vars(layer) and not any(hooks)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Any, Any]:
    return ops.rotary(query, cos, sin), ops.rotary(key, cos, sin)


@functools.cache
def _with_rotation(forward: Any) -> Callable[..., Any]:
    """The stock code, seeing our rotation in place of its module's. Other models of its class keep theirs."""
    scope = forward.__globals__ | {"apply_rotary_pos_emb": _rotate}
    del scope["__name__"]  # or torch.compile would look the names up in that module
    twin = types.FunctionType(forward.__code__, scope, forward.__name__, forward.__defaults__, forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def _mask(**arguments: Any) -> Any:
    """The least that tells `_attend` what is hidden, so that it can skip tiles.

    Beside causality and a window that is nothing, the padding as [batch, keys], or the lengths of packed sequences.
    Only for any other pattern, or a cache, is it the whole mask.
    """
    rule, padding, keys = arguments["mask_function"], arguments.get("attention_mask"), arguments["kv_length"]
    is_narrowed = rule.__name__ == "and_mask" and not arguments.get("use_vmap")  # by a window, or by packing
    is_causal = rule is causal_mask_function or (is_narrowed and getattr(arguments["config"], "is_causal", True))
    if is_causal and arguments["q_length"] == keys > 1 and (padding is None or padding.shape[1] == keys):
        if arguments.get("allow_is_causal_skip"):
            return padding
        if padding is None and is_narrowed:
            return _packed_lengths(rule, arguments["batch_size"], keys, arguments["device"])
    return sdpa_mask(**arguments)


def _packed_lengths(rule: Callable[..., Tensor], batch: int, keys: int, device: torch.device) -> Tensor:
    """A sequence starts at each token that cannot see the one before. Under torch.compile any input may be packed."""
    items, places = torch.arange(batch, device=device)[:, None], torch.arange(keys, device=device).expand(batch, keys)
    sequences = (~rule(items, 0, places, (places - 1).clamp(min=0))).cumsum(1)
    ones = torch.ones(batch, keys, dtype=torch.int32, device=device)
    return torch.zeros_like(ones).scatter_add(1, sequences, ones)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """With no mask, one query sees every key, and several start at the first key."""
    mask, lengths = attention_mask, None
    is_causal = module.is_causal if is_causal is None else is_causal
    causal = bool(is_causal and mask is None and (query.shape[2] > 1 or key.shape[2] == 1))
    if mask is not None and mask.ndim == 2:
        mask, lengths, causal = (mask[:, None, None], None, True) if mask.dtype == torch.bool else (None, mask, True)
    query, key, value = _autocast(query, key, value)
    out = ops.attention(
        *(query, key, value, mask, dropout, causal),
        scale=scaling,
        enable_gqa=True,
        window_size=(sliding_window - 1 if causal and sliding_window else -1, -1),
        query_lengths=lengths,
        key_lengths=lengths,
    )
    return out.transpose(1, 2), None


def _next_token_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Any:
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = ops.cross_entropy(
        logits.reshape(-1, vocab_size),
        shift_labels.reshape(-1).to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        dtype="float32",
    )
    return loss if num_items_in_batch is None else loss / torch.as_tensor(num_items_in_batch).to(loss.device)
