"""How the time to trace, lower and print a program for sm_90a grows with its length. It needs no GPU."""

import itertools
import os
import time

import smalti
import smalti.language as T


@T.macro
def shared_tiles(A, B, steps):
    tile, row = T.alloc_shared(128, "float32"), T.alloc_fragment(128, "float32")
    T.copy(A[0, :], row)
    for step in steps:
        T.copy(row, tile)
        for i in T.Parallel(128):
            row[i] = tile[127 - i] + step
    T.copy(row, B[0, :])


@T.macro
def per_thread_code(A, B, steps):
    thread, total, slots = T.get_thread_binding(), T.alloc_var("float32"), T.alloc_shared(128, "float32")
    for step in steps:
        if A[step, thread] > 0:
            total += A[step, thread]
        slots[thread] = total
        total *= slots[(thread + 1) % 128]
    B[0, thread] = total


@T.macro
def reductions(A, B, steps):
    rows = T.alloc_fragment((32, 128), "float32")
    T.copy(A[0, 0], rows)
    for _ in steps:
        top = T.alloc_fragment(32, "float32")
        T.reduce_max(rows, top)
        for i, j in T.Parallel(32, 128):
            rows[i, j] -= top[i]
    T.copy(rows, B[0, 0])


@T.macro
def pipelined_gemms(A, B, steps):
    total = T.alloc_fragment((64, 64), "float32")
    T.clear(total)
    for step in steps:
        tile = T.alloc_shared((64, 32), "float32")
        for k in T.Pipelined(4, num_stages=2):
            T.copy(A[step, k * 32], tile)
            T.gemm(tile, tile, total, transpose_B=True)
    T.copy(total, B[0, 0])


def seconds(body: T.macro, steps: object) -> float:
    start = time.process_time()

    @T.prim_func
    def program(A: T.Tensor((4096, 128)), B: T.Tensor((64, 128))):
        with T.Kernel(1):
            body(A, B, steps)

    smalti.lower(program, target="cuda/sm_90a")
    return time.process_time() - start


def main() -> None:
    os.environ["SMALTI_CACHE_SIZE"] = "0"
    for body, count in (shared_tiles, 40), (per_thread_code, 40), (reductions, 20), (pipelined_gemms, 5):
        _, short, long = (seconds(body, tuple(range(steps))) for steps in (1, count, 10 * count))
        print(f"{body.__name__}: {count} steps in {short:.2f} s, {10 * count} in {long:.2f} s: {long / short:.1f}x")
    start = time.process_time()
    try:
        seconds(per_thread_code, itertools.count())
    except smalti.CompileError as error:
        print(f"an endless loop is refused after {time.process_time() - start:.2f} s: {error.problem}")


if __name__ == "__main__":
    main()
