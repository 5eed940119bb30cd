"""For each program: its inputs, its answer in float64, and the same job done by torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from smalti.cli.bench.cases import Case

Shape: TypeAlias = tuple[int, ...]
Entry: TypeAlias = Callable[..., object]
"""Takes the inputs and then an output. It fills that output, or returns a tensor of its own."""

EPSILON = 1e-6
_SCORES_AT_ONCE = 1 << 26


@dataclass(frozen=True)
class Workload:
    """`vendor` is the baseline for the error, and for speed too, unless `copy_bound`."""

    inputs: tuple[Shape, ...]
    output: Shape
    exact: Callable[..., Tensor]
    vendor: Entry
    library: str = "torch"
    operations: int = 0  # 0 for a job that is measured in bytes
    copy_bound: bool = False


def workload(case: Case) -> Workload:
    shape = case.sizes
    match case.program:
        case "matmul":
            m, n, k = shape
            return Workload(((m, k), (k, n)), (m, n), torch.mm, _into(torch.mm), "cuBLAS", 2 * m * n * k)
        case "attention":
            return Workload(
                (shape,) * 3,
                shape,
                lambda *inputs: _exact_attention(case.causal, *inputs),
                lambda *tensors: _vendor_attention(case.causal, *tensors[:3]),
                "cuDNN",
                4 * math.prod(shape) * shape[2] // (1 + case.causal),
            )
        case "add":
            return Workload((shape, shape), shape, torch.add, _into(torch.add))
        case "rms_norm":
            return Workload((shape, shape[1:]), shape, _rms_norm, _rms_norm, copy_bound=True)
        case _:
            return Workload((shape,), shape, _softmax, _softmax, copy_bound=True)


def copy(*tensors: Tensor) -> Tensor:
    return tensors[-1].copy_(tensors[0])


def _into(function: Callable[..., Tensor]) -> Entry:
    return lambda *tensors: function(*tensors[:-1], out=tensors[-1])


def _rms_norm(values: Tensor, gain: Tensor, _: Tensor | None = None) -> Tensor:
    return functional.rms_norm(values, gain.shape, gain, EPSILON)


def _softmax(values: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.softmax(values, -1, out=out)


def _vendor_attention(causal: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if query.is_cuda else SDPBackend.FLASH_ATTENTION):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=causal)


def _exact_attention(causal: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """A band of rows at a time, since all the scores together may not fit in memory."""
    batch, heads, length, width = query.shape
    rows = max(1, _SCORES_AT_ONCE // (batch * heads * length))
    places = torch.arange(length, device=query.device)
    bands = []
    for first in range(0, length, rows):
        reach = first + rows if causal else length
        score = (query[:, :, first : first + rows] / math.sqrt(width)) @ key[:, :, :reach].mT
        if causal:
            score.masked_fill_(places[:reach] > places[first : first + rows, None], -math.inf)
        bands.append(score.softmax(-1) @ value[:, :, :reach])
    return torch.cat(bands, dim=2)
