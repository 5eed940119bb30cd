"""Kernel source as people save and run it."""

import functools
import linecache

import numpy as np
import pytest

import smalti
import smalti.language as T

SOURCE = '''\
import smalti.language as T

@T.prim_func
def double(A: T.Tensor(8, "int32"), B: T.Tensor(8, "int32")):
    """Doubles.
A docstring's line may start at the margin."""
    with T.Kernel(1):
# and so may a comment
        for i in T.Parallel(8):
            twice = A[i] + \\
                A[i]
            B[i] = twice
'''
FOREIGN = SOURCE.replace("twice", "größe").replace("A[", "Ä[").replace("(A:", "(Ä:").replace("comment", "é, ü")
SAVED = {
    "CRLF": SOURCE.replace("\n", "\r\n"),
    "CR": SOURCE.replace("\n", "\r"),
    "tabs": SOURCE.replace("    ", "\t"),
    "BOM": "\ufeff" + SOURCE,
    "no last newline": SOURCE.rstrip(),
    "form feed": SOURCE.replace("\n\n", "\n\f\n").replace("so may", "so\f\u2028may"),
    "non-ASCII": FOREIGN.replace("größe", "两倍"),
    "Latin-1": ("# coding: latin-1\n" + FOREIGN).encode("latin-1"),
    "under an if": "if True:\n" + "".join(" " + line for line in SOURCE.splitlines(True)),
}
NUMBERS = np.arange(8, dtype=np.int32)


def doubles(program, target="interpret"):
    return smalti.compile(program, out_idx=1, target=target)(NUMBERS).tolist() == (2 * NUMBERS).tolist()


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_file_as_it_was_saved(load, saved):
    assert doubles(load(saved)["double"])


def test_a_file_that_is_saved_again(load):
    assert doubles(load(SOURCE)["double"])
    assert not doubles(load(SOURCE.replace("= twice", "= twice + 1"))["double"])


def test_a_notebook_cell(monkeypatch):
    """IPython compiles a cell under a name of its own, and keeps its lines in linecache."""
    name, cell = "<ipython-input-3-0f3a>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(True), name))
    exec(compile(SOURCE, name, "exec"), cell)
    assert doubles(cell["double"])


def test_no_source():
    with pytest.raises(smalti.CompileError, match=r"(?s)no source for double.*a file or a notebook cell"):
        exec(compile(SOURCE, "<typed in>", "exec"), {})


class Scaler:
    def __init__(self):
        self.__factor = 2

    @T.macro
    def scale(self, A, B):
        for i in T.Parallel(8):
            B[i] = A[i] * self.__factor

    def program(self):
        @T.prim_func
        def scaled(A: T.Tensor(8, "int32"), B: T.Tensor(8, "int32")):
            with T.Kernel(1):
                self.scale(A, B)

        return scaled

    @smalti.jit(target="interpret")
    def eager(self, A):
        A: T.Tensor(8, "int32")
        B = T.empty(8, "int32")
        with T.Kernel(1):
            self.scale(A, B)
        return B


def test_methods():
    assert doubles(Scaler().program())
    assert Scaler().eager(NUMBERS).tolist() == (2 * NUMBERS).tolist()


def test_nested_functions_and_lambdas():
    def outer(combine):
        def inner():
            @T.prim_func
            def program(A: T.Tensor(8, "int32"), B: T.Tensor(8, "int32")):
                def read(i):
                    return A[i]

                with T.Kernel(1):
                    for i in T.Parallel(8):
                        B[i] = functools.reduce(combine, [read(i) for _ in range(2)])

            return program

        return inner()

    assert doubles(outer(lambda x, y: x + y))


def test_names_and_strings_stay_harmless_in_c(capsys):
    text = '100% "done" \\ */ %s\n"); trap(); ??/ é'

    @T.prim_func
    def main(int: T.Tensor(8, "int32"), threadIdx: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=1):
            register = T.alloc_shared(8, "int32")
            for switch in range(8):  # a comment that ends like C's */ and then continues \
                register[switch] = int[switch]
                größe, __syncthreads = register[switch], int[switch]
                assert größe >= 0, text
                threadIdx[switch] = größe + __syncthreads
            T.print(text)

    assert doubles(main, "simulate/sm_90a")
    assert text in capsys.readouterr().out
    assert b'"done" \\ */' in smalti.compile(main, target="cuda/sm_90a").binary
