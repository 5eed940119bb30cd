"""The race checker keeps a few stamps for each cell. On random kernels it agrees with one that forgets nothing."""

import numpy as np
import pytest
from simulate.thread_ir import BLOCK, THREAD, get, lift, local, program, put, run, shared, tensor, when

from smalti import KernelFault, ir
from smalti.ir import values

THREADS, CELLS, KERNELS = 96, 96, 150


def random_steps(random):
    """Accesses are (verb, threads, stride, offset); barriers are (verb, threads)."""
    for _ in range(random.integers(3, 9)):
        verb = random.choice(["read", "write", "block", "warp", "pair"], p=[0.34, 0.26, 0.12, 0.14, 0.14])
        first = int(random.integers(THREADS))
        if verb in ("read", "write"):
            threads = range(first, min(THREADS, first + int(random.choice([1, 3, 20, 96]))))
            yield verb, threads, int(random.choice([1, 1, 5] + [0, 48] * (verb == "read"))), int(random.integers(3))
        else:
            size = {"block": THREADS, "warp": 32, "pair": 64}[verb]
            first = min(first // 32 * 32, THREADS - size)
            yield verb, range(first, first + size)


def has_race(steps, blocks):
    """Each thread knows a set of accesses, and a barrier gives its threads the union of theirs."""
    accesses = []
    for _ in range(blocks):
        known = [set() for _ in range(THREADS)]
        for verb, threads, *where in steps:
            if not where:
                union = set().union(*(known[thread] for thread in threads))
                known[threads.start : threads.stop] = [set(union) for _ in threads]
            for thread in threads if where else ():
                cell = (thread * where[0] + where[1]) % CELLS
                for number, (other_verb, other_cell) in enumerate(accesses):
                    if cell == other_cell and "write" in (verb, other_verb) and number not in known[thread]:
                        return True
                known[thread].add(len(accesses))
                accesses.append((verb, cell))
    return False


def kernel(steps, cells, blocks):
    """Every write stores a value of its own, since writes that change nothing are let off."""
    held, body = local("held", "int32", 1), []
    for number, (verb, threads, *where) in enumerate(steps):
        cell = where and (THREAD * where[0] + where[1]) % CELLS
        if verb == "read":
            step = put(held, 0, get(cells, cell))
        elif verb == "write":
            step = put(cells, cell, (number * blocks + BLOCK) * THREADS + THREAD)
        elif verb == "pair":
            step = ir.Barrier(name=lift(1 + threads.start // 32), threads=64)
        else:
            step = ir.Barrier(verb)
        body.append(when(values.within(THREAD, threads.stop, threads.start), step))
    return program([cells] * (cells.scope == "global"), body, threads=THREADS, blocks=blocks)


@pytest.mark.parametrize(("make", "blocks"), [(shared, 1), (tensor, 1), (tensor, 3)])
def test_a_race_is_reported_exactly_where_there_is_one(make, blocks):
    outcomes = []
    for seed in range(KERNELS):
        steps = list(random_steps(np.random.default_rng(seed)))
        try:
            run(kernel(steps, make("cells", "int32", CELLS), blocks))
            outcomes.append(False)
        except KernelFault as fault:
            outcomes.append(fault.kind == "race")
        assert outcomes[-1] == has_race(steps, blocks), (seed, steps)
    assert all(outcomes.count(each) > KERNELS // 10 for each in (True, False))
