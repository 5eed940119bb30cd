import pytest
from conformance.targets import TARGETS


def pytest_generate_tests(metafunc):
    """Run each test that takes a `target` on all that can do what it `needs`."""
    if "target" in metafunc.fixturenames:
        needs = {need for mark in metafunc.definition.iter_markers("needs") for need in mark.args}
        able = [target for target in TARGETS if needs <= set(target.can.split())]
        marks = {"cuda": [pytest.mark.gpu]}
        metafunc.parametrize("target", [pytest.param(t, id=str(t), marks=marks.get(t.device, [])) for t in able])
