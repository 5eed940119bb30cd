"""A seeded sample of the random programs, and the shortened ones that once showed a bug."""

from pathlib import Path

import numpy as np
import pytest
from conformance.targets import BY_NAME, Target
from fuzz import shrinking, trials
from fuzz.choices import Seeded

FOUND = sorted(Path(__file__).with_name("found").glob("*.txt"))
GPU = BY_NAME["cuda/sm_90a"]
SAMPLE = {"simulate/sm_90a": range(50), "simulate/sm_80": range(62, 82), "cpu": range(85, 95)}


def assert_agrees(failure):
    assert failure is None, failure.script()


@pytest.mark.parametrize(("name", "seed"), [(name, seed) for name, seeds in SAMPLE.items() for seed in seeds])
def test_a_random_program_agrees_with_interpret(name, seed):
    assert_agrees(trials.examine(seed, BY_NAME[name], flips=0.1).failure)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_agrees_on_the_gpu(seed):
    assert_agrees(trials.examine(seed, GPU, crowded=seed % 10 == 0).failure)


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_a_program_that_once_failed(path):
    assert_agrees(trials.attempt(*trials.load(path.read_text())))


class BadAtScans(Target):
    """Gives wrong results for every program with a running sum."""

    def call(self, kernel, *arguments):
        super().call(kernel, *arguments)
        if "Scan(" in kernel.get_kernel_source():
            for array in (each for each in arguments if isinstance(each, np.ndarray)):
                array[...] = 9


def test_a_wrong_result_is_noticed_and_shrinks_to_a_few_lines():
    target = BadAtScans("interpret", "")

    def generate(choices):
        return trials.source_of(choices, target)

    def fails(source):
        failure = trials.attempt(source, target, {})
        return bool(failure) and failure.cause == "wrong result"

    def length(source):
        return source.partition("with T.Kernel")[2].count("\n")

    sources = {seed: generate(Seeded(seed)) for seed in range(200)}
    seed = next(seed for seed, source in sources.items() if "T.cumsum" in source and 14 < length(source) < 25)
    assert trials.examine(seed, target).failure.cause == "wrong result"
    simpler = shrinking.simplify_choices(seed, generate, fails, tries=60)
    assert len(simpler) < len(sources[seed])
    shortest = shrinking.drop_statements(simpler, fails, tries=100)
    assert fails(shortest) and length(shortest) <= 6
