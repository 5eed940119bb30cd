"""Warp reductions in random loops and branches, against a model in which a warp's lanes run in step."""

import random

import numpy as np
import pytest
from conformance.targets import BY_NAME

import smalti
import smalti.language as T

THREADS = 40
_HEAD = f"""\
import smalti.language as T
@T.prim_func
def program(A: T.Tensor({THREADS}, "int32"), Out: T.Tensor({THREADS}, "int32")):
    with T.Kernel(1, threads={THREADS}):
        t = T.get_thread_binding()
        x, k0 = A[t], 0
"""


def random_body(rng, depth=0, loops=0):
    """Statements as (kind, expression, body, otherwise). `k1` and `k2` count the steps of the loops."""
    for _ in range(rng.randint(2, 3)):
        number = f"({rng.choice(('x', 'x', 'A[3]'))} // {rng.randint(1, 5)} + k{loops})"
        kinds = ["sum"] + ["if", "if"] * (depth < 3) + ["for", "while"] * (depth < 2) + ["jump"] * bool(loops)
        kind = rng.choice(kinds if depth else ("for", "while", "sum"))
        if kind in ("for", "while"):
            yield kind, f"{number} % 4", list(random_body(rng, depth + 1, loops + 1)), []
        elif kind == "if":
            sides = [list(random_body(rng, depth + 1, loops)) for _ in range(rng.randint(1, 2))]
            yield kind, f"{number} % 3 != 0", sides[0], sides[-1] if sides[1:] else []
        elif kind == "jump":
            jump = rng.choice(("break", "continue") * 4 + ("T.thread_return()",))
            yield "if", f"{number} % 4 == 0", [(jump, "", [], [])], []
        else:
            yield kind, number, [], []


def lines(body, indent=" " * 8, loops=0):
    for kind, text, inner, otherwise in body:
        k, deeper = f"k{loops + 1}", indent + "    "
        heads = {
            "sum": [f"Out[t] += T.warp_reduce_sum({text})"],
            "if": [f"if {text}:"],
            "for": [f"for {k} in range(1, {text} + 1):"],
            "while": [f"w{k} = T.alloc_var('int32', 0)", f"while w{k} < {text}:", f"    w{k} += 1", f"    {k} = w{k}"],
        }
        yield from (indent + line for line in heads.get(kind, [kind]))
        yield from lines(inner, deeper, loops + (kind != "if"))
        if otherwise:
            yield indent + "else:"
            yield from lines(otherwise, deeper, loops)


def model(body, lanes, a, out, steps=(0,)):
    """Gives the lanes that reach the body's end, and those that jump, by how."""
    jumped = {"break": set(), "continue": set(), "T.thread_return()": set()}
    for kind, text, inner, otherwise in body:
        names = {"A": a, f"k{len(steps) - 1}": steps[-1]}
        value = {t: eval(text or "0", names, {"x": a[t]}) for t in lanes}
        if kind == "sum":
            out[list(lanes)] += sum(value.values())
        elif kind == "if":
            taken = {t for t in lanes if value[t]}
            for side, among in ((inner, taken), (otherwise, lanes - taken)):
                for how, gone in model(side, among, a, out, steps)[1].items():
                    jumped[how] |= gone
        elif kind in jumped:
            jumped[kind] |= lanes
        else:
            looping = lanes
            for step in range(1, 4):
                looping = {t for t in looping if step <= value[t]}
                left = model(inner, looping, a, out, (*steps, step))[1]
                looping -= left["break"] | left["T.thread_return()"]
                jumped["T.thread_return()"] |= left["T.thread_return()"]
        lanes = lanes.difference(*jumped.values())
    return lanes, jumped


def check(load, seed, target):
    body = list(random_body(random.Random(seed)))
    a = np.random.default_rng(seed).integers(0, 99, THREADS, np.int32)
    out, expected = np.zeros((2, THREADS), np.int32)
    for first in range(0, THREADS, 32):
        model(body, set(range(THREADS)[first : first + 32]), a, expected)
    BY_NAME[target].run(load(_HEAD + "\n".join(lines(body)))["program"], a, out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("seed", (1, 2))
def test_the_lanes_that_get_there_reduce_among_themselves(load, seed):
    check(load, seed, "interpret")


def test_a_while_on_values_that_all_lanes_load_needs_no_vote():
    @T.prim_func
    def rows(A: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=32):
            i = T.alloc_var("int32", 0)
            while i < A[63]:
                i += T.warp_reduce_sum(A[T.get_thread_binding()])
                if i == A[62]:
                    break

    assert not smalti.ir.walk.contains(rows.kernels[0].body, smalti.ir.Vote)


def test_a_vote_in_the_condition_of_a_loop_that_parts_lanes_is_refused():
    with pytest.raises(smalti.CompileError, match="only some lanes of a warp leave"):

        @T.prim_func
        def tail(A: T.Tensor(32, "int32")):
            with T.Kernel(1, threads=32):
                t = T.get_thread_binding()
                while T.any_sync(A[t] > 0):
                    A[t] -= 1
                    if A[t] == 5:
                        break
