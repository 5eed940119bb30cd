"""Each mistake is refused with the user's file and line, its cause and a remedy. `#!` marks the line."""

import textwrap

import numpy as np
import pytest

import smalti
import smalti.language as T

KERNEL = """\
import math
import smalti.language as T

@T.prim_func
def program(A: T.Tensor((64, 64), "float32"), B: T.Tensor((64,), "float32"), n: T.int32):
    with T.Kernel(2, threads=128) as bx:
        S = T.alloc_shared((64, 32), "float16")
        F = T.alloc_fragment((64, 64), "float32")
        tx = T.get_thread_binding()
{}
"""

IN_A_KERNEL = {
    "a racing sum": ("for i, j in T.Parallel(64, 64):\n B[i] += A[i, j] #!", "same element of B", "T.reduce_sum"),
    "a shared index": ("S[64, 0] = 1 #!", "index 64", "range(0, 64)"),
    "a shared index by a loop": ("for i in T.Parallel(33):\n S[0, i] = 1 #!", "index 32", "range(0, 32)"),
    "a shared index by the thread": ("S[tx, 0] = 1 #!", "index 127", "range(0, 64)"),
    "a local index": ("L = T.alloc_local(4, 'int32')\nL[4] = 1 #!", "index 4", "range(0, 4)"),
    "a fragment's slice": ("T.clear(F[:, 32:96]) #!", "index 95", "range(0, 64)"),
    "a constant set in a branch": ("z = 1\nif n > 0:\n z = 2\nB[0] = z #!", "`z`", "T.alloc_var"),
    "a constant counted in a loop": ("c = 0\nfor i in range(n):\n c = c + 1 #!\nB[0] = c", "`c`", "T.alloc_var"),
    "a sum in a plain name": ("s = A[0, 0]\nfor i in range(n):\n s += A[1, i] #!", "`s`", "T.alloc_var"),
    "a value after its branch": ("if n > 0:\n x = A[0, 0]\nB[0] = x #!", "`x`", "T.alloc_var"),
    "a value smuggled out": ("k = []\nfor i in range(n):\n k.append(A[0, i])\nB[0] = k[0] #!", "list", "T.alloc_var"),
    "gemm's shapes": ("T.gemm(S, S, F) #!", "(64, 32)", "transpose_B"),
    "gemm's dtypes": ("U = T.alloc_shared((32, 64), 'bfloat16')\nT.gemm(S, U, F) #!", "bfloat16", "dtype"),
    "gemm in a parallel loop": ("for i in T.Parallel(4):\n T.gemm(S, S, F, False, True) #!", "T.Parallel", "T.serial"),
    "a warp's own gemm": ("w = tx // 64\nT.gemm(S[:, w : w + 16], S[:, :16], F, False, True) #!", "differs", "branch"),
    "a shuffled row": ("T.cumsum(S[T.shfl_sync(tx // 32, 0), :]) #!", "slice of S differs", "T.serial"),
    "a ticket's row": ("T.cumsum(A[T.int32(T.atomic_add(B[0], 1)), :]) #!", "slice of A differs", "T.serial"),
    "a shifted row": ("T.cumsum(A[(n + tx) // 32, :]) #!", "slice of A differs", "T.serial"),
    "a warp's own scan": ("T.cumsum(S[tx // 32, :]) #!", "slice of S differs", "T.serial"),
    "a fragment from a loaded row": ("T.copy(A[T.int32(B[tx // 32]), :], F[0, :]) #!", "slice of A differs", "branch"),
    "a warp's own atomics": ("T.atomic_add(A[bx * 4 + tx // 32, :], B) #!", "slice of A differs", "branch"),
    "a thread's own extent": ("for i in T.Parallel(tx // 2): #!\n B[i] = 1", "extent differs", "branch"),
    "argmax of all": ("T.argmax(F, B[0:1], dim=None) #!", "one dimension", "T.reshape"),
    "an assigned lane": ("v = T.alloc_var('float32x2')\nv[1] = 0 #!", "lane", "T.alloc_local"),
    "a block's safe value in a scan": (
        "with T.sblock():\n T.annotate_safe_value({A: 1})\n T.cumsum(A[:, 32:96], F) #!",
        "safe value",
        "Copy the tile",
    ),
    "a name given after `and`": ("t = 0\nif n > 0 and (t := n * 2) > 3: #!\n B[0] = t", "`t`", "statement"),
    "a name given in a `while`": ("t = 0\nwhile (t := B[0]) < 3: #!\n B[0] = t + 1", "`t`", "statement"),
    "Python's round": ("B[0] = round(B[1]) #!", "round", "T.round"),
    "copy's shapes": ("T.copy(A, S) #!", "(64, 32)", "same shape"),
    "a source longer than the tile": ("T.copy(A[0:64, 0:48], S) #!", "(64, 48)", "same shape"),
    "a reduction's shapes": ("T.reduce_sum(F, S, dim=1) #!", "(64, 32)", "without that dimension"),
    "a reduction's dimension": ("T.reduce_sum(F, B, dim=2) #!", "dim=2", "dim"),
    "a misspelt dtype": ("T.alloc_shared(4, 'flaot32') #!", "flaot32", "float32"),
    "a stepped slice": ("T.copy(A[:, ::2], S) #!", "step", "T.Parallel"),
    "an early return": ("if n > 0:\n return #!", "return", "else"),
    "an unknown name": ("T.reduce_summ(F, B) #!", "T.reduce_summ", "T.reduce_sum?"),
    "a name that is left out": ("T.ptx_tcgen05_mma_ss() #!", "T.ptx_tcgen05_mma_ss", "T.gemm"),
    "an unknown keyword": ("T.gemm(S, S, F, transpose_b=True) #!", "transpose_b", "transpose_B"),
    "a missing argument": ("T.alloc_shared((4, 4)) #!", "dtype", "T.alloc_shared(shape, dtype"),
    "too few indices": ("B[0] = A[0] #!", "2 dimensions", "each dimension"),
    "a float index": ("B[0.5] = 1 #!", "integer", "T.int32"),
    "dividing integers": ("B[0] = n / 2 #!", "`/`", "`//`"),
    "dividing by zero": ("B[0] = n // 0 #!", "zero", "divisor"),
    "Python's min": ("B[0] = min(n, 3) #!", "run time", "T.min"),
    "Python's math": ("B[0] = math.exp(A[0, 0]) #!", "run time", "T's functions"),
    "a list by a run-time index": ("for i in range(2):\n B[i] = [1, 2][i] #!", "run time", "tuple(range(n))"),
    "a buffer as a number": ("B[0] = F #!", "F", "T.Parallel"),
    "arithmetic on buffers": ("G = F + F #!", "F", "T.Parallel"),
    "arithmetic on slices": ("B[0:4] = A[0:2, 0:4] * 2 #!", "slice of A", "single elements"),
    "a buffer as a condition": ("if F: #!\n B[0] = 1", "F", "Index it"),
    "a dynamic tile": ("T.alloc_shared((n, 4), 'float32') #!", "compile time", "fixed"),
    "an endless loop": ("while True: #!\n B[0] = 1", "condition", "T.alloc_var"),
    "a zero step": ("for i in T.serial(0, 4, 0): #!\n B[i] = 1", "zero", "step"),
    "too few loop names": ("for i, j, k in T.Parallel(4, 4): #!\n B[i] = 1", "expected 3", "one name"),
    "one name for two indices": ("for i in T.Parallel(4, 4):\n B[i] = 1 #!", "1 dimensions", "each dimension"),
    "break in a parallel loop": ("for i in T.Parallel(4):\n break #!", "T.Parallel", "`if`"),
    "a kernel in a kernel": ("with T.Kernel(1): #!\n B[0] = 1", "inside another", "End the first"),
    "a view of another size": ("T.reshape(S, (64, 64)) #!", "size", "as many bits"),
    "a false assertion": ("assert S.shape[0] == 8, 'eight rows' #!", "eight rows", "arguments"),
    "a group that is not there": ("with T.ws(1): #!\n B[0] = 1", "no group 1", "256"),
    "a TMA load with no barrier": ("T.tma_copy(A[0, 0], S) #!", "barrier", "T.copy"),
    "a load that releases": ("B[0] = T.atomic_load(B[1], 'release') #!", "memory order", "'acquire'"),
    "a thread range": ("T.thread_binding(0, 64, thread='threadIdx.x') #!", "extent 128", "threads="),
    "code as a function's name": ("T.call_extern('void', 'f(); g') #!", "C function", "T.call_extern"),
}

WHOLE = {
    "a parameter with no type": ("@T.prim_func #!\ndef program(A):\n pass", "A has no type", "T.Tensor"),
    "no kernel": ("@T.prim_func #!\ndef program(A: T.Tensor(4)):\n pass", "no kernel", "T.Kernel"),
    "work outside a kernel": ("@T.prim_func\ndef program(A: T.Tensor(4)):\n A[0] = 1 #!", "kernel", "T.Kernel"),
    "a negative extent": ("@T.prim_func\ndef program(\n A: T.Tensor((-4,)), #!\n):\n pass", "negative", "arithmetic"),
    "too many threads": (
        "@T.prim_func\ndef program(A: T.Tensor(4)):\n with T.Kernel(1, threads=2048): #!\n  A[0] = 1",
        "1024",
        "fewer",
    ),
    "a branch in a plain function": (
        "def helper(x):\n return 1 if x > 0 else 2 #!\n"
        "@T.prim_func\ndef program(A: T.Tensor(4)):\n with T.Kernel(1):\n  A[0] = helper(A[1])",
        "run time",
        "@T.macro",
    ),
    "a buffer of an earlier kernel": (
        "@T.prim_func\ndef program(A: T.Tensor(4)):\n with T.Kernel(1):\n  S = T.alloc_shared(4, 'float32')\n"
        "  T.copy(A, S)\n with T.Kernel(1):\n  T.copy(S, A) #!",
        "earlier kernel",
        "T.alloc_global",
    ),
    "a size that no tensor has": (
        "n = T.dynamic('n')\n@T.prim_func\ndef program(A: T.Tensor(4)):\n with T.Kernel(n): #!\n  A[0] = 1",
        "size n",
        "scalar parameter",
    ),
}

CASES = {name: (KERNEL.format(textwrap.indent(body, " " * 8)), *rest) for name, (body, *rest) in IN_A_KERNEL.items()}
CASES |= {name: (f"import smalti.language as T\n{text}\n", *rest) for name, (text, *rest) in WHOLE.items()}


def marked_line(source):
    return 1 + source[: source.index("#!")].count("\n")


@pytest.mark.parametrize(("source", "cause", "remedy"), CASES.values(), ids=CASES)
def test_a_mistake_names_its_line_cause_and_remedy(load, source, cause, remedy):
    with pytest.raises(smalti.CompileError) as caught:
        smalti.compile(load(source)["program"], target="interpret")
    assert str(caught.value).splitlines()[1].endswith(f"kernels.py:{marked_line(source)}")
    assert cause in caught.value.problem
    assert remedy in caught.value.remedy


def test_too_much_shared_memory_lists_the_buffers():
    @T.prim_func
    def program(A: T.Tensor((256, 256)), B: T.Tensor((256, 256))):
        with T.Kernel(1):
            large = T.alloc_shared((192, 256), "float32")
            small = T.alloc_shared((64, 256), "float32")
            T.copy(A[0, 0], large)
            T.copy(A[192, 0], small)
            B[0, 0] = small[T.int32(A[0, 0]), 0] + large[T.int32(A[0, 1]), 0]  # so neither can move to registers
            T.copy(large, B[64, 0])

    with pytest.raises(smalti.CompileError, match=r"(?s)227.*test_errors\.py:\d+.*large.*192 KiB.*small.*64 KiB"):
        smalti.compile(program, target="simulate/sm_90a")


def test_a_mistake_in_a_macro_names_the_call_too(load):
    source = KERNEL.format("        helper(S)").replace(
        "@T.prim", "@T.macro\ndef helper(x):\n    x[0] = 1 #!\n@T.prim", 1
    )
    with pytest.raises(smalti.CompileError) as caught:
        load(source)
    assert (caught.value.span.line, caught.value.span.caller.line) == (marked_line(source), source.count("\n"))


def test_a_failed_trace_leaves_nothing_behind(load):
    with pytest.raises(smalti.CompileError):
        load(CASES["gemm in a parallel loop"][0])
    program = load(KERNEL.format("        B[0] = 5"))["program"]
    out = np.zeros(64, np.float32)
    smalti.compile(program, target="interpret")(np.zeros((64, 64), np.float32), out, 0)
    assert out.tolist() == [5] + [0] * 63


def test_a_users_own_exception_passes_through(load):
    with pytest.raises(TypeError, match="len"):
        load(KERNEL.format("        len(3)"))


def test_a_missing_name_can_be_probed():
    assert not hasattr(T, "ptx_tcgen05_mma_ss")
