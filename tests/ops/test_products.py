import itertools

import pytest
import torch
from ops.checking import Place, assert_right
from torch.nn import functional

import smalti
from smalti import ops
from smalti.ops.programs import products, tilings
from smalti.ops.programs.common import EXACT

ACTIVATIONS = {
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


@pytest.mark.simulated("sm_90a", "sm_86")
def test_a_linear_layer_and_its_gradients(place):
    inputs = place.random(2, 75, 136), place.random(264, 136), place.random(264)
    place.compare(lambda x, weight, bias: ops.matmul(x, weight.T, bias=bias), functional.linear, *inputs)


@pytest.mark.parametrize("flip_right", [False, True])
@pytest.mark.parametrize("flip_left", [False, True])
def test_every_transposition_of_ragged_batches(place, flip_left, flip_right):
    left = place.random(2, 1, *((33, 51) if flip_left else (51, 33)), dtype=torch.float32)
    right = place.random(3, *((131, 33) if flip_right else (33, 131)), dtype=torch.float32)
    place.compare(
        lambda a, b: ops.matmul(a, b, transpose_input=flip_left, transpose_other=flip_right),
        lambda a, b: (a.mT if flip_left else a) @ (b.mT if flip_right else b),
        left,
        right,
    )


@pytest.mark.parametrize(
    ("left", "right"),
    [((9,), (9,)), ((9,), (2, 9, 5)), ((2, 5, 9), (9,)), ((0, 9), (9, 5)), ((5, 0), (0, 3)), ((0, 3, 9), (0, 9, 5))],
)
def test_vectors_and_empty_operands_follow_torch(place, left, right):
    inputs = (place.random(*shape, dtype=torch.float32) for shape in (left, right))
    place.compare(ops.matmul, torch.matmul, *inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(place, activation):
    inputs = [place.random(*shape, dtype=torch.float16) for shape in ((20, 16), (16, 24), (24,))]
    for gradients in False, True:
        place.compare(
            lambda a, b, bias: ops.matmul(a, b, bias=bias, activation=activation),
            lambda a, b, bias: ACTIVATIONS[activation](torch.addmm(bias, a, b)),
            *inputs,
            gradients=gradients,
        )


def spread(scales, shape):
    for axis, size in enumerate(shape):
        count = scales.shape[axis]
        scales = scales.repeat_interleave(1 if count == size else size if count == 1 else 128, axis)
    return scales[: shape[0], : shape[1]].double()


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize(("left_scales", "right_scales"), [((130, 3), (3, 3)), ((1, 1), (1, 272)), ((2, 1), (3, 272))])
def test_scaled_matmul(place, left_scales, right_scales):
    scaled(place, 130, 272, left_scales, right_scales)


@pytest.mark.gpu
@pytest.mark.parametrize("side", [2048, 3072])
def test_scaled_matmul_with_each_size_of_tile(side):
    scaled(Place("cuda"), side, side, (side // 128, 3), (3, side // 128))


def scaled(place, m, n, left_scales, right_scales):
    """Whole numbers and powers of two, which even the fp8 tensor cores' short accumulators sum exactly."""
    left, right = (place.random(rows, 336).mul(2).round().to(torch.float8_e4m3fn) for rows in (m, n))
    scales = [2 ** place.random(*shape[::-1], dtype=torch.float32).round().T for shape in (left_scales, right_scales)]
    exact = (left.double() * spread(scales[0], left.shape)) @ (right.T.double() * spread(scales[1], right.T.shape))
    assert torch.equal(ops.scaled_matmul(left, right.T, *scales), exact.bfloat16())


ENDS = [0, 131, 132, 132, 290]


def by_groups(left, right, ends):
    pieces = [left[start:end] @ matrix for start, end, matrix in zip([0, *ends], ends, right, strict=False)]
    return functional.pad(torch.cat(pieces), (0, 0, 0, len(left) - ends[-1]))


@pytest.mark.simulated("sm_90a", "sm_100a")
@pytest.mark.parametrize("ends", [ENDS, [70, 290]])
def test_grouped_matmul_with_empty_groups_and_spare_rows(place, ends):
    left, right = place.random(300, 72), place.random(len(ends), 40, 72).mT
    left[ends[-1] :] = torch.nan
    place.compare(
        lambda a, b: ops.grouped_matmul(a, b, offs=place.numbers(ends)),
        lambda a, b: by_groups(a, b, ends),
        left,
        right if ends is ENDS else right.contiguous(),
    )


def test_more_groups_than_a_block_has_threads(place):
    ends = list(range(1, 300, 2))
    left, right, offs = place.random(300, 72), place.random(len(ends), 40, 72).mT, place.numbers(ends)
    exact = by_groups(left.double(), right.double(), ends)
    assert_right(ops.grouped_matmul(left, right, offs=offs), exact.bfloat16(), exact)


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize(("left_scales", "right_scales"), [((300,), (5, 136)), ((300, 3), (5, 3, 2))])
def test_grouped_matmul_with_scales(place, left_scales, right_scales):
    left, right = (place.random(*shape, 336).mul(2).round().to(torch.float8_e4m3fn) for shape in ((300,), (5, 136)))
    a, b = (2 ** place.random(*shape, dtype=torch.float32).round() for shape in (left_scales, right_scales))
    weights = [
        each.T.double() * spread(torch.atleast_2d(own), each.T.shape) for each, own in zip(right, b, strict=True)
    ]
    exact = by_groups(left.double() * spread(a.reshape(300, -1), left.shape), weights, ENDS)
    a[ENDS[-1] :] = torch.nan
    found = ops.grouped_matmul(left, right.mT, offs=place.numbers(ENDS), scale_a=a, scale_b=b)
    assert torch.equal(found, exact.bfloat16())


@pytest.mark.simulated("sm_90a")
def test_linear_cross_entropy(place):
    labels = place.numbers([[0, 519, -100, 256, 255], [512, 3, 77, -100, 511]], torch.int64)
    place.compare(
        lambda x, weight: ops.linear_cross_entropy(x, weight, labels),
        lambda x, weight: functional.cross_entropy((x @ weight.T).flatten(0, 1), labels.flatten()),
        place.random(2, 5, 72),
        place.random(520, 72) / 2,
    )


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_linear_cross_entropy_of_many_ragged_classes(place, reduction):
    labels = place.numbers(range(7, 8451, 60), torch.int64)
    options = {"reduction": reduction, "ignore_index": 67}
    place.compare(
        lambda x, weight: ops.linear_cross_entropy(x, weight, labels, **options),
        lambda x, weight: functional.cross_entropy(x @ weight.T, labels, **options),
        place.random(len(labels), 33, dtype=torch.float32),
        place.random(8451, 33, dtype=torch.float32),
    )


@pytest.mark.simulated("sm_90a")
def test_rows_that_are_not_aligned(place):
    place.compare(ops.matmul, torch.matmul, place.random(2, 37, 67), place.random(2, 67, 45), gradients=False)


@pytest.mark.simulated("sm_90a")
def test_gated_matmul(place):
    inputs = place.random(2, 35, 72), *place.random(2, 40, 72) / 4
    place.compare(ops.gated_matmul, lambda x, gates, ups: functional.silu(x @ gates.T) * (x @ ups.T), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("ragged", [0, 3])
def test_each_size_of_tile(dtype, ragged):
    """A float32 sum of k terms in order is off by 0.15 sqrt(k) roundings, and one that cuBLAS splits finely by 1.

    Any size is the k of some gradient, and the gated product's gradients have the errors of three sums.
    """
    for m, n, k in SIZES:
        place = Place("cuda", max(m, n, k) ** 0.5 / 2 if dtype == torch.float32 else 1)
        x, (gates, ups) = (
            place.random(m, k + ragged, dtype=dtype),
            place.random(2, n + ragged, k + ragged, dtype=dtype) / 32,
        )
        place.compare(lambda x, weight: ops.matmul(x, weight.T), functional.linear, x, gates, gradients=not ragged)
        if not ragged:
            place.compare(ops.gated_matmul, lambda x, *w: functional.silu(x @ w[0].T) * (x @ w[1].T), x, gates, ups)


SIZES = [
    *((1, 264, 520), (1, 264, 2056), (1, 264, 8200), (1, 2056, 2056), (1, 520, 8200)),
    *((100, 264, 1096), (100, 1032, 1096), (500, 1032, 520), (3100, 264, 520), (1000, 1032, 520)),
    *((100, 18944, 520), (1000, 2056, 520), (190, 18944, 520), (500, 520, 8200)),
]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("fits", ["", "m", "mn"])
def test_the_sizes_above_take_every_tile(dtype, fits):
    found = [each for size in SIZES for each in tilings.choices(dtype, "hopper", (1, *size), fits=fits)]
    assert {tile for tile, runs in found if runs} == {tile for tile, _ in found}


FITTED = [tile for tile, _ in tilings.choices("bfloat16", "hopper", (1, 1, 1, 1), fits="mn") if tile.fitted]


@pytest.mark.parametrize("tile", FITTED, ids=lambda tile: f"{tile.m}x{tile.n}")
def test_fitted_tiles_cover_each_row_or_column_once(tile):
    for m, n in itertools.product([1, 16, 17, 129, 257, 323, 1000, 4097, 70001], [3, 896, 5120, 50257]):
        axis, (down, across) = tile.fitted, tilings.grid(tile, 1, m, n)
        size, count = (m, down) if axis == "m" else (n, across)
        starts, sides = zip(*(tilings.place(tile, axis, size, count, number) for number in range(count)), strict=True)
        assert [*starts, sum(sides)] == [0, *itertools.accumulate(sides)]
        assert size <= sum(sides) < size + 16 and max(sides) <= getattr(tile, axis)


@pytest.mark.parametrize("tile, flip_right", [(tile, at != 1) for at, tile in enumerate(FITTED)])
def test_a_fitted_tile_in_the_simulator(monkeypatch, tile, flip_right):
    monkeypatch.setattr(products, "choices", lambda *_, **__: [(tile, True)])
    form = "bfloat16", "hopper", "ieee", (1, 8, 8), False, flip_right, True, "relu"
    kernel = smalti.compile(products.product.__wrapped__(*form), [-1], target="simulate/sm_90a", pass_configs=EXACT)
    for m in 23, tile.m + 40:
        left, right, bias = (torch.randint(-2, 3, shape).bfloat16() for shape in [(1, m, 72), (1, 72, 136), (136,)])
        result = kernel(left, right.mT.contiguous() if flip_right else right, bias, torch.empty(1, m, 136).bfloat16())
        assert torch.equal(result, (left.double() @ right.double() + bias).relu().bfloat16())
