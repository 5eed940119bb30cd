"""What another package needs to add a back end. docs/targets.md has an example."""

from smalti.kernel.backends import Backend, Build, Job, backend_names, find_backend, postprocessed
from smalti.kernel.gpus import gpu_backend
from smalti.toolchain.compilers import Compiled, Compiler, Request

__all__ = [
    "Backend",
    "Build",
    "Compiled",
    "Compiler",
    "Job",
    "Request",
    "backend_names",
    "find_backend",
    "gpu_backend",
    "postprocessed",
]
