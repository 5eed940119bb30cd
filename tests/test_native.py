"""The process group's C without torch, so that it can be tested on other processors: see .ci/aarch64."""

import functools
import importlib.util
import math
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conformance.data import assert_equal, integers, normal

import smalti

OPERATIONS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
OPERATIONS |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


@pytest.fixture(scope="module")
def native():
    (path,) = Path(smalti.__file__).parent.glob("distributed/_native.*so")
    spec = importlib.util.spec_from_file_location("_native", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_every_reduction(native):
    for name, kernel in native.KERNELS.items():
        dtype, operation = name.split(".")
        rows = normal((3, 1100), dtype) if "float" in dtype else integers((3, 1100), dtype, -100, 100)
        wide, out = rows.astype("float32") if "float16" in dtype else rows, np.empty_like(rows[0])
        native.combine(out.ctypes.data, [row.ctypes.data for row in rows], out.nbytes, kernel, 1)
        assert_equal(out, functools.reduce(OPERATIONS[operation], wide).astype(out.dtype))


@pytest.mark.parametrize("count", [3, 700_000])
def test_ranks_sum_through_a_segment(native, count):
    rows, results = integers((3, count)), np.zeros((3, count), np.int32)

    def reduce(rank):
        segment, spans = native.Segment(file.fileno(), rank, 3), (rows[rank].ctypes.data, results[rank].ctypes.data)
        return segment.all_reduce(1, b"sum", math.inf, *spans, 4 * count, 0, native.KERNELS["int32.sum"], 1)

    with open(os.memfd_create("segment"), "r+b") as file, ThreadPoolExecutor(3) as pool:
        file.truncate(native.segment_bytes(3))
        assert list(pool.map(reduce, range(3))) == [0, 0, 0]
    assert_equal(results, np.tile(rows.sum(0), (3, 1)))


def test_spans_and_frames_cross_a_socket(native):
    sent, received = integers((1_100_001,)), np.zeros(1_100_001, np.int32)  # enough for two lanes
    (near, far), (second_near, second_far), (bell, ringer) = (socket.socketpair() for _ in range(3))
    with near, far, second_near, second_far, bell, ringer, open(os.memfd_create("life"), "r+b") as life:
        near.setblocking(False), far.setblocking(False)
        ends = (near, second_near, sent), (far, second_far, received)
        spans = ([(first.fileno(), second.fileno(), array.ctypes.data, array.nbytes)] for first, second, array in ends)
        assert native.transfer(*spans, bell.fileno(), math.inf) == 0
        outbox = native.Outbox(life.fileno(), 100.0)
        assert outbox.attach(near.fileno()) and not native.await_end(life.fileno(), 0)
        outbox.send(near.fileno(), b"frame", -1)
        far.settimeout(60)
        assert far.recv(16).strip(b"\0") == b"frame"
        outbox.close()
        assert native.await_end(life.fileno(), 0)
    assert_equal(received, sent)
