"""`smalti.save`: kernels built for several architectures, in one file. runtime/bundle.py reads it."""

import os
import re
from collections.abc import Iterable, Mapping

from smalti.kernel.kernel import Kernel, settled
from smalti.kernel.target import Target, parse_target
from smalti.runtime.bundle_file import BundleError, Entry, Variant, write_bundle
from smalti.runtime.code import DeviceCode
from smalti.runtime.devices import devices
from smalti.toolchain.frontends import find_frontend
from smalti.toolchain.parallel import map_in_parallel

Targets = Iterable[object] | str | None


def save(path: str | os.PathLike[str], kernels: Mapping[str, Kernel], targets: Targets = None) -> None:
    """Build each kernel for each target, and write them as a bundle for `smalti.load`. No GPU is needed.

    A target is written "cuda/sm_90a", "sm_90a" or, as in CUDAARCHS, "90a". The default is CUDAARCHS, else sm_80 and
    sm_90a, and with CUDA 13 or later sm_103.
    """
    _check(kernels)
    chosen = read_targets(targets)
    jobs = [(name, target) for name in kernels for target in chosen]
    variants = iter(map_in_parallel(lambda job: _variant(job[0], kernels[job[0]], job[1]), jobs))
    entries = {name: Entry(kernel.plan, tuple(next(variants) for _ in chosen)) for name, kernel in kernels.items()}
    for entry in entries.values():
        if len({(variant.platform, variant.arch) for variant in entry.variants}) < len(chosen):
            raise BundleError(f"two of the targets {', '.join(map(str, chosen))} are for the same GPU")
        if len({variant.platform for variant in entry.variants}) > 1:
            raise BundleError("a bundle serves one vendor's GPUs: save one for each")
    write_bundle(path, entries)


def read_targets(targets: Targets) -> list[Target]:
    if targets is None:
        listed = os.environ.get("CUDAARCHS", "").strip()
        targets = "all" if listed.upper() in ("", "OFF") else listed
    items = re.split(r"[;,]|\s+(?!-)", targets) if isinstance(targets, str) else targets
    chosen = dict.fromkeys(target for item in items if item != "" for target in _expand(item))
    if not chosen:
        raise BundleError("a bundle needs at least one target")
    return list(chosen)


def _expand(item: object) -> list[Target]:
    if item in ("all", "all-major"):
        return [Target("cuda", arch) for arch in ["sm_80", "sm_90a"] + ["sm_103"] * (find_frontend().version >= (13,))]
    if item == "native":
        if not devices():
            raise BundleError('the target "native" stands for this machine\'s GPUs, and it has none')
        return [Target("cuda", device.arch) for device in devices()]
    return [read_target(item)]


def read_target(item: object) -> Target:
    if short := re.fullmatch(r"(?:sm_)?([0-9]+)\.?([0-9][af]?)(?:-real|-virtual|\+PTX)?", str(item)):
        item = f"cuda/sm_{short[1]}{short[2]}"
    return settled(parse_target(item) or Target("cuda"))


def _variant(name: str, kernel: Kernel, target: Target) -> Variant:
    try:
        build = kernel.build(target)
    except Exception as error:
        error.add_note(f"This happened while building {name} for {target}.")
        raise
    if not isinstance(build.code, DeviceCode):
        raise BundleError(f"a bundle holds binaries for GPUs, and the target {target} makes none")
    return Variant(build.code.platform, build.target.arch, build.plan, build.code.binary)


def _check(kernels: Mapping[str, Kernel]) -> None:
    if not isinstance(kernels, Mapping) or not kernels:
        raise BundleError('pass the kernels by name, as in smalti.save(path, {"name": kernel})')
    for name, kernel in kernels.items():
        if not isinstance(name, str) or not name:
            raise BundleError(f"a kernel's name must be text, not {name!r}")
        if not isinstance(kernel, Kernel):
            raise BundleError(
                f"{name} is a {type(kernel).__name__}, not a kernel. Get one from smalti.compile(program), or from a"
                " @jit function's .compile(arguments)."
            )
