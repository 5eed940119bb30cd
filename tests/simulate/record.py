"""Record what each form of `forms` gives on a Hopper GPU: `PYTHONPATH=tests python -m simulate.record [FILE]`."""

import sys
from pathlib import Path

import numpy as np
from simulate.forms import FORMS, inputs

from smalti import toolchain
from smalti.compiler.emit.cuda import print_program
from smalti.ir import numeric
from smalti.kernel.planning import signature_of, with_launches
from smalti.runtime.code import DeviceCode
from smalti.runtime.launcher import Launcher

RECORDING = Path(__file__).with_name("hopper.npz")


def compiled(lowered):
    return toolchain.compile_cuda(print_program(lowered, "sm_90a"), "sm_90a").cubin


def on_gpu(name, binary=None):
    """The bytes of `out`."""
    import torch

    lowered = FORMS[name]()
    plan = with_launches(signature_of(lowered), lowered)
    code = DeviceCode(plan, binary or compiled(lowered))
    given = inputs(name, lowered)
    tensors = {
        buffer.name: torch.from_numpy(given[buffer.name].view(np.uint8)).cuda().view(getattr(torch, buffer.dtype.name))
        for buffer in lowered.parameters
    }
    Launcher(plan, lambda device: code, platform="cuda")(*tensors.values())
    return tensors["out"].view(torch.uint8).cpu().numpy()


def numbers(raw, lowered):
    """The bytes of `out` in a dtype that NumPy can compare and show."""
    dtype = lowered.parameters[-1].dtype
    return raw.view(numeric.numpy_dtype(dtype)).astype(np.float64 if dtype.is_float else np.int64)


if __name__ == "__main__":
    import torch

    results = {name: on_gpu(name) for name in FORMS}
    np.savez_compressed([*sys.argv[1:], RECORDING][0], device=torch.cuda.get_device_name(), **results)
