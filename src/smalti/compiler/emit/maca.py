"""Thread IR as MACA, MetaX's dialect of CUDA C++."""

from smalti import ir
from smalti.compiler.emit.device import DevicePrinter, print_kernels
from smalti.compiler.emit.helpers import Helpers


def print_program(program: ir.Program, arch: str) -> str:
    return print_kernels(program, MacaPrinter, arch)


class MacaPrinter(DevicePrinter):
    backend = "maca"
    widest_shuffle = 64

    @staticmethod
    def helpers_for(arch: str) -> Helpers:
        return Helpers("portable.h", "device.h", "cuda_like.h", "waves.h", "maca.h")
