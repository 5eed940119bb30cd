"""Launchers made by hand, so that the runtime is tested apart from the compiler."""

import ctypes

import numpy as np
from stand_in_driver import memory

from smalti.runtime.code import HostCode, PythonCode
from smalti.runtime.launcher import Launcher
from smalti.runtime.plan import Computed, Launch, Passed, Plan, ScalarParameter, Size, TensorParameter

INT32_MAX = 2**31 - 1


def given(name, shape=("n",), dtype="float32", **more):
    return TensorParameter(name, dtype, shape, **{"written": False, **more})


def written(name, shape=("n",), dtype="float32", **more):
    return TensorParameter(name, dtype, shape, **{"read": False, **more})


def output(name, shape=("n",), dtype="float32", **more):
    return written(name, shape, dtype, origin="output", **more)


def plan_of(*parameters, sizes=("n",), name="kernel", **more):
    results = tuple(p.name for p in parameters if getattr(p, "origin", "") == "output")
    return Plan(name, parameters, tuple(Size(size, INT32_MAX) for size in sizes), **{"results": results, **more})


def in_python(function, *parameters, **more):
    """A launcher that calls `function` with its values as keywords."""
    plan = plan_of(*parameters, **more)
    return Launcher(plan, lambda device: PythonCode(plan, lambda values: function(**values)))


def axpy_plan(out=None):
    """out = scale * x + y."""
    arguments = (Passed("x"), Passed("y"), Passed("out"), Passed("scale"), Computed("n", "int32"))
    launch = Launch("axpy", arguments, (("//", ("+", "n", 127), 128), 1, 1), (128, 1, 1))
    scale = ScalarParameter("scale", "float32")
    return plan_of(given("x"), given("y"), scale, out or output("out"), name="axpy", launches=(launch,))


AXPY_TYPES = (ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_float, ctypes.c_int32)


def axpy_at(x, y, out, scale, n):
    memory(out, "float32", n)[:] = np.float32(scale) * memory(x, "float32", n) + memory(y, "float32", n)


def on_host(plan, kinds, action):
    """Host code for a plan with one launch. `action` may return the address of an error message."""

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_void_p)
    def function(arguments, grid):
        return action(*(kind.from_address(arguments[at]).value for at, kind in enumerate(kinds)))

    addresses = {plan.launches[0].function: ctypes.cast(function, ctypes.c_void_p).value}
    return Launcher(plan, lambda device: HostCode(plan, addresses, function), platform="cpu")


def axpy(out=None):
    return on_host(axpy_plan(out), AXPY_TYPES, axpy_at)
