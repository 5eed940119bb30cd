"""Facts about the GPU. Under `smalti check` it is the simulated chip, and with no GPU the default target."""

from typing import Any

from smalti.compiler.targets import Chip, get_target
from smalti.kernel import audit
from smalti.runtime.devices import Device, current_device, devices

__all__ = [
    "get_device_name",
    "get_max_dynamic_shared_size_bytes",
    "get_num_sms",
    "get_registers_per_block",
    "get_target_compute_version",
    "parse_compute_version",
]

_DEFAULT_ARCH = "sm_90a"


def simulated_chip() -> Chip | None:
    """The chip that `smalti check` simulates, during a check."""
    target = audit.chosen_target(None) if audit.is_checking() else None
    return get_target(target.arch or _DEFAULT_ARCH) if target else None


def _device(device_id: int) -> Device | None:
    found = [] if simulated_chip() else devices("cuda")
    return found[device_id] if found else None


def _chip(device_id: int) -> Chip:
    device = _device(device_id)
    return simulated_chip() or get_target(device.arch if device else _DEFAULT_ARCH)


def check_cuda_availability() -> bool:
    return bool(simulated_chip() or devices("cuda"))


def check_hip_availability() -> bool:
    chip = simulated_chip()
    return chip.name.startswith("gfx") if chip else bool(devices("hip"))


def CUDA(target: Any = "cuda") -> Chip:
    """The limits of the GPU."""
    return _chip(0)


def determine_target(target: Any = "auto", return_object: bool = False) -> Any:
    """The target itself, or for "auto" that of the GPU."""
    return f"cuda/{_chip(0).name}" if target == "auto" else target


def get_current_device() -> int | str:
    """As torch's `device=` takes it."""
    return current_device("cuda").index if devices("cuda") else "cpu"


def get_num_sms(device_id: int = 0) -> int:
    return (_device(device_id) or _chip(device_id)).sm_count


def get_device_name(device_id: int = 0) -> str:
    return (_device(device_id) or _chip(device_id)).name


def get_max_dynamic_shared_size_bytes(device_id: int = 0, format: str = "bytes") -> int:
    return _chip(device_id).shared_per_sm >> {"bytes": 0, "kb": 10, "mb": 20}[format]


def get_registers_per_block(device_id: int = 0) -> int:
    return _chip(device_id).sm_registers


def get_target_compute_version(target: Any = None) -> str:
    """The compute capability, as in "9.0". Another vendor's simulated chip gives the default target's."""
    name = device.arch if (device := _device(0)) else _chip(0).name
    digits = (name if name.startswith("sm_") else _DEFAULT_ARCH).removeprefix("sm_").rstrip("af")
    return f"{digits[:-1]}.{digits[-1]}"


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)
