"""Decoding beside the speed of memory: python benchmarks/decoding.py [--stock] [PART ...]

Weights are random. A floor is the time of device copies that move as many bytes as must be read. `--stock` also times
transformers' compiled generation, which takes minutes to compile. The products need `pip install humming-kernels`.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad, scaled_dot_product_attention, silu

import smalti
import smalti.language as T
from smalti import ops
from smalti.profiler.timers import captured, gpu_time, wall_times

Call: TypeAlias = Callable[[], Any]
Report: TypeAlias = Callable[[], str]
"""Times a case whose kernels have been compiled and checked."""

NEW_TOKENS, PAGE, SPARE_PAGES, TOLERANCE = 128, 64, 512, 0.02
COLD_BYTES = 200 << 20  # calls go round inputs of so many bytes, which is more than L2 holds
SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"


def shape(kind: str, sizes: tuple[int, ...], head: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    return {
        "model_type": kind,
        "head_dim": head,
        "vocab_size": vocabulary,
        **dict(zip(SIZES, sizes, strict=True)),
    } | more


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "Llama 3.2 1B": shape("llama", (2048, 8192, 16, 32, 8), 64, 128256, tie_word_embeddings=True),
    "Llama 3.1 8B": shape("llama", (4096, 14336, 32, 32, 8), 128, 128256),
    "Qwen3-30B-A3B": shape("qwen3_moe", (2048, 6144, 48, 32, 4), 128, 151936, **EXPERTS),
    "SmolLM2-135M": shape("llama", (576, 1536, 30, 9, 3), 64, 49152),
    "Qwen2.5 0.5B": shape("qwen2", (896, 4864, 24, 14, 2), 64, 151936),
    "Qwen2.5 1.5B": shape("qwen2", (1536, 8960, 28, 12, 2), 128, 151936),
    "Llama 3.2 3B": shape("llama", (3072, 8192, 28, 24, 8), 128, 128256),
    "Qwen3 4B": shape("qwen3", (2560, 9728, 36, 32, 8), 128, 151936),
    "Mistral 7B": shape("mistral", (4096, 14336, 32, 32, 8), 128, 32000),
    "Qwen2.5 7B": shape("qwen2", (3584, 18944, 28, 28, 4), 128, 152064),
}
GENERATIONS = {  # the model, its format, the batch and the prompt
    "1b": ("Llama 3.2 1B", None, 1, 128),
    "8b": ("Llama 3.1 8B", None, 1, 128),
    "batch": ("Llama 3.1 8B", None, 32, 128),
    "context": ("Llama 3.1 8B", None, 1, 16384),
    "int4": ("Llama 3.1 8B", "int4", 1, 128),
    "experts": ("Qwen3-30B-A3B", None, 1, 128),
}
OTHERS, OTHER_BATCHES = list(MODELS)[3:], (1, 8, 64)
PLAIN: list[tuple[int, int, dict[str, Any]]] = [
    (1, 16, {"max_new_tokens": 1}),
    (1, 8192, {"max_new_tokens": 1}),
    (1, 1024, {"max_new_tokens": 16, "do_sample": True, "top_p": 0.9}),
    (256, 64, {"max_new_tokens": 8}),
    (1, 1024, {"max_new_tokens": 8, "num_beams": 2}),  # which is left to the stock loop
]
LAYER = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
SPREADS = {
    "1 x 128k": [131072],
    "32 x 4k": [4096] * 32,
    "512 x 256": [256] * 512,
    "one long, 63 short": [131072 - 63 * 64] + [64] * 63,
    "rising": [62 * item + 64 for item in range(64)],
}


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def distance(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def check(found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    assert distance(found, expected) < tolerance, f"a result is off by {distance(found, expected):.3g}"


def lap(calls: Sequence[Call]) -> Callable[[], float]:
    """A function that gives the microseconds of one call, in a graph of all."""
    replay = captured(calls)

    def microseconds() -> float:
        assert calls  # which keep their inputs alive
        return statistics.median([gpu_time(replay) for _ in range(6)][1:]) * 1e3 / len(calls)

    return microseconds


@cache
def copy_speed() -> float:
    """Bytes in a microsecond, read and written."""
    source, target = random(2, 1 << 30)  # in a graph, so large a copy would be far slower
    milliseconds = min(gpu_time(lambda: [target.copy_(source) for _ in range(8)]) for _ in range(3))
    return 16 * source.nbytes / (milliseconds * 1e3)


@cache
def random_model(name: str, format: str | None) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**MODELS[name], max_position_embeddings=32768, eos_token_id=None, pad_token_id=0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return ops.accelerate(model, quantize=format) if format else model


def bytes_for_a_token(model: Any, batch: int, context: int) -> float:
    config, layers = model.config, model.model.layers
    share = config.num_experts_per_tok / config.num_experts if config.model_type == "qwen3_moe" else 1
    weights = sum(each.nbytes * (share if ".experts." in name else 1) for name, each in layers.state_dict().items())
    cached = len(layers) * batch * context * 2 * config.num_key_value_heads * layers[0].self_attn.head_dim * 2
    return weights + model.lm_head.weight.nbytes + cached


def generation(
    name: str, format: str | None, batch: int, length: int, has_stock: bool = False, is_padded: bool = False
) -> Iterator[Report]:
    """If it `is_padded`, the prompts have from half of the length to all of it."""
    from transformers import StaticCache

    model = random_model(name, format)
    prompts = torch.randint(1, model.config.vocab_size, (batch, length), device="cuda")
    skipped = torch.arange(batch, device="cuda") * (length // 2 * is_padded) // batch
    mask = (torch.arange(length, device="cuda") >= skipped[:, None]).long()
    loops: dict[str, Callable[[], dict[str, Any]]] = {"smalti": lambda: {"custom_generate": ops.generate}}
    if has_stock and not format:
        torch.compiler.reset()  # or a second case would be compiled for any shape
        past = StaticCache(model.config, max_cache_len=length + NEW_TOKENS)  # with a new one, each call would capture
        loops["stock, compiled"] = lambda: past.reset() or {"past_key_values": past}

    def microseconds(options: Callable[[], dict[str, Any]], count: int) -> float:
        start = time.perf_counter()
        model.generate(prompts, attention_mask=mask, max_new_tokens=count, **options()).cpu()
        return (time.perf_counter() - start) * 1e6

    def report(loop: str) -> str:
        whole, first = (min(microseconds(loops[loop], count) for _ in range(2)) for count in (NEW_TOKENS, 1))
        each, later = whole / NEW_TOKENS, (whole - first) / (NEW_TOKENS - 1)
        floor = bytes_for_a_token(model, batch, int(mask.sum()) // batch + NEW_TOKENS // 2) / copy_speed()
        return (
            f"{name} {format or 'bfloat16'}, {batch} x {length}, {loop}: {each:.0f} µs a token, {floor / each:.3f} of "
            f"the floor of {floor:.0f}; the first takes {first:.0f}, and the others {later:.0f}, {floor / later:.2f}"
        )

    for loop, options in loops.items():
        microseconds(options, NEW_TOKENS)
        yield partial(report, loop)


def others() -> Iterator[Report]:
    """Other models' shapes, with padded batches."""
    for name in OTHERS:
        for batch in OTHER_BATCHES:
            yield from generation(name, None, batch, 128, is_padded=True)
        random_model.cache_clear()


@torch.no_grad()
def _distances(name: str) -> str:
    model, count = random_model(name, None), 16
    prompts = torch.randint(1, model.config.vocab_size, (1, 128), device="cuda")
    options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(prompts, attention_mask=torch.ones_like(prompts), custom_generate=ops.generate, **options)
    models = model, copy.deepcopy(model).float()
    stock, exact = (each(ours.sequences[:, :-1], logits_to_keep=count).logits for each in models)
    own, theirs = (distance(each, exact) for each in (torch.stack(ours.logits, 1), stock))
    return f"logits of {name} from float32's: {own:.4f}, and the stock model's {theirs:.4f}"


def logits() -> Iterator[Report]:
    return (partial(_distances, name) for name in list(MODELS)[:2])


def plain() -> Iterator[Report]:
    """`model.generate` as a user calls it, after `accelerate` and before."""
    stock = random_model("Llama 3.2 1B", None)
    models = ops.accelerate(copy.deepcopy(stock)), stock

    def report(batch: int, length: int, options: dict[str, Any], calls: list[Call]) -> str:
        ours, theirs = (min(wall_times(call, 2, wait=torch.cuda.synchronize)) for call in calls)
        return f"plain generate, {batch} x {length}, {options}: {ours:.1f} ms, {theirs / ours:.2f} of stock"

    for batch, length, options in PLAIN:
        prompts = torch.randint(1, stock.config.vocab_size, (batch, length), device="cuda")
        calls = [partial(each.generate, prompts, attention_mask=torch.ones_like(prompts), **options) for each in models]
        for call in calls:
            call()
        yield partial(report, batch, length, options, calls)


def humming(weight: Tensor) -> Any:
    from humming.layer import HummingLayer

    layer = HummingLayer(*weight.shape, weight_config={"dtype": "int4", "group_size": 128}, torch_dtype=weight.dtype)
    layer.cuda().load_from_unquantized(weight)
    layer.transform()
    return layer


def _for_rows(layer: Any, rows: Tensor) -> Call:
    """The kernel that Humming would choose. Left alone, it would first compile those for all other sizes too."""
    from humming.tune import get_heuristics_config

    table = get_heuristics_config(layer.humming_config)
    return partial(layer, rows, tuning_config=next(config for low, high, config in table if low < len(rows) <= high))


def products(counts: Sequence[int] = (1, 16, 64, 256, 4096)) -> Iterator[Report]:
    """The four int4 products of a layer of the 8B model, one after another."""
    weights = [random(*shape) for shape in LAYER * 2]
    quantized = [ops.quantize(each) for each in weights]
    layers = {
        "smalti": [partial(ops.quantized_matmul, weight=each) for each in quantized],
        "cuBLAS in bfloat16": [partial(torch.nn.functional.linear, weight=each) for each in weights],
    }
    theirs = [humming(each) for each in weights] if find_spec("humming") else []

    def report(count: int, laps: dict[str, Callable[[], float]]) -> str:
        ours, *times = [each() * len(LAYER) for each in laps.values()]
        peers = (f"{each / ours:.2f} of {name} ({each:.1f})" for name, each in zip([*laps][1:], times, strict=True))
        return f"int4 products of {count} rows: {ours:.1f} µs, {', '.join(peers)}"

    for count in counts:
        inputs = [random(count, each.shape[1]) for each in weights]
        calls = {name: list(map(partial, found, inputs)) for name, found in layers.items()}
        calls |= {"Humming": list(map(_for_rows, theirs, inputs))} if theirs else {}
        for at, (rows, weight) in enumerate(zip(inputs, quantized, strict=True)):
            check(calls["smalti"][at](), rows @ ops.dequantize(weight).T)
            for found in calls.values():
                check(found[at](), rows @ weights[at].T, 0.15)
        yield partial(report, count, {name: lap(found * (4 if count <= 256 else 1)) for name, found in calls.items()})


def _paged(lengths: list[int]) -> tuple[Call, Call, Call]:
    """Our call on pages in random order, the same with a wide table, and torch's on dense copies of equal sequences."""
    counts = [-(-length // PAGE) for length in lengths]
    query, caches = random(len(lengths), 32, 128), random(2, sum(counts), PAGE, 8, 128)
    table = torch.nn.utils.rnn.pad_sequence([*torch.randperm(sum(counts), device="cuda").split(counts)], True).int()
    tables, held = (table, pad(table, (0, SPARE_PAGES))), torch.tensor(lengths, device="cuda").int()
    ours, wide = (partial(ops.decode_attention, query, *caches, each, held) for each in tables)
    even = lengths.count(lengths[0])
    dense = caches[:, table[:even]].flatten(2, 3)[:, :, : lengths[0]].transpose(2, 3).contiguous()
    theirs = partial(scaled_dot_product_attention, query[:even, :, None], *dense, enable_gqa=True)
    for call in ours, wide:
        check(call()[:even], theirs()[:, :, 0])
    return ours, wide, theirs


def attention() -> Iterator[Report]:
    """32 query heads and 8 key heads of width 128."""

    def long(name: str, ours: Callable[[], float]) -> str:
        spent, floor = ours(), sum(SPREADS[name]) * 4096 / copy_speed()
        return f"decode_attention, {name}: {spent:.1f} µs, {floor / spent:.2f} of a copy"

    def short(batch: int, length: int, *laps: Callable[[], float]) -> str:
        ours, wide, theirs = (each() for each in laps)
        speeds = f"{theirs / ours:.2f} of torch's attention, and {theirs / wide:.2f} with a wide table"
        return f"decode_attention, {batch} x {length}: {ours:.1f} µs, {speeds}"

    for name, lengths in SPREADS.items():
        yield partial(long, name, lap([_paged(lengths)[0]] * 8))
    for batch, length in (1, 128), (1, 512), (1, 1024), (1, 2048), (1, 4096), (8, 128), (8, 1024), (32, 256):
        pairs = [_paged([length] * batch) for _ in range(min(48, -(-COLD_BYTES // (batch * length * 4096))))]
        yield partial(short, batch, length, *(lap(calls * (48 // len(calls))) for calls in zip(*pairs, strict=True)))


def _sorted_experts(rows: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """The same from torch's operators."""
    chosen, order = experts.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(down), device="cuda"), right=True).int()
    gate, up = grouped_mm(rows[order // experts.shape[1]], gate_up.mT, offs=ends).chunk(2, 1)
    results = grouped_mm(silu(gate) * up, down.mT, offs=ends)[order.argsort()]
    return (results.view(*experts.shape, -1) * weights[..., None].to(rows.dtype)).sum(1)


def mixture() -> Iterator[Report]:
    """A layer of Qwen3-30B-A3B's experts."""
    matrices = random(128, 1536, 2048) / 45, random(128, 2048, 768) / 28
    quantized = [ops.quantize(each) for each in matrices]

    def report(count: int, *laps: Callable[[], float]) -> str:
        ours, theirs, narrow = (each() for each in laps)
        return f"experts for {count} tokens: {ours:.1f} µs, {theirs / ours:.2f} of grouped_mm; in int4 {narrow:.1f}"

    for count in 1, 32, 512, 4096:
        rows, routings = random(count, 2048), [ops.route(random(count, 128), 8) for _ in range(8)]
        ways = (ops.mixture_of_experts, matrices), (_sorted_experts, matrices), (ops.mixture_of_experts, quantized)
        calls = [[partial(way, rows, *given, *routing) for routing in routings] for way, given in ways]
        check(calls[0][0](), calls[1][0]())
        check(calls[2][0](), _sorted_experts(rows, *map(ops.dequantize, quantized), *routings[0]))
        yield partial(report, count, *map(lap, calls))


def sampling() -> Iterator[Report]:
    def report(batch: int, options: dict[str, Any], ours: Callable[[], float]) -> str:
        return f"sample from {batch} x 128256, {options}: {ours():.1f} µs"

    for batch in 1, 32:
        inputs = random(batch, 128256) * 3, torch.rand(batch, device="cuda")
        for options in {"temperature": 0}, {}, {"top_k": 50}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}:
            call = partial(ops.sample, *inputs, **options)
            call()
            yield partial(report, batch, options, lap([call] * 16))


def small_layer(n: int, k: int) -> Any:
    """A user's kernel: relu(weight @ rows.T).T for 8 rows. It says nothing of dependent launches."""

    @T.prim_func
    def layer(
        rows: T.Tensor((8, k), "bfloat16"), weight: T.Tensor((n, k), "bfloat16"), out: T.Tensor((8, n), "bfloat16")
    ):
        with T.Kernel(n // 64, threads=128) as block:
            weight_tile, row_tile = T.alloc_shared((64, 128), "bfloat16"), T.alloc_shared((8, 128), "bfloat16")
            total = T.alloc_fragment((64, 8), "float32")
            T.clear(total)
            for step in T.Pipelined(k // 128, num_stages=4):
                T.copy(weight[block * 64, step * 128], weight_tile)
                T.copy(rows[0, step * 128], row_tile)
                T.gemm(weight_tile, row_tile, total, transpose_B=True)
            for i, j in T.Parallel(64, 8):
                out[j, block * 64 + i] = T.max(total[i, j], 0)

    return layer


def chain() -> Iterator[Report]:
    """64 such layers, each of which reads the one before."""

    def through(kernel: Any, rows: Tensor, weights: Tensor) -> Tensor:
        for weight in weights:
            rows = kernel(rows, weight)
        return rows

    def report(width: int, *laps: Callable[[], float]) -> str:
        overlapped, plain = (each() / 64 for each in laps)
        return f"a chain of {width} x {width} layers: {overlapped:.2f} µs each, and {plain:.2f} with no overlap"

    for width in 512, 2048:
        inputs = random(8, width), random(64, width, width) * (2 / width) ** 0.5
        switches = {}, {"smalti.dependent_launch": False}
        kernels = [smalti.compile(small_layer(width, width), out_idx=[-1], pass_configs=each) for each in switches]
        calls = [partial(through, kernel, *inputs) for kernel in kernels]
        assert torch.equal(*(call() for call in calls))
        yield partial(report, width, *(lap([call]) for call in calls))


def parts(has_stock: bool = False) -> dict[str, Callable[[], Iterator[Report]]]:
    generations = {name: partial(generation, *case, has_stock) for name, case in GENERATIONS.items()}
    named = others, logits, plain, products, attention, mixture, sampling, chain
    return generations | {each.__name__: each for each in named}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts()))
    parser.add_argument("--stock", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts()):
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(parts())}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copies at {copy_speed() / 1e3:.0f} GB/s")
    for name in arguments.parts or parts():
        for report in parts(arguments.stock)[name]():
            print(report(), flush=True)
        random_model.cache_clear()


if __name__ == "__main__":
    main()
