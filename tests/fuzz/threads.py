"""Random code that each thread runs for itself."""

import math

from fuzz import tensors, tiles
from fuzz.expressions import Expressions, Number, narrowed, stored
from fuzz.writer import SMALL


def per_thread(w):
    """A variable in each thread goes through a few changes, and then into an output."""
    readable = [tiles.some(w, scope=None if w.chance(25) else "shared") for _ in range(w.between(1, 2))]
    code = _Code(w, Expressions(w, [(w.thread, w.threads)], readable))
    for _ in range(w.between(1, 3)):
        w.choices.together(code.step)
    w.write(f"{tensors.output_element(w, code.expressions.points, 'int32')} = {code.name}")


class _Code:
    def __init__(self, w, expressions):
        self.w, self.expressions, self.name = w, expressions, w.name("mine")
        w.write(f"{self.name} = T.alloc_var(T.int32, {expressions.number(1)})")
        expressions.leaves += [narrowed(Number(self.name, float("inf")))]

    def step(self, diverged=False):
        w = self.w
        warps = int("warps" in w.can and w.threads % 32 == 0 and not diverged)
        kinds = {self.mix: 2, self.scatter: 4, self.branch: 3 * (not diverged), self.loop: 2, self.local: 1}
        w.weighted(kinds | {self.shuffle: 2 * warps, self.vote: warps, self.atomic: 3, self.check: 1})()

    def mix(self, value=None):
        self.w.write(f"{self.name} = {self.name} * 3 + T.int32({value or self.expressions.number(1)})")

    def scatter(self):
        """Each of some threads writes its own element of a tile, which others may read next."""
        w, value = self.w, self.w.name("value")
        tile = w.pick(self.expressions.tiles)
        count = math.prod(tile.shape)
        flat = w.pick(("{}", f"({count - 1} - {{}})", f"(({{}} + 5) % {count})")).format(w.thread)
        point = [f"{flat} // {math.prod(tile.shape[dim + 1 :])} % {extent}" for dim, extent in enumerate(tile.shape)]
        w.write(f"{value} = {stored(self.expressions.number(1), tile)}")
        with w.indented(f"if {w.thread} < {min(count, w.pick((w.threads, 32, 48, 1)))}:"):
            w.write(f"{tile.at(*point)} = {value}")
        w.wrote(tile)
        if w.chance(60):
            self.mix()

    def branch(self):
        for header in (f"if {self.expressions.condition()}:", "else:")[: self.w.between(1, 2)]:
            with self.w.indented(header):
                self.step(diverged=True)

    def loop(self):
        w = self.w
        count, is_while = w.pick((3, f"{w.thread} % 3", f"{self.name} & 3")), w.chance(30)
        if is_while:
            w.write(f"{(left := w.name('left'))} = T.alloc_var(T.int32, {count})")
        with w.indented(f"while {left} > 0:" if is_while else f"for r in T.serial({count}):"):
            w.write(*[f"r = {left}; {left} -= 1"] if is_while else [])
            if w.chance(40):
                w.write(f"if {self.expressions.condition(0)}:", f"    {w.pick(('break', 'continue'))}")
            self.mix(f"r + {self.expressions.number(1)}")
            if w.chance(50):
                self.scatter()

    def local(self):
        w, name, count = self.w, self.w.name("l"), self.w.pick((4, 8, 2, 3))
        dtype = w.pick(("float32", "float16", "int8"))
        source = w.tensor("source", [w.threads * count - w.pick((0, 0, 1, 5)) * (w.threads > 2)], dtype)
        w.write(f"{name} = T.alloc_local(({count},), T.{dtype})")
        with w.indented(f"for r in T.{w.pick(('vectorized', 'unroll', 'serial'))}({count}):"):
            w.write(f"{name}[r] = {source}[{w.thread} * {count} + r]")
        self.mix(Number(f"{name}[{w.pick((0, count - 1, f'{self.name} % {count}'))}]", SMALL))

    def shuffle(self):
        w = self.w
        form = w.pick(("xor", "down", "up", "sync"))
        call = f"T.shfl_{form}({self.name}, {w.between(1, 7)}{w.pick(('', ', width=8'))})"
        self.mix(f"T.warp_reduce_{w.pick(('sum', 'max'))}({self.name})" if w.chance(25) else call)

    def vote(self):
        self.mix(f"T.{self.w.pick(('any', 'all', 'ballot'))}_sync({self.expressions.condition(0)})")

    def atomic(self):
        w = self.w
        if w.chance(40):
            operation = w.pick(("add", "and", "or", "xor"))
            w.write(f"T.atomic_{operation}({w.tensor('out', [3], 'int32')}[{w.thread} % 4], {self.name})")
            return
        own = tensors.output_element(w, self.expressions.points, "int32")
        forms = [
            "add({}, {}, return_prev=True)",
            "exchange({}, {})",
            "cas({}, 1, {})",
            "load({}) + {}",
            "store({}, {})",
        ]
        call = "T.atomic_" + w.pick(forms).format(own, self.name)
        w.write(call) if "store" in call else self.mix(call)

    def check(self):
        self.w.write(f"assert {narrowed(self.expressions.number(0))} <= {SMALL}")
