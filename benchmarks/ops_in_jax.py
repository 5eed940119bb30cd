"""Each operation under jax.jit, beside itself in eager PyTorch: python benchmarks/ops_in_jax.py

A lap is a chain of calls, each of which takes the result of the one before. Its time includes the host's work.
To start and await any work costs JAX some hundred microseconds, so laps follow each other for a fortieth of a second.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from smalti import ops
from smalti.cli.bench import timing

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
import jax

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"small": (64, 1024, 64), "large": (8192, 4096, 16)}  # tokens, their width, and the calls of a chain
SECONDS, ROUNDS = 0.025, 5


def steps(tokens: int, width: int) -> dict[str, tuple[Callable[..., Any], list[torch.Tensor]]]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=DEVICE).bfloat16()

    x, gain, weight = random(tokens, width), random(width), random(width, width) / width**0.5
    length = min(tokens, 2048)
    heads, angles = random(tokens // length, width // 128, length, 128), random(length, 64)
    labels = torch.randint(width, (tokens,), device=DEVICE, dtype=torch.int32)
    return {
        "matmul": (partial(ops.matmul, transpose_other=True), [x, weight]),
        "gated_matmul": (lambda x, gates, ups: ops.gated_matmul(x, gates, ups), [x, weight, weight.flip(0)]),
        "attention": (partial(ops.attention, is_causal=True), [heads, heads.flip(1), heads.flip(2)]),
        "rms_norm": (lambda x, gain: ops.rms_norm(x, width, gain), [x, gain]),
        "layer_norm": (lambda x, gain: ops.layer_norm(x, width, gain, gain), [x, gain]),
        "softmax": (ops.softmax, [x]),
        "swiglu": (ops.swiglu, [x, x.flip(0)]),
        "rotary": (ops.rotary, [heads, angles.cos(), angles.sin()]),
        "cross_entropy": (
            lambda loss, x, labels: ops.cross_entropy(x, labels | (loss < 0), reduction="none"),
            [x[:, 0].abs(), x, labels],
        ),
    }


def chain(step: Callable[..., Any], count: int, value: Any, *others: Any) -> Any:
    for _ in range(count):
        value = step(value, *others)
    return value


def seconds(call: Callable[[], Any], wait: Callable[[Any], object], laps: int) -> float:
    """Of one lap."""
    start = time.perf_counter()
    for _ in range(laps):
        result = call()
    wait(result)
    return (time.perf_counter() - start) / laps


def races() -> Iterator[tuple[str, int, dict[str, Callable[[int], float]]]]:
    for size, (tokens, width, count) in SIZES.items():
        for name, (step, tensors) in steps(tokens, width).items():
            arrays, chained = [jax.dlpack.from_dlpack(each) for each in tensors], partial(chain, step, count)
            laps = {
                "torch": (partial(chained, *tensors), lambda _: getattr(torch, DEVICE).synchronize()),
                "jax": (partial(jax.jit(chained), *arrays), jax.block_until_ready),
            }
            for lap in laps.values():
                seconds(*lap, 3)
            yield f"{name}, {size}", count, {side: partial(seconds, *lap) for side, lap in laps.items()}


def report(label: str, count: int, contenders: dict[str, Callable[[int], float]]) -> None:
    laps = math.ceil(SECONDS / contenders["torch"](1))
    times = timing.race({side: partial(timed, laps) for side, timed in contenders.items()}, ROUNDS, lambda _: None)
    ours, theirs = (times[side] * 1e6 / count for side in ("jax", "torch"))
    print(f"{label:24} torch {theirs:8.1f} µs, JAX {ours:8.1f} µs, speed {theirs / ours:.2f}")


if __name__ == "__main__":
    for race in races():
        report(*race)
