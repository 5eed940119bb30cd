"""Kernels that are written in CUDA C++. The entry becomes a device function, which an empty kernel calls."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from smalti import ir
from smalti.ir import index
from smalti.language import launches, tracer
from smalti.language.scalars import Number
from smalti.language.tracer import fail

_BOUNDS = r"(?:__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)\s*)?"
_ENTRY = re.compile(rf"{_BOUNDS}__global__\s+{_BOUNDS}void\s+{_BOUNDS}(\w+)(?=\s*\()")
_IN_A_BOX = """\
#define threadIdx make_uint3(threadIdx.x % {x}, threadIdx.x / {x} % {y}, threadIdx.x / {x} / {y})
#define blockDim make_uint3({x}, {y}, {z})
{source}
#undef threadIdx
#undef blockDim"""


def CUDASourceCodeKernel(
    *blocks: Number,
    threads: Number | Sequence[Number] = None,
    source_code_or_path: str | os.PathLike[str],
    entry_name: str = "main_kernel",
    cluster_dims: int | Sequence[int] | None = None,
    prelude: str | None = None,
) -> None:
    """Launch a `__global__` function. It takes the tensors in the order of their names, then likewise their sizes."""
    source, trace = _text(source_code_or_path), tracer.current()
    if entry_name not in (entries := _ENTRY.findall(source)):
        fail(
            f"the source has no __global__ function {entry_name}",
            f"Available entries: {', '.join(entries) or 'none'}. Name one with entry_name=.",
        )
    function = f"{entry_name}_source_{len(trace.kernels)}"
    source = _ENTRY.sub(lambda found: f"__device__ inline void {found[1]}_source_{len(trace.kernels)}", source)
    with launches.Kernel(*blocks, threads=threads, prelude=prelude, cluster_dims=cluster_dims):
        launch = tracer.launch()
        x, y, z = launch.threads
        launch.preludes.append(source if y * z == 1 else _IN_A_BOX.format(x=x, y=y, z=z, source=source))
        tracer.emit(ir.Extern(function, (), None))
    trace.from_source.add(len(trace.kernels) - 1)


def _text(given: str | os.PathLike[str]) -> str:
    if isinstance(given, str) and not os.path.isfile(given):
        return given
    try:
        return Path(given).read_text()
    except OSError as error:
        fail(f"cannot read {given}: {error.strerror}", "Give the source's text, or the path of its file.")


def with_arguments(kernel: ir.Kernel, tensors: Sequence[ir.Buffer]) -> ir.Kernel:
    """Such a kernel, once the program's tensors are known."""
    sizes = {each for tensor in tensors for each in (*tensor.shape, *(tensor.strides or ())) if type(each) is ir.Var}
    addresses = (
        ir.Address(tensor, (index.lift(0),) * len(tensor.shape), False)
        for tensor in sorted(tensors, key=lambda each: each.name)
    )
    arguments = *addresses, *sorted(sizes, key=lambda each: each.name)
    *checks, call = kernel.body
    return dataclasses.replace(kernel, body=(*checks, dataclasses.replace(call, arguments=arguments)))  # type: ignore[call-arg]
