"""The operations of a transformer as tile programs, for PyTorch's, JAX's and NumPy's arrays. See docs/ops.md."""

import sys
from typing import Any

from smalti.errors import ArgumentError
from smalti.ops.checkpoints import from_awq, from_compressed_tensors, from_gptq
from smalti.ops.decoding import decode_attention
from smalti.ops.experts import mixture_of_experts, route
from smalti.ops.grouped import grouped_matmul
from smalti.ops.logits import linear_cross_entropy
from smalti.ops.products import matmul
from smalti.ops.projections import add_matmul, gated_matmul, qkv_matmul
from smalti.ops.quantization import QuantizedWeight, dequantize, quantize, quantized_matmul
from smalti.ops.rows import add_rms_norm, cross_entropy, layer_norm, rms_norm, softmax, swiglu
from smalti.ops.sampling import sample
from smalti.ops.scaled import scaled_matmul
from smalti.ops.sequences import attention, rotary

__all__ = [
    "QuantizedWeight",
    "accelerate",
    "add_matmul",
    "add_rms_norm",
    "attention",
    "cross_entropy",
    "decode_attention",
    "dequantize",
    "from_awq",
    "from_compressed_tensors",
    "from_gptq",
    "gated_matmul",
    "generate",
    "grouped_matmul",
    "layer_norm",
    "linear_cross_entropy",
    "matmul",
    "mixture_of_experts",
    "qkv_matmul",
    "quantize",
    "quantized_matmul",
    "rms_norm",
    "rotary",
    "route",
    "sample",
    "scaled_matmul",
    "softmax",
    "swiglu",
]


def accelerate(
    model: Any,
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    zero_point: bool = False,
    keep_logits: bool = True,
) -> Any:
    """Make a Hugging Face transformers model of the Llama family run on these operations. Returns the same model.

    With `quantize`, the weights of its layers are replaced by what `ops.quantize` makes of them. Without
    `keep_logits`, a call with labels in training mode gives the loss alone, and never holds the logits.
    """
    from smalti.ops.huggingface import convert
    from smalti.ops.huggingface.losses import drop_logits
    from smalti.ops.huggingface.quantized import quantize_layers

    if quantize is None and (group_size is not None or zero_point):
        raise ArgumentError("accelerate: group_size and zero_point need a format, such as quantize='int4'")
    convert(model)
    if not keep_logits:
        drop_logits(model)
    if quantize is not None:
        quantize_layers(model, format=quantize, group_size=group_size, zero_point=zero_point)
    return model


def generate(
    model: Any,
    input_ids: Any,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    generation_config: Any = None,
    **inputs: Any,
) -> Any:
    """A decoding loop for transformers: `model.generate(..., custom_generate=smalti.ops.generate)`."""
    from smalti.ops.huggingface.generation import Generation, withheld

    if generation_config is None or logits_processor is None or stopping_criteria is None:
        raise ArgumentError("generate is for transformers to call: model.generate(..., custom_generate=ops.generate)")
    streamer = inputs.pop("streamer", None) or withheld(sys._getframe(1))
    return Generation(model, input_ids, logits_processor, stopping_criteria, generation_config, inputs).run(streamer)
