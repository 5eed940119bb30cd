"""The driver's virtual memory and multicast calls, against a stand-in with two devices."""

import ctypes
import gc
import mmap
import os
from ctypes import c_int, c_uint64

import numpy as np
import pytest
import torch.distributed as dist
from cuda.bindings import driver as bindings
from distributed.cluster import Cluster
from stand_in_driver import INVALID_VALUE, DeviceArray, StandInDriver, memory, put, takes

from smalti import ffi
from smalti.runtime import virtual

GRAIN, MULTICAST_GRAIN = 2 << 20, 4 << 20
FILE = bindings.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class SharingDriver(StandInDriver):
    """A handle is a memfd. A multicast object's starts with a byte for each device that has joined."""

    def __init__(self, broken):
        super().__init__()
        self.broken, self.handles, self.mapped, self.bound = broken, set(), {}, []

    @takes(c_uint64, c_int, c_int)
    def cuDeviceGetAttribute(self, out, attribute, device):
        put(c_int, out, self.broken != "attribute")
        return attribute != bindings.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED

    def _keep(self, out, descriptor, size=None):
        size and os.ftruncate(descriptor, size)
        self.handles.add(descriptor)
        put(c_uint64, out, descriptor)

    @takes(c_uint64, c_uint64, c_int)
    def cuMemGetAllocationGranularity(self, out, properties, option):
        put(c_uint64, out, GRAIN)

    @takes(c_uint64, c_uint64, c_int)
    def cuMulticastGetGranularity(self, out, properties, option):
        put(c_uint64, out, MULTICAST_GRAIN)

    @takes(*[c_uint64] * 4)
    def cuMemCreate(self, out, size, address, flags):
        asked = bindings.CUmemAllocationProp(_ptr=address)
        self._keep(out, os.memfd_create("device"), size)
        os.pwrite(c_uint64.from_address(out).value, b"garbage", 64)
        seen = asked.type.name, asked.location.type.name, asked.location.id, asked.requestedHandleTypes, size % GRAIN
        return seen != ("CU_MEM_ALLOCATION_TYPE_PINNED", "CU_MEM_LOCATION_TYPE_DEVICE", self.device, FILE, 0)

    @takes(c_uint64, c_uint64)
    def cuMulticastCreate(self, out, address):
        asked = bindings.CUmulticastObjectProp(_ptr=address)
        self._keep(out, os.memfd_create("multicast"), asked.size)
        return (asked.numDevices, asked.handleTypes, asked.size % MULTICAST_GRAIN, asked.flags) != (2, FILE, 0, 0)

    @takes(c_uint64, c_int)
    def cuMulticastAddDevice(self, handle, device):
        os.pwrite(handle, b"j", device)
        return self.broken == "join"

    @takes(*[c_uint64] * 6)
    def cuMulticastBindMem(self, handle, offset, copy, start, size, flags):
        self.bound.append(os.fstat(copy).st_ino)
        return (os.pread(handle, 2, 0), offset, start, size) != (b"jj", 0, 0, os.fstat(copy).st_size)

    @takes(c_uint64, c_uint64, c_int, c_uint64)
    def cuMemExportToShareableHandle(self, out, handle, kind, flags):
        put(c_int, out, os.dup(handle))
        return kind != FILE

    @takes(c_uint64, c_uint64, c_int)
    def cuMemImportFromShareableHandle(self, out, descriptor, kind):
        self._keep(out, os.dup(descriptor))
        return kind != FILE

    @takes(c_uint64)
    def cuMemRelease(self, handle):
        self.handles.remove(handle), os.close(handle)

    @takes(*[c_uint64] * 5)
    def cuMemAddressReserve(self, out, size, alignment, hint, flags):
        start = virtual._map_pages(0, size + alignment, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        put(c_uint64, out, start + -start % alignment)
        return INVALID_VALUE * (alignment.bit_count() != 1)

    @takes(*[c_uint64] * 5)
    def cuMemMap(self, address, size, offset, handle, flags):
        virtual._map_pages(address, size, 0, mmap.MAP_SHARED | virtual._MAP_FIXED, handle)
        self.mapped[address] = os.fstat(handle).st_ino

    @takes(*[c_uint64] * 4)
    def cuMemSetAccess(self, address, size, given, count):
        access = bindings.CUmemAccessDesc(_ptr=given)
        ctypes.CDLL(None).mprotect(c_uint64(address), c_uint64(size), mmap.PROT_READ | mmap.PROT_WRITE)
        return (access.flags.name, access.location.id, count) != ("CU_MEM_ACCESS_FLAGS_PROT_READWRITE", self.device, 1)

    @takes(c_uint64, c_uint64)
    def cuMemUnmap(self, address, size):
        del self.mapped[address]

    @takes(c_uint64, c_uint64)
    def cuMemAddressFree(self, address, size):
        return any(address <= start < address + size for start in self.mapped)

    @takes()
    def cuCtxSynchronize(self):
        pass


def use_multimem(rank, broken):
    driver, seen = SharingDriver(broken if rank else None).install(pytest.MonkeyPatch()), {}

    @ffi.handler
    def look(x: ffi.Buffer, cliques: ffi.CollectiveCliques, multimem: ffi.CollectiveMultimemProvider):
        own, stacked = cliques.get().memory("sum"), cliques.get().peers("sum")
        memory(own.address, "int32", 100)[:] += rank + 1
        dist.barrier()
        seen["peers"] = [set(memory(stacked.address + 4 * peer * stacked.strides[0], "int32", 100)) for peer in (0, 1)]
        try:
            seen["object"] = driver.mapped[multimem.get("sum").address]
            assert driver.bound == [driver.mapped[own.address]]
        except ffi.MultimemUnsupported as refusal:
            seen["refusal"] = str(refusal)

    @look.prepare
    def _(requests: ffi.CollectiveMultimemRequests):
        requests.request("sum", 100, "int32")

    look(DeviceArray(np.ones(1), rank))
    del look, _
    gc.collect()
    virtual.free_dropped_windows()
    assert (driver.handles, driver.mapped) == (set(), {})
    return seen


def test_all_ranks_get_one_multicast_object_or_all_a_refusal():
    with Cluster("aa") as cluster:
        first, second = cluster.run(use_multimem, None)
        assert first == second == {"peers": [{1}, {2}], "object": first["object"]}
        for broken, reason in {
            "attribute": "device of rank 1 does not support",
            "join": "rank 1 could not join",
        }.items():
            for seen in cluster.run(use_multimem, broken):
                assert reason in seen["refusal"]
                assert seen["peers"] == [{1}, {2}]
