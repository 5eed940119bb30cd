"""`smalti.load`: kernels from a bundle file, ready to run with nothing but the GPU's driver."""

import os
import re
from collections.abc import Iterator, Mapping

from smalti.errors import SmaltiError
from smalti.runtime.bundle_file import BundleError, Entry, Variant, read_bundle
from smalti.runtime.code import DeviceCode
from smalti.runtime.devices import Device
from smalti.runtime.launcher import Launcher
from smalti.runtime.plan import Plan
from smalti.runtime.table import Table


class Bundle(Mapping[str, Launcher]):
    """Kernels by name. Each picks its binary at its first call on a device."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._entries, self.checksum = read_bundle(path)
        self._kernels = {name: self._launcher(name, entry) for name, entry in self._entries.items()}

    def __getitem__(self, name: str) -> Launcher:
        self._entry(name)
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __repr__(self) -> str:
        return f"<Bundle {self.path}: {', '.join(self)}>"

    def targets(self, name: str) -> list[str]:
        """What a kernel was built for, such as "cuda/sm_90a"."""
        return [f"{variant.platform}/{variant.arch}" for variant in self._entry(name).variants]

    def variant(self, name: str, arch: str) -> Variant:
        """The best of a kernel's binaries for a GPU of this architecture."""
        if fitting := [variant for variant in self._entry(name).variants if _runs_on(variant.arch, arch)]:
            return max(fitting, key=lambda variant: (variant.arch == arch, _generation(variant.arch)))
        raise BundleError(
            f"the bundle {self.path} has {name} for {', '.join(self.targets(name))}, which this {arch} GPU cannot run."
            f" Build it again with {arch} among the targets."
        )

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise _NoSuchKernel(f"the bundle {self.path} has no kernel {name!r}; it has {', '.join(self)}")
        return self._entries[name]

    def _launcher(self, name: str, entry: Entry) -> Launcher:
        def build(device: Device) -> DeviceCode:
            variant = self.variant(name, device.arch)
            return DeviceCode(variant.plan, variant.binary, variant.platform)

        try:
            _check(entry)
            return Launcher(entry.signature, build, f"{self.checksum} {name}", entry.variants[0].platform)
        except (SmaltiError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise BundleError(f"cannot load the bundle {self.path}: it is damaged: {name!r:.80}: {error}") from None


class _NoSuchKernel(BundleError, KeyError):
    __str__ = BundleError.__str__


def load(path: str | os.PathLike[str]) -> Bundle:
    """Read a file that `smalti.save` or `smalti build` wrote. It holds GPU code: load only what you trust."""
    return Bundle(path)


def _check(entry: Entry) -> None:
    """Native code trusts a plan to agree with its signature, so find out now."""

    def interface(plan: Plan) -> object:
        return [(type(given), given.name, given.dtype) for given in plan.given], plan.results

    for variant in entry.variants:
        if interface(variant.plan) != interface(entry.signature) or variant.platform != entry.variants[0].platform:
            raise ValueError(f"its plan for {variant.arch!r:.40} has other parameters than its signature")
        if not variant.binary.startswith(b"\x7fELF"):
            raise ValueError(f"its binary for {variant.arch!r:.40} is not an ELF file")
        if not all(launch.function.isprintable() for launch in variant.plan.launches):
            raise ValueError(f"its plan for {variant.arch!r:.40} launches a function whose name is not text")
        Table(variant.plan, 1, [0] * len(variant.plan.launches), spare=0).pack()


def _generation(arch: str) -> tuple[int, int, str]:
    """Major and minor compute capability, and the suffix."""
    named = re.fullmatch(r"sm_([0-9]{1,2})([0-9])([af]?)", arch)
    return (int(named[1]), int(named[2]), named[3]) if named else (0, 0, "")


def _runs_on(built: str, device: str) -> bool:
    """A cubin runs on later chips of its major generation, unless its suffix is "a"."""
    major, minor, suffix = _generation(built)
    device_major, device_minor, _ = _generation(device)
    if not major:
        return built == device
    return major == device_major and (minor == device_minor if suffix == "a" else minor <= device_minor)
