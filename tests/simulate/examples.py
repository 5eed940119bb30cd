"""The benchmark's programs in thread IR, with random arguments."""

import numpy as np

from smalti import ir, simulate
from smalti.compiler import pipeline
from smalti.ir import numeric


def lowered(function, arch, *arguments, **switches):
    program = function.options.with_outputs(function.get_tir(*arguments))
    settings = {**function.options.settings, **{f"smalti.{name}": on for name, on in switches.items()}}
    return pipeline.lower(program, arch, settings).program


def random_arguments(program):
    random, sizes = np.random.default_rng(0), {ir.SM_COUNT: simulate.DEFAULT_SM_COUNT}
    return {
        tensor.name: random.standard_normal([numeric.evaluate(each, sizes) for each in tensor.shape]).astype(
            numeric.numpy_dtype(tensor.dtype)
        )
        for tensor in (*program.parameters, *program.workspaces)
    }
