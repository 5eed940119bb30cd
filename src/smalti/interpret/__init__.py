"""The `interpret` target: runs tile IR as it was traced, on NumPy arrays, and checks it.

It shares nothing with the compiler but the IR, so it is the oracle for every other target. Threads, and the steps of
a parallel loop, are NumPy axes (`lanes`); `machine` runs them through the flat `code` of a kernel.
"""

from smalti.interpret.launch import run

__all__ = ["run"]
