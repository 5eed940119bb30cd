"""Integer min, max, compare and select give what NumPy gives, whatever the compilers below smalti make of them."""

import pytest
from conformance.targets import BY_NAME
from oracle import choices

import smalti


@pytest.mark.parametrize("seed", [0, 9, 404])
def test_on_the_interpreter(seed):
    assert not choices.mistakes(BY_NAME["interpret"], seed)


@pytest.mark.parametrize("backend", ["cuda", "cutedsl"])
def test_the_way_around_ptxas_compiles(backend):
    if backend == "cutedsl":
        pytest.importorskip("cutlass")
    dtype, chains, _ = choices.trial(1)
    build = smalti.compile(choices.program(dtype, chains[:24]), target="interpret").build(f"{backend}/sm_90a")
    assert all(f"sm_{name}_32(" in build.source for name in ("relu", "xor", "subtract", "magnitude"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "seed", [*range(36), 52, 66, 128, 198, 248, 585, 681, 1293]
)  # the last are among those that ptxas 13.0 fails
def test_on_the_gpu(seed):
    assert not choices.mistakes(BY_NAME["cuda/sm_90a"], seed)
