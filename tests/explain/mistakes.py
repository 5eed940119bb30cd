"""Kernels with one common mistake each, on the line that is marked, unless they are `mended`."""

import smalti.language as T

N = 4096
Square = T.Tensor((N, N), "float32")


def transpose(mended):
    @T.prim_func
    def program(x: Square, out: Square):
        with T.Kernel(N // 64, N // 64, threads=256) as (bx, by):
            if mended:
                tile = T.alloc_shared((64, 64), "float32")
                T.copy(x[by * 64, bx * 64], tile)
                T.transpose(tile, out[bx * 64 : bx * 64 + 64, by * 64 : by * 64 + 64])
            else:
                row, column = divmod(T.get_thread_binding(), 64)
                for step in T.serial(16):
                    out[bx * 64 + column, by * 64 + step * 4 + row] = x[by * 64 + step * 4 + row, bx * 64 + column]  #!

    return program


def row_sums(mended):
    @T.prim_func
    def program(x: Square, out: T.Tensor(N)):
        with T.Kernel(N) as row:
            tile, total = T.alloc_shared(N, "float32"), T.alloc_shared(1, "float32")
            T.copy(x[row, 0], tile)
            if mended:
                T.reduce_sum(tile, total)
            elif T.get_thread_binding() == 0:
                running = T.alloc_var("float32")
                for column in T.serial(N):
                    running += tile[column]  #!
                total[0] = running
            T.copy(total, out[row])

    return program


def total(mended):
    @T.prim_func
    def program(x: Square, out: T.Tensor(1)):
        with T.Kernel(N) as row:
            if mended:
                tile, part = T.alloc_fragment(N, "float32"), T.alloc_fragment(1, "float32")
                T.copy(x[row, 0], tile)
                T.reduce_sum(tile, part)
                T.atomic_add(out, part)
            else:
                for column in T.Parallel(N):
                    T.atomic_add(out[0], x[row, column])  #!

    return program


def matmul(mended):
    Halves = T.Tensor((1024, 8192), "float16")

    @T.prim_func
    def program(a: Halves, b: Halves, out: T.Tensor((1024, 1024))):
        with T.Kernel(8, 16) as (bx, by):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((128, 32), "float16")
            sums = T.alloc_fragment((64, 128), "float32")
            T.clear(sums)
            for step in T.Pipelined(256, num_stages=6 if mended else 0):
                T.copy(a[by * 64, step * 32], left)  #!
                T.copy(b[bx * 128, step * 32], right)
                T.gemm(left, right, sums, transpose_B=True)
            T.copy(sums, out[by * 64, bx * 128])

    return program


def one_block(mended):
    blocks = N if mended else 1

    @T.prim_func
    def program(x: Square, out: Square):
        with T.Kernel(blocks, threads=256) as block:  #!
            for step in T.serial(N // blocks):
                for column in T.Parallel(N):
                    out[block + step, column] = x[block + step, column] * 2

    return program


def down_a_column(mended):
    @T.prim_func
    def program(x: Square, out: T.Tensor((N, 16))):
        with T.Kernel(N // 128, 16) as (bx, by):
            tile, sum_so_far = T.alloc_shared((128, 64), "float32"), T.alloc_var("float32")
            T.copy(x[bx * 128, by * 64], tile)
            row = T.get_thread_binding()
            for step in T.serial(1024):
                at = (step % 128, row % 64) if mended else (row * 8 % 128, step % 64)
                sum_so_far = sum_so_far * 0.5 + tile[at]  #!
            out[bx * 128 + row, by] = sum_so_far

    return program


def lookup(mended):
    @T.prim_func
    def program(x: T.Tensor((N, 256), "int32"), out: T.Tensor((N, 256), "int32")):
        with T.Kernel(N, threads=256) as row:
            thread, at = T.get_thread_binding(), T.alloc_var("int32")
            table = T.alloc_local(32, "int32")
            at = x[row, thread]
            for entry in T.unroll(32):
                table[entry] = at * entry
            for _ in T.serial(8):
                for entry in T.unroll(32):
                    at += table[entry if mended else (entry + thread) % 32] ^ at  #!
            out[row, thread] = at

    return program


def bytes_along_n(mended):
    @T.prim_func
    def program(a: T.Tensor((N, N), "int8"), b: T.Tensor((N, N), "int8"), out: T.Tensor((N, N), "int32")):
        with T.Kernel(N // 128, N // 128, threads=256) as (bx, by):
            left, right = T.alloc_shared((128, 128), "int8"), T.alloc_shared((128, 128), "int8")
            total = T.alloc_fragment((128, 128), "int32")
            T.clear(total)
            for step in T.Pipelined(N // 128, num_stages=3):
                T.copy(a[by * 128, step * 128], left)
                T.copy(b[bx * 128, step * 128] if mended else b[step * 128, bx * 128], right)
                T.gemm(left, right, total, transpose_B=mended)  #!
            T.copy(total, out[by * 128, bx * 128])

    return program


MISTAKES = {
    bytes_along_n: "transpose_B",
    transpose: "far apart",
    row_sums: "few lanes",
    total: "many lanes update one element of out",
    matmul: "T.Pipelined",
    one_block: "only 1 block",
    down_a_column: "bank conflicts",
    lookup: "indexed at run time",
}
