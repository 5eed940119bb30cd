"""Each form of each modelled instruction gives, in the simulator, what it gave on a Hopper GPU."""

import numpy as np
import pytest
from simulate.forms import FORMS, inputs
from simulate.record import RECORDING, numbers, on_gpu

from smalti import ir, simulate
from smalti.ir import walk
from smalti.runtime.devices import devices
from smalti.simulate.translate import MODELS


@pytest.fixture(scope="module")
def recorded():
    with np.load(RECORDING, allow_pickle=False) as recording:
        return dict(recording)


@pytest.mark.parametrize("name", FORMS)
def test_the_simulator_gives_what_the_gpu_gave(name, recorded):
    lowered = FORMS[name]()
    arrays = inputs(name, lowered)
    simulate.run(lowered, arrays, "sm_90a")
    np.testing.assert_array_equal(numbers(arrays["out"], lowered), numbers(recorded[name], lowered))
    assert (arrays["out"] != inputs(name, lowered)["out"]).any()


def test_every_modelled_instruction_has_a_form():
    reached = {type(each) for build in FORMS.values() for each in walk.statements(build().kernels[0].body)}
    blackwells = {kind for kind, model in MODELS.items() if model.__module__.endswith(("tcgen05", "launch_control"))}
    without_result = {ir.Assert, ir.Discard, ir.Extern, ir.Print, ir.DependencyWait, ir.LaunchDependents}
    assert set(MODELS) - reached - blackwells == without_result | {ir.Elect}  # which may choose any lane


@pytest.mark.gpu
def test_the_gpu_still_gives_the_recording(recorded):
    if devices()[0].arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    assert not [name for name in FORMS if not np.array_equal(on_gpu(name), recorded[name])]
