"""Random per-thread programs, with divergence and exchanges between threads, give what the interpreter gives."""

import random

import numpy as np
import pytest

import smalti
from smalti import ir
from smalti.ir import build, index, values
from smalti.ir.dtypes import INT32

BLOCKS, TABLE = 3, 50


class Writer:
    """No two threads write one element in one statement, so lockstep leaves only one result."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.threads = self.random.choice([8, 13, 32, 64])
        self.thread, self.block = ir.Var.ranging("thread", self.threads), ir.Var.ranging("block", BLOCKS)
        self.table = build.allocate("table", INT32, (TABLE,), "global")
        self.out = build.allocate("out", INT32, (BLOCKS, 5, self.threads), "global")
        self.shared = [build.allocate(name, INT32, (self.threads,), "shared") for name in ("first", "second")]
        self.scalars = [build.allocate(name, INT32, (), "local") for name in ("a", "b")]
        self.array = build.allocate("array", INT32, (3,), "local")
        self.even = build.allocate("even", INT32, (), "local")

    def program(self):
        thread, everything = self.thread, (*self.shared, *self.scalars)
        start = [build.store(tile, (thread,), build.load(self.table, thread)) for tile in self.shared]
        start += [build.store(scalar, (), 1) for scalar in (*self.scalars, self.even)]
        start += [build.store(self.array, (slot,), slot) for slot in range(3)]
        results = [build.load(each, *[thread] * len(each.shape)) for each in everything]
        end = [build.store(self.out, (self.block, row, thread), result) for row, result in enumerate(results)]
        body = (*start, *self.body([self.block], depth=3, in_loop=False, count=8), *end)
        kernel = ir.Kernel("random", (index.lift(BLOCKS),), (self.block,), self.threads, thread, body)
        return ir.Program("random", (self.table, self.out), (kernel,))

    def value(self, names, depth=2, uniform=False):
        pick = self.random.choice

        def inner():
            return self.value(names, depth - 1, uniform)

        leaves = [lambda: index.lift(self.random.randrange(-3, 9)), lambda: build.load(self.even), lambda: self.block]
        if not uniform:
            leaves += [lambda: self.thread, lambda: pick(names), lambda: build.load(pick(self.scalars))]
        nodes = [
            lambda: values.apply(pick(["add", "sub", "xor", "mul", "max"]), (inner(), inner()), INT32),
            lambda: build.load(pick(self.shared), inner() % self.threads),
            lambda: build.load(self.table, inner()),
            lambda: values.select(self.condition(names, depth - 1, uniform), inner(), inner()),
        ]
        if not uniform:
            nodes += [
                lambda: build.load(pick(self.shared), self.place()),
                lambda: build.load(self.array, inner() % 3),
                lambda: build.load(self.out, self.block, 4, self.place()),
            ]
        return pick(nodes if depth and self.random.random() < 0.8 else leaves)()

    def condition(self, names, depth=1, uniform=False):
        if not uniform and self.random.random() < 0.3:
            return values.less(self.thread, self.random.randrange(1, self.threads))
        return values.less(self.value(names, depth, uniform) % 5, self.random.randrange(1, 5))

    def place(self):
        turned = (self.thread + self.random.randrange(self.threads)) % self.threads
        return self.random.choice([self.thread, self.thread, turned, self.threads - 1 - self.thread])

    def body(self, names, depth, in_loop, count=3):
        names = list(names)
        return tuple(each for _ in range(self.random.randint(1, count)) for each in self.step(names, depth, in_loop))

    def step(self, names, depth, in_loop):
        pick, value = self.random.choice, self.value(names)
        kinds = ["shared", "shared", "scalar", "array", "out", "let", "atomic", "even"]
        uniform = self.random.random() < 0.35
        match pick(kinds + ["jump"] * 2 * in_loop + ["return"] * (depth == 1) + ["if", "if", "for", "while"] * depth):
            case "shared":
                yield build.store(pick(self.shared), (self.place(),), value)
            case "scalar":
                yield build.store(pick(self.scalars), (), value)
            case "even":
                yield build.store(self.even, (), self.value(names, uniform=True))
            case "array":
                yield build.store(self.array, (self.value(names) % 3,), value)
            case "out":
                yield build.store(self.out, (self.block, 4, self.place() + pick([0, 0, 3, -2])), value)
            case "let":
                names.append(ir.Var.holding("named", value))
                yield ir.Let(names[-1], value)
            case "atomic":
                target = self.value(names) % self.threads
                yield ir.Atomic(pick(["add", "max"]), pick(self.shared), (target,), values.cast(value, INT32))
            case "jump":
                yield ir.If(self.condition(names, uniform=uniform), (ir.Jump(pick(["break", "continue"])),))
            case "return":
                yield ir.If(values.equal(value % 11, 0), (ir.Jump("return"),))
            case "if":
                otherwise = self.body(names, depth - 1, in_loop) if pick([True, False]) else ()
                yield ir.If(self.condition(names, uniform=uniform), self.body(names, depth - 1, in_loop), otherwise)
            case "for":
                steps = self.value(names, uniform=uniform) % pick([4, 11])
                stop = ir.Var.holding("stop", steps)
                var = ir.Var.ranging("step", stop)
                yield ir.Let(stop, steps)
                yield ir.For(var, index.lift(0), stop, self.body([*names, var], depth - 1, True))
            case "while":
                fuel = build.allocate("fuel", INT32, (), "local")
                burn = build.store(fuel, (), build.load(fuel) - 1)
                yield build.store(fuel, (), self.value(names, uniform=uniform) % 4)
                yield ir.While(values.less(0, build.load(fuel)), (burn, *self.body(names, depth - 1, True)))


@pytest.mark.parametrize("seed", range(16))
def test_threads_as_loops_keep_lockstep(seed):
    writer = Writer(seed)
    program = writer.program()
    table = np.random.default_rng(seed).integers(-20, 70, TABLE, np.int32)
    results = {target: np.full(writer.out.extents, -7, np.int32) for target in ("interpret", "cpu")}
    for target, out in results.items():
        smalti.compile(program, target=target)(table, out)
    np.testing.assert_array_equal(results["cpu"], results["interpret"], err_msg=ir.show(program))
