"""The example programs as a Triton user would write them for Hopper: the same tiles, loaded and stored by TMA."""

# Triton takes an annotation for the type of an argument on the device, so its kernels have none.
# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from smalti.cli.bench.cases import Case
from smalti.cli.bench.workloads import EPSILON, Entry


def entry(case: Case) -> Entry | None:
    """None where TMA cannot describe the tensors, or a tile would not be a power of two."""
    if case.program == "matmul":
        return None if any(size % 8 for size in case.sizes[1:]) else _matmul
    if case.program == "attention":
        fits = case.sizes[2] % 128 == 0 and case.sizes[3] in (64, 128, 256)
        return (lambda *tensors: _attention(case.causal, *tensors)) if fits else None
    entries: dict[str, Entry] = {"add": _add, "rms_norm": _rms_norm, "softmax": _softmax}
    return entries[case.program]


def _boxes(tensor: Tensor, rows: int, cols: int) -> Any:
    return TensorDescriptor.from_tensor(tensor.flatten(0, -2), [rows, cols])


def _matmul(left: Tensor, right: Tensor, out: Tensor) -> None:
    (m, k), n = left.shape, out.shape[1]
    tiles = triton.cdiv(m, 128) * triton.cdiv(n, 256)
    blocks = min(tiles, torch.cuda.get_device_properties(out.device).multi_processor_count)
    maps = _boxes(left, 128, 64), _boxes(right, 64, 256), _boxes(out, 128, 256)
    _product[(blocks,)](*maps, m, n, k, blocks, num_warps=8, num_stages=3)


@triton.jit
def _product(left, right, out, m, n, k, blocks: tl.constexpr):
    down, across = tl.cdiv(m, 128), tl.cdiv(n, 256)
    for tile in tl.range(tl.program_id(0), down * across, blocks, flatten=True):
        first = tile // (8 * across) * 8
        height = tl.minimum(down - first, 8)
        row = (first + tile % height) * 128
        col = tile % (8 * across) // height * 256
        total = tl.zeros((128, 256), tl.float32)
        for step in range(tl.cdiv(k, 64)):
            total = tl.dot(left.load([row, step * 64]), right.load([step * 64, col]), total)
        out.store([row, col], total.to(out.dtype))


def _attention(causal: bool, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
    batch, heads, length, width = query.shape
    cols = 64 if width > 128 else 128
    maps = _boxes(query, 128, width), _boxes(key, cols, width), _boxes(value, cols, width), _boxes(out, 128, width)
    gain = math.log2(math.e) / math.sqrt(width)
    _attend[(length // 128, batch * heads)](*maps, length, gain, cols, width, causal, num_warps=8, num_stages=2)


@triton.jit
def _attend(
    query,
    key,
    value,
    out,
    length,
    gain,
    cols: tl.constexpr,
    width: tl.constexpr,
    causal: tl.constexpr,
):
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * 128
    base = tl.program_id(1) * length
    query_tile = query.load([base + first, 0])
    peak = tl.full((128,), float("-inf"), tl.float32)
    mass = tl.zeros((128,), tl.float32)
    mixed = tl.zeros((128, width), tl.float32)
    reach = length
    if causal:
        reach = first + 128
    for start in range(0, reach, cols):
        score = tl.dot(query_tile, tl.trans(key.load([base + start, 0])))
        if causal:
            seen = start + tl.arange(0, cols)[None, :] <= first + tl.arange(0, 128)[:, None]
            score = tl.where(seen, score, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1) * gain)
        decay = tl.exp2(peak - new_peak)
        weight = tl.exp2(score * gain - new_peak[:, None])
        mass = mass * decay + tl.sum(weight, 1)
        mixed = tl.dot(weight.to(out.dtype), value.load([base + start, 0]), mixed * decay[:, None])
        peak = new_peak
    out.store([base + first, 0], (mixed / mass[:, None]).to(out.dtype))


def _add(left: Tensor, right: Tensor, out: Tensor) -> None:
    _plus[(triton.cdiv(out.numel(), 2048),)](left, right, out, out.numel(), num_warps=8)


@triton.jit
def _plus(left, right, out, size):
    places = tl.program_id(0).to(tl.int64) * 2048 + tl.arange(0, 2048)
    inside = places < size
    tl.store(out + places, tl.load(left + places, inside) + tl.load(right + places, inside), inside)


def _rms_norm(values: Tensor, gain: Tensor, out: Tensor) -> None:
    count, width = out.shape
    _normalise[(count,)](values, gain, out, width, EPSILON, triton.next_power_of_2(width), num_warps=8)


@triton.jit
def _normalise(values, gain, out, width, epsilon, padded: tl.constexpr):
    cols = tl.arange(0, padded)
    places, inside = tl.program_id(0).to(tl.int64) * width + cols, cols < width
    held = tl.load(values + places, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(held * held, 0) / width + epsilon)
    tl.store(out + places, held * scale * tl.load(gain + cols, inside).to(tl.float32), inside)


def _softmax(values: Tensor, out: Tensor) -> None:
    count, width = out.shape
    _soften[(count,)](values, out, width, triton.next_power_of_2(width), num_warps=8)


@triton.jit
def _soften(values, out, width, padded: tl.constexpr):
    cols = tl.arange(0, padded)
    places, inside = tl.program_id(0).to(tl.int64) * width + cols, cols < width
    held = tl.load(values + places, inside, float("-inf")).to(tl.float32)
    weight = tl.exp(held - tl.max(held, 0))
    tl.store(out + places, weight / tl.sum(weight, 0), inside)
