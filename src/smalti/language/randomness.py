"""Random numbers from Philox 4x32-10, numbered as cuRAND numbers them."""

import math
from dataclasses import dataclass

from smalti.ir import index
from smalti.ir.dtypes import UINT32, UINT64
from smalti.language import arithmetic, buffers, memory, scalars, tracer
from smalti.language.branches import Branch
from smalti.language.buffers import Slice, Tile
from smalti.language.scalars import Number, Value, bind, cast
from smalti.language.tracer import fail

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
_GENERATORS = "curandStatePhilox4_32_10_t", "curandStateXORWOW_t", "curandStateMRG32k3a_t"  # Philox serves for all


@dataclass(frozen=True)
class _Generator:
    """Each thread's place in its own sequence. One block of the cipher gives four numbers."""

    seed: Slice
    sequence: Slice
    position: Slice
    is_fresh: Slice
    words: Tile


def rng_init(seed: Number, seq: Number = None, off: Number = 0, generator: str = "curandStatePhilox4_32_10_t") -> None:
    """Start this thread at number `off` of sequence `seq`. By default each thread of the grid has its own sequence."""
    tracer.choose("generator", generator, dict.fromkeys(_GENERATORS))
    launch = tracer.launch()
    if seq is None:
        threads = math.prod(launch.threads)
        seq = Value(index.flatten((*launch.blocks[::-1], launch.thread), (*launch.grid[::-1], threads)))
    if launch.generator is None:
        key, sequence, position = (
            buffers.temporary(f"random_{name}", UINT64) for name in ("seed", "sequence", "position")
        )
        words = memory.alloc_local(4, UINT32)
        words.take_name("random_words")
        launch.generator = _Generator(key, sequence, position, buffers.temporary("random_is_fresh", UINT32), words)
    state = launch.generator
    for variable, value in (state.seed, seed), (state.sequence, seq), (state.position, off), (state.is_fresh, 1):
        variable.store(value)


def _halves(wide: Value) -> tuple[Value, Value]:
    wide = bind(wide, "wide")
    return cast(wide, UINT32), cast(wide >> 32, UINT32)


def _philox(counter: list[Value], key: list[Value]) -> list[Value]:
    for _ in range(_ROUNDS):
        (low, high), (other_low, other_high) = (
            _halves(cast(word, UINT64) * cast(factor, UINT64))
            for word, factor in zip(counter[::2], _MULTIPLIERS, strict=True)
        )
        counter = [other_high ^ counter[1] ^ key[0], other_low, high ^ counter[3] ^ key[1], low]
        key = [bind(word + cast(step, UINT32), "key") for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def rng_rand() -> Value:
    """The thread's next uint32."""
    state = tracer.launch().generator or fail("no generator has been started", "Call T.rng_init(seed) first.")
    position = bind(state.position.load(), "position")
    slot = bind(cast(position & 3, "int32"), "slot")
    refill = Branch((slot == 0) | (state.is_fresh.load() != 0))
    refill.then()
    counter = [*_halves(position >> 2), *_halves(state.sequence.load())]
    for place, word in enumerate(_philox(counter, list(_halves(state.seed.load())))):
        state.words[place] = word
    refill.end()
    state.position.store(position + 1)
    state.is_fresh.store(0)
    result = state.words[3]
    for place in (2, 1, 0):
        result = scalars.select(slot == place, state.words[place], result)
    return bind(result, "random")


def _uniform(bit: int) -> Value:
    if bit == 32:
        return cast(rng_rand(), "float32") * 2.0**-32 + 2.0**-33
    bits = cast(rng_rand(), UINT64) ^ cast(rng_rand(), UINT64) << 21
    return cast(bits, "float64") * 2.0**-53 + 2.0**-54


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """The thread's next float: uniform on (0, 1], or normal."""
    tracer.choose("width", bit, {32: None, 64: None})
    if not tracer.choose("distribution", dist, {"uniform": False, "normal": True}):
        return _uniform(bit)
    log, sqrt, sin = map(arithmetic.of_floats, ("log", "sqrt", "sin"))
    return sqrt(log(_uniform(bit)) * -2.0) * sin(_uniform(bit) * math.tau)
