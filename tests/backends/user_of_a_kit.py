"""A user's script, for test_kits.py: a matmul on each of two devices whose DLPack type is the argument."""

import ctypes
import sys
import warnings

import numpy as np
from matmul import matmul

import smalti
from smalti.runtime import _native, dtypes
from smalti.runtime.devices import current_device
from smalti.runtime.views import View

platform, device_type, library = sys.argv[1:]
ctypes.CDLL(library)  # as the vendor's PyTorch has
warnings.simplefilter("ignore", smalti.PerformanceWarning)


class Array:
    def __init__(self, host, device):
        self.host, self.device = host, device

    def __dlpack__(self, **_):
        host, key = self.host, int(device_type) << 32 | self.device
        view = View(host.ctypes.data, key, dtypes.key_of("float16"), 2, host.shape, (host.shape[1], 1))
        return _native.export_tensor(view, False, host)


random = np.random.default_rng(0)
left, right = (random.integers(-3, 4, shape).astype("float16") for shape in ((70, 136), (136, 40)))
kernel = smalti.compile(matmul.__wrapped__(70, 40, 136, 64, 32, 128, 2, 128, "float16"))
for device in 0, 1:
    out = np.full((70, 40), np.nan, "float16")
    kernel(*(Array(host, device) for host in (left, right, out)))
    np.testing.assert_array_equal(out, left.astype(float) @ right)
    assert current_device(platform).index == 0
