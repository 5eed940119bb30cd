"""The thread pool, the compiler and the fall-back to the interpreter."""

import gc
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import smalti
import smalti.language as T
from smalti import threads
from smalti.runtime.refusals import KernelError
from smalti.toolchain import ToolchainError


@pytest.fixture(autouse=True)
def four_threads():
    before = threads.get_num_threads()
    threads.set_num_threads(4)
    yield
    threads.set_num_threads(before)


def counting():
    """Each block adds 1 to its own element, and each of its threads adds 1 to the totals."""
    x, y, z = T.dynamic("x, y, z")

    @T.prim_func
    def count(visits: T.Tensor((z, y, x), "int32"), whole: T.Tensor((1,), "int32"), real: T.Tensor((1,), "float32")):
        with T.Kernel(x, y, z, threads=2) as (i, j, k):
            T.device_assert(visits[k, j, i] >= 0, "a negative count")
            visits[k, j, i] += 1
            T.atomic_add(whole[0], 1)
            T.atomic_add(real[0], 1.0)

    return count


def counts_once(kernel, shape):
    visits, whole, real = np.zeros(shape, np.int32), np.zeros(1, np.int32), np.zeros(1, np.float32)
    kernel(visits, whole, real)
    return (visits == 1).all() and whole[0] == real[0] == 2 * visits.size


def test_every_block_runs_once_whoever_calls():
    kernel = smalti.compile(counting(), target="cpu")
    shapes = [(1, 1, 1), (0, 3, 2), (1, 1, 2), (3, 5, 7), (2, 1, 9), (40, 30, 20)] * 40
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda shape: counts_once(kernel, shape), shapes))


def test_a_failed_assertion_is_reported_and_the_pool_lives_on():
    kernel = smalti.compile(counting(), target="cpu")
    visits = np.zeros((9, 30, 30), np.int32)
    visits[7, 3, 3] = -1
    with pytest.raises(KernelError, match=r"test_hosting.py:\d+: a negative count"):
        kernel(visits, np.zeros(1, np.int32), np.zeros(1, np.float32))
    assert counts_once(kernel, visits.shape)


MEETING = """
__device__ int meet(void* counter, int expected) {
  __atomic_fetch_add((int*)counter, 1, __ATOMIC_SEQ_CST);
  extern int usleep(unsigned);
  for (int tries = 0; tries < 60000; tries++, usleep(1000))
    if (__atomic_load_n((int*)counter, __ATOMIC_SEQ_CST) >= expected) return 1;
  return 0;
}
"""


def meeting(blocks, expected):
    """Each block says whether, within a minute, so many have arrived."""

    @T.prim_func
    def gather(counter: T.Tensor((1,), "int32"), met: T.Tensor((blocks,), "int32")):
        with T.Kernel(blocks, threads=1, prelude=MEETING) as block:
            met[block] = T.call_extern("int32", "meet", T.address_of(counter[0]), expected)

    return smalti.compile(gather, out_idx=1, target="cpu")


def test_python_runs_while_a_kernel_does():
    kernel, counter = meeting(1, 2), np.zeros(1, np.int32)

    def answer():
        while not counter[0] and not over.wait(0.001):
            pass
        counter[0] = 2

    over, other = threading.Event(), threading.Thread(target=answer)
    other.start()
    try:
        assert kernel(counter).all()
    finally:
        over.set()
        other.join()


def test_blocks_run_at_the_same_time_before_and_after_a_fork():
    script = f"""
import os, runpy, numpy as np
kernel = runpy.run_path({__file__!r})["meeting"](4, 4)
assert kernel(np.zeros(1, np.int32)).all()
if not (child := os.fork()):
    os._exit(int(not kernel(np.zeros(1, np.int32)).all()))
assert os.waitpid(child, 0)[1] == 0 and kernel(np.zeros(1, np.int32)).all()
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"SMALTI_NUM_THREADS": "4"}, check=True, timeout=600
    )


def test_a_child_that_is_forked_during_a_compile_can_compile():
    script = f"""
import os, runpy, signal, threading, time, smalti
names = runpy.run_path({__file__!r})
started = threading.Event()

@smalti.jit(target="cpu")
def slow():
    started.set()
    time.sleep(0.2)
    return names["counting"]()

(thread := threading.Thread(target=slow)).start()
started.wait()
if not (child := os.fork()):
    signal.alarm(100)
    os._exit(int(not names["counts_once"](slow(), (2, 1, 2))))
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)


@pytest.mark.parametrize("count", [1, 4])
def test_a_signals_exception_stops_a_kernel_between_blocks(count):
    prelude = "__device__ int doze() { extern int usleep(unsigned); usleep(5000); return 1; }"

    @T.prim_func
    def doze(done: T.Tensor((20000,), "int32")):
        with T.Kernel(20000, threads=1, prelude=prelude) as block:
            done[block] = T.call_extern("int32", "doze")

    def interrupt():
        while not done.any():
            threading.Event().wait(0.001)
        signal.raise_signal(signal.SIGUSR1)

    kernel, done = smalti.compile(doze, target="cpu"), np.zeros(20000, np.int32)
    threads.set_num_threads(count)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            kernel(done)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not done[-1] and counts_once(smalti.compile(counting(), target="cpu"), (3, 5, 7))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_code_of_a_dropped_kernel_is_unloaded():
    def libraries():
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "/smalti-" in line}

    before = libraries()
    kernel = smalti.compile(counting(), target="cpu")
    assert counts_once(kernel, (2, 1, 2)) and libraries() - before
    del kernel
    gc.collect()
    assert not libraries() - before


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", 10**6])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises(smalti.ArgumentError, match="number of threads"):
        threads.set_num_threads(count)
    assert threads.get_num_threads() == 4


def test_cpu_tensors_get_compiled_code_by_default():
    kernel = smalti.compile(counting())
    assert counts_once(kernel, (2, 2, 2))
    with pytest.raises(KernelError):  # the interpreter would raise KernelFault
        kernel(-np.ones((1, 1, 1), np.int32), np.zeros(1, np.int32), np.zeros(1, np.float32))


def test_warp_level_code_is_interpreted_with_one_notice():
    @T.prim_func
    def swap(out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            out[thread] = T.shfl_xor(thread, 1)

    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("default")
        for _ in range(2):
            assert smalti.compile(swap, out_idx=0, target="cpu")().tolist() == [lane ^ 1 for lane in range(32)]
    (notice,) = notices
    assert notice.category is smalti.PerformanceWarning and "shuffles" in str(notice.message)
    assert "shfl_xor" in smalti.errors.Span(notice.filename, notice.lineno).text


def test_without_a_compiler_kernels_are_interpreted_with_one_notice(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SMALTI_CC", raising=False)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("default")
        assert all(counts_once(smalti.compile(counting(), target="cpu"), (2, 1, 2)) for _ in range(2))
    (notice,) = notices
    assert "Install GCC or Clang" in str(notice.message)


def test_a_named_compiler_that_does_not_work_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("SMALTI_CC", str(tmp_path / "missing"))
    with pytest.raises(ToolchainError, match="SMALTI_CC"):
        smalti.compile(counting(), target="cpu")


def test_a_second_build_comes_from_the_cache(monkeypatch, tmp_path):
    compiler, log = tmp_path / "my cc", tmp_path / "log"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("SMALTI_CC", str(compiler))
    assert all(counts_once(smalti.compile(counting(), target="cpu"), (2, 1, 2)) for _ in range(2))
    assert log.read_text().count("-shared") == 1
