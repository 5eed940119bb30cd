"""Random expressions, whose values are whole numbers that any signed dtype of 16 bits or more holds exactly."""

from dataclasses import dataclass

from fuzz import tensors
from fuzz.writer import SMALL, is_float

_EXACT = 256  # bfloat16 holds every whole number up to here
_FLOATS = ("float32", "float16", "bfloat16", "float64")

# Each gets one of nine arguments, and no result lies so near a whole number that its last bits could matter.
ARGUMENT = "T.float32({}) * 0.1 + 0.47"
ROUNDED = "T.int32({} * 8 + 0.113)"
_OF_ONE = "exp exp2 exp10 expm1 log log2 log10 log1p sqrt rsqrt sigmoid erf sin cos tan asin acos atan sinh cosh tanh"
FUNCTIONS = [f"T.{name}({{}})" for name in _OF_ONE.split()]
FUNCTIONS += ["T.pow({}, 1.5)", "T.atan2({}, 0.7)", "T.fmod({}, 0.3)"]

# A template, and the bound of its result for operands within SMALL.
_OF_INTEGERS = {
    "({} ^ {})": 8,
    "({} & {})": 8,
    "({} | {})": 8,
    "(~{} + {})": 9,
    "({} << ({} & 3))": 32,
    "({} * 9 >> ({} & 3))": 36,
    "({} * 7 // ({} + 5))": 28,
    "({} * 7 % ({} - 5))": 9,
    "T.int32(T.int16({} * 7) % T.int16({} - 5))": 9,
    "T.int32(T.uint32({}) % T.uint32({} + 5))": 9,
    "T.truncdiv({} * 7, {} - 5)": 28,
    "T.truncmod({} * 7, {} + 5)": 9,
    "(T.popcount({}) + T.clz({}))": 64,
}
_OF_FLOATS = {
    **{f"T.{name}({{}} * 0.5 + {{}})": 6 for name in ("floor", "ceil", "trunc", "round")},
    "T.round({} * 8 / ({} * 2 + 9))": 32,
    "T.copysign({}, {} + 0.5)": 4,
    "T.fma({}, {}, 3.0)": 19,
    "T.ieee_add(T.ieee_mul({}, 3.0), T.ieee_sub(T.ieee_fdiv({}, 0.5), 1.0))": 21,
    "(T.reinterpret({} + 5, T.int32) >> 23 & 7 ^ T.int32({}))": 8,
    **{f"T.int32(T.{name}({{}} / {{}}))": 1 for name in ("isnan", "isinf", "isfinite")},
}


@dataclass(frozen=True)
class Number:
    text: str
    bound: float

    def __str__(self):
        return self.text


def narrowed(number, bound=SMALL):
    return number if number.bound <= bound else Number(f"(T.int32({number}) % 9 - 4)", SMALL)


def element(tile, *point):
    text = tile.at(*point)
    if tile.wide:
        return narrowed(Number(text, float("inf")))
    return Number(f"T.float32({text})" if "float8" in tile.dtype else text, SMALL)


def stored(number, tile):
    """The number as the tile may hold it."""
    if not tile.wide:
        return narrowed(number)
    return number if is_float(tile.dtype) else f"T.int32({number}) * 40503"


class Expressions:
    """Expressions of the `points`: (name, extent) pairs. `target` may only be read at the element being written."""

    def __init__(self, w, points, tiles, target=None):
        self.w, self.points, self.tiles, self.target = w, points, tiles, target
        self.leaves = []

    def number(self, depth=2):
        w = self.w
        if not depth or not w.chance(75):
            return w.choices.together(self._leaf)
        kind = w.weighted({"sum": 5, "product": 3, "extreme": 2, "select": 2, "sign": 1, "cast": 1, "other": 6})
        left = self.number(depth - 1)
        if kind == "sign":
            return Number(w.pick(("(-{})", "T.abs({})")).format(left), left.bound)
        if kind == "cast":
            return Number(f"T.{w.pick((*_FLOATS, 'int16', 'int64'))}({left})", left.bound)
        right = self.number(depth - 1)
        if kind == "sum":
            left, right = narrowed(left, _EXACT / 2), narrowed(right, _EXACT / 2)
            return Number(f"({left} {w.pick('+-')} {right})", left.bound + right.bound)
        if kind == "product":
            left, right = narrowed(left, 16), narrowed(right, 16)
            return Number(f"({left} * {right})", left.bound * right.bound)
        if kind == "extreme":
            return Number(f"T.{w.pick(('max', 'min'))}({left}, {right})", max(left.bound, right.bound))
        if kind == "select":
            return Number(f"T.if_then_else({self.condition(0)}, {left}, {right})", max(left.bound, right.bound))
        return self.function(left, right)

    def function(self, left, right):
        w, left, right = self.w, narrowed(left), narrowed(right)
        if w.chance(48):
            result = ROUNDED.format(w.pick(FUNCTIONS).format(ARGUMENT.format(left)))
            return Number(f"({result} + {right})", 70)
        table, dtype = (_OF_FLOATS, "float32") if w.chance(50) else (_OF_INTEGERS, "int32")
        template = w.pick(list(table))
        return Number(template.format(f"T.{dtype}({left})", f"T.{dtype}({right})"), table[template])

    def condition(self, depth=1):
        w = self.w
        if depth and w.chance(30):
            joint = w.pick(("and", "or", "and not"))
            return f"({self.condition(depth - 1)} {joint} {self.condition(depth - 1)})"
        relation = w.pick(("<", ">=", "<=", "==", "!=", ">"))
        if w.chance(50) or not self.points:
            return f"{self._leaf()} {relation} {self._leaf()}"
        if w.chance(20):
            return f"{self.index()} {relation} {self.index(1)}"
        name, extent = w.pick(self.points)
        if w.indices and w.chance(50):
            index = w.pick(w.indices)
            name, extent = f"{index} * {extent} + {name}", extent * index.count
        limit = w.pick(self.points)[0] if w.chance(25) else extent * w.between(1, 8) // 8 - w.pick((0, 1, 3))
        return f"{name} {relation} {limit}"

    def _leaf(self):
        w = self.w
        kind = w.weighted({"tile": 10, "known": 3, "index": 2, "constant": 1, "global": 1})
        if kind == "known" and self.leaves:
            return w.pick(self.leaves)
        tiles = [tile for tile in self.tiles if not self.target or tile.name != self.target.name]
        if kind in ("tile", "known") and tiles:
            tile = w.read(w.pick(tiles))
            return element(tile, *self.subscripts(tile.shape))
        if kind == "global":
            return Number(tensors.input_element(w, self.points), SMALL)
        if kind == "constant":
            return Number(f"T.int32({w.between(0, 8) - 4})", SMALL)
        return narrowed(Number(self.index(), float("inf")))

    def index(self, depth=2):
        """Integer arithmetic on points and indices, of the kind that the compiler simplifies. It may be negative."""
        w = self.w
        if not depth or not w.chance(85):
            return str(w.pick([*(name for name, _ in self.points[::-1]), *w.indices]))
        forms = ("({0} + {1})", "({0} * {2} + {1})", "({0} - {1})", "({0} - {2})", "({2} - {0})", "({0} // {2})")
        forms += ("({0} % {2})", "T.min({0}, {2})", "T.max({0}, {2})", "({0} * {1} % 64)", "({0} & {2})", "({0} >> 1)")
        return w.pick(forms).format(self.index(depth - 1), self.index(depth - 1), w.pick((2, 4, 8, 3, 16, 7, 32, 1)))

    def subscripts(self, shape):
        """Indices within a shape: mostly the points of the same extents, in order."""
        w, free, chosen = self.w, list(self.points), []
        for extent in shape:
            alike = [point for point in free if point[1] == extent]
            if alike and not w.chance(12):
                point = alike[-1] if w.chance(30 if len(shape) == 1 else 5) else alike[0]
                free.remove(point)
                chosen.append(point[0])
            else:
                chosen.append(self._subscript(extent))
        return chosen

    def _subscript(self, extent):
        w = self.w
        if not self.points or w.chance(20):
            return w.position(extent)
        name, _ = w.pick(self.points)
        if w.chance(12):
            return f"T.int32({tensors.input_element(w, self.points)}) % {extent}"
        if w.chance(25):
            return f"{self.index()} % {extent}"
        forms = ("{}", "{} // 2", "({} + 1)", "{} * 2", "{} // 8", "(-1 - {})", "({} ^ 1)")
        return f"{w.pick(forms).format(name)} % {extent}"
