"""smalti.ops beside cuBLAS, cuDNN, torch.compile and a device copy: python benchmarks/ops.py [GROUP ...]

Results are compared first. The timing is that of `smalti bench`, on one set of bfloat16 inputs.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch._functorch.config
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from smalti import ops
from smalti.cli.bench import timing

COPY = "device copy"
TOLERANCE = 0.02


class Race(NamedTuple):
    """The peer comes first. `work` is in operations or bytes. `answer` is what to compare with, if not the peer."""

    name: str
    work: float
    unit: str
    contenders: dict[str, Callable[[], Any]]
    answer: Callable[[], Any] | None = None


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def backward(function: Callable[..., Tensor], inputs: list[Tensor], arriving: Tensor) -> Callable[[], Any]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return partial(torch.autograd.grad, function(*leaves), leaves, arriving, retain_graph=True)


def both_passes(name: str, works: tuple[float, float], unit: str, functions: Any, *inputs: Tensor) -> Iterator[Race]:
    yield Race(name, works[0], unit, {who: partial(function, *inputs) for who, function in functions.items()})
    arriving = torch.empty_like(functions["smalti"](*inputs)).normal_()
    calls = {who: backward(function, list(inputs), arriving) for who, function in functions.items()}
    yield Race(f"{name} backward", works[1], unit, calls)


def products() -> Iterator[Race]:
    for m, n, k in (8192, 8192, 2048), (8192, 2048, 8192), (8192, 512, 2048), (1000, 4096, 4096), (16, 8192, 4096):
        functions = {"cuBLAS": functional.linear, "smalti": partial(ops.matmul, transpose_other=True)}
        works = 2 * m * n * k, 4 * m * n * k
        yield from both_passes(f"linear {m}x{n}x{k}", works, "TFLOP/s", functions, random(m, k), random(n, k))
    left, right, offs = random(16384, 4096), random(8, 4096, 4096).mT, torch.arange(1, 9, device="cuda").int() * 2048
    offs[:-1] += torch.randint(-500, 500, (7,), device="cuda")
    functions = {"torch._grouped_mm": torch._grouped_mm, "smalti": ops.grouped_matmul}
    calls = {who: partial(function, left, right, offs=offs) for who, function in functions.items()}
    yield Race("grouped_matmul 16384x4096x4096, 8 groups", 2 * 16384 * 4096**2, "TFLOP/s", calls)


def fp8() -> Iterator[Race]:
    functions = {"cuBLASLt": partial(torch._scaled_mm, out_dtype=torch.bfloat16), "smalti": ops.scaled_matmul}
    for size in 4096, 8192:
        left, right = (random(size, size).to(torch.float8_e4m3fn) for _ in range(2))
        blocks = size // 128
        for label, shapes in {"blocks": ((blocks, size), (blocks, blocks)), "rows": ((1, size), (size, 1))}.items():
            scales = [(torch.rand(shape, device="cuda") + 0.5).T for shape in shapes]
            calls = {who: partial(function, left, right.T, *scales) for who, function in functions.items()}
            yield Race(f"scaled_matmul {size}³ by {label}", 2 * size**3, "TFLOP/s", calls)


def cudnn(*inputs: Tensor, **options: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return functional.scaled_dot_product_attention(*inputs, **options)


def attention() -> Iterator[Race]:
    cases = (4, 16, 16, 4096, 128), (4, 32, 32, 4096, 64), (4, 32, 8, 2048, 64), (4, 8, 8, 4096, 256)
    for batch, heads, shared, length, width in cases:
        inputs = [random(batch, length, count, width).transpose(1, 2) for count in (heads, shared, shared)]
        for causal in [False, True][heads != shared :]:
            options = {"is_causal": causal, "enable_gqa": heads != shared}
            peer = ("cuDNN", cudnn) if width <= 128 else ("torch", functional.scaled_dot_product_attention)
            functions = {who: partial(function, **options) for who, function in (peer, ("smalti", ops.attention))}
            work = 4 * batch * heads * length**2 * width / (1 + causal)
            name = f"attention {batch}x{heads}/{shared}x{length}x{width}{' causal' * causal}"
            yield from both_passes(name, (work, 2.5 * work), "TFLOP/s", functions, *inputs)


def _decoded(query: Tensor, keys: Tensor, values: Tensor, table: Tensor) -> Tensor:
    gathered = [cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values)]
    grouped = query.unflatten(1, (keys.shape[2], -1))
    return functional.scaled_dot_product_attention(grouped, *gathered).flatten(1, 2)


def decode() -> Iterator[Race]:
    """The copy reads half as many bytes, and writes as many again."""
    for batch, length, page, width in (8, 16384, 16, 128), (1, 131072, 256, 128), (32, 8192, 16, 64):
        query, pages = random(batch, 32, width), batch * length // page
        keys, values = random(2, pages, page, 8, width)
        table, lengths = torch.randperm(pages, device="cuda").int().view(batch, -1), torch.full((batch,), length)
        ours = partial(ops.decode_attention, query, keys, values, table, lengths.to("cuda", torch.int32))
        calls = {COPY: partial(torch.empty_like(keys).copy_, keys), "smalti": ours}
        name = f"decode_attention {batch}x32/8x{length}x{width}, pages of {page}"
        yield Race(name, 2 * keys.nbytes, "GB/s", calls, partial(_decoded, query, keys, values, table))


def _row_races(name: str, traffic: tuple[int, int], stock: Any, ours: Any, *inputs: Tensor) -> Iterator[Race]:
    """`traffic` is how many tensors like the first input each pass must move."""
    functions = {"torch.compile": torch.compile(stock, dynamic=False), "smalti": ours}
    works = traffic[0] * inputs[0].nbytes, traffic[1] * inputs[0].nbytes
    yield from both_passes(f"{name} {'x'.join(map(str, inputs[0].shape))}", works, "GB/s", functions, *inputs)


def norms() -> Iterator[Race]:
    for count, width in (16384, 8192), (32768, 2048):
        values, gain, bias = random(count, width), random(width), random(width)
        pair = [lambda x, w, each=each: each.rms_norm(x, w.shape, w, 1e-5) for each in (functional, ops)]
        yield from _row_races("rms_norm", (2, 3), *pair, values, gain)
        pair = [lambda x, w, b, each=each: each.layer_norm(x, w.shape, w, b) for each in (functional, ops)]
        yield from _row_races("layer_norm", (2, 3), *pair, values, gain, bias)


def exponentials() -> Iterator[Race]:
    for shape in (16384, 8192), (32768, 2048):
        yield from _row_races("softmax", (2, 3), lambda x: x.softmax(-1), ops.softmax, random(*shape))
    labels = torch.randint(128256, (4096,), device="cuda")
    pair = [lambda x, each=each: each.cross_entropy(x, labels, reduction="none") for each in (functional, ops)]
    yield from _row_races("cross_entropy", (1, 2), *pair, random(4096, 128256))


def pointwise() -> Iterator[Race]:
    gate, up = random(2, 8192, 8192)
    yield from _row_races("swiglu", (3, 5), lambda gate, up: functional.silu(gate) * up, ops.swiglu, gate, up)
    cos, sin = random(2, 4096, 128)

    def turn(values: Tensor) -> Tensor:
        first, second = values.chunk(2, -1)
        return values * cos + torch.cat([-second, first], -1) * sin

    values = random(4, 4096, 32, 128).transpose(1, 2)
    yield from _row_races("rotary", (2, 2), turn, lambda x: ops.rotary(x, cos, sin), values)


GROUPS = {group.__name__: group for group in (products, fp8, attention, decode, norms, exponentials, pointwise)}


def difference(race: Race, name: str = "smalti") -> float:
    """The largest relative distance between one of smalti's results and the peer's."""
    calls = race.contenders[name], race.answer or next(iter(race.contenders.values()))
    ours, theirs = ([result] if isinstance(result := call(), Tensor) else result for call in calls)
    pairs = zip(ours, theirs, strict=True)
    return max(
        float(((a - b).norm(dtype=torch.float32) / b.norm(dtype=torch.float32)).nan_to_num(math.inf)) for a, b in pairs
    )


def report(race: Race, rounds: int = 9) -> bool:
    """Print a line, and say whether the results agreed."""
    distance = difference(race)
    laps = {who: timing.gpu_lap(lambda _, call=call: call()) for who, call in race.contenders.items()}
    (peer, theirs), (_, ours) = timing.race(laps, rounds, lambda _: None).items()
    rate = race.work / ours / (1e12 if race.unit == "TFLOP/s" else 1e9)
    verdict = f"{theirs / ours:.3f} of {peer}" if distance < TOLERANCE else f"WRONG by {distance:.3g}"
    print(f"{race.name:56} {ours * 1e6:8.1f} µs {rate:6.0f} {race.unit:8} {verdict}", flush=True)
    return distance < TOLERANCE


def prepare() -> None:
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    torch._functorch.config.donated_buffer = False  # each backward pass runs many times
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"there is no group {unknown.pop()!r}: choose from {', '.join(GROUPS)}")
    prepare()
    verdicts = [report(race) for name in sys.argv[1:] or GROUPS for race in GROUPS[name]()]
    sys.exit(not all(verdicts))
