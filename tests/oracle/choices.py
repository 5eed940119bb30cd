"""Random chains of integer min, max, compare and select on loaded data, with NumPy as their oracle.

Assemblers fuse such chains into single instructions, and have got that wrong. What they fuse depends on which steps
have a second use, so a chain stores only some of its steps.
"""

import operator
import random
from typing import NamedTuple

import numpy as np

import smalti.language as T

LANES = 512
LOADS = 3
CHAINS = 48
DTYPES = ("int32",) * 3 + ("uint16",) + ("int32",) * 3 + ("uint32", "int64", "int16", "int8", "uint8")
CONSTANTS = (0, 1, 4, 64, -1)
_ORDERS = ("lt", "le", "gt", "ge")
_EXTREMES = ("min", "max", "min", "max", "select", "branch")


class Step(NamedTuple):
    """`operands` are positions among the loads, the constants and the earlier steps.

    A "select" or a "branch" gives its third operand if `relation` holds between the first two, and else its fourth.
    """

    kind: str
    relation: str
    operands: tuple[int, ...]
    is_stored: bool


def _chain(draw):
    """Each step takes the one before it. Half of the chains start as a clamp at zero, in one of its spellings."""
    given, zero = LOADS + len(CONSTANTS), LOADS + CONSTANTS.index(0)
    if draw.random() < 0.5:
        kinds, others = draw.choices(_EXTREMES, k=2), draw.sample((zero, draw.randrange(1, given)), 2)
    else:
        kinds = draw.choices((*_EXTREMES, "add", "sub", "neg", "abs"), k=draw.randint(1, 4))
        others = draw.choices(range(given), k=len(kinds))
    relations = draw.choices(_ORDERS, k=len(kinds))
    kinds.append(draw.choice(("compare", "compare", "select", "branch", "count")))
    others.append(draw.choice((0, *others)))
    relations.append(draw.choice(("eq",) * 4 + ("ne", *_ORDERS)))
    steps, latest = [], 0
    for kind, relation, other in zip(kinds, relations, others, strict=True):
        is_last, pair = len(steps) == len(kinds) - 1, draw.sample((latest, other), 2)
        sides = draw.sample(range(given) if is_last else pair, 2)
        steps.append(Step(kind, relation, (*pair, *sides), is_last or draw.random() < 0.5))
        latest = given + len(steps) - 1
    return steps


def trial(seed):
    """A dtype, chains, and the numbers that they load, which lie around the constants and the dtype's limits."""
    draw, dtype = random.Random(seed), DTYPES[seed % len(DTYPES)]
    limits = np.iinfo(dtype)
    numbers = [-70, -2, -1, 0, 1, 2, 4, 5, 63, 64, 65, 100, limits.min, limits.max]
    pool = np.array([number % (1 << 64) for number in numbers], np.uint64).astype(dtype)
    return (
        dtype,
        [_chain(draw) for _ in range(CHAINS)],
        np.random.default_rng(seed).choice(pool, (CHAINS, LOADS, LANES)),
    )


_ON_ARRAYS = {"min": np.minimum, "max": np.maximum, "add": np.add, "sub": np.subtract}


def expected(dtype, chains, loaded):
    """For each stored step, its chain and its values."""
    for chain, rows in zip(chains, loaded, strict=True):
        known = [*rows, *(np.full(LANES, constant).astype(dtype) for constant in CONSTANTS)]
        for step in chain:
            a, b, c, d = (known[position] for position in step.operands)
            holds = getattr(operator, step.relation)(a, b)
            results = {"neg": -a, "abs": abs(a), "compare": holds, "count": (1 << a.clip(0, 4)) - 1}
            results |= {name: function(a, b) for name, function in _ON_ARRAYS.items()}
            known.append(results.get(step.kind, np.where(holds, c, d)).astype(dtype))
            if step.is_stored:
                yield chain, known[-1]


@T.macro
def _traced(dtype, step, a, b, c, d):
    holds = getattr(operator, step.relation)(a, b)
    if step.kind == "branch":
        chosen = T.alloc_var(dtype, d)
        if holds:
            chosen = c
        return chosen
    if step.kind == "count":
        bits = T.alloc_var(dtype)
        for _ in range(T.max(0, T.min(a, 4))):
            bits = bits * 2 + 1
        return bits
    if step.kind in ("min", "max"):
        return getattr(T, step.kind)(a, b)
    if step.kind in ("add", "sub"):
        return getattr(operator, step.kind)(a, b)
    if step.kind in ("neg", "abs"):
        return getattr(operator, step.kind)(a)
    return holds if step.kind == "compare" else T.if_then_else(holds, c, d)


def program(dtype, chains):
    rows = sum(step.is_stored for chain in chains for step in chain)

    @T.prim_func
    def choices(loaded: T.Tensor((CHAINS, LOADS, LANES), dtype), out: T.Tensor((rows, LANES), dtype)):
        with T.Kernel(LANES // 128, threads=128) as block:
            lane, row = block * 128 + T.get_thread_binding(), 0
            for number, chain in enumerate(chains):
                known = [loaded[number, load, lane] for load in range(LOADS)]
                known += [T.cast(constant, dtype) for constant in CONSTANTS]
                for step in chain:
                    result = T.cast(_traced(dtype, step, *[known[position] for position in step.operands]), dtype)
                    known.append(result)
                    if step.is_stored:
                        out[row, lane] = result
                        row += 1

    return choices


def mistakes(target, seed):
    """The chains that a target gets wrong."""
    dtype, chains, loaded = trial(seed)
    rows = zip(target.run(program(dtype, chains), loaded), expected(dtype, chains, loaded), strict=True)
    return [(dtype, chain) for got, (chain, wanted) in rows if not np.array_equal(got, wanted)]
