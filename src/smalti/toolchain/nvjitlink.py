"""nvJitLink: ptxas and nvlink in one library. It assembles even a lone module as relocatable code."""

import ctypes
from collections.abc import Sequence
from functools import cached_property

from smalti.libraries import load
from smalti.toolchain.calls import describe, fetch_bytes, fetch_text, string_array
from smalti.toolchain.programs import ToolFailed
from smalti.toolchain.provider import ToolProvider
from smalti.toolchain.values import LinkInput, Options, Ptx, encoded

_INPUT_CUBIN, _INPUT_PTX = 1, 2
_ELF_RELOCATABLE = b"\x01\x00"


class NvJitLinkProvider(ToolProvider):
    name = "nvjitlink"
    supports_link = True
    upgrade = "install a newer nvJitLink (pip install -U nvidia-nvjitlink), or name one in SMALTI_NVJITLINK_PATH"

    def __init__(self) -> None:
        self.library = load("nvjitlink")
        self.version = self.library.version
        self.fault = f"{self.identity} leaks memory, as all before 12.5 do" if self.version < (12, 5) else ""
        self.supports_relocatable = self._makes_relocatables()

    @cached_property
    def identity(self) -> str:
        return describe("nvJitLink", self.library)

    def _makes_relocatables(self) -> bool:
        """The option is missing from the header, so try it."""
        try:
            cubin, _ = self._relocatable("sm_80", Ptx(".version 7.0\n.target sm_80\n.address_size 64\n"), Options())
        except ToolFailed:
            return False
        return cubin[16:18] == _ELF_RELOCATABLE

    def _relocatable(self, arch: str, ptx: Ptx, options: Options) -> tuple[bytes, str]:
        return self._link(arch, [ptx], options, "-r")

    def _link(self, arch: str, inputs: Sequence[LinkInput], options: Options, *mode: str) -> tuple[bytes, str]:
        flags = [f"-arch={arch}", "-verbose", *mode, *(f"-Xptxas={flag}" for flag in options.ptxas_flags())]
        flags += ["-g"] * options.debug_info + ["-no-cache"] * (self.version >= (12, 6))  # a hit would have no log
        library, handle = self.library, ctypes.c_void_p()
        try:
            self._check(library.nvJitLinkCreate(ctypes.byref(handle), len(flags), string_array(flags)), handle)
            for index, module in enumerate(inputs):
                is_ptx = isinstance(module, Ptx)
                data = encoded(module.text, "PTX") + b"\0" if isinstance(module, Ptx) else module.cubin
                kind, size = _INPUT_PTX if is_ptx else _INPUT_CUBIN, ctypes.c_size_t(len(data))
                self._check(library.nvJitLinkAddData(handle, kind, data, size, f"input {index}".encode()), handle)
            self._check(library.nvJitLinkComplete(handle), handle)
            log = fetch_text(library, "nvJitLinkGetInfoLog", handle)
            return fetch_bytes(library, "nvJitLinkGetLinkedCubin", handle), log
        finally:
            if handle:
                library.nvJitLinkDestroy(ctypes.byref(handle))

    def _check(self, status: int, handle: ctypes.c_void_p) -> None:
        if status:
            log = fetch_text(self.library, "nvJitLinkGetErrorLog", handle) if handle else ""
            raise ToolFailed(f"{self.identity} failed with error {status}", log)
