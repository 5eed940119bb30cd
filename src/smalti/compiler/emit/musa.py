"""Thread IR as MUSA, Moore Threads' dialect of CUDA C++."""

from smalti import ir
from smalti.compiler.emit.device import DevicePrinter, print_kernels
from smalti.compiler.emit.helpers import Helpers


def print_program(program: ir.Program, arch: str) -> str:
    return print_kernels(program, MusaPrinter, arch)


class MusaPrinter(DevicePrinter):
    backend = "musa"

    @staticmethod
    def helpers_for(arch: str) -> Helpers:
        return Helpers("portable.h", "device.h", "cuda_like.h", *["mp_21.h"] * (arch == "mp_21"))
