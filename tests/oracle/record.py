"""Record what TileLang gives for each case, on a Hopper GPU. With `PYTHONPATH=tests`:

    python -m oracle.record build FOLDER        # needs TileLang and nvcc, but no GPU
    python -m oracle.record run FOLDER [FILE]   # needs the GPU and CuPy

A case that TileLang's front end, its passes or nvcc refuse is left out of the recording.
"""

import bisect
import collections
import functools
import io
import json
import lzma
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from oracle.cases import LANES, all_cases, inputs, program, widened

RECORDING = Path(__file__).with_name("tilelang.npz.xz")
CASES_IN_A_KERNEL = 60
KERNELS_IN_A_FILE = 80


def load():
    """For each case's name, its result's dtype and values."""
    with np.load(io.BytesIO(lzma.decompress(RECORDING.read_bytes())), allow_pickle=False) as data:
        names, dtypes = (data[key].tobytes().decode().split("\n") for key in ("names", "dtypes"))
        rows = data["rows"][data["choices"]]
    return {
        name: (dtype, row.view(np.float64) if "float" in dtype else row)
        for name, dtype, row in zip(names, dtypes, rows, strict=True)
    }


def save(path, results, origin):
    """Many cases give the same row, which is kept once."""
    numbers = {}
    choices = [numbers.setdefault(row.tobytes(), len(numbers)) for _, row in results.values()]
    texts = {"names": results, "dtypes": [dtype for dtype, _ in results.values()], "origin": [origin]}
    archive = io.BytesIO()
    np.savez(
        archive,
        rows=np.frombuffer(b"".join(numbers), np.int64).reshape(-1, LANES),
        choices=np.array(choices, np.uint16),
        **{key: np.frombuffer("\n".join(lines).encode(), np.uint8) for key, lines in texts.items()},
    )
    Path(path).write_bytes(lzma.compress(archive.getvalue()))


@functools.cache
def _source(cases):
    """TileLang's CUDA for the cases, or None if it refuses one."""
    import tilelang
    import tilelang.language as T

    try:
        with tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}) as target:
            return tilelang.lower(program(T, cases), target=target).kernel_source
    except Exception:
        return None


def _dtypes():
    """The result's dtype, for each case that TileLang can trace."""
    import tilelang.language as T
    from tvm import tirx

    found = {}

    def note(case):
        first, second = case.tensors
        try:
            result = case.apply(T, *(tirx.Var("operand", dtype) for dtype in (first, second, first)))
            widened(T, result)
        except Exception:
            return
        found[case] = str(result.dtype)

    @T.prim_func
    def probe():
        with T.Kernel(1, threads=LANES):
            for case in tuple(all_cases()):
                note(case)

    return found


def _compile(kernels, cubin):
    """Compile the sources as one file, with TileLang's flags. Gives (kernel, row) for each statement with an error."""
    from tilelang.contrib import nvcc

    lines, stores = [], []
    for number, source in enumerate(kernels):
        for line in source.replace("table_kernel", f"table_{number}").splitlines():
            lines.append(line)
            if store := re.match(r"\s*(?:whole|real)\[.*?(\d*)\)\] =", line):
                stores.append((len(lines), number, int(store[1] or 0) // LANES))
    (path := cubin.with_suffix(".cu")).write_text("\n".join(lines))
    flags = ["--cubin", "-O3", "-arch=sm_90a", *nvcc.default_compile_options(), "-w", "-Xcudafe=--error_limit=100000"]
    done = subprocess.run(["nvcc", *flags, "-o", cubin, path], capture_output=True, text=True)
    named = re.findall(rf"{path.name}\((\d+)\): error|at line (\d+) of \S*{path.name}", done.stderr)
    assert named or not done.returncode, done.stderr
    return {stores[bisect.bisect(stores, (int("".join(line)),))][1:] for line in named}


def _kernels(dtypes):
    """The cases that TileLang can lower, as a short tuple for each kernel."""
    groups, lowers = collections.defaultdict(list), {}
    for case, dtype in dtypes.items():
        kind = (case.form, dtype) if any(isinstance(operand, str) for operand in case.operands) else str(case)
        lowers[kind] = lowers.get(kind) or _source((case,)) is not None
        if lowers[kind]:
            groups[case.tensors].append(case)
    for cases in groups.values():
        for start in range(0, len(cases), CASES_IN_A_KERNEL):
            kernel = tuple(cases[start : start + CASES_IN_A_KERNEL])
            yield kernel if _source(kernel) else tuple(case for case in kernel if _source((case,)))


def build(folder):
    import tilelang

    dtypes, folder = _dtypes(), Path(folder)
    kernels, listed = list(_kernels(dtypes)), []
    for start in range(0, len(kernels), KERNELS_IN_A_FILE):
        batch, cubin = kernels[start : start + KERNELS_IN_A_FILE], folder / f"{start}.cubin"
        while refused := _compile(map(_source, batch), cubin):
            kept = (
                tuple(case for row, case in enumerate(kernel) if (number, row) not in refused)
                for number, kernel in enumerate(batch)
            )
            batch = list(filter(None, kept))
        for number, kernel in enumerate(batch):
            parameters = re.findall(r"(\w+)[,)]", re.search(r"table_kernel(\(.*\));", _source(kernel))[1])
            cases = {str(case): dtypes[case] for case in kernel}
            listed.append((cubin.name, f"table_{number}", parameters, kernel[0].tensors, cases))
    (folder / "kernels.json").write_text(json.dumps({"version": tilelang.__version__, "kernels": listed}))


def run(folder, path=RECORDING):
    import cupy

    built, results = json.loads(Path(folder, "kernels.json").read_text()), {}
    module = functools.cache(lambda cubin: cupy.RawModule(path=str(Path(folder, cubin))))
    for cubin, name, parameters, tensors, cases in built["kernels"]:
        given = [cupy.asarray(array.view(np.uint8)) for array in inputs(*tensors)]
        out = cupy.full((len(cases), LANES), 0x7B7B7B7B7B7B7B7B, np.int64)  # each row is `whole`'s or `real`'s
        arrays = dict(zip(("left", "right", "single", "whole", "real"), (*given, out, out), strict=True))
        module(cubin).get_function(name)((1,), (LANES,), tuple(arrays[each] for each in parameters))
        results |= zip(cases, zip(cases.values(), out.get(), strict=True), strict=True)
    device = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    save(path, results, f"TileLang {built['version']} on {device}")


if __name__ == "__main__":
    {"build": build, "run": run}[sys.argv[1]](*sys.argv[2:])
