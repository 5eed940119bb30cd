"""The compiler and linker inside the GPU driver. It needs a device, and nothing else installed."""

import contextlib
import ctypes
import os
from collections.abc import Sequence
from functools import cached_property

from smalti.libraries import load
from smalti.libraries.driver import DriverError, get_driver
from smalti.toolchain.calls import describe
from smalti.toolchain.programs import ToolFailed
from smalti.toolchain.provider import ToolProvider
from smalti.toolchain.values import LinkInput, Options, Ptx, ToolchainError

# CUjit_option
_INFO_LOG, _INFO_LOG_SIZE, _ERROR_LOG, _ERROR_LOG_SIZE, _OPTIMIZATION_LEVEL = 3, 4, 5, 6, 7
_TARGET, _DEBUG_INFO, _VERBOSE, _LINE_INFO = 9, 11, 12, 13
_TARGET_BASE = {"": 0, "a": 0x10000, "f": 0x20000}
_INPUT_CUBIN, _INPUT_PTX = 0, 1
_LOG_BYTES = 1 << 20


class DriverProvider(ToolProvider):
    name = "driver"
    supports_link = True
    upgrade = "install a newer GPU driver"

    def __init__(self) -> None:
        self.library = load("cuda")
        self.version = self.library.version
        try:
            self._driver = get_driver("cuda")
        except DriverError as error:
            raise ToolchainError(f"the driver needs a GPU in order to compile, and {error}") from None

    @cached_property
    def identity(self) -> str:
        return describe("the driver for CUDA", self.library)

    def _link(self, arch: str, inputs: Sequence[LinkInput], options: Options) -> tuple[bytes, str]:
        if options.extra_flags:
            raise self.lacks(f"extra ptxas flags ({' '.join(options.extra_flags)})")
        info, errors = ctypes.create_string_buffer(_LOG_BYTES), ctypes.create_string_buffer(_LOG_BYTES)
        number = arch.removeprefix("sm_").rstrip("af")
        settings = {
            _INFO_LOG: ctypes.addressof(info),
            _INFO_LOG_SIZE: _LOG_BYTES - 1,
            _ERROR_LOG: ctypes.addressof(errors),
            _ERROR_LOG_SIZE: _LOG_BYTES - 1,
            _TARGET: _TARGET_BASE[arch.partition(number)[2]] + int(number),
            _OPTIMIZATION_LEVEL: 4 if options.optimize and not options.debug_info else 0,
            _DEBUG_INFO: options.debug_info,
            _LINE_INFO: options.line_info and not options.debug_info,
            _VERBOSE: 1,
        }
        # The driver writes to `values` until the link is destroyed.
        keys, values = (ctypes.c_int * len(settings))(*settings), (ctypes.c_size_t * len(settings))(*settings.values())
        driver, state, cubin, size = self._driver, ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t()
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(driver.using_any())
            except DriverError as error:
                raise ToolchainError(f"the driver needs a context in order to compile, and {error}") from None
            try:
                driver.call("create_link", len(settings), keys, values, ctypes.byref(state))
                stack.callback(driver.release, "destroy_link", state)
                for index, module in enumerate(inputs):
                    kind = _INPUT_PTX if isinstance(module, Ptx) else _INPUT_CUBIN
                    data = _uncached(module) if isinstance(module, Ptx) else module.cubin
                    name = f"input {index}".encode()
                    driver.call("add_to_link", state, kind, data, ctypes.c_size_t(len(data)), name, 0, None, None)
                driver.call("complete_link", state, ctypes.byref(cubin), ctypes.byref(size))
            except DriverError as error:
                raise ToolFailed(f"{self.identity}: {error}", errors.value.decode(errors="replace")) from None
            return ctypes.string_at(cubin, size.value), info.value.decode(errors="replace") + "\n"


def _uncached(ptx: Ptx) -> bytes:
    """The driver has a disk cache of its own, whose hits have no log and so would hide spills."""
    return ptx.as_ascii() + f"\n// {os.urandom(8).hex()}\n\0".encode()
