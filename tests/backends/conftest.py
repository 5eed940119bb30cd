"""Each module here names its own TARGETS for the conformance suite.

A target with a `sample` of n gets one case of every nth test, unless SMALTI_EVERY_CASE is set.
"""

import collections
import os
import zlib

import pytest
from backends.suite import Sampled


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames and metafunc.cls:
        needs = {need for mark in metafunc.definition.iter_markers("needs") for need in mark.args}
        able = [target for target in metafunc.module.TARGETS if needs <= set(target.can.split())]
        marks = {"cuda": [pytest.mark.gpu]}
        metafunc.parametrize("target", [pytest.param(t, id=str(t), marks=marks.get(t.device, [])) for t in able])


def pytest_collection_modifyitems(items):
    cases, dropped = collections.defaultdict(lambda: collections.defaultdict(list)), set()
    for item in [] if os.environ.get("SMALTI_EVERY_CASE") else items:
        target = getattr(item, "callspec", None) and item.callspec.params.get("target")
        if isinstance(target, Sampled) and target.sample:
            cases[str(target), target.sample][item.function].append(item)
    for (name, sample), tests in cases.items():
        for function, alike in tests.items():
            turn = zlib.crc32(f"{name} {function.__name__}".encode())
            dropped.update(alike)
            dropped.difference_update([] if turn % sample else [alike[turn // sample % len(alike)]])
    items[:] = [item for item in items if item not in dropped]
