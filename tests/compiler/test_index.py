"""Index arithmetic is normalised as it is built. It must still mean what Python's integers mean."""

import itertools
import operator
import random

import pytest

from smalti.ir import Var, index, numeric, values

RANGES = (range(5), range(-3, 9), range(0, 40, 1))
VARS = [Var.ranging(name, each.stop, each.start) for name, each in zip("abc", RANGES, strict=True)]
POINTS = random.Random(0).sample(list(itertools.product(*RANGES)), 60)
BINARY = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (index.minimum, min), (index.maximum, max)]


def draw(rng, depth):
    """An expression, and its value at each of the points."""
    if not depth or rng.random() < 0.15:
        which = rng.randrange(4)
        number = rng.randrange(-9, 17)
        return (VARS[which], [p[which] for p in POINTS]) if which < 3 else (index.lift(number), [number] * len(POINTS))
    left, lefts = draw(rng, depth - 1)
    if rng.random() < 0.6:
        apply, by = rng.choice([operator.mul, operator.floordiv, operator.mod]), rng.choice([2, 3, 4, 6, 8, 16, -4])
        return apply(left, by), [apply(value, by) for value in lefts]
    (ours, plain), (right, rights) = rng.choice(BINARY), draw(rng, depth - 1)
    return ours(left, right), list(map(plain, lefts, rights))


def at_points(node):
    return [int(numeric.evaluate(node, dict(zip(VARS, point, strict=True)))) for point in POINTS]


@pytest.mark.parametrize("seed", range(4))
def test_values_bounds_and_divisors_are_kept(seed):
    rng = random.Random(seed)
    for _ in range(150):
        node, expected = draw(rng, 5)
        assert at_points(node) == expected, node
        assert node.low <= min(expected) and max(expected) <= node.high, node
        assert all(value % (index.divisor(node) or 1 << 62) == 0 for value in expected), node


@pytest.mark.parametrize("seed", range(4))
def test_comparisons_are_kept(seed):
    rng = random.Random(seed)
    for _ in range(100):
        (left, lefts), (right, rights) = draw(rng, 3), draw(rng, 3)
        assert at_points(values.less(left, right)) == list(map(operator.lt, lefts, rights)), (left, right)
        assert at_points(values.equal(left, right)) == list(map(operator.eq, lefts, rights)), (left, right)


def test_a_loop_index_is_proved_inside_a_dynamic_size():
    size = Var.ranging("size", 1 << 20)
    block, within = Var.ranging("block", size // 64), Var.ranging("i", 64)
    assert index.proves_ordered(block * 64 + within + 1, size)
    assert not index.proves_ordered(Var.ranging("block", index.ceildiv(size, 64)) * 64 + within + 1, size)


def test_an_index_widens_rather_than_wraps():
    row = Var.ranging("row", 1 << 20)
    assert (row * 2047).dtype.bits == 32
    assert (row * 4096).dtype.bits == 64
