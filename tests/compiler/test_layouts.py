"""Layouts against their own tables."""

from collections import Counter

import numpy as np
import pytest

from smalti.compiler.layout import SharedLayout, fitted, spread
from smalti.compiler.targets import Tiling
from smalti.ir import dtypes, index

FRAGMENTS = [
    *(
        spread(shape, threads, 8)
        for shape in [(7,), (1000,), (3, 96), (64, 176), (5, 3, 33)]
        for threads in (32, 96, 256)
    ),
    Tiling((128, 96), 8, 1).total(),
    Tiling((40, 24), 2, 2).total(),
    Tiling((64, 64), 4, 1).left(dtypes.INT8, 64),
]


@pytest.mark.parametrize("layout", FRAGMENTS)
def test_each_element_is_held_once_by_each_replica(layout):
    held = Counter(zip(*(part.flat for part in layout.table()), strict=True))
    assert all(held[element] == layout.replicas for element in np.ndindex(layout.shape))


@pytest.mark.parametrize("layout", FRAGMENTS)
def test_an_element_is_found_where_the_table_has_it(layout):
    element = np.indices(layout.shape)
    thread, register = layout.thread_of(element), layout.register_of(element)
    assert all((part[thread, register] == wanted).all() for part, wanted in zip(layout.table(), element, strict=True))


def test_owners_that_digits_can_say_are_fitted_and_others_are_not():
    row, column = np.indices((16, 24))
    owners = row % 8 * 4 + column // 2 % 4
    assert (fitted(owners, 32).thread_of((row, column)) == owners).all()
    assert fitted((row + column) % 32, 32) is None


@pytest.mark.parametrize(("shape", "size"), [((16, 128), 2), ((8, 96), 2), ((24, 16), 2), ((2, 8, 32), 4), ((5, 7), 1)])
def test_a_shared_layout_gives_each_element_a_place_of_its_own(shape, size):
    layout = SharedLayout.widest(shape, size)
    assert sorted(index.static(layout.offset(at)) for at in np.ndindex(shape)) == list(range(layout.count))


@pytest.mark.parametrize("columns", [16, 32, 64, 192])
def test_eight_rows_of_a_swizzled_tile_meet_all_the_banks(columns):
    layout = SharedLayout.widest((16, columns), 2)
    for column in range(0, columns, 8):
        assert len({index.static(layout.offset((row, column))) * 2 // 16 % 8 for row in range(8)}) == 8
